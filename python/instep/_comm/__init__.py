"""Connecting ranks: settings, rendezvous, the choice of transport, and the c10d backend."""
