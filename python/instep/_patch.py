"""``instep.patch()``: code that asks for torch's wrapper gets instep's.

Two things change. torch's ``__init__`` turns the object into one of ours, which reaches every
reference to the class, however old, and its subclasses. And the public name is bound to the class
of those objects, for code that tests ``type(model) is DistributedDataParallel``. Since their
``logger`` is instep's, torch's bucket and verify functions are made to accept it too.
"""

from __future__ import annotations

import abc
import functools
import threading
from typing import Any

import torch

from instep._ddp.direct_calls import (
    compute_bucket_assignment_by_size,
    verify_params_across_processes,
)
from instep._ddp.interfaces import TorchDDP
from instep._ddp.wrapper import DistributedDataParallel
from instep._logger import Logger

_lock = threading.Lock()
_active: set[Patch] = set()
_torch_init = TorchDDP.__init__


def _taking_our_logger(theirs: Any, ours: Any) -> tuple[Any, Any]:
    @functools.wraps(theirs)
    def either(*args: Any, **kwargs: Any) -> Any:
        is_ours = any(isinstance(value, Logger) for value in (*args, *kwargs.values()))
        return (ours if is_ours else theirs)(*args, **kwargs)

    return theirs, either


_FUNCTIONS = {
    f"_{ours.__name__}": _taking_our_logger(getattr(torch.distributed, f"_{ours.__name__}"), ours)
    for ours in (compute_bucket_assignment_by_size, verify_params_across_processes)
}


class Patch:
    """What ``patch()`` returns. The patch lasts until every one of these has been undone."""

    def undo(self) -> None:
        """Give new wrappers torch's class again. Those that exist stay as they are."""
        with _lock:
            _active.discard(self)
            if not _active:
                _install(_torch_init, TorchDDP)

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch() -> Patch:
    """Make ``torch.nn.parallel.DistributedDataParallel`` construct instep's wrapper.

    It also covers code that has already imported or subclassed torch's class. Call it on every
    rank. To end it, call the result's ``undo()``, or use the result in a ``with`` statement.
    """
    with _lock:
        handle = Patch()
        _active.add(handle)
        _install(_convert, PatchedDDP)
    return handle


def _install(init: Any, public: type) -> None:
    TorchDDP.__init__ = init
    vars(torch.nn.parallel)["DistributedDataParallel"] = public
    for name, (theirs, either) in _FUNCTIONS.items():
        for home in (torch.distributed, torch._C._distributed_c10d):
            setattr(home, name, theirs if public is TorchDDP else either)


@functools.wraps(_torch_init)
def _convert(self: Any, *args: Any, **kwargs: Any) -> None:
    self.__class__ = _on_instep(self.__class__)
    DistributedDataParallel.__init__(self, *args, **kwargs)


class _LikeTorch(abc.ABCMeta):
    """Lets ``PatchedDDP`` pass for torch's class, also where its name outlives the patch."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is PatchedDDP and not _active:
            return TorchDDP(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    # No __subclasscheck__: ABCMeta asks subclasses, so torch's wrappers would pass for instep's.
    def __instancecheck__(cls, value: Any) -> bool:
        return (
            isinstance(value, TorchDDP) if cls is PatchedDDP else super().__instancecheck__(value)
        )

    def __setattr__(cls, name: str, value: Any) -> None:
        if name == "_active_ddp_module":  # dynamo looks for it on torch's class
            TorchDDP._active_ddp_module = value
        else:
            super().__setattr__(name, value)


class PatchedDDP(DistributedDataParallel, metaclass=_LikeTorch):
    """instep's wrapper, under torch's name."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle names only classes that can be imported where there is no patch."""
        kind = type(self)
        named = DistributedDataParallel if kind is PatchedDDP else vars(kind).get("_origin", kind)
        return _blank, (named,), self.__getstate__()


PatchedDDP.__name__ = TorchDDP.__name__


@functools.cache
def _on_instep(kind: type) -> type:
    """``kind``, with instep's class put between it and torch's."""
    if kind is TorchDDP:
        return PatchedDDP
    if issubclass(kind, DistributedDataParallel):
        return kind
    metaclass = type("_Both", (_LikeTorch, type(kind)), {})
    members = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "_origin": kind}
    mixed: type = metaclass(kind.__name__, (kind, PatchedDDP), members)
    return mixed


def _blank(kind: type) -> object:
    """Pickles name this function."""
    return object.__new__(_on_instep(kind))
