"""Which worker trains on which rows. Nothing here needs a framework."""
