"""What relies on torch's internals in Python. A test fails if torch changes under any of it."""
