"""What ties pipes to a distributed autograd context, and the backward that runs in one."""

from __future__ import annotations

import contextlib
import dataclasses
import queue
import threading
import weakref

from torch import Tensor
from torch._C import _distributed_autograd

from instep import _C
from instep._pipeline import links, service
from instep._pipeline.worker_set import Crew, method


@dataclasses.dataclass
class _Ties:
    tokens: list[Tensor] | None = None
    shared: list[str] = dataclasses.field(default_factory=list)  # the keys of held values
    # One for each of those, kept because every later backward waits for them too.
    leashes: list[Tensor] = dataclasses.field(default_factory=list)


_ties: weakref.WeakKeyDictionary[Crew, dict[int, _Ties]] = weakref.WeakKeyDictionary()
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


def _ties_of(crew: Crew, context: int) -> _Ties:
    with _lock:
        known = _ties.setdefault(crew, {})
        for closed in [other for other in known if not _is_open(other)]:
            del known[closed]
        return known.setdefault(context, _Ties())


def tokens_for(crew: Crew, context: int | None) -> list[Tensor]:
    if context is None:  # the workers put the gradients in .grad
        return [links.signal().requires_grad_()]
    ties = _ties_of(crew, context)
    if ties.tokens is None:
        answers = crew.ask_all(method(crew.key, "token", context), "the forward")
        ties.tokens = [token for token in answers.values() if token is not None]
    return ties.tokens


def note_shared(crew: Crew, key: str) -> None:
    """A held value's link has gone through RPC, so backward will wait for its gradient."""
    if (context := current()) is not None:
        _ties_of(crew, context).shared.append(key)


def backward(context: int, root: Tensor, retains: bool) -> None:
    with _lock:
        tied = [(crew, known[context]) for crew, known in _ties.items() if context in known]
    for crew, ties in tied:
        for key in ties.shared[len(ties.leashes) :]:
            request = method(key, "leash")
            ties.leashes.append(crew.ask(crew.places[-1].worker, request, "the backward"))
    leashes = [leash for _, ties in tied for leash in ties.leashes]
    outcome: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def run() -> None:
        try:
            _distributed_autograd.backward(context, [root, *leashes], retains)
        except Exception as error:
            outcome.put(error)
        else:
            outcome.put(None)

    # torch's wait has no deadline, and cannot be interrupted.
    threading.Thread(target=run, name="instep-backward", daemon=True).start()
    try:
        error = outcome.get(timeout=(limit := service.patience()))
    except queue.Empty:
        raise _C.Error(
            f"the backward has not ended after {limit:g} s, twice RPC's timeout. Distributed "
            "autograd waits for the gradient of every tensor that RPC has carried in the context. "
            "Look for one that the loss does not depend on, such as a parameter fetched for "
            "logging, and fetch it after the backward."
        ) from None
    if error is not None:
        raise error
