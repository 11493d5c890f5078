"""Starts the ranks, starts them again, and explains their failures."""
