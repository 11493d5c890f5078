"""Sharded training: ``OSS`` (ZeRO-1) and ``ShardedDataParallel`` (ZeRO-2)."""
