"""Groups and wrappers that are gone leave nothing behind."""

import gc
import os
import threading

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from oracle import batch, mlp, ordinary, wrap
from ranks import EVERY, on_ranks, wait_until


def resources():
    gc.collect()
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize("kind", ["gloo", "instep"])
@on_ranks(2, transports=EVERY)
def test_threads_and_descriptors_are_flat_over_groups_and_wrappers(rank, kind):
    def cycle():
        group = dist.new_group(backend=kind)
        ordinary(wrap(mlp(), process_group=group), rank)
        dist.barrier(group)
        dist.destroy_process_group(group)

    cycle()
    threads, descriptors = resources()
    for _ in range(5):
        cycle()
    wait_until(lambda: (now := resources())[0] <= threads and now[1] <= descriptors, 10)


@on_ranks(1)
def test_overlapping_forwards_on_threads_leave_no_wrapper_active():
    def start(ddp):
        has_entered, may_leave = threading.Event(), threading.Event()
        ddp.module.register_forward_hook(
            lambda *_: (has_entered.set(), may_leave.wait(60), None)[2]
        )
        thread = threading.Thread(target=ddp, args=[batch(0)])
        thread.start()
        assert has_entered.wait(60)
        return lambda: (may_leave.set(), thread.join())

    first, second = wrap(mlp()), wrap(mlp())
    end_first, end_second = start(first), start(second)
    end_first()
    assert TorchDDP._active_ddp_module is second
    end_second()
    assert TorchDDP._active_ddp_module is None
