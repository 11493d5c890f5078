"""Buckets reach an accelerator's backend during backward, or the wrapper says why they do not."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint

from devices import here
from oracle import batch, check, check_steps, events, mlp, ordinary, wrap
from ranks import on_accelerators, on_every_device, on_simulator


def calls_during_backward(ddp, rank):
    """That the backend has received by the time the first layer's gradients are due."""
    counts = []
    hook = ddp.module[0].bias.register_hook(lambda _: counts.append(torch.sim.take_counts()))
    loss = ddp(batch(rank)).sum()
    torch.sim.take_counts()
    loss.backward()
    hook.remove()
    return counts[0].get("collectives", 0)


def reasons(ddp):
    return [e.data["reason"] for e in ddp.logger.events if e.data.get("cause") == "overlap"]


@on_simulator(2, backends=["simnccl", "simnccl2", "simlazy", "simxccl2"])
def test_buckets_are_issued_during_backward_from_the_second_step(rank):
    ddp = wrap(mlp())
    assert calls_during_backward(ddp, rank) == 0
    assert ddp.stats()["no_overlap_reason"] == "first_step"
    assert calls_during_backward(ddp, rank) == 4
    assert (ddp.stats()["no_overlap_reason"], reasons(ddp)) == (None, [])


@on_simulator(2, backends=["simgloo", "simother"])
def test_a_backend_that_may_block_the_host_is_named_once(rank):
    ddp = wrap(mlp())
    check_steps(ddp)
    assert calls_during_backward(ddp, rank) == 0
    assert ddp.stats()["buckets_started_early"] == 0
    assert (ddp.stats()["no_overlap_reason"], reasons(ddp)) == ("backend", ["backend"])
    is_known = dist.get_backend() == "simgloo"
    (event,) = events(ddp, "overlap" if is_known else "warning")
    assert ("Gloo" if is_known else '"other"') in event.message


def tally(*_):
    dist.all_reduce(torch.ones(1, device=here()))


def in_opposite_orders(ddp):
    order = [0, 2, 4][:: 1 if dist.get_rank() else -1]
    ddp.module.forward = lambda x: nn.Sequential(*(ddp.module[i] for i in order))(x)
    return ordinary


def in_forward(ddp):
    ddp.module[0].register_forward_hook(tally)
    return in_opposite_orders(ddp)


def in_backward(ddp):
    ddp.module[0].weight.register_hook(tally)
    return in_opposite_orders(ddp)


def reentrant(ddp):
    ddp.register_comm_hook(None, allreduce_hook)
    layer = ddp.module[2]
    layer.forward = lambda x: checkpoint(nn.Linear.forward, layer, x, use_reentrant=True)
    return ordinary


def differentiable(ddp):
    return lambda model, rank: model(batch(rank)).sum().backward(create_graph=True)


@on_accelerators(2)
@pytest.mark.parametrize(
    ("reason", "prepare"),
    [
        ("collective_in_forward", in_forward),
        ("collective_in_backward", in_backward),
        ("reentrant_checkpoint", reentrant),
        ("create_graph", differentiable),
    ],
)
def test_each_other_reason_is_given_once(rank, reason, prepare):
    ddp = wrap(mlp())
    turn = prepare(ddp)
    for _ in range(3):
        turn(ddp, rank)
    assert ddp.stats()["buckets_started_early"] == 0
    assert (ddp.stats()["no_overlap_reason"], reasons(ddp)) == (reason, [reason])


@on_accelerators(2, backends=["cpu:gloo,nccl"])
@pytest.mark.parametrize(
    "kind", ["the group's own Gloo", "another Gloo group", "another NCCL group"]
)
def test_collectives_on_a_background_thread_disturb_nothing(rank, device, kind):
    """As those of torch.distributed.checkpoint's async_save."""

    def chatter():
        torch.accelerator.set_stream(torch.Stream(device))
        going = torch.ones(1, device=device if "NCCL" in kind else "cpu")
        while going.item():
            going.fill_(not is_done.is_set())
            dist.all_reduce(going, dist.ReduceOp.MIN, group)

    group = None if "own" in kind else dist.new_group(backend=None if "NCCL" in kind else "gloo")
    ddp, is_done = wrap(mlp()), threading.Event()
    ddp.module[2].weight.register_hook(lambda _: time.sleep(0.005))
    thread = threading.Thread(target=chatter)
    thread.start()
    for _ in range(10):
        ordinary(ddp, rank)
    is_done.set()
    thread.join()
    assert ddp.stats()["buckets_started_early"] == 9 * 6
    check(ddp)


@on_accelerators(2, backends=["cpu:gloo,nccl"])
def test_nor_does_a_collective_on_the_cpu_inside_backward(rank):
    ddp = wrap(mlp())
    ddp.module[2].weight.register_hook(lambda _: dist.all_reduce(torch.ones(1)))
    for _ in range(3):
        ordinary(ddp, rank)
    assert ddp.stats()["buckets_started_early"] == 2 * 6


@on_every_device(2)
def test_a_backward_that_a_dropped_forward_armed_says_so(rank):
    ddp = wrap(mlp())
    ordinary(ddp, rank)
    ddp(batch(rank))
    with ddp.no_sync():
        ordinary(ddp, rank)
    assert ddp.stats()["no_overlap_reason"] == "dropped_forward"
