"""Data-parallel training for PyTorch: right with no flags, never silent, fast and lean."""

from instep import _torch_check  # noqa: F401  # before anything loads the compiled module

# isort: split
from instep import _backend
from instep._C import DesyncError, Error, MismatchError, PeerLostError
from instep._ddp import DistributedDataParallel
from instep._functions import (
    compute_bucket_assignment_by_size,
    verify_model_across_ranks,
    verify_params_across_processes,
)
from instep._logger import Logger
from instep._version import __version__

_backend.register()

# As torch spells them.
_compute_bucket_assignment_by_size = compute_bucket_assignment_by_size
_verify_model_across_ranks = verify_model_across_ranks
_verify_params_across_processes = verify_params_across_processes

# Pickles name a class by its module, which must stay the public one.
DistributedDataParallel.__module__ = Logger.__module__ = __name__

__all__ = [
    "DesyncError",
    "DistributedDataParallel",
    "Error",
    "Logger",
    "MismatchError",
    "PeerLostError",
    "__version__",
    "compute_bucket_assignment_by_size",
    "verify_model_across_ranks",
    "verify_params_across_processes",
]
