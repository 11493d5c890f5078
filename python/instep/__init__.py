"""Data-parallel training for PyTorch: right with no flags, never silent, fast and lean."""

import importlib
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from instep import functional, pipeline
    from instep._patch import patch
    from instep._replicated import ReplicatedTensor, replicated_parameters
    from instep._sharded.optimizer import OSS
    from instep._sharded.wrapper import ShardedDataParallel

_backend.register()

# What only some programs use is imported when they first name it.
_SUBMODULES = ("functional", "pipeline")
_HOMES = {
    "OSS": "_sharded.optimizer",
    "ReplicatedTensor": "_replicated",
    "ShardedDataParallel": "_sharded.wrapper",
    "patch": "_patch",
    "replicated_parameters": "_replicated",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


# As torch spells them.
_compute_bucket_assignment_by_size = compute_bucket_assignment_by_size
_verify_model_across_ranks = verify_model_across_ranks
_verify_params_across_processes = verify_params_across_processes

# Pickles name a class by its module, which must stay the public one.
DistributedDataParallel.__module__ = Logger.__module__ = __name__

__all__ = [
    "OSS",
    "DesyncError",
    "DistributedDataParallel",
    "Error",
    "Logger",
    "MismatchError",
    "PeerLostError",
    "ReplicatedTensor",
    "ShardedDataParallel",
    "__version__",
    "compute_bucket_assignment_by_size",
    "functional",
    "patch",
    "pipeline",
    "replicated_parameters",
    "verify_model_across_ranks",
    "verify_params_across_processes",
]
