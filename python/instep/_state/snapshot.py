"""The whole state between two steps, kept so cheaply that every step can afford it."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence

import torch

from instep import _C
from instep._state.checksums import Checksums
from instep._state.marks import ChangedError, TooLargeError
from instep._state.packing import Packed, digest
from instep._state.state import TrainingState


def _digests_of(packed: Packed) -> dict[str, str]:
    return {key: digest(tensor) for key, tensor in packed.items()}


class Snapshot:
    """It holds until an optimizer steps, or a large tensor shows a write.

    ``pending`` are the parameters whose gradients a later update may use. A thorough one reads all
    of the state. It misses no write, and allows objects too large to copy. Any other raises
    ``TooLargeError`` for those.
    """

    def __init__(
        self, state: TrainingState, pending: Sequence[torch.Tensor], is_thorough: bool = False
    ) -> None:
        self._state = state
        self._pending = pending
        self._marks = {}
        for name, part in state.marked.items():
            try:
                self._marks[name] = part.mark()
            except TooLargeError:
                if not is_thorough:
                    raise
        grads = [param.grad for param in pending]
        self._grads = [(p, weakref.ref(p.grad)) for p in pending if p.grad is not None]
        self._grads_stamp = _C.stamp(grads)
        self._has_lost_grads = False
        self.digests: dict[str, str] | None = None
        if is_thorough:
            self.digests = _digests_of(self._pack())

    def checksums(self, known: Checksums) -> dict[str, int]:
        """By part, of all in it that could come to differ between the ranks."""
        return {
            name: mark.digest ^ known.of(name, mark.unread) if mark.unread else mark.digest
            for name, mark in self._marks.items()
        }

    @property
    def has_gradients(self) -> bool:
        return bool(self._grads)

    def before_backward(self) -> None:
        """Gradients that the script has dropped by now were not pending after all."""
        if self._grads and not self._has_lost_grads:
            is_any_kept = any(p.grad is not None and p.grad is was() for p, was in self._grads)
            self._has_lost_grads = is_any_kept or all(p.grad is not None for p, _ in self._grads)
            if not self._has_lost_grads:
                self._grads, self._pending = [], ()

    def _pack(self, left_out: Collection[str] = ()) -> Packed:
        states = {name: mark.state() for name, mark in self._marks.items() if name not in left_out}
        return self._state.pack(states | dict.fromkeys(left_out), self._pending)

    def pack(self, left_out: Collection[str] = ()) -> Packed:
        """Its large tensors are the live ones, so ``check`` again once they are copied."""
        self.check()
        packed = self._pack(left_out)
        if self.digests is not None:
            now = _digests_of(packed)
            for key, was in self.digests.items():
                is_dropped = key.startswith("gradients") and not self._grads
                if now.get(key) != was and not is_dropped and not self._is_copied(key):
                    raise ChangedError(f"the {self._state.describe(key)}")
        return packed

    def _is_copied(self, key: str) -> bool:
        """Equal values can give unequal pickles, and a mark's own needs no check."""
        return key.endswith("#pickle") and key.removesuffix("#pickle") in self._marks

    def holds(self) -> bool:
        try:
            self.check()
        except ChangedError:
            return False
        return True

    def check(self) -> None:
        """Raises ``ChangedError`` if the state is no longer to be had."""
        for name, mark in self._marks.items():
            mark.check(f"the {self._state.describe(name)}")
        grads = [param.grad for param in self._pending]
        if self._has_lost_grads or (self._grads and _C.stamp(grads) != self._grads_stamp):
            raise ChangedError("the accumulated gradients")
        if not self._grads:
            self._pending = ()
