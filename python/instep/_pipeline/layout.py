"""Checks the constructor's arguments, and cuts the layers into stages."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch._C import _distributed_rpc

CHECKPOINTS = ("always", "except_last", "never")


@dataclasses.dataclass(frozen=True)
class Layer:
    name: str
    build: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where a stage is. As text, it is how errors name the stage."""

    index: int
    names: tuple[str, ...]
    worker: str
    device: torch.device

    def __str__(self) -> str:
        first, last = self.names[0], self.names[-1]
        layers = f"layer {first!r}" if first == last else f"layers {first!r} to {last!r}"
        return f"stage {self.index} ({layers}, on {self.worker}/{self.device})"


def check_options(chunks: object, checkpoint: object) -> None:
    if type(chunks) is not int or chunks < 1:
        raise ValueError(f"chunks must be a positive integer, not {chunks!r}.")
    if checkpoint not in CHECKPOINTS:
        raise ValueError(f"checkpoint is {checkpoint!r}. Use one of: {', '.join(CHECKPOINTS)}.")


def listed(items: Any, what: str) -> list[Any]:
    if isinstance(items, str | nn.Module | Mapping) or not isinstance(items, Iterable):
        raise TypeError(f"{what} must be a list, not {type(items).__name__}.")
    return list(items)


def layers_from(specs: object) -> list[Layer]:
    layers: dict[str, Layer] = {}
    for index, spec in enumerate(listed(specs, "layers")):
        match spec:
            case (str(name), build, tuple() | list() as args, Mapping() | None as kwargs) if (
                callable(build) and not isinstance(build, nn.Module)
            ):
                if name in layers or not name or "." in name:
                    raise ValueError(
                        f"layer {index} is called {name!r}. Each needs a name of its own, with no "
                        "dot in it."
                    )
                layers[name] = Layer(name, build, tuple(args), dict(kwargs or {}))
            case _:
                raise TypeError(
                    f"layer {index} is {spec!r}. Describe a layer by its class and arguments, "
                    'like ("fc", nn.Linear, (4, 4), {}): its worker builds it.'
                )
    if not layers:
        raise ValueError("a pipeline needs at least one layer.")
    return list(layers.values())


def cut(
    layers: list[Layer], balance: object, devices: object
) -> list[tuple[Placement, list[Layer]]]:
    counts, specs = listed(balance, "balance"), listed(devices, "devices")
    for index, count in enumerate(counts):
        if isinstance(count, bool) or not hasattr(count, "__index__") or count < 1:
            raise ValueError(f"balance gives stage {index} {count!r} layers. It needs 1 or more.")
    ends = list(itertools.accumulate(map(operator.index, counts), initial=0))
    if ends[-1] != len(layers):
        if ends[-1] > len(layers):
            stage = next(index for index, end in enumerate(ends[1:]) if end > len(layers))
            outcome = f"too few are left for stage {stage}"
        else:
            outcome = f"layer {layers[ends[-1]].name!r} would need a stage {len(counts)}"
        raise ValueError(
            f"balance {counts} adds up to {ends[-1]}, and the number of layers is {len(layers)}, "
            f"so {outcome}."
        )
    if len(specs) != len(counts):
        lacking = "device" if len(specs) < len(counts) else "layers"
        raise ValueError(
            f"balance and devices must have the same length, and have {len(counts)} and "
            f"{len(specs)}, so stage {min(len(specs), len(counts))} has no {lacking}."
        )
    stages = []
    for index, spec in enumerate(specs):
        own = layers[ends[index] : ends[index + 1]]
        stages.append(
            (Placement(index, tuple(layer.name for layer in own), *_parse(spec, index)), own)
        )
    return stages


def _parse(spec: object, index: int) -> tuple[str, torch.device]:
    start = f"the device of stage {index} is {spec!r}"
    if not isinstance(spec, str):
        raise ValueError(f'{start}. Give a worker and its device, like "worker1/cpu".')
    worker, _, kind = spec.partition("/")
    try:
        device = torch.device(kind or "cpu")
    except RuntimeError:
        raise ValueError(f"{start}, and torch knows no device {kind!r}.") from None
    if not _distributed_rpc._is_current_rpc_agent_set():
        raise RuntimeError("RPC has not been initialized. Call rpc.init_rpc on every worker first.")
    agent = _distributed_rpc._get_current_rpc_agent()
    infos = sorted(agent.get_worker_infos(), key=lambda info: info.id)
    for info in infos:
        if worker in (info.name, f"rank:{info.id}"):
            return info.name, device
    names = ", ".join(info.name for info in infos[:8]) + " and more" * (len(infos) > 8)
    raise ValueError(f"{start}, and there is no worker {worker!r}. There are: {names}.")
