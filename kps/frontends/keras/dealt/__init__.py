"""`fit` and `evaluate` under `kps.distribute()`, where each batch is dealt among the workers."""
