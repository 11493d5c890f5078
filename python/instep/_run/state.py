"""The objects that a run trains, as they are saved, sent and loaded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from instep._ddp.wrapper import DistributedDataParallel
from instep._logger import list_names
from instep._run.packing import Packed, pack, unpack
from instep._sharded.optimizer import OSS


class TrainingState:
    def __init__(self, ddp: DistributedDataParallel, stateful: Sequence[Any]) -> None:
        for item in stateful:
            if not all(callable(getattr(item, n, None)) for n in ("state_dict", "load_state_dict")):
                raise TypeError(
                    f"a {type(item).__name__} has no state_dict() and load_state_dict(), so Run "
                    "cannot save it. Pass checkpoint and save_every by name."
                )
        self.ddp = ddp
        self.stateful = stateful
        self.wrappers = [ddp, *(s for s in stateful if isinstance(s, DistributedDataParallel))]
        self.optimizers = [s for s in stateful if isinstance(s, torch.optim.Optimizer)]
        self.is_sharded = any(isinstance(optimizer, OSS) for optimizer in self.optimizers)

    def params(self) -> list[torch.Tensor]:
        """In an order that is the same in every process."""
        found: list[torch.Tensor] = [p for wrapper in self.wrappers for p in wrapper.parameters()]
        found += [p for o in self.optimizers for group in o.param_groups for p in group["params"]]
        return list(dict.fromkeys(found))

    def kinds(self) -> list[str]:
        """A sharded optimizer's state is that of the plain one."""
        return [
            type(item.optim if isinstance(item, OSS) else item).__name__ for item in self.stateful
        ]

    def resend_buffers(self) -> None:
        """Whether the next forward does depends on the last, which not all ranks have run."""
        for wrapper in self.wrappers:
            wrapper.require_forward_param_sync = True

    def gather(self) -> None:
        """Collective. After it, rank 0 can pack the whole state."""
        for optimizer in self.optimizers:
            if isinstance(optimizer, OSS):
                optimizer.consolidate_state_dict(0)

    def pack(self, with_gradients: bool) -> Packed:
        packed = pack("model", self.ddp.module.state_dict())
        for number, item in enumerate(self.stateful):
            packed |= pack(f"stateful.{number}", item.state_dict())
        gradients = [param.grad for param in self.params()] if with_gradients else None
        return packed | pack("gradients", gradients)

    def load(self, packed: Packed, kinds: Sequence[str]) -> bool:
        """Returns whether it had gradients. Raises ValueError if it does not fit."""
        if kinds != self.kinds():
            raise ValueError(
                f"it has the state of [{', '.join(kinds)}], and Run was given "
                f"[{', '.join(self.kinds())}]."
            )
        items = {"model": self.ddp.module}
        items |= {f"stateful.{number}": item for number, item in enumerate(self.stateful)}
        states = {
            name: unpack(name, packed, self._device_for(item)) for name, item in items.items()
        }
        for name, item in items.items():
            if isinstance(item, nn.Module):
                _check_fit(states[name], item.state_dict())
        for name, item in items.items():
            try:
                item.load_state_dict(states[name])
            except Exception as error:
                raise ValueError(f"the {type(item).__name__} refused its state: {error}") from error
        gradients = unpack("gradients", packed)
        for number, param in enumerate(self.params()):
            gradient = gradients and gradients[number]
            param.grad = None if gradient is None else gradient.to(param.device)
        return gradients is not None

    def _device_for(self, item: object) -> torch.device | None:
        """Modules and optimizers move what they load by themselves."""
        return None if isinstance(item, nn.Module | torch.optim.Optimizer) else self.ddp.device


def _check_fit(saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """Before anything is loaded, since a module that refuses a state has taken part of it."""
    if missing := [name for name in own if name not in saved]:
        raise ValueError(f"it lacks the model's {list_names(missing)}.")
    if extra := [name for name in saved if name not in own]:
        raise ValueError(f"it has {list_names(extra)}, which the model lacks.")
    for name, value in own.items():
        if isinstance(value, torch.Tensor) and value.shape != saved[name].shape:
            shapes = list(saved[name].shape), list(value.shape)
            raise ValueError(f"{name} is {shapes[0]} there, and {shapes[1]} in the model.")
