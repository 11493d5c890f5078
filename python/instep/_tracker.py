"""Keeps the reducer's lists of parameters and buffers equal to the module's."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import nn

from instep import _C


def _is_ignored(name: str, ignored: Collection[str]) -> bool:
    return name in ignored or f".{name}" in ignored  # torch's spelling for the root module's own


def synced_params(module: nn.Module, ignored: Collection[str]) -> list[tuple[str, nn.Parameter]]:
    return [item for item in module.named_parameters() if not _is_ignored(item[0], ignored)]


def synced_buffers(module: nn.Module, ignored: Collection[str]) -> list[tuple[str, torch.Tensor]]:
    return [item for item in module.named_buffers() if not _is_ignored(item[0], ignored)]


class Tracker:
    """Notices tensors being added, removed and replaced. The reducer notices them changing."""

    def __init__(
        self, reducer: _C.Reducer, ignored: Collection[str], delayed: Collection[torch.Tensor]
    ) -> None:
        self.params: list[torch.Tensor] = []
        self.buffers: list[tuple[str, torch.Tensor]] = []
        self._reducer = reducer
        self._ignored = ignored
        self._delayed = {id(param) for param in delayed}
        self._params_print: int | None = None
        self._buffers_print: int | None = None
        self._shares_buffers = False

    def update(self, module: nn.Module, shares_buffers: bool) -> bool:
        """Returns whether the parameters changed."""
        params_print, buffers_print = _C.fingerprint(module)
        changed = params_print != self._params_print and self._list_params(module)
        if changed:
            self._params_print = params_print
        # As in torch, a module that has no buffers keeps any that its forward makes to itself.
        if changed or (
            self.buffers
            and (buffers_print != self._buffers_print or shares_buffers != self._shares_buffers)
        ):
            self._shares_buffers = shares_buffers
            self._list_buffers(module, buffers_print)
        return changed

    def update_buffers(self, module: nn.Module) -> None:
        _, buffers_print = _C.fingerprint(module)
        if buffers_print != self._buffers_print:
            self._list_buffers(module, buffers_print)

    def release(self) -> None:
        """Take the reducer's hooks off the parameters until the next update."""
        if self._reducer.set_params([]):
            self._params_print = None

    def _list_buffers(self, module: nn.Module, buffers_print: int) -> None:
        self.buffers = synced_buffers(module, self._ignored)
        self._buffers_print = buffers_print
        self._reducer.set_buffers(self.buffers if self._shares_buffers else [])

    def _list_params(self, module: nn.Module) -> bool:
        named = synced_params(module, self._ignored)
        is_scripted = any(isinstance(child, torch.jit.ScriptModule) for child in module.modules())
        # torch.func.functional_call puts stand-ins there for one call. Gradients that flow through
        # them to the real parameters must still be averaged.
        has_stand_ins = not all(
            isinstance(param, nn.Parameter) or (is_scripted and param.is_leaf) for _, param in named
        )
        if has_stand_ins and self._params_print is not None:
            return False
        named = [(name, param) for name, param in named if param.is_leaf]
        sparse = {
            id(child.weight)
            for child in module.modules()
            if isinstance(child, nn.Embedding | nn.EmbeddingBag) and child.sparse
        }
        specs = [(name, p, id(p) in sparse, id(p) in self._delayed) for name, p in named]
        if not self._reducer.set_params(specs):
            return False
        self.params = [param for _, param in named]
        return True
