"""The training loops that survive."""
