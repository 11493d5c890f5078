"""The state of pipes in a distributed autograd context, and the backward that runs in one."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import weakref

from torch import Tensor
from torch._C import _distributed_autograd

from instep import _C
from instep._pipeline import phonies, service
from instep._pipeline.worker_set import WorkerSet, method
from instep._waiting import in_background, is_done_within


@dataclasses.dataclass
class _ContextState:
    anchors: list[Tensor] | None = None
    shared: list[str] = dataclasses.field(default_factory=list)  # the keys of remote values
    # One for each of those, kept because every later backward waits for them too.
    dummy_roots: list[Tensor] = dataclasses.field(default_factory=list)


_states: weakref.WeakKeyDictionary[WorkerSet, dict[int, _ContextState]] = (
    weakref.WeakKeyDictionary()
)
_lock = threading.Lock()


def current() -> int | None:
    with contextlib.suppress(RuntimeError):
        return _distributed_autograd._current_context()._context_id()
    return None


def _is_open(context: int) -> bool:
    with contextlib.suppress(RuntimeError):
        _distributed_autograd._retrieve_context(context)
        return True
    return False


def _state_of(worker_set: WorkerSet, context: int) -> _ContextState:
    with _lock:
        known = _states.setdefault(worker_set, {})
        for closed in [other for other in known if not _is_open(other)]:
            del known[closed]
        return known.setdefault(context, _ContextState())


def anchors_for(worker_set: WorkerSet, context: int | None) -> list[Tensor]:
    if context is None:  # the workers put the gradients in .grad
        return [phonies.signal().requires_grad_()]
    state = _state_of(worker_set, context)
    if state.anchors is None:
        answers = worker_set.ask_all(method(worker_set.key, "anchor", context), "the forward")
        state.anchors = [anchor for anchor in answers.values() if anchor is not None]
    return state.anchors


def note_shared(worker_set: WorkerSet, key: str) -> None:
    """A remote value's phony has gone through RPC, so backward will wait for its gradient."""
    if (context := current()) is not None:
        _state_of(worker_set, context).shared.append(key)


def backward(context: int, root: Tensor, retains: bool) -> None:
    with _lock:
        states = [
            (worker_set, known[context])
            for worker_set, known in _states.items()
            if context in known
        ]
    for worker_set, state in states:
        for key in state.shared[len(state.dummy_roots) :]:
            request = method(key, "dummy_root")
            state.dummy_roots.append(
                worker_set.ask(worker_set.placements[-1].worker, request, "the backward")
            )
    dummy_roots = [dummy_root for _, state in states for dummy_root in state.dummy_roots]
    # torch's wait has no deadline, and cannot be interrupted.
    outcome = in_background(
        lambda: _distributed_autograd.backward(context, [root, *dummy_roots], retains),
        "instep-backward",
    )
    if not is_done_within(outcome, limit := service.patience()):
        raise _C.Error(
            f"the backward has not ended after {limit:g} s, twice RPC's timeout. Distributed "
            "autograd waits for the gradient of every tensor that RPC has carried in the context. "
            "Look for one that the loss does not depend on, such as a parameter fetched for "
            "logging, and fetch it after the backward."
        )
    outcome.result()
