"""What exists only to match the private surface of torch's class. Each part says who needs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed.algorithms.join import Joinable

from instep import _C
from instep._comm import groups
from instep._ddp.adapter import ReducerAdapter
from instep._ddp.buffers import BufferHook
from instep._ddp.interfaces import TorchDDP, Wrapper
from instep._ddp.tracker import synced_buffers
from instep._logger import last_error_of, raise_logged


class ReducerFacade:
    """``ddp.reducer``, for Lightning, accelerate, mmcv and torch's pipelining."""

    def __init__(self, ddp: Wrapper, adapter: ReducerAdapter) -> None:
        self._ddp = ddp
        self._adapter = adapter

    def prepare_for_backward(self, outputs: Sequence[torch.Tensor]) -> None:
        self._adapter.update(self._ddp)
        self._adapter.reducer.expect_backward(outputs)

    def prepare_for_forward(self) -> None:
        """The reducer needs no notice."""

    def _rebuild_buckets(self) -> bool:
        """The reducer plans anew at the end of a step, so there is never anything to do."""
        return False


class TorchPrivate(Wrapper):
    _adapter: ReducerAdapter
    _group: dist.ProcessGroup | None
    static_graph: bool

    # torch's _sync_module_states helper is called with this.
    broadcast_bucket_size = 250 << 20
    # For subclasses that copy torch's forward, and torch.distributed._composable.replicate.
    _delay_all_reduce_all_params = False
    _lazy_init_ran = True
    # For the inherited to_kwargs.
    use_side_stream_for_tensor_copies = True

    @property
    def reducer(self) -> ReducerFacade:
        return ReducerFacade(self, self._adapter)

    @property
    def _use_python_reducer(self) -> bool:
        """For dynamo."""
        return self._adapter.traced is not None

    @property
    def _has_rebuilt_buckets(self) -> bool:
        """For ZeroRedundancyOptimizer's overlapping hooks."""
        return self._adapter.reducer.has_rebuilt_plan()

    @property
    def _module_parameters(self) -> list[torch.Tensor]:
        return self._adapter.tracker.params

    @property
    def named_module_buffers(self) -> dict[str, torch.Tensor]:
        return dict(synced_buffers(self.module, self.parameters_to_ignore))

    @property
    def modules_buffers(self) -> list[torch.Tensor]:
        return list(self.named_module_buffers.values())

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        """For Lightning, and for tools that report why a job failed."""
        adapter = self._adapter
        stats = adapter.stats()
        data = {
            "iteration": stats["steps"],
            "has_error": int(bool(last_error_of(adapter.log))),
            "error": last_error_of(adapter.log),
            "transport": stats["transport"],
            "rank": self.process_group.rank(),
            "world_size": self.process_group.size(),
            "backend_name": self.process_group.name(),
            "module_name": type(self.module).__name__,
            "bucket_cap_bytes": self.bucket_bytes_cap,
            "broadcast_buffers": int(self.forward_sync_buffers),
            "find_unused_parameters": int(self.find_unused_parameters),
            "gradient_as_bucket_view": int(self.gradient_as_bucket_view),
            "static_graph": int(self.static_graph),
            "join_uneven_inputs": int(adapter.notifier is not None),
        }
        if adapter.reduction.hook_name is not None:
            data["comm_hook"] = adapter.reduction.hook_name
        return data

    def _set_static_graph(self) -> None:
        """Many training scripts call it. It changes nothing, but is refused when torch's is."""
        if self._adapter.has_trained and not self.static_graph:
            raise_logged(
                self._adapter.log,
                _C.Error(
                    "_set_static_graph() should be called before training loop starts. "
                    "instep does not need it, so the call can simply go."
                ),
            )
        self.static_graph = True

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        """Both of torch's are things that the reducer does itself."""
        if not isinstance(comm_hook_type, c10d.BuiltinCommHookType):
            raise_logged(
                self._adapter.log, TypeError("expected a torch.distributed.BuiltinCommHookType.")
            )
        self._adapter.reduction.claim_hook(str(comm_hook_type))
        if comm_hook_type == c10d.BuiltinCommHookType.FP16_COMPRESS:
            self._adapter.reduction.set_wire_dtype(torch.float16)

    def _register_buffer_comm_hook(
        self, state: object, hook: Callable[..., Any], comm_hook_location: Any = None
    ) -> None:
        """For users who combine buffers in their own way. It runs after forward by default."""
        if not callable(hook):
            raise_logged(self._adapter.log, TypeError("the buffer hook must be callable."))
        is_before = getattr(comm_hook_location, "name", "") == "PRE_FORWARD"
        self._adapter.set_buffer_hook(BufferHook(state, hook, is_before))

    def _default_broadcast_coalesced(
        self,
        bufs: list[torch.Tensor] | None = None,
        bucket_size: int | None = None,
        authoritative_rank: int = 0,
    ) -> None:
        """For buffer hooks."""
        self._distributed_broadcast_coalesced(
            self.modules_buffers if bufs is None else bufs,
            bucket_size or self.broadcast_bucket_size,
            authoritative_rank,
        )

    def _sync_buffers(self) -> None:
        """For scripts that synchronise buffers by hand before evaluating."""
        self._adapter.tracker.update(self.module, shares_buffers=True)
        self._adapter.buffers.share()

    # For mmcv and its like, which sync buffers by hand around methods of their own.

    def _check_sync_bufs_pre_fwd(self) -> bool:
        hook = self._adapter.buffers.hook
        return self.will_sync_module_buffers() and (hook is None or hook.runs_before_forward)

    def _check_sync_bufs_post_fwd(self) -> bool:
        return self.will_sync_module_buffers() and not self._check_sync_bufs_pre_fwd()

    def _sync_module_buffers(self, authoritative_rank: int) -> None:
        if self._adapter.buffers.hook is None:
            self._default_broadcast_coalesced(authoritative_rank=authoritative_rank)
        else:
            self._adapter.buffers.run_hook(list(self.named_module_buffers.items()))

    def _assign_modules_buffers(self) -> None:
        self._adapter.tracker.update_buffers(self.module)

    def _lazy_init(self) -> None:
        self._adapter.update(self)

    def _clear_grad_buffer(self) -> None:
        """Delayed parameters have no buffer to clear."""

    def _remove_autograd_hooks(self) -> None:
        """For scripts that go on to wrap the module again."""
        self._adapter.tracker.release()

    def _check_reducer_finalized(self) -> None:
        if self._adapter.reducer.is_stepping():
            raise_logged(self._adapter.log, _C.Error("a backward is still in progress."))

    def _update_process_group(self, new_process_group: Any) -> None:
        """For elastic training. Hooks and sharding carry over, and the statistics start afresh."""
        if new_process_group != dist.GroupMember.NON_GROUP_MEMBER:
            self._group = groups.resolve(new_process_group, self.logger)
            Joinable.__init__(self)
            self._adapter.set_group(self._group)

    def _set_ddp_runtime_logging_sample_rate(self, sample_rate: int) -> None:
        """Every step is measured, so there is no rate to set."""
        if sample_rate < 1:
            raise_logged(self._adapter.log, ValueError("the sample rate must be at least 1."))

    def _set_ddp_sink_clone(self, val: bool) -> None:
        """Outputs are never copied, whatever this says."""


# These work as they are, or are meant to be replaced by the subclass.
_INHERITED = {
    "_distributed_broadcast_coalesced",
    "_distributed_rank",
    "_find_common_rank",
    "_get_active_ddp_module",
    "_get_data_parallel_params",
    "_get_parameters",
    "_inside_ddp_forward",
    "_log_and_throw",
    "_passing_sync_batchnorm_handle",
    "_register_fused_optim",
    "_set_params_and_buffers_to_ignore_for_model",
}


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(f"{name} drives torch's own reducer, which instep does not use.")

    return refuse


for _name, _member in vars(TorchDDP).items():
    _is_private = _name.startswith("_") and not _name.startswith("__")
    if _is_private and callable(_member) and _name not in {*_INHERITED, *vars(TorchPrivate)}:
        setattr(TorchPrivate, _name, _refusal(_name))
