"""Finds out whether an optimizer's steps take the replicas apart, without a collective.

A loop that averages gradients or weights by hand looks, to one rank, like one that averages
nothing. So each rank samples its weights before the optimizer's next steps, and compares them with
another rank's through the store. The loop is sound if the samples met again even once.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from instep._comm.store_comparison import StoreComparison
from instep._ddp.tracker import Named
from instep._tensors import is_plain, sample
from instep._waiting import poll

FEW_STEPS = 3  # enough to tell that nothing averages the gradients
STEPS = 20  # and, probably, that nothing averages the weights
_MOST_PARAMS = 32
_MOST_ELEMENTS = 16  # of one parameter
_CLOSE = 1e-3  # a distance between ranks, as a share of how far training has moved the weights
# The ranks are not in step, and some may never get here.
_WAIT_SECONDS = 5

Samples = dict[str, dict[str, list[float]]]  # by parameter, and then by the optimizer's step


def stay_apart(mine: Samples, theirs: Samples) -> list[str]:
    """The parameters whose samples moved, and were never close after that."""
    names = []
    for name in filter(theirs.__contains__, mine):
        steps = [step for step in mine[name] if step in theirs[name]]
        if len(steps) <= len(mine[name]) // 2:
            continue
        own, other = (
            torch.tensor([s[name][k] for k in steps], device="cpu") for s in (mine, theirs)
        )
        moved = (own - own[0]).norm(dim=1).cummax(0).values
        is_apart = (own - other).norm(dim=1) > _CLOSE * moved
        if moved[-1] > 0 and is_apart[moved > 0].all():
            names.append(name)
    return names


class DivergenceProbe:
    """Follows ``params`` through the optimizer's next steps, of which it has made ``steps``."""

    def __init__(self, optimizer: torch.optim.Optimizer, params: Named, steps: int) -> None:
        self.optimizer = weakref.ref(optimizer)
        self._params = [item for item in params if _can_sample(item[1])][:_MOST_PARAMS]
        self._first_step = steps
        self._samples: dict[int, list[torch.Tensor]] = {}
        self._reported = 0  # samples
        self._apart: list[str] | None = None  # in those, once that is known
        self._wait_seconds: float = _WAIT_SECONDS
        self._hook = optimizer.register_step_pre_hook(self._sample)

    def close(self) -> None:
        self._hook.remove()

    @property
    def steps(self) -> int:
        """How many it has sampled."""
        return len(self._samples)

    def _sample(self, *_: Any) -> None:
        if self.steps < STEPS and not torch.compiler.is_compiling():
            taken = [sample(param, _MOST_ELEMENTS) for _, param in self._params]
            self._samples[self._first_step + self.steps] = taken

    def compare(self, store: c10d.Store, size: int) -> list[str] | None:
        """The parameters that stay apart on any rank, or None if that is not known yet."""
        comparison = StoreComparison(store, f"divergence/{self.steps}", size)
        try:
            if self._reported != self.steps:
                self._reported, self._apart = self.steps, None
                comparison.report(self._listed_samples(), stay_apart)
                if not poll(comparison.is_decided, self._wait_seconds):
                    self._wait_seconds = 0
                    if self.steps < STEPS:  # only the last comparison is looked at again
                        comparison.leave()
                        return None
            if self._apart is None and comparison.is_decided():
                self._apart = comparison.differences()
                comparison.leave()
        except RuntimeError:  # the store may have ended with its rank
            return self._apart or []
        return self._apart

    def _listed_samples(self) -> Samples:
        return {
            name: {str(step): taken[place].tolist() for step, taken in self._samples.items()}
            for place, (name, _) in enumerate(self._params)
        }


def _can_sample(param: torch.Tensor) -> bool:
    return is_plain(param.detach()) and param.is_floating_point() and not param.is_meta
