"""A worker's side of the tables whose rows live on servers."""
