"""`ShardedEmbedding`, and the hooks in Keras through which it trains and is saved."""
