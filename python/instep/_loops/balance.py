"""Gives faster ranks more micro-batches."""

from __future__ import annotations

import collections
import math
import statistics
import time
from collections.abc import Sequence

import torch

from instep._data.shares import rebalance
from instep._recovery.rounds import Rounds

_SECONDS_APART = 1.0
_FEWEST_STEPS_APART = 4
_TIMINGS = 3  # that must all ask for a change


class Balance:
    """Times a step now and then. Such a step synchronises only after its last backward."""

    def __init__(self, rounds: Rounds, devices: Sequence[torch.device]) -> None:
        self._rounds = rounds
        self._devices = devices
        self._countdown = _FEWEST_STEPS_APART
        self._timings: collections.deque[list[float]] = collections.deque(maxlen=_TIMINGS)

    def is_due(self) -> bool:
        """Once for each step, alike on all ranks."""
        self._countdown -= 1
        return self._countdown < 0

    def now(self) -> float:
        for device in self._devices:
            self._rounds.peers.await_device(device)
        return time.perf_counter()

    def update(self, counts: Sequence[int], seconds: float) -> tuple[int, ...] | None:
        """Collective. ``seconds`` is this rank's time for its micro-batches. Returns new counts."""
        times = self._rounds.gather(seconds)
        self._countdown = max(_FEWEST_STEPS_APART, math.ceil(_SECONDS_APART / max(times)))
        self._timings.append([own / count for own, count in zip(times, counts, strict=True)])
        if len(self._timings) < _TIMINGS or not all(rebalance(counts, t) for t in self._timings):
            return None
        return rebalance(counts, list(map(statistics.median, zip(*self._timings, strict=True))))
