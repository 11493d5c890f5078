"""Follows one pass through the body of the training loop."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator

import torch

from instep import _C
from instep._comm import groups
from instep._comm.peers import Peers
from instep._data.weighting import Share, Weighting, WeightingWithoutRun
from instep._ddp.adapter import ReducerAdapter
from instep._recovery.rescue import Rescuer
from instep._state.state import TrainingState


class StepTracker:
    """The wrappers and the optimizers report to it."""

    def __init__(self, state: TrainingState, peers: Peers, rescuer: Rescuer | None) -> None:
        self._state = state
        self._peers = peers
        self._rescuer = rescuer
        self._adapters: list[ReducerAdapter] = [wrapper._adapter for wrapper in state.wrappers]
        self._optimizers = {id(part.item): part for part in state.optimizers.values()}
        self.is_open = False
        self.has_trained = False  # in the open pass
        self.on_backward: Callable[[], None] | None = None
        self.is_in_micro_batches = False  # or has left their loop early
        self._weighting = Weighting(self._adapters, state.ddp.process_group)
        self._updates = 0
        self._unused: set[int] = set()  # optimizers that have not stepped since the last backward
        # Whether the script lets gradients outlast an update. None until it has shown that.
        self._keeps_gradients: bool | None = None
        self._sampled_gradient: tuple[torch.Tensor, weakref.ref[torch.Tensor], int] | None = None
        self._collectives = 0
        trained = {id(p) for part in self._optimizers.values() for p in part.params()}
        self._others = [p for p in state.named_params().values() if id(p) not in trained]

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            WeightingWithoutRun.suspend()
            stack.callback(self._weighting.set, None)
            for adapter in self._adapters:
                adapter.set_supervisor(self)
                stack.callback(adapter.set_supervisor, None)
            for part in self._optimizers.values():
                stack.callback(part.item.register_step_pre_hook(self._before_update).remove)
            yield

    def note_loaded(self, params: list[torch.Tensor]) -> None:
        self._unused = set(self._optimizers if params else ())

    def pending(self) -> list[torch.Tensor]:
        """The parameters whose gradients a later update may use."""
        if self._state.sharded and not self._unused:
            return []
        found = [p for p in self._others if p.grad is not None]
        for key in self._unused if self._keeps_gradients is False else self._optimizers:
            found += self._optimizers[key].params()
        return found

    @property
    def can_save(self) -> bool:
        """A sharded gradient cannot be saved."""
        return not (
            self._state.sharded
            and self._unused & {id(p.item) for p in self._state.sharded.values()}
        )

    def open(self, share: Share | None) -> None:
        self.is_open, self.has_trained, self._updates = True, False, 0
        self._weighting.set(share)
        for adapter in self._adapters:
            adapter.has_unsynced_call = False

    def has_run(self) -> bool:
        """Whether the open pass has used its batch."""
        return self.has_trained or any(adapter.has_unsynced_call for adapter in self._adapters)

    def close(self) -> None:
        """Collective. The loop has come round."""
        self._require_whole_loop()
        for adapter in self._adapters:
            if adapter.has_unsynced_call and not self._updates:
                # The next batch may be shared otherwise, and a lost rank's part would be gone.
                adapter.reducer.reduce_now()
        for wrapper in self._state.wrappers:  # a resumed run could not know otherwise
            wrapper.__dict__["require_forward_param_sync"] = True
        self.is_open = False
        self._weighting.set(None)

    def _require_whole_loop(self) -> None:
        if self.is_in_micro_batches:
            raise _C.Error(
                "the loop over the step's micro-batches has not run to its end, so the gradients "
                "are not yet averaged.\nUpdate after that loop, and leave it only by its end. To "
                "drop a micro-batch, use `continue`."
            )

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._require_whole_loop()
        if self._rescuer is not None:
            self._rescuer.forget()
            self._rescuer.require_unaborted()
        self._updates += 1
        self._unused.discard(id(optimizer))
        if self._keeps_gradients is None:
            # The first parameter's gradient comes last, so the next backward begins without it.
            for param in self._optimizers[id(optimizer)].params():
                if param.grad is not None:
                    self._sampled_gradient = param, weakref.ref(param.grad), param.grad._version
                    break

    def before_step(self, adapter: ReducerAdapter) -> None:
        if self.on_backward is not None:
            self.on_backward()
        if self._sampled_gradient is not None:
            (param, was, version), self._sampled_gradient = self._sampled_gradient, None
            grad = param.grad
            self._keeps_gradients = grad is not None and grad is was() and grad._version == version
        if self._rescuer is not None:
            self._rescuer.before_backward()
        if not self.is_open:
            return
        self.has_trained = True
        self._weighting.before_step(adapter)

    def after_step(self, adapter: ReducerAdapter) -> None:
        self._unused.update(self._optimizers)
        if (rescuer := self._rescuer) is None:
            return
        if rescuer.devices:
            # An aborted kernel releases its neighbours with garbage, so a mean counts only once
            # every rank has said that its own device has it.
            rescuer.await_devices(self._peers)
            self._peers.exchange(b"averaged")
            self._collectives = _count_collectives()
        if not self._optimizers:  # no hook tells of the update
            rescuer.forget()

    def has_unconfirmed_collectives(self) -> bool:
        """Whether the script has left any of its own on a device. It waits for them."""
        if self._rescuer is None or not self._rescuer.devices:
            return False
        before, self._collectives = self._collectives, _count_collectives()
        if before != self._collectives:
            self._rescuer.await_devices(self._peers)
        return before != self._collectives


def _count_collectives() -> int:
    backends = (b for group in groups.all_groups() for b in groups.counting_backends(group))
    return sum(backend._get_sequence_number_for_group() for backend in backends)
