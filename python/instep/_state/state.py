"""The objects that a run trains, as they are packed and loaded."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from instep import _C
from instep._ddp.wrapper import DistributedDataParallel
from instep._state.modules import ModulePart, plain_name
from instep._state.optimizers import OptimizerPart
from instep._state.packing import Packed, pack, part_of, unpack
from instep._state.parts import DictPart, Part, ScalerPart
from instep._state.script_changes import ScriptChanges
from instep._state.settings import Slots
from instep._tensors import local

STREAM = "loader"
_TRAINABLE, _SETTINGS, _GRADIENTS = "trainable", "settings", "gradients"
_FRAMEWORKS = ("accelerate.", "lightning.fabric.", "lightning_fabric.")


def unwrapped(item: Any) -> Any:
    """Without what torch.compile, accelerate and Fabric put around it."""
    names: tuple[str, ...] = ()
    if isinstance(item, nn.Module):
        names = ("_forward_module", "_orig_mod")
    elif type(item).__name__ == "AcceleratedScheduler":
        names = ("scheduler",)
    elif isinstance(item, torch.optim.Optimizer):
        names = ("optimizer",) * type(item).__module__.startswith(_FRAMEWORKS)
    inner = (getattr(item, name) for name in names if name in dir(item))
    return next(map(unwrapped, inner), item)


class _Trainable(Part):
    """``item`` is the run's state. A module's mark shows a change to this, so it has none."""

    def __init__(self, item: TrainingState) -> None:
        super().__init__(item)
        self.kind = "model"

    def state(self) -> Any:
        return {name: param.requires_grad for name, param in self.item.named_params().items()}

    def load(self, state: Any) -> None:
        for name, param in self.item.named_params().items():
            if state.get(name, param.requires_grad) != param.requires_grad:
                param.requires_grad_(state[name])

    def settings(self) -> Slots:
        return self.settings_in(self.state())

    def settings_in(self, state: Any) -> Slots:
        return {f"{name}.requires_grad": (state, name) for name in state}


class _Stream(Part):
    def settings(self) -> Slots:
        return {}


class TrainingState:
    """``stream`` has the position of a loader that keeps its own, if the run has one."""

    def __init__(
        self, ddp: DistributedDataParallel, stateful: Sequence[Any], stream: object = None
    ) -> None:
        self.ddp = ddp
        self.parts: dict[str, Part] = {"model": ModulePart(ddp.module, ddp)}
        self.parts |= {f"stateful.{n}": self._part_for(item) for n, item in enumerate(stateful)}
        self.kinds = [part.kind for part in self.parts.values()][1:]
        self.modules = {n: p for n, p in self.parts.items() if isinstance(p, ModulePart)}
        self.optimizers = {n: p for n, p in self.parts.items() if isinstance(p, OptimizerPart)}
        self.wrappers = [part.wrapper for part in self.modules.values() if part.wrapper is not None]
        self.sharded = {name: part for name, part in self.optimizers.items() if part.is_sharded}
        in_modules = {id(p) for part in self.modules.values() for p in part.named_params().values()}
        for optimizer in self.optimizers.values():
            optimizer.own_params = [p for p in optimizer.params() if id(p) not in in_modules]
        self.marked = dict(self.parts)  # those that a snapshot marks
        if stream is not None:
            self.parts[STREAM] = _Stream(stream)
        self.parts[_TRAINABLE] = _Trainable(self)
        self.changes = ScriptChanges(self.parts)

    def _part_for(self, item: Any) -> Part:
        item = unwrapped(item)
        if isinstance(item, nn.Module):
            return ModulePart(item, item if isinstance(item, DistributedDataParallel) else None)
        if isinstance(item, torch.optim.Optimizer):
            return OptimizerPart(item, self.named_params)
        if isinstance(item, torch.amp.GradScaler):
            return ScalerPart(item)
        if all(callable(getattr(item, name, None)) for name in ("state_dict", "load_state_dict")):
            return Part(item)
        if isinstance(item, dict):
            return DictPart(item)
        raise TypeError(
            f"a {type(item).__name__} is no dict, and has no state_dict() and load_state_dict(), "
            "so Run cannot save it. Pass checkpoint and save_every by name."
        )

    def named_params(self) -> dict[str, torch.Tensor]:
        """One that only an optimizer knows goes by its place there."""
        found: dict[torch.Tensor, str] = {}
        for prefix, module in self.modules.items():
            for name, param in module.named_params().items():
                found.setdefault(param, f"{prefix}.{plain_name(name)}".removeprefix("model."))
        for prefix, optimizer in self.optimizers.items():
            for number, param in enumerate(optimizer.params()):
                found.setdefault(param, f"parameter {number} of the {self.describe(prefix)}")
        return {name: param for param, name in found.items()}

    def unaveraged(self) -> list[str]:
        """The trainable parameters of the optimizers that no wrapper has."""
        wrapped = {
            id(p) for m in self.modules.values() if m.wrapper for p in m.named_params().values()
        }
        trained = {id(p) for part in self.optimizers.values() for p in part.params()} - wrapped
        return [n for n, p in self.named_params().items() if id(p) in trained and p.requires_grad]

    def describe(self, key: str) -> str:
        """The object that a packed key belongs to, for a message."""
        name = part_of(key)
        if name in self.modules and "#" not in key and key != name:
            return f"{self.describe(name)}'s {key.removeprefix(name)[1:]}"
        return self.parts[name].kind if name.startswith("stateful") else name

    def keys_of_rank_0(self) -> set[str]:
        """The packed keys whose values on other ranks do not count."""
        return {f"{n}.{key}" for n, part in self.modules.items() for key in part.synced_buffers()}

    def can_move(self, key: str, is_in_stream: bool) -> bool:
        """Whether rank 0's value will do for all, on another number of ranks."""
        name = part_of(key)
        if name in self.modules:
            buffers = self.modules[name].item.named_buffers(remove_duplicate=False)
            return plain_name(key) in {plain_name(f"{name}.{buffer}") for buffer, _ in buffers}
        return name == _SETTINGS or (name == STREAM and not is_in_stream)

    def pack(self, states: Mapping[str, Any], gradients: Iterable[torch.Tensor]) -> Packed:
        """``states`` replace the live ones. ``gradients`` are the parameters whose own count."""
        packed, wanted = pack(_SETTINGS, self.changes.first), set(map(id, gradients))
        for name, part in self.parts.items():
            try:
                if name not in states:
                    packed |= pack(name, part.state())
                elif states[name] is not None:
                    packed |= pack(name, states[name])
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise _C.Error(
                    f"the {self.describe(name)}'s state cannot be saved: {error}"
                ) from error
        params = self.named_params().items()
        grads = {name: p.grad for name, p in params if id(p) in wanted and p.grad is not None}
        return packed | pack(_GRADIENTS, grads)

    def _unpack(self, packed: Packed) -> dict[str, Any]:
        states = {}
        for name, part in self.parts.items():
            if f"{name}#pickle" in packed:
                device = None if part.places_tensors else self.ddp.device
                trusted = tuple if name in self.sharded else part.state
                try:
                    states[name] = part.fit(unpack(name, packed, device, trusted))
                except pickle.UnpicklingError as error:
                    raise ValueError(f"for the {self.describe(name)}, {error}") from error
        return states

    def check(self, packed: Packed, kinds: Sequence[str], is_same_script: bool) -> list[str]:
        """Raises ValueError if it does not fit. Returns what the script changes in it."""
        if kinds != self.kinds:
            raise ValueError(
                f"it has the state of [{', '.join(kinds)}], and Run was given "
                f"[{', '.join(self.kinds)}]."
            )
        states = self._unpack(packed)
        # Format 1 does not say how its script began.
        first = unpack(_SETTINGS, packed) if f"{_SETTINGS}#pickle" in packed else {}
        if is_same_script:
            self.changes.first = first or self.changes.first
            return []
        return self.changes.compare(first, states)

    def load(self, packed: Packed) -> list[torch.Tensor]:
        """Returns the parameters that got gradients. ``packed`` can be loaded again."""
        states = self._unpack(packed)
        self.changes.apply_to(states)
        for name in list(states):
            try:
                self.parts[name].load(states.pop(name))
            except Exception as error:
                raise ValueError(f"the {self.describe(name)} refused its state: {error}") from error
        params = self.named_params()
        gradients = unpack(_GRADIENTS, packed) or {}
        if isinstance(gradients, list):  # format 1
            listed: list[torch.Tensor] = [p for w in self.wrappers for p in w.parameters()]
            listed += [p for part in self.optimizers.values() for p in part.params()]
            names = {id(param): name for name, param in params.items()}
            gradients = dict(
                zip(dict.fromkeys(names[id(p)] for p in listed), gradients, strict=True)
            )
        for name, param in params.items():
            param.grad = None
            if (gradient := gradients.get(name)) is not None and local(param) is not param:
                param.grad = torch.zeros_like(param)
                local(param.grad).copy_(gradient)
            elif gradient is not None:
                param.grad = gradient.to(param.device)
        return [param for param in params.values() if param.grad is not None]
