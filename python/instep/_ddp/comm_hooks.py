"""Communication hooks: checks them, and runs them for the reducer."""

from __future__ import annotations

import collections
import inspect
import queue
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from instep._logger import Logger, raise_logged

Hook = Callable[[Any, c10d.GradBucket], "torch.futures.Future[torch.Tensor]"]

_TORCH_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks"
_DEFAULT_HOOKS = f"{_TORCH_HOOKS}.default_hooks"
_REPLICATING_MODULES = (_DEFAULT_HOOKS, f"{_TORCH_HOOKS}.powerSGD_hook")


def check_hook(hook: Hook, log: Logger) -> None:
    if not callable(hook):
        raise_logged(
            log, TypeError(f"the communication hook must be callable, not {type(hook).__name__}.")
        )
    try:
        inspect.signature(hook).bind(None, None)
    except TypeError:
        raise_logged(
            log, TypeError("the communication hook must take two arguments: state and bucket.")
        )
    except ValueError:
        pass  # a built-in function has no signature to check


def name_of(hook: Hook) -> str:
    return getattr(hook, "__qualname__", type(hook).__qualname__)


def compression_of(hook: Hook, state: object, group: dist.ProcessGroup) -> torch.dtype | None:
    """The dtype, if this is one of torch's two hooks that only cast.

    The reducer does that itself, with no flat buffers. On the CPU it accumulates in float32, while
    an accelerator's backend sums in the 16-bit dtype, as it does under torch's hook.
    """
    if (
        getattr(hook, "__module__", "") != _DEFAULT_HOOKS
        or (state or dist.group.WORLD) is not group
    ):
        return None
    dtypes = {"fp16_compress_hook": torch.float16, "bf16_compress_hook": torch.bfloat16}
    return dtypes.get(name_of(hook))


def keeps_replicas_equal(hook: Hook) -> bool:
    """Any other hook may let ranks differ on purpose, as local SGD does."""
    is_wrapper = "wrapper" in name_of(hook)  # around a hook that could be anything
    return getattr(hook, "__module__", "") in _REPLICATING_MODULES and not is_wrapper


class HookRunner:
    def __init__(self, state: object, hook: Hook) -> None:
        self._state = state
        self._hook = hook
        self._pending: collections.deque[queue.SimpleQueue[Any]] = collections.deque()

    def start(self, bucket: c10d.GradBucket) -> None:
        future: Any = self._hook(self._state, bucket)
        if not isinstance(future, torch._C.Future):
            raise TypeError(
                "the communication hook must return a torch.futures.Future, "
                f"not {type(future).__name__}."
            )
        # A future that is complete calls back at once, and drops what the callback raises. This one
        # runs no Python code, so no signal handler can raise in it.
        done: queue.SimpleQueue[Any] = queue.SimpleQueue()
        future.add_done_callback(done.put)
        self._pending.append(done)

    def take(self, limit: float) -> torch.Tensor | None:
        try:
            future = self._pending[0].get(timeout=limit)
        except queue.Empty:
            return None
        self._pending.popleft()
        result = future.wait()  # which orders the current stream after it
        if isinstance(result, list | tuple) and len(result) == 1:
            result = result[0]
        if not isinstance(result, torch.Tensor):
            raise TypeError(
                f"the communication hook's future must hold a tensor, not {type(result).__name__}."
            )
        return result
