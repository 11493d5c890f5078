"""A step of micro-batches, after which ``.grad`` is that of the mean over them all."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from instep import _C
from instep._compat import backward
from instep._data.cursor import Cut
from instep._data.weighting import CollectiveCount, has_collective
from instep._logger import raise_logged
from instep._loops.balance import Balance
from instep._loops.buffers import Buffers
from instep._loops.ordered_sum import OrderedSum
from instep._loops.session import Session
from instep._state import generators

# As a rank's weight, it adds nothing to a mean, and yet keeps gradients from before the loop.
_NEXT_TO_NOTHING = 1e-30


class MicroBatching:
    """What lasts from step to step."""

    def __init__(self, session: Session) -> None:
        state, cursor = session.state, session.cursor
        self.wrappers = state.wrappers
        self.adapters = [wrapper._adapter for wrapper in state.wrappers]
        self.cursor = cursor
        self.session = session
        self.group = state.ddp.process_group
        self.collectives = CollectiveCount(self.group)
        self.buffers = Buffers(state.wrappers)
        devices = {param.device for param in state.named_params().values()}
        self.balance = Balance(session.rounds, [d for d in devices if d.type != "cpu"])
        self.is_ordered = torch.are_deterministic_algorithms_enabled()
        session.rounds.require_equal(f"deterministic algorithms={self.is_ordered}")
        if any(isinstance(m, nn.SyncBatchNorm) for w in self.wrappers for m in w.modules()):
            cursor.tie()

    def params(self) -> list[torch.Tensor]:
        for wrapper in self.wrappers:
            wrapper._adapter.update(wrapper)
        found = (param for adapter in self.adapters for param in adapter.tracker.params)
        return [param for param in dict.fromkeys(found) if param.requires_grad]

    def refuse(self, message: str) -> NoReturn:
        raise_logged(self.wrappers[0].logger, _C.Error(message), "micro-batches")


class Step:
    """This rank's micro-batches of one global batch, perhaps none. It can be looped over again."""

    def __init__(self, shared: MicroBatching, cut: Cut) -> None:
        self._shared = shared
        self._cut = cut
        self._data: list[Any] = []
        self._loops = 0

    def __len__(self) -> int:
        return len(self._cut.mine)

    def __iter__(self) -> Iterator[Any]:
        shared, steps = self._shared, self._shared.session.steps
        if shared.cursor.cut is not self._cut or not steps.is_open or steps.is_in_micro_batches:
            shared.refuse("loop over a step before you ask for the next one, and once at a time.")
        self._loops += 1
        kind = _OrderedLoop if shared.is_ordered else _Loop
        return kind(shared, self._cut, self._fetch, self._loops).run()

    def _fetch(self, index: int) -> Any:
        if index == len(self._data):
            self._data.append(self._shared.cursor.next_micro_batch())
        return self._data[index]


class _Loop:
    """Each rank accumulates the mean over its own micro-batches, and weights it by their total."""

    def __init__(
        self, shared: MicroBatching, cut: Cut, fetch: Callable[[int], Any], number: int
    ) -> None:
        self._shared = shared
        self._cut = cut
        self._fetch = fetch
        self._number = number
        self._samples = sum(own.stop - own.start for own in cut.mine)
        self._total = 0.0  # of the weights so far
        self._divisor: float | None = None  # by which the accumulated gradients are divided
        self._earlier: dict[torch.Tensor, torch.Tensor] | None = None  # gradients before the loop
        self._had_gradients = False
        self._has_synced = self._has_collective = False
        self._has_common_divisor = self._is_last = False

    def run(self) -> Iterator[Any]:
        shared, cut, session = self._shared, self._cut, self._shared.session
        if cut.is_tied and len(set(cut.counts)) > 1:
            shared.refuse(
                "a collective in each micro-batch needs as many of them on every rank, and this "
                "step has too few samples for that.\nPass drop_last=True to the sampler."
            )
        is_timed = self._can_balance() and shared.balance.is_due()
        self._overlaps = self._can_overlap() and not is_timed
        began = shared.balance.now() if is_timed else 0
        with self._holding():
            before = shared.buffers.copy() if len(cut.mine) > 1 else None
            kept = None
            for index, own in enumerate(cut.mine):
                if index and before is not None:
                    before.put_back()
                data = self._fetch(index)
                self._begin(index, own.stop - own.start)
                session.seeds.for_micro_batch(self._seed + own.number)
                yield data
                self._has_collective |= shared.collectives() != self._count
                self._end(index)
                if before is not None and own.number == 0:
                    kept = shared.buffers.copy()
            if kept is not None:
                kept.put_back()
        seconds = shared.balance.now() - began if is_timed else 0
        self._finish()
        shared.buffers.share()
        session.steps.is_in_micro_batches = False
        if self._has_collective and len(set(cut.counts)) == 1:
            shared.cursor.tie()
        elif is_timed and (counts := shared.balance.update(cut.counts, seconds)):
            shared.cursor.set_counts(counts)
            session.say("run", f"the ranks now take {list(counts)} micro-batches.", "shares")
        session.seeds.for_micro_batch(self._seed - 1)

    def _can_balance(self) -> bool:
        shared, cut = self._shared, self._cut
        is_whole_job = shared.group.size() == torch.distributed.get_world_size() > 1
        has_choice = cut.is_full and sum(cut.counts) > len(cut.counts) and not cut.is_tied
        return is_whole_job and has_choice and self._number == 1

    def _can_overlap(self) -> bool:
        """A rank that runs no backward could not tell in which order the others' wrappers sync."""
        return min(self._cut.counts) > 0 and len(self._shared.wrappers) == 1

    @contextlib.contextmanager
    def _holding(self) -> Iterator[None]:
        shared, session = self._shared, self._shared.session
        self._seed = generators.number_for("micro-batches", session.position.step, self._number)
        syncs = [wrapper.require_backward_grad_sync for wrapper in shared.wrappers]
        session.steps.is_in_micro_batches = True
        backward.add_scaler(self._scale)
        for adapter in shared.adapters:
            adapter.is_in_micro_batch = True
        try:
            yield
        finally:
            backward.remove_scaler(self._scale)
            for wrapper, before in zip(shared.wrappers, syncs, strict=True):
                wrapper._adapter.is_in_micro_batch = False
                wrapper.__dict__["require_backward_grad_sync"] = before

    def _begin(self, index: int, samples: int) -> None:
        self._own_samples, self._is_last = samples, index == len(self._cut.mine) - 1
        self._weight: float | None = None  # until its first backward
        for wrapper in self._shared.wrappers:
            wrapper._adapter.micro_batch_weight = None
            wrapper.__dict__["require_backward_grad_sync"] = self._is_last and self._overlaps
        self._count = self._shared.collectives()

    def _end(self, index: int) -> None:
        pass

    def _weigh(self, roots: Sequence[Any]) -> float:
        """At a backward. The micro-batch's weight, which is its samples unless the script says."""
        shared = self._shared
        self._has_collective |= shared.collectives() != self._count
        if self._has_collective and len(set(self._cut.counts)) > 1:
            shared.refuse(
                "a collective ran inside a micro-batch, and the ranks have unequal numbers of "
                f"them: {list(self._cut.counts)}.\nMove it after the loop over the step, or choose "
                "sizes that give every rank as many."
            )
        if self._weight is None:
            given = (adapter.micro_batch_weight for adapter in shared.adapters)
            users = next((weight for weight in given if weight is not None), None)
            self._is_users = users is not None
            if self._is_users and self._has_collective and has_collective(roots, "gather", "sync"):
                shared.refuse(
                    "set_batch_weight cannot weight a micro-batch whose loss comes through a "
                    "collective. Weight the loss yourself."
                )
            self._weight = self._own_samples if users is None else users
            self._total += self._weight
        return self._weight

    @contextlib.contextmanager
    def _scale(self, roots: Sequence[Any]) -> Iterator[float]:
        weight, shared, cut = self._weigh(roots), self._shared, self._cut
        syncs = self._is_last and self._overlaps
        if self._divisor is None:
            # After a collective, a rank's gradient may hold the other ranks' losses too.
            self._has_common_divisor = self._has_collective and not self._is_users
            self._divisor = (weight or 1) / self._own_samples * self._samples
            if self._has_common_divisor:
                self._divisor = cut.samples / len(cut.counts)
            self._note_earlier(copies=self._is_users and len(cut.mine) > 1)
        if syncs:
            self._settle()
        assert self._divisor is not None
        yield weight / self._divisor
        self._has_synced |= syncs and not shared.adapters[0].has_unsynced_call
        self._count = shared.collectives()

    def _note_earlier(self, copies: bool) -> None:
        earlier = {p: p.grad for p in self._shared.params() if p.grad is not None}
        self._had_gradients = bool(earlier)
        if copies or not earlier:
            self._earlier = {param: gradient.clone() for param, gradient in earlier.items()}

    def _settle(self) -> None:
        """Before the ranks synchronise: the weights' total is now known."""
        if self._divisor is None:
            self._note_earlier(copies=False)
        total, divisor = self._total, self._divisor or 1
        if total and total != divisor:
            if self._earlier is None or self._has_common_divisor:
                total = divisor  # so a micro-batch that ran no backward counts as zero
            else:
                self._rescale(divisor / total, self._earlier)
        self._total, self._divisor = total, total or divisor
        for adapter in self._shared.adapters:
            adapter.reducer.set_weight(total or _NEXT_TO_NOTHING * self._had_gradients)

    @torch.no_grad()
    def _rescale(self, factor: float, earlier: dict[torch.Tensor, torch.Tensor]) -> None:
        for param in self._shared.params():
            if param.grad is not None:
                param.grad.mul_(factor)
                if param in earlier:
                    param.grad.add_(earlier[param], alpha=1 - factor)

    def _finish(self) -> None:
        if not self._has_synced:
            self._settle()
            for adapter in self._shared.adapters:
                adapter.reducer.reduce_now()
        for adapter in self._shared.adapters:
            adapter.has_unsynced_call = False


class _OrderedLoop(_Loop):
    """Each micro-batch's gradient is computed alone, with a scale that is the same on any rank."""

    def run(self) -> Iterator[Any]:
        self._sum = OrderedSum(self._shared.params(), self._shared.session.rounds.peers)
        self._weights: list[float] = []
        return super().run()

    def _can_balance(self) -> bool:
        return False

    def _can_overlap(self) -> bool:
        return False

    @contextlib.contextmanager
    def _scale(self, roots: Sequence[Any]) -> Iterator[float]:
        self._weigh(roots)
        yield self._own_samples / self._cut.samples
        self._count = self._shared.collectives()

    def _senders(self, index: int) -> list[int]:
        return [rank for rank, count in enumerate(self._cut.counts) if count > index]

    def _end(self, index: int) -> None:
        self._weights.append(weight := self._weight or 0)
        if not weight:  # its gradient may be NaN
            for param in self._shared.params():
                param.grad = None
        self._sum.add(self._senders(index), weight / self._own_samples or 1)

    def _finish(self) -> None:
        shared, counts = self._shared, self._cut.counts
        for index in range(len(self._cut.mine), max(counts)):
            self._sum.add(self._senders(index), 1)
        weights, used = zip(
            *shared.session.rounds.gather([self._weights, self._sum.used]), strict=True
        )
        total = math.fsum(weight for theirs in weights for weight in theirs)
        self._sum.finish(list(map(any, zip(*used, strict=True))), self._cut.samples / (total or 1))
        # One rank's alone count, which changes no bit. The wrapper's checks and its sharding run.
        for adapter in shared.adapters:
            adapter.reducer.set_weight(shared.group.rank() == self._senders(0)[0])
            adapter.reducer.reduce_now()
            adapter.has_unsynced_call = False
