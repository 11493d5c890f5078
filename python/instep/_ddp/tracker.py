"""Decides which of the module's tensors the reducer follows, and keeps it told.

A parameter is followed for as long as it can get a gradient, whatever the module lists: tensor
parallelism takes parameters out of the module, and ``functional_call`` swaps in others for a call.
Every decision rests on what the program does and not on when objects die, so ranks decide alike.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import nn

from instep import _C
from instep._logger import Logger, list_names, printable, record

Named = list[tuple[str, torch.Tensor]]


def _is_ignored(name: str, ignored: Collection[str]) -> bool:
    return name in ignored or f".{name}" in ignored  # torch's spelling for the root module's own


def _without(named: Iterable[tuple[str, torch.Tensor]], ignored: Collection[str]) -> Named:
    """As in torch, a tied tensor is left out only if all of its names are."""
    kept: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in named:
        if not _is_ignored(name, ignored):
            kept.setdefault(id(tensor), (name, tensor))
    return list(kept.values())


def synced_params(module: nn.Module, ignored: Collection[str]) -> Named:
    return _without(module.named_parameters(remove_duplicate=False), ignored)


def synced_buffers(module: nn.Module, ignored: Collection[str]) -> Named:
    return [item for item in module.named_buffers() if not _is_ignored(item[0], ignored)]


def _inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain tensors that hold a subclass's values. Copying the subclass may round them."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return []
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    tensors = (part for part in parts if isinstance(part, torch.Tensor))
    return [plain for part in tensors for plain in _inner_tensors(part) or [part.detach()]]


@dataclasses.dataclass(eq=False)
class _Followed:
    tensor: torch.Tensor
    name: str  # its first, which the ranks compare
    latest_name: str
    expects_sparse: bool
    is_new: bool  # it has been through no step, and may be there for one call only


class ModuleTracker:
    """Notices tensors being added, removed and replaced. The reducer notices them changing."""

    def __init__(
        self, reducer: _C.Reducer, ignored: set[str], delayed: Collection[torch.Tensor]
    ) -> None:
        self.params: list[torch.Tensor] = []
        self.buffers: Named = []
        # Whether `confirm` and `retire` have anything to do.
        self.is_unsettled = False
        self.listings = 0  # changes whenever the parameters may have
        self._reducer = reducer
        self._ignored = ignored  # the wrapper's own set, which gains ignored tensors' new names
        self._delayed = {id(param) for param in delayed}
        self._followed: list[_Followed] = []
        self._names_at_steps: set[str] = set()
        self._frozen_newcomers: list[torch.Tensor] = []
        # Held so that no new tensor can have the address of one that a fingerprint has seen.
        self._listed: Named = []
        self._listed_buffers: Named = []
        self._params_print: int | None = None
        self._buffers_print: int | None = None
        self._shares_buffers = False

    def names(self) -> dict[int, str]:
        """By the ``id`` of each followed parameter."""
        return {id(followed.tensor): followed.latest_name for followed in self._followed}

    def wrapped(self, module: nn.Module) -> Named:
        """The parameters that should be averaged: those followed, and those that the module has."""
        followed = [(known.latest_name, known.tensor) for known in self._followed]
        listed = synced_params(module, self._all_ignored(module))
        return _without([*followed, *listed], ())

    def update(self, module: nn.Module, shares_buffers: bool) -> bool:
        """Returns whether the followed parameters changed."""
        params_print, buffers_print = _C.fingerprint(module)
        is_first = self._params_print is None
        changed = False
        has_thawed = self._frozen_newcomers and any(p.requires_grad for p in self._frozen_newcomers)
        is_stale = params_print != self._params_print or has_thawed
        if is_stale and not self._reducer.is_stepping():
            changed = self._list_params(module) or is_first
            self._params_print = params_print
        # As in torch, a module that has no buffers keeps any that its forward makes to itself.
        if (is_first or changed) or (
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

    def resend(self) -> None:
        """Before values are copied or compared: a subclass may have replaced its inner tensors."""
        if any(hasattr(param, "__tensor_flatten__") for param in self.params):
            self._send()

    def confirm(self, log: Logger) -> None:
        """After an update at the start of a step: the new parameters that are left will stay."""
        added = [f.name for f in self._followed if f.name not in self._names_at_steps]
        self._names_at_steps.update(added)
        if added:
            message = (
                f"{list_names(added)} joined the module after it was wrapped. instep averages the "
                "gradients of such\nparameters, and torch's wrapper does not. If each rank should "
                "keep its own, add tentry names to\nddp.parameters_to_ignore before tentry first "
                "forward. Otherwise give them equal values on all ranks."
            )
            record(log, "warning", message, {"cause": "added", "names": added})

    def retire(self) -> bool:
        """After a step: forget those that were replaced, and that no rank has used in it."""
        used = {id(self.params[index]) for index in self._reducer.used_params()}
        listed = {id(tensor) for _, tensor in self._listed}
        successors = dict(self._listed)
        by_id = {id(followed.tensor): followed for followed in self._followed}
        kept: dict[_Followed, None] = {}
        self.is_unsettled = False
        for followed in self._followed:
            followed.is_new = False
            successor = successors.get(followed.latest_name)
            entry = by_id.get(id(successor))  # the successor's
            # One that was followed under another name has only moved up, as in a shortened list.
            is_replaced = successor is not None and (
                not entry or entry.name == followed.latest_name
            )
            if id(followed.tensor) in listed or not is_replaced:
                kept[followed] = None
            elif id(followed.tensor) in used:
                kept[followed], self.is_unsettled = None, True
            elif entry is not None:
                kept[entry] = None  # in its place, where the plan expects such a gradient
        return self._follow(list(kept))

    def release(self) -> None:
        """Take the reducer's hooks off the parameters until the next update."""
        if self._reducer.set_params([]):
            self._params_print = None
            self.params = []

    def _names_to_ignore(self, module: nn.Module, before: Named, now: Named) -> set[str]:
        """A tensor that was ignored stays so under any name."""
        ignored = {id(tensor) for _, tensor in before}
        ignored -= {id(tensor) for _, tensor in _without(before, self._ignored)}
        ignored -= {id(followed.tensor) for followed in self._followed}
        self._ignored.update(name for name, tensor in now if id(tensor) in ignored)
        return self._all_ignored(module)

    def _all_ignored(self, module: nn.Module) -> set[str]:
        return self._ignored | set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))

    def _list_buffers(self, module: nn.Module, buffers_print: int) -> None:
        before, self._listed_buffers = self._listed_buffers, list(module.named_buffers())
        ignored = self._names_to_ignore(module, before, self._listed_buffers)
        self.buffers = _without(self._listed_buffers, ignored)
        self._buffers_print = buffers_print
        shared = self.buffers if self._shares_buffers else []
        self._reducer.set_buffers([(printable(name), b, _inner_tensors(b)) for name, b in shared])

    def _list_params(self, module: nn.Module) -> bool:
        is_first = not self._listed and not self._followed
        before, self._listed = self._listed, list(module.named_parameters(remove_duplicate=False))
        ignored = self._names_to_ignore(module, before, self._listed)
        names = {id(tensor): name for name, tensor in reversed(self._listed)}
        followed = [f for f in self._followed if id(f.tensor) in names or not f.is_new]
        for known in followed:
            known.latest_name = names.get(id(known.tensor), known.latest_name)
        # functional_call and mixed precision put plain tensors there for the length of a call.
        takes_any = is_first or any(isinstance(m, torch.jit.ScriptModule) for m in module.modules())
        ids = {id(known.tensor) for known in followed}
        newcomers = [
            (name, tensor)
            for name, tensor in _without(self._listed, ignored)
            if id(tensor) not in ids
            and (isinstance(tensor, nn.Parameter) or takes_any)
            and tensor.is_leaf
        ]
        if is_first:
            self._names_at_steps = {name for name, _ in self._listed}
        else:
            self.is_unsettled = True
        return self._follow(self._admit(followed, newcomers, _sparse_weights(module), is_first))

    def _admit(
        self, followed: list[_Followed], newcomers: Named, sparse: Collection[int], is_first: bool
    ) -> list[_Followed]:
        listed = {id(tensor) for _, tensor in self._listed}
        vacant = {
            known.latest_name: place
            for place, known in enumerate(followed)
            if id(known.tensor) not in listed and not known.tensor.requires_grad
        }
        self._frozen_newcomers = []
        for name, tensor in newcomers:
            if (place := vacant.get(name)) is not None:  # a frozen parameter needs no following
                followed[place] = dataclasses.replace(followed[place], tensor=tensor)
            elif is_first or tensor.requires_grad:
                followed.append(_Followed(tensor, name, name, id(tensor) in sparse, not is_first))
            else:  # such as a teacher, which only some ranks may have
                self._frozen_newcomers.append(tensor)
        return followed

    def _follow(self, followed: Sequence[_Followed]) -> bool:
        """Returns whether that is a change."""
        self._followed = list(followed)
        self.listings += 1
        if list(map(id, self.params)) == [id(known.tensor) for known in followed]:
            return False
        self.params = [known.tensor for known in followed]
        self._send()
        return True

    def _send(self) -> None:
        self._reducer.set_params(
            [
                (
                    printable(f.name),
                    f.tensor,
                    _inner_tensors(f.tensor),
                    f.expects_sparse,
                    id(f.tensor) in self._delayed,
                )
                for f in self._followed
            ]
        )


def _sparse_weights(module: nn.Module) -> set[int]:
    tables = (m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return {id(table._parameters.get("weight")) for table in tables if table.sparse}
