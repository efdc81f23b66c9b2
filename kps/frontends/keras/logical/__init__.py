"""`fit` on logical shards, which keep their batches through losses and resumes."""
