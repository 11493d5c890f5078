"""Every micro-batch starts from the step's buffers, and the first one's are kept."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from instep import _C
from instep._ddp.wrapper import DistributedDataParallel
from instep._state.marks import MOST_COPIED_ELEMENTS

_Slot = tuple[nn.Module, str]


class Buffers:
    """Those that the wrappers broadcast."""

    def __init__(self, wrappers: Sequence[DistributedDataParallel]) -> None:
        self._wrappers = wrappers
        self._slots: dict[tuple[int, str], _Slot] = {}
        self._large: dict[_Slot, tuple[int, torch.Tensor]] = {}  # a stamp, and a copy from then

    def _synced(self) -> list[DistributedDataParallel]:
        return [w for w in self._wrappers if w.forward_sync_buffers and w._adapter.tracker.buffers]

    def share(self) -> None:
        """Collective. Every rank takes rank 0's."""
        for wrapper in self._synced():
            adapter = wrapper._adapter
            adapter.tracker.update_buffers(wrapper.module)
            adapter.buffers.share()
            adapter.buffers.wait()

    def copy(self) -> Copies:
        copies = Copies()
        for wrapper in self._synced():
            for name, _ in wrapper._adapter.tracker.buffers:
                if (slot := self._slots.get((id(wrapper), name))) is None:
                    path, _, own = name.rpartition(".")
                    slot = self._slots[id(wrapper), name] = wrapper.module.get_submodule(path), own
                if (buffer := slot[0]._buffers.get(slot[1])) is None:
                    continue
                if buffer.numel() <= MOST_COPIED_ELEMENTS:
                    copies.entries.append((slot, buffer, buffer.detach().clone(), None))
                    continue
                # Such as a mask, which is copied once and never put back.
                if (stamp := _C.stamp(buffer)) != self._large.get(slot, (None,))[0]:
                    self._large[slot] = stamp, buffer.detach().clone()
                copies.entries.append((slot, buffer, self._large[slot][1], stamp))
        return copies


class Copies:
    def __init__(self) -> None:
        self.entries: list[tuple[_Slot, torch.Tensor, torch.Tensor, int | None]] = []

    def put_back(self) -> None:
        targets, sources = [], []
        for (module, name), buffer, copy, stamp in self.entries:
            module._buffers[name] = buffer  # a forward may have replaced it
            if buffer.shape != copy.shape:
                buffer.data = copy.clone()
            elif stamp is None or stamp != _C.stamp(buffer):
                targets.append(buffer.detach())
                sources.append(copy)
        if targets:
            torch._foreach_copy_(targets, sources)
