"""Layers that exchange with other tasks."""

from kps.frontends.keras.normalization import SyncBatchNormalization
from kps.frontends.keras.tables.layer import ShardedEmbedding

__all__ = ["ShardedEmbedding", "SyncBatchNormalization"]
