"""Groups and wrappers that are gone leave nothing behind."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import re
import resource
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as TorchDDP

import instep
from devices import ACCELERATORS, case, here, synchronize
from oracle import batch, check, mlp, ordinary, wrap
from ranks import flag, launch, meet, on_ranks, wait_until


def resources():
    gc.collect()
    names = []
    for path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # it has just ended
            names.append(path.read_text())
    if here().type == "sim":  # where each stream of a fixed pool becomes a thread with no name
        names = [name for name in names if name != Path("/proc/self/comm").read_text()]
    return len(names), len(os.listdir("/proc/self/fd"))


def one_store():
    """A ``before`` for ``launch``. Unlike a file, this store forgets what is deleted."""
    port = multiprocessing.RawValue("i", 0)

    def connect(rank):
        if rank != 0:
            wait_until(lambda: port.value)
            return dist.TCPStore("127.0.0.1", port.value)
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        port.value = store.port
        return store

    return connect


@pytest.mark.parametrize(
    ("kind", "where"),
    [
        *itertools.product(["gloo", "instep"], ["shm", "c10d"]),
        *(case(None, kind, kind=kind) for kind in ACCELERATORS),
    ],
)
def test_threads_descriptors_and_keys_are_flat_over_groups_and_wrappers(kind, where, request):
    cycles = 300 if request.config.getoption("--full-soak") else 5

    def run(rank):
        def cycle(wraps=True):
            group = dist.new_group(backend=kind)
            if wraps:
                ordinary(wrap(mlp(), process_group=group), rank)
            dist.barrier(group)
            synchronize()
            dist.destroy_process_group(group)

        def keys():
            meet()
            count = dist.group.WORLD.get_group_store().num_keys()
            meet()
            return count

        cycle()
        first = keys()
        if kind != "instep":
            cycle(wraps=False)  # torch's own backends leave keys behind
        before = keys()
        threads, descriptors = resources()
        for _ in range(cycles):
            cycle()
        wait_until(lambda: (now := resources())[0] <= threads and now[1] <= descriptors, 10)
        assert keys() - before == cycles * (before - first)
        return has_finished.set() if rank else has_finished.wait()  # rank 0 has the store

    has_finished = flag()
    launch(run, 2, where, before=one_store(), deadline=1200)


@pytest.mark.parametrize(
    "where", [case(kind, kind=kind) for kind in ("shm", "c10d", *ACCELERATORS)]
)
def test_running_out_of_descriptors_is_a_clear_error_on_every_rank(where):
    def run(rank):
        limits, refusals = resource.getrlimit(resource.RLIMIT_NOFILE), 0
        model = mlp()
        if where == "cuda":  # NCCL opens its own sockets at the first call of each kind
            dist.broadcast(torch.ones(1, device=here()), 0)
            synchronize()
        for free in itertools.count():
            if rank == 1:
                resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
                held = []
                with contextlib.suppress(OSError):
                    while True:
                        held.append(os.dup(0))
                for _ in range(free):
                    os.close(held.pop())
            try:
                ddp = wrap(model)
                break
            except instep.Error as error:
                assert re.search(r"(?s)too many open files.*rank 1: needs.*ulimit -n", str(error))
                refusals += 1
            finally:
                while rank == 1 and held:
                    os.close(held.pop())
        assert refusals > 8
        check(ddp)

    launch(run, 3, where, before=one_store())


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
