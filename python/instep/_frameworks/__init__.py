"""Saves and resumes for scripts that train with Hugging Face Trainer or Lightning.

They use the rounds, snapshots and rescue of a ``Run``. But their random numbers must stay those of
a run without instep, so nothing is seeded. Public callbacks can neither move a loader to its
position nor make a save atomic, so some of the framework's methods are replaced for the length of
one call. Each file lists those that it needs, and a version that lacks one trains unprotected.
"""
