"""Checkpoints on disk. Nothing here communicates."""
