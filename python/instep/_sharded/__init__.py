"""Sharded training: ``OSS`` and ``ShardedDataParallel``."""
