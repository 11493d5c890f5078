"""Data-parallel training for PyTorch: right with no flags, never silent, fast and lean."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from instep._version import __version__

if TYPE_CHECKING:
    from instep import functional, pipeline
    from instep._C import DesyncError, Error, MismatchError, PeerLostError
    from instep._data.sampler import GlobalBatchSampler
    from instep._ddp.direct_calls import (
        compute_bucket_assignment_by_size,
        verify_model_across_ranks,
        verify_params_across_processes,
    )
    from instep._ddp.wrapper import DistributedDataParallel
    from instep._logger import Logger
    from instep._loops.run import Run
    from instep._patch import patch
    from instep._replicated import ReplicatedTensor, replicated_parameters
    from instep._sharded.optimizer import OSS
    from instep._sharded.wrapper import ShardedDataParallel

# Each of these also goes by its name with a leading underscore, as torch spells it.
_FUNCTIONS = (
    "compute_bucket_assignment_by_size",
    "verify_model_across_ranks",
    "verify_params_across_processes",
)
_CORE = {
    "_C": ("DesyncError", "Error", "MismatchError", "PeerLostError"),
    "_ddp.wrapper": ("DistributedDataParallel",),
    "_ddp.direct_calls": _FUNCTIONS,
    "_logger": ("Logger",),
}
# What only some programs use is imported when they first name it.
_SUBMODULES = ("functional", "pipeline")
_HOMES = {
    "GlobalBatchSampler": "_data.sampler",
    "OSS": "_sharded.optimizer",
    "ReplicatedTensor": "_replicated",
    "Run": "_loops.run",
    "ShardedDataParallel": "_sharded.wrapper",
    "patch": "_patch",
    "replicated_parameters": "_replicated",
}

__all__ = [
    "OSS",
    "DesyncError",
    "DistributedDataParallel",
    "Error",
    "GlobalBatchSampler",
    "Logger",
    "MismatchError",
    "PeerLostError",
    "ReplicatedTensor",
    "Run",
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


def __getattr__(name: str) -> Any:
    if name in __all__ and "_C" not in globals():
        _start()
        return getattr(sys.modules[__name__], name)
    if name in _SUBMODULES:
        return _import(name)
    if name in _HOMES:
        return getattr(_import(_HOMES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _import(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")


def _start() -> None:
    """Imports torch, the compiled module and the core names, and registers the backend."""
    names = globals()
    if "_C" in names:
        return
    names["_C"] = _import("_binary.load").load()
    for home, members in _CORE.items():
        names.update({member: getattr(_import(home), member) for member in members})
    names.update({f"_{function}": names[function] for function in _FUNCTIONS})
    # Pickles name a class by its module, which must stay the public one.
    names["DistributedDataParallel"].__module__ = names["Logger"].__module__ = __name__
    _import("_comm.backend").register()


def _is_the_command() -> bool:
    """Whether Python imports this package only on its way to ``instep.__main__``."""
    if getattr(sys, "argv", [])[:1] == ["-m"]:  # so it is until the named module is found
        return sys.orig_argv[-len(sys.argv)] in (__name__, f"-m{__name__}")
    return os.path.basename(getattr(sys.modules.get("__main__"), "__file__", "") or "") == __name__


# The command starts the package when it needs to, so that its help waits for no torch and no build.
if not _is_the_command():
    _start()
