"""A user's hook that takes the place of the reducer's broadcast of buffers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch


@dataclasses.dataclass
class BufferHook:
    state: object
    function: Callable[[Any, dict[str, torch.Tensor]], Any]
    runs_before_forward: bool
    _futures: list[Any] = dataclasses.field(default_factory=list)

    def run(self, buffers: list[tuple[str, torch.Tensor]]) -> None:
        tensors = tuple(tensor for _, tensor in buffers)
        # Graphs that saved a buffer must stay valid.
        with torch.no_grad(), torch.autograd._unsafe_preserve_version_counter(tensors):  # type: ignore[attr-defined]
            self._futures += self.function(self.state, dict(buffers)) or ()

    def wait(self) -> None:
        while self._futures:
            self._futures.pop().wait()
