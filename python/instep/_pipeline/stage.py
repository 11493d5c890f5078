"""One stage's layers, run on one micro-batch: forwards, again after a checkpoint, and backwards."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch._C import _distributed_autograd
from torch.distributed import autograd as dist_autograd

from instep._pipeline import payloads, service
from instep._pipeline.layout import Layer, Placement
from instep._pipeline.payloads import Gradients, Payload
from instep._pipeline.service import Failure, Mode


@dataclasses.dataclass
class _Checkpoint:
    """What a forward read besides its input and the parameters."""

    random: list[Tensor]
    training: list[tuple[nn.Module, bool]]
    buffers: list[tuple[nn.Module, str, Tensor]]  # those that it changed, as they were before


@dataclasses.dataclass
class Record:
    """What backward needs. A checkpointed one has no outputs until it has been recomputed."""

    payload: Payload
    inputs: list[Tensor]
    outputs: list[Tensor] | None
    checkpoint: _Checkpoint | None = None


class Stage:
    def __init__(self, placement: Placement, layers: list[Layer]) -> None:
        self.placement = placement
        try:
            torch.empty(1, device=placement.device).cpu()
        except Exception as error:
            raise Failure(f"{placement} cannot use its device: {error}", "argument") from None
        self.layers: dict[str, nn.Module] = {}
        for layer in layers:
            with service.computing(placement, f"the construction of layer {layer.name!r}"):
                self.layers[layer.name] = _checked(layer.build(*layer.args, **layer.kwargs))
                self.layers[layer.name].to(placement.device)
        self.module = nn.Module()
        self.module._modules.update(self.layers)  # add_module() refuses names like "train"

    def forward(self, payload: Payload, mode: Mode, checkpoints: bool) -> tuple[Payload, Record]:
        checkpoint = self._checkpoint() if checkpoints else None
        inputs = payload.leaves_on(self.placement.device)
        # With gradients even under a checkpoint, so that layers take the same path both times.
        result, outputs = self._run(payload, inputs, mode)
        if checkpoint is None or not any(result.need_gradients):
            return result, Record(payload, inputs, outputs)
        checkpoint.buffers = [item for item in checkpoint.buffers if _has_changed(*item)]
        return result, Record(payload, inputs, None, checkpoint)

    def recompute(self, record: Record, mode: Mode) -> None:
        assert record.checkpoint is not None
        with self._rewound(record.checkpoint):
            _, record.outputs = self._run(record.payload, record.inputs, mode)

    def backward(
        self, record: Record, gradients: Gradients, totals: dict[Tensor, Tensor], retains: bool
    ) -> Gradients:
        """Adds the parameters' gradients to ``totals``, and returns the input's."""
        assert record.outputs is not None
        with _accumulating_in(totals, list(self.module.parameters())):
            payloads.run_backward(record.outputs, gradients, retains)
        if record.checkpoint is not None:
            record.outputs = None
        return payloads.take_gradients(record.inputs)

    def _run(
        self, payload: Payload, inputs: list[Tensor], mode: Mode
    ) -> tuple[Payload, list[Tensor]]:
        with mode.applied(self.placement.device), _refusing_gradients_through_rpc():
            # The first layer may work in place.
            value = payload.filled_with([tensor.clone() for tensor in inputs])
            arguments = value if self.placement.index == 0 else (value,)
            for layer in self.layers.values():
                arguments = (layer(*arguments),)
            return payloads.pack(arguments[0])

    def _checkpoint(self) -> _Checkpoint:
        modules = list(self.module.modules())
        buffers = [
            (module, name, buffer.detach().clone())
            for module in modules
            for name, buffer in module._buffers.items()
            if buffer is not None and not nn.parameter.is_lazy(buffer)
        ]
        return _Checkpoint(self._random(), [(m, m.training) for m in modules], buffers)

    @contextlib.contextmanager
    def _rewound(self, then: _Checkpoint) -> Iterator[None]:
        """Dropout draws the same masks again, and running statistics count a micro-batch once."""
        random = self._random()
        training = [(module, module.training) for module, _ in then.training]
        buffers = [(module, name, module._buffers[name]) for module, name, _ in then.buffers]
        self._set(then.random, then.training, [(m, n, b.clone()) for m, n, b in then.buffers])
        try:
            yield
        finally:
            self._set(random, training, buffers)

    def _random(self) -> list[Tensor]:
        device, states = self.placement.device, [torch.get_rng_state()]
        if device.type != "cpu":
            states.append(torch.get_device_module(device).get_rng_state(device))
        return states

    def _set(
        self,
        random: list[Tensor],
        training: Sequence[tuple[nn.Module, bool]],
        buffers: Sequence[tuple[nn.Module, str, Tensor | None]],
    ) -> None:
        torch.set_rng_state(random[0])
        if (device := self.placement.device).type != "cpu":
            torch.get_device_module(device).set_rng_state(random[1], device)
        for module, is_training in training:
            if module.training != is_training:
                module.training = is_training
        for module, name, buffer in buffers:
            module._buffers[name] = buffer


def _checked(layer: object) -> nn.Module:
    if not isinstance(layer, nn.Module):
        raise TypeError(f"a layer must be a torch.nn.Module, not {type(layer).__name__}.")
    remote = sys.modules.get("torch.distributed.nn.api.remote_module")
    for module in layer.modules():
        is_remote = remote is not None and isinstance(module, remote._RemoteModule)
        if is_remote or isinstance(module, nn.parallel.DistributedDataParallel):
            raise TypeError(
                f"a stage cannot hold a {type(module).__name__}, which would miss its gradients. "
                "Call it before or after the pipeline."
            )
    return layer


@contextlib.contextmanager
def _refusing_gradients_through_rpc() -> Iterator[None]:
    """Outside a context, what a layer's RPC returns would be a leaf that swallows its gradient."""

    def refuse(_: object) -> None:
        raise TypeError(
            "a layer needs a gradient through an RPC of its own, which a stage's backward cannot "
            "follow. Make that call before or after the pipeline, or detach its result."
        )

    with dist_autograd.context():
        yield
        for received in _distributed_autograd._current_context()._recv_functions().values():
            received.register_prehook(refuse)


def _has_changed(module: nn.Module, name: str, before: Tensor) -> bool:
    now = module._buffers.get(name)
    return now is None or now.layout != torch.strided or not torch.equal(now, before)


@contextlib.contextmanager
def _accumulating_in(totals: dict[Tensor, Tensor], params: list[nn.Parameter]) -> Iterator[None]:
    """Borrows ``.grad``, and holds the parameters' hooks back until the total is handed over."""
    params = [param for param in params if param.requires_grad and not nn.parameter.is_lazy(param)]
    earlier = [param.grad for param in params]
    tables = [t for p in params for t in (p._backward_hooks, p._post_accumulate_grad_hooks) if t]
    hooks = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    for param in params:
        param.grad = totals.pop(param, None)
    try:
        yield
    finally:
        for param, gradient in zip(params, earlier, strict=True):
            if param.grad is not None:
                totals[param] = param.grad
            param.grad = gradient
        for table, saved in zip(tables, hooks, strict=True):
            table.update(saved)
