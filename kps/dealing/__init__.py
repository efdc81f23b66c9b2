"""Which worker trains on which rows under `kps.distribute()`. Nothing here needs a framework."""
