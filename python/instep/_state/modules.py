"""A module's state, of which the wrapper keeps some buffers the same on all ranks."""

from __future__ import annotations

import collections
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from instep import _C
from instep._ddp.wrapper import DistributedDataParallel
from instep._logger import list_names
from instep._state.marks import MOST_COPIED_ELEMENTS, ChangedError, Copy, Stamp
from instep._state.parts import Mark, Part
from instep._state.settings import Slots
from instep._tensors import bytes_of, is_dense, local, to_bytes


def plain_name(name: str) -> str:
    """As it is without torch.compile."""
    return name.replace("_orig_mod.", "")


class ModulePart(Part):
    """``wrapper`` is the one that averages it, which is ``item`` itself or lies around it."""

    places_tensors = True

    def __init__(self, item: nn.Module, wrapper: DistributedDataParallel | None) -> None:
        super().__init__(item)
        self.wrapper = wrapper
        self._prefix = "module." if item is wrapper else ""
        self._print: object = None

    def named_params(self) -> dict[str, torch.Tensor]:
        """With the shards that tensor parallelism hides from the module."""
        found: dict[str, torch.Tensor] = dict(self.item.named_parameters())
        if self.wrapper is not None:
            for name, param in self.wrapper._adapter.tracker.wrapped(self.wrapper.module):
                found.setdefault(self._prefix + name, param)
        return found

    def synced_buffers(self) -> dict[str, torch.Tensor]:
        """Those of which the next forward takes rank 0's values."""
        wrapper = self.wrapper
        if wrapper is None or not wrapper.forward_sync_buffers or wrapper._adapter.buffers.hook:
            return {}
        own, buffers = wrapper._adapter.reducer.local_buffers(), wrapper._adapter.tracker.buffers
        return {self._prefix + name: buffer for name, buffer in buffers if name not in own}

    def _hidden_params(self) -> dict[str, torch.Tensor]:
        listed = dict(self.item.named_parameters(remove_duplicate=False))
        return {name: param for name, param in self.named_params().items() if name not in listed}

    def state(self) -> Any:
        state = self.item.state_dict()
        state.update({name: param.detach() for name, param in self._hidden_params().items()})
        return state

    def settings(self) -> Slots:
        return {}

    def settings_in(self, state: Any) -> Slots:
        return {}

    def _buffer_slots(self) -> Iterator[tuple[str, nn.Module, str]]:
        for path, module in self.item.named_modules(remove_duplicate=False):
            for name in module._buffers:
                if name not in module._non_persistent_buffers_set:
                    yield f"{path}.{name}".lstrip("."), module, name

    def fit(self, saved: Any) -> Any:
        """A module that refuses a state has taken part of it, so this looks first."""
        own = self.state()
        buffers = {key for key, _, _ in self._buffer_slots()}
        names = {plain_name(name): name for name in [*own, *buffers]}
        state: Any = collections.OrderedDict(
            (names.get(plain_name(name), name), value) for name, value in saved.items()
        )
        state._metadata = getattr(saved if list(state) == list(saved) else own, "_metadata", None)
        if missing := [name for name in own if name not in state]:
            raise ValueError(f"it lacks the model's {list_names(missing)}.")
        if extra := [name for name in state if name not in own and name not in buffers]:
            raise ValueError(f"it has {list_names(extra)}, which the model lacks.")
        for name, value in own.items():
            is_fixed = is_dense(value) and name not in buffers
            if is_fixed and local(value).shape != state[name].shape:
                shapes = list(state[name].shape), list(local(value).shape)
                raise ValueError(f"{name} is {shapes[0]} there, and {shapes[1]} in the model.")
        return state

    def load(self, state: Any) -> None:
        device = next((param.device for param in self.item.parameters()), None)
        for key, module, name in self._buffer_slots():  # those that size themselves
            own = module._buffers[name]
            if key in state and (own is None or local(own).shape != state[key].shape):
                setattr(module, name, state[key].to(device if own is None else own.device))
        for name, param in self._hidden_params().items():
            local(param).detach().copy_(state.pop(name))
        for name, own in self.item.state_dict().items():
            if is_dense(own) and local(own) is not own:
                local(own).copy_(state[name])
                state[name] = own
        self.item.load_state_dict(state)
        if self.wrapper is not None:
            self.wrapper.require_forward_param_sync = True

    def mark(self) -> Mark:
        if (found := _C.fingerprint(self.item)) != self._print:
            self._print = found
            self.params = list(self.named_params().values())
            wrapper = self.wrapper
            named = [] if wrapper is None else wrapper._adapter.tracker.wrapped(wrapper.module)
            averaged = {id(param) for _, param in named}
            self._unaveraged = [param for param in self.params if id(param) not in averaged]
            self.buffers = list(self._buffer_slots())
            self.with_extra_state = {
                f"{path}._extra_state".lstrip("."): module
                for path, module in self.item.named_modules()
                if type(module).get_extra_state is not nn.Module.get_extra_state
            }
        return _ModuleMark(self)

    def own_params(self) -> list[torch.Tensor]:
        """After ``mark``: those that nothing keeps equal on all ranks."""
        if self.wrapper is None or not self.wrapper._adapter.keeps_replicas_equal:
            return list(self.params)
        return [param for param in self._unaveraged if param.requires_grad]


class _ModuleMark(Mark):
    def __init__(self, part: ModulePart) -> None:
        self._part = part
        self._copies: dict[str, torch.Tensor | None] = {}
        self._roots: _RootsBuffers | None = None
        self._extra: Copy | None = None
        large = self._params = part.params
        self.unread = unread = part.own_params()
        if part.buffers:
            synced, large = part.synced_buffers(), list(large)
            for key, module, name in part.buffers:
                buffer = module._buffers.get(name)
                if buffer is None:
                    self._copies[key] = None
                    continue
                if is_large := buffer.numel() > MOST_COPIED_ELEMENTS:
                    large.append(buffer)
                else:
                    self._copies[key] = buffer.detach().clone()
                if key not in synced and (is_large or not buffer.is_cpu):
                    unread.append(buffer)
                elif key not in synced and is_dense(buffer):
                    self.digest = zlib.crc32(to_bytes(bytes_of(local(buffer))), self.digest)
            if synced and part.wrapper is not None and part.wrapper.process_group.rank() != 0:
                self._roots = _RootsBuffers(part.wrapper, synced)
        if part.with_extra_state:
            self._extra = Copy({k: m.get_extra_state() for k, m in part.with_extra_state.items()})
            self.digest ^= self._extra.digest
            unread += self._extra.unread
        self._stamp = Stamp(large, part.params[:1] + part.params[-1:])

    def check(self, what: str) -> None:
        self._stamp.check(what)
        if list(map(id, self._part.named_params().values())) != list(map(id, self._params)):
            raise ChangedError(what)
        if self._roots is not None and self._roots.unknown:
            raise ChangedError(self._roots.unknown)
        if self._extra is not None:
            self._extra.check(what)

    def state(self) -> Any:
        state = self._part.state()
        for key, copy in self._copies.items():
            if copy is None:
                state.pop(key, None)
            else:
                state[key] = copy
        state.update({} if self._extra is None else self._extra.state())
        if self._roots is not None:
            self._roots.put_into(state)
        return state


class _RootsBuffers:
    """Rank 0's buffers, which came with the last step's gradients, unless it has taken them."""

    def __init__(self, wrapper: DistributedDataParallel, synced: dict[str, torch.Tensor]) -> None:
        self._flats = wrapper._adapter.reducer.pending_buffers()
        self._synced = synced
        self.unknown = ""  # after put_into, what it could not put

    def put_into(self, state: dict[str, Any]) -> None:
        for own, roots in self._flats:
            at = 0
            for key, buffer in self._synced.items():
                if buffer.device != own.device or not is_dense(buffer):
                    continue
                mine, theirs = own[at : at + buffer.nbytes], roots[at : at + buffer.nbytes]
                at += buffer.nbytes
                if key not in state or torch.equal(mine, theirs):
                    continue
                if buffer.is_contiguous() and torch.equal(bytes_of(state[key]), mine):
                    state[key] = theirs.clone().view(buffer.dtype).view(buffer.shape)
                else:
                    self.unknown = f"the buffer {key}"
            if at != len(own):
                self.unknown = "the buffers"
