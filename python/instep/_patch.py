"""``instep.patch()``: code that asks for torch's wrapper gets instep's.

Two things change. torch's ``__init__`` turns the object into one of ours, which reaches every
reference to the class, however old, and its subclasses. And the public name is bound to the class
of those objects, for code that tests ``type(model) is DistributedDataParallel``.
"""

from __future__ import annotations

import abc
import functools
import threading
from typing import Any

import torch

from instep._ddp import DistributedDataParallel
from instep._torch_private import TorchDDP

_lock = threading.Lock()
_active: set[Patch] = set()
_torch_init = TorchDDP.__init__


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
        _install(_convert, StandIn)
    return handle


def _install(init: Any, public: type) -> None:
    TorchDDP.__init__ = init
    vars(torch.nn.parallel)["DistributedDataParallel"] = public


@functools.wraps(_torch_init)
def _convert(self: Any, *args: Any, **kwargs: Any) -> None:
    self.__class__ = _on_instep(self.__class__)
    DistributedDataParallel.__init__(self, *args, **kwargs)


class _LikeTorch(abc.ABCMeta):
    """Lets ``StandIn`` pass for torch's class, also where its name outlives the patch."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is StandIn and not _active:
            return TorchDDP(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    # No __subclasscheck__: ABCMeta asks subclasses, so torch's wrappers would pass for instep's.
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, TorchDDP) if cls is StandIn else super().__instancecheck__(value)

    def __setattr__(cls, name: str, value: Any) -> None:
        if name == "_active_ddp_module":  # dynamo looks for it on torch's class
            TorchDDP._active_ddp_module = value
        else:
            super().__setattr__(name, value)


class StandIn(DistributedDataParallel, metaclass=_LikeTorch):
    """instep's wrapper, under torch's name."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle names only classes that can be imported where there is no patch."""
        kind = type(self)
        named = DistributedDataParallel if kind is StandIn else vars(kind).get("_origin", kind)
        return _blank, (named,), self.__getstate__()

    # torch's forward is these two around the module's. Its subclasses often call them, and
    # torch.distributed._composable.replicate calls nothing else.

    _delay_all_reduce_all_params = False

    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> tuple[Any, Any]:
        self._started = self._core.before_call(self, True)
        prepared: tuple[Any, Any] = self._prepare_inputs(inputs, kwargs)
        return prepared

    def _post_forward(self, output: Any) -> Any:
        if (started := self.__dict__.pop("_started", None)) is not None:
            self._core.after_call(self, True, started, output)
        return output


StandIn.__name__ = TorchDDP.__name__


@functools.cache
def _on_instep(kind: type) -> type:
    """``kind``, with instep's class put between it and torch's."""
    if kind is TorchDDP:
        return StandIn
    if issubclass(kind, DistributedDataParallel):
        return kind
    metaclass = type("_Both", (_LikeTorch, type(kind)), {})
    members = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "_origin": kind}
    mixed: type = metaclass(kind.__name__, (kind, StandIn), members)
    return mixed


def _blank(kind: type) -> object:
    """Pickles name this function."""
    return object.__new__(_on_instep(kind))
