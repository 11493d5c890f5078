"""Finds a compiled module that suits the running torch, and builds one if there is none.

setup.py uses this package too, so only ``describe_torch`` and ``load`` may import torch.
"""


class BuildError(ImportError):
    """There is no compiled module for this torch, and the message says why none could be made."""
