"""The c10d backend explains what went wrong."""

import functools
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import instep
from oracle import mlp, ordinary, wrap
from ranks import EVERY, die, flag, gathered, launch, on_ranks, wait_until

FAR = {"backend": "instep", "timeout": 600, "deadline": 60}
on_instep = functools.partial(on_ranks, transports=EVERY, **FAR)

ODD_CALLS = {
    "barrier": dist.barrier,
    "all_reduce(SUM) of float32 [3, 2]": lambda: dist.all_reduce(torch.ones(3, 2)),
    "all_reduce(SUM) of int64 [2, 3]": lambda: dist.all_reduce(torch.ones(2, 3).long()),
    "all_reduce(MAX) of float32 [2, 3]": lambda: dist.all_reduce(
        torch.ones(2, 3), dist.ReduceOp.MAX
    ),
    "broadcast with root 0 of float32 [2, 3]": lambda: dist.broadcast(torch.ones(2, 3), 0),
    "gather with root 0 of float32 [1]": lambda: dist.gather(torch.ones(1), dst=0),
    "all_gather_into_tensor of float32 [2], but the tensors for all ranks do not fit": lambda: (
        dist.all_gather_into_tensor(torch.ones(5), torch.ones(2))
    ),
}


@on_instep(3)
def test_different_calls_are_shown_side_by_side_and_the_group_lives_on(rank):
    for words, odd in ODD_CALLS.items():
        tensor = torch.ones(2, 3)
        with pytest.raises(instep.DesyncError) as caught:
            odd() if rank == 2 else dist.all_reduce(tensor)
        assert f"ranks 0-1: all_reduce(SUM) of float32 [2, 3]\n  rank 2:    {words}" in str(
            caught.value
        )
        assert tensor.eq(1).all()
        assert len(set(gathered(str(caught.value)))) == 1


@on_instep(2)
def test_an_asynchronous_mismatch_shows_in_the_work_and_the_future(rank):
    work = dist.all_reduce(torch.ones(1 + rank), async_op=True)
    for waitable in (work.get_future(), work):
        with pytest.raises(instep.DesyncError, match="different calls"):
            waitable.wait()


@on_instep(2)
def test_a_call_that_is_wrong_everywhere_loses_nothing(rank):
    with pytest.raises(instep.Error, match="bitwise operations need integers"):
        dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND)
    with pytest.raises(instep.Error, match="do not add up"):
        dist.all_to_all_single(torch.ones(2), torch.ones(2), [1, 1], [5, 5])
    with pytest.raises(instep.DesyncError, match="expects 1 element from rank 1, which sends 2"):
        dist.all_to_all_single(torch.ones(2 + 2 * rank), torch.ones(2 + 2 * rank))
    assert gathered(rank) == [0, 1]


@on_instep(2)
def test_arguments_that_gloo_refuses_on_one_rank(rank):
    with pytest.raises(instep.DesyncError, match=r"(?s)Gloo refused.*rank 0: "):
        dist.scatter(torch.ones(2), [torch.ones(3)] * 2 if rank == 0 else None, src=0)


@on_instep(3, dying=[1])
def test_a_killed_rank_is_named(rank):
    dist.barrier()
    if rank == 1:
        time.sleep(0.1)
        die()
    with pytest.raises(instep.PeerLostError, match=r"lost rank 1 in collective 2 \(all_reduce"):
        dist.all_reduce(torch.ones(3))
    with pytest.raises(instep.PeerLostError, match="earlier error"):
        dist.barrier()


@on_instep(2)
@pytest.mark.parametrize("how", ["exited", "destroyed its process group"])
def test_a_rank_that_leaves_is_named(rank, how):
    dist.barrier()
    if rank == 0:
        with pytest.raises(instep.DesyncError, match=f"finished 1 collective, then {how}"):
            dist.barrier()
    elif how != "exited":
        dist.destroy_process_group()


def test_a_slow_rank_gets_a_warning_with_its_stack(transport, caplog):
    has_warned = flag()

    def load_the_data():
        has_warned.wait()

    def run(rank):
        if rank == 1:
            load_the_data()
        work = dist.barrier(async_op=True)
        if rank == 0:
            wait_until(lambda: "in load_the_data" in caplog.text)
            has_warned.set()
        work.wait()

    launch(run, 3, transport, INSTEP_PATIENCE=0.5, **FAR)


@on_instep(2, INSTEP_PATIENCE=0.5)
def test_a_barrier_against_a_wrappers_step(rank):
    ddp = wrap(mlp())
    words = "blocked in torch.distributed.barrier" if rank == 0 else "then exited"
    with pytest.raises(instep.DesyncError, match=words):
        ordinary(ddp, rank) if rank == 0 else dist.barrier()


@pytest.mark.parametrize("async_op", [False, True])
def test_ctrl_c_ends_a_wait(async_op):
    is_interrupted = flag()

    def run(rank):
        if rank == 1:
            return is_interrupted.wait()
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            work = dist.barrier(async_op=async_op)
            time.sleep(0.1)
            work.wait()
        return is_interrupted.set()

    launch(run, **FAR)


@pytest.mark.parametrize("ends_in_wait", [False, True])
@on_ranks(2, INSTEP_PATIENCE=0.3, **FAR)
def test_an_asynchronous_collective_is_a_deadlock_only_once_it_is_waited_for(rank, ends_in_wait):
    other, total = dist.new_group(backend="gloo"), torch.ones(1)
    if rank == 1:
        dist.barrier(other)
        if not ends_in_wait:
            dist.all_reduce(total)
        return
    work = dist.all_reduce(total, async_op=True)
    time.sleep(1.5)
    if ends_in_wait:
        with pytest.raises(instep.DesyncError, match=r"blocked in torch\.distributed\.barrier"):
            work.wait()
    dist.barrier(other)
    assert ends_in_wait or (work.wait() and total.item() == 2)


@on_instep(2)
def test_an_expanded_tensor_may_be_read_and_is_refused_as_a_result(rank):
    def expanded():
        return torch.ones(1).expand(4)

    for call in (
        lambda: dist.all_reduce(expanded()),
        lambda: dist.all_reduce(expanded() if rank else torch.ones(4)),
        lambda: dist.broadcast(expanded(), 0),
        lambda: dist.reduce(expanded(), 0),
        lambda: dist.all_gather([expanded(), expanded()], torch.ones(4)),
        lambda: dist.reduce_scatter(expanded(), [torch.ones(4)] * 2),
        lambda: dist.all_to_all_single(expanded(), torch.ones(4)),
    ):
        with pytest.raises(instep.Error, match="cannot write to an expanded tensor"):
            call()
    dist.broadcast(tensor := torch.zeros(4) if rank else expanded(), 0)
    dist.reduce(total := expanded() if rank else tensor.clone(), 0)
    assert (tensor.tolist(), total.tolist()) == ([1] * 4, [2 - rank] * 4)
