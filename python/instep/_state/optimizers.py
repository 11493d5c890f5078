"""An optimizer's state, which follows its parameters by name."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from instep._sharded.optimizer import OSS, coordinator_of
from instep._sharded.optimizer_traits import settings_of
from instep._state.marks import Copy, Stamp
from instep._state.parts import Mark, Part
from instep._state.settings import Slots, slots_of
from instep._tensors import is_dense, local

_LISTS = ("params", "param_names")
# The keys that the saved state has besides torch's.
_NAMES, _FIRST_GROUPS = "instep.names", "instep.first_groups"


def without_own_keys(state: Mapping[str, Any]) -> dict[str, Any]:
    """As the optimizer's ``state_dict()`` gives it."""
    return {key: value for key, value in state.items() if key not in (_NAMES, _FIRST_GROUPS)}


class OptimizerPart(Part):
    """``named_params()`` gives every parameter of the run, by a name that no start changes."""

    places_tensors = True

    def __init__(
        self, item: torch.optim.Optimizer, named_params: Callable[[], dict[str, torch.Tensor]]
    ) -> None:
        super().__init__(item)
        self.is_schedule = True
        self.is_sharded = isinstance(item, OSS)
        self.kind = type(item.optim if isinstance(item, OSS) else item).__name__
        self._named_params = named_params
        self.own_params: list[torch.Tensor] = []  # that no module's mark covers
        self._first_groups = len(item.param_groups)  # the others were added in training

    def params(self) -> list[torch.Tensor]:
        return [param for group in self.item.param_groups for param in group["params"]]

    def _names(self) -> list[list[str]]:
        names = {id(param): name for name, param in self._named_params().items()}
        return [[names.get(id(p), "") for p in group["params"]] for group in self.item.param_groups]

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        """Collective, for a sharded one. Meanwhile rank 0 has the whole ``state()``."""
        self.item.consolidate_state_dict(0)
        try:
            yield
        finally:
            coordinator_of(self.item).consolidated = None

    def state(self) -> Any:
        return {**self.item.state_dict(), _NAMES: self._names(), _FIRST_GROUPS: self._first_groups}

    def settings(self) -> Slots:
        return self.settings_in({"param_groups": self.item.param_groups, _NAMES: self._names()})

    def settings_in(self, state: Any) -> Slots:
        slots: Slots = {}
        for group, names in zip(state["param_groups"], state[_NAMES], strict=True):
            place = f" in the group of {min(names, default='nothing')}"
            slots |= {k + place: slot for k, slot in slots_of(group).items() if k not in _LISTS}
        return slots

    def fit(self, saved: Any) -> Any:
        """The script's groups and then those added in training, each with its saved options."""
        saved = dict(saved)
        groups, own = saved["param_groups"], self._names()
        names = saved.setdefault(_NAMES, own)  # format 1 goes by position
        if [len(group["params"]) for group in groups] != list(map(len, names)):
            raise ValueError(f"the {self.kind} has other groups of parameters there.")
        held = {name for group in own for name in group}
        added = names[saved.setdefault(_FIRST_GROUPS, len(names)) :]
        wanted = own + [group for group in added if held.isdisjoint(group)]
        params = self._named_params()
        if lacking := [name for group in wanted for name in group if name not in params]:
            raise ValueError(
                f"its {self.kind} trains {lacking[0]}, which is in no module that Run was given."
            )
        if wanted == names:
            return saved
        places = {
            name: (group, number)
            for group, its_names in zip(groups, names, strict=True)
            for name, number in zip(its_names, group["params"], strict=True)
        }
        fitted, states, count = [], {}, 0
        for index, group in enumerate(wanted):
            known = [places[name][0] for name in group if name in places]
            options = settings_of(known[0] if known else self.item.param_groups[index])
            fitted.append({**options, "params": list(range(count, count + len(group)))})
            for number, name in enumerate(group, count):
                if name in places and places[name][1] in saved["state"]:
                    states[number] = saved["state"][places[name][1]]
            count += len(group)
        return {**saved, "state": states, "param_groups": fitted, _NAMES: wanted}

    def load(self, state: Any) -> None:
        params, names = self._named_params(), state.pop(_NAMES)
        del state[_FIRST_GROUPS]
        for group in names[len(self.item.param_groups) :]:
            self.item.add_param_group({"params": [params[name] for name in group]})
        numbers = [number for group in state["param_groups"] for number in group["params"]]
        for number, param in zip(numbers, self.params(), strict=True):
            if local(param) is not param:
                _distribute_like(param, state["state"].get(number, {}))
        self.item.load_state_dict(state)

    @contextlib.contextmanager
    def ignoring_known_groups(self) -> Iterator[None]:
        """While a resumed script runs again the code that added a group."""
        add = self.item.add_param_group

        def add_if_new(group: dict[str, Any]) -> None:
            listed = group["params"]
            listed = [listed] if isinstance(listed, torch.Tensor) else list(listed)
            held = set(map(id, self.params()))
            if not all(id(p[1] if isinstance(p, tuple) else p) in held for p in listed):
                add({**group, "params": listed})

        self.item.add_param_group = add_if_new
        try:
            yield
        finally:
            del self.item.add_param_group

    def mark(self) -> Mark:
        return _OptimizerMark(self)


def _distribute_like(param: torch.Tensor, state: dict[str, Any]) -> None:
    for key, value in state.items():
        if is_dense(value) and value.shape == local(param).shape:
            state[key] = torch.zeros_like(param)
            local(state[key]).copy_(value)


class _OptimizerMark(Mark):
    def __init__(self, part: OptimizerPart) -> None:
        self._part = part
        groups = part.item.param_groups
        self._groups = list(map(dict.copy, groups))
        self._stamp = Stamp((part.item.state, part.own_params))
        self.unread = part.own_params
        is_plain = not isinstance(groups[0].get("lr"), torch.Tensor)
        rates = tuple([group.get("lr") or 0 for group in groups]) if is_plain else ()
        # A scheduler writes into a rate that is a tensor.
        self._rates = None if rates else Copy([group.get("lr") for group in groups])
        self.digest = self._rates.digest if self._rates else hash(rates)

    def check(self, what: str) -> None:
        self._stamp.check(what)

    def state(self) -> Any:
        state, count = self._part.state(), len(self._groups)
        del state["param_groups"][count:], state[_NAMES][count:]
        for group, was in zip(state["param_groups"], self._groups, strict=True):
            for key in [key for key in group if key not in was]:
                del group[key]
            group.update(settings_of(was))
        if self._rates is not None:
            for group, rate in zip(state["param_groups"], self._rates.state(), strict=True):
                group["lr"] = rate
        return state
