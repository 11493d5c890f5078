"""A model whose stages live on different RPC workers, and work on micro-batches side by side."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn
from torch._C._distributed_rpc import PyRRef
from torch.distributed import rpc

from instep._pipeline import layout, remote_value, result, worker
from instep._pipeline.worker_set import WorkerSet, method

__all__ = ["DistributedLoss", "MultiProcessPipe", "RemoteModuleParams", "create_sequence_pipeline"]

_LayerSpec = tuple[str, Callable[..., nn.Module], Sequence[Any], Mapping[str, Any] | None]


class RemoteModuleParams(NamedTuple):
    """How a worker is to build a layer: ``module_cls(*args, **kwargs)``."""

    module_cls: Callable[..., nn.Module]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] | None = None


class MultiProcessPipe(nn.Module):
    """Runs layers in sequence, like ``nn.Sequential``, in stages that RPC workers build and keep.

    Only the process that uses the pipe makes it. The workers need only have called ``init_rpc``.

    Args:
        layers: For each layer, ``(name, class, args, kwargs)``.
        balance: How many layers each stage takes.
        devices: Each stage's worker and device, like "worker1/cpu" or "worker0/cuda:0".
        chunks: How many micro-batches to split a batch into, as ``torch.chunk`` does.
        checkpoint: Which micro-batches' activations to compute again in backward instead of
            keeping them: "always", "except_last" or "never".
        deferred_batch_norm: Must be False. It is accepted because fairscale's class takes it.
    """

    def __init__(
        self,
        layers: Sequence[_LayerSpec],
        balance: Sequence[int],
        devices: Sequence[str],
        chunks: int = 1,
        checkpoint: str = "except_last",
        deferred_batch_norm: bool = False,
    ) -> None:
        super().__init__()
        layout.check_options(chunks, checkpoint)
        if deferred_batch_norm:
            raise ValueError(
                "deferred_batch_norm is not supported: statistics are per micro-batch."
            )
        stages = layout.cut(layout.layers_from(layers), balance, devices)
        self.chunks = chunks
        self.checkpoint = checkpoint
        self._worker_set = worker_set = WorkerSet([placement for placement, _ in stages])
        worker_set.hosts += worker_set.ask_all(
            (worker.create_host, (worker_set.key,)), "the construction"
        ).values()
        for placement, own in stages:
            worker_set.ask(
                placement.worker, method(worker_set.key, "add", placement, own), "the construction"
            )

    def forward(self, *inputs: Any) -> rpc.RRef[Any]:
        """Returns an RRef to the output, on the last stage's worker, once that is complete.

        The inputs, or RRefs to them, are the first layer's arguments. All their tensors are split
        along the first dimension.
        """
        layout.check_options(self.chunks, self.checkpoint)
        return result.run(self._worker_set, inputs, self.chunks, self.checkpoint)

    def parameter_rrefs(self) -> list[rpc.RRef[nn.Parameter]]:
        """RRefs to the parameters, in layer order, for ``DistributedOptimizer``."""
        worker_set = self._worker_set
        answers = worker_set.ask_all(method(worker_set.key, "parameter_rrefs"), "parameter_rrefs()")
        return [
            rref
            for placement in worker_set.placements
            for rref in answers[placement.worker][placement.index]
        ]

    def train(self, mode: bool = True) -> MultiProcessPipe:
        super().train(mode)
        self._worker_set.ask_all(method(self._worker_set.key, "train", mode), "train()")
        return self

    def extra_repr(self) -> str:
        options = f"chunks={self.chunks}, checkpoint={self.checkpoint!r}"
        return "\n".join([*map(str, self._worker_set.placements), options])

    # The state dict is that of an nn.Sequential with the same names.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        worker_set = self._worker_set
        for placement in worker_set.placements:
            state = worker_set.ask(
                placement.worker, method(worker_set.key, "state", placement.index), "state_dict()"
            )
            destination.update({prefix + key: value for key, value in state.items()})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: object,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        worker_set = self._worker_set
        left = {key[len(prefix) :]: v for key, v in state_dict.items() if key.startswith(prefix)}
        for placement in worker_set.placements:
            own = {key: left.pop(key) for key in list(left) if key.split(".")[0] in placement.names}
            request = method(worker_set.key, "load", placement.index, own)
            missing, unexpected = worker_set.ask(placement.worker, request, "load_state_dict()")
            missing_keys += [prefix + key for key in missing]
            unexpected_keys += [prefix + key for key in unexpected]
        unexpected_keys += [prefix + key for key in left]


def create_sequence_pipeline(
    layers: Sequence[RemoteModuleParams],
    balance: Sequence[int],
    devices: Sequence[str],
    chunks: int = 1,
    checkpoint: str = "except_last",
) -> MultiProcessPipe:
    """A ``MultiProcessPipe`` whose layers are named by their positions."""
    named = []
    for index, layer in enumerate(layout.listed(layers, "layers")):
        if not isinstance(layer, tuple) or not 1 <= len(layer) <= len(RemoteModuleParams._fields):
            raise TypeError(f"layer {index} must be a RemoteModuleParams, not {layer!r}.")
        named.append((str(index), *RemoteModuleParams(*layer)))
    return MultiProcessPipe(named, balance, devices, chunks, checkpoint)


class DistributedLoss:
    """Computes ``loss(*args, **kwargs)(output, target)`` on the worker that holds the output.

    The loss module is sent along with each call, and is not trained.
    """

    def __init__(self, loss: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        if isinstance(loss, nn.Module) or not callable(loss):
            raise TypeError(f"DistributedLoss takes a class, like nn.MSELoss, not {loss!r}.")
        self._loss = loss(*args, **kwargs)
        if isinstance(self._loss, nn.Module) and any(
            param.requires_grad for param in self._loss.parameters()
        ):
            raise ValueError(
                f"the parameters of {type(self._loss).__name__} would never be trained. Freeze "
                "them, or move them into the pipeline's last layer."
            )

    def __call__(self, input_rref: rpc.RRef[Any], target_rref: Any) -> rpc.RRef[Any]:
        """Returns an RRef, with ``backward(context_id)`` and ``to_here()``.

        The target may be an RRef or the value itself.
        """
        if isinstance(input_rref, result.Result):
            return result.compute_loss(input_rref, self._loss, target_rref)
        if not isinstance(input_rref, PyRRef):
            raise TypeError(f"the output must be an RRef, not {type(input_rref).__name__}.")
        arguments = self._loss, input_rref, target_rref
        loss: rpc.RRef[Any] = rpc.remote(
            input_rref.owner(), remote_value.compute_remote_loss, arguments
        )
        return loss
