"""Ranks are alive, but late or doing different things."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import instep
from oracle import assert_gradients, batch, check, events, mean_gradients, mlp, ordinary, wrap
from ranks import EVERY, flag, gathered, launch, meet, on_every_device, on_ranks, wait_until

IMPATIENT = {"INSTEP_PATIENCE": 0.5, "timeout": 600, "deadline": 60}


def on_warning(ddp, action):
    ddp.logger.add_callback(lambda event: event.kind == "warning" and action())


def test_a_slow_rank_gets_one_warning_with_its_stack_and_training_goes_on(transport_or_accelerator):
    has_warned = flag()

    def save_a_long_checkpoint():
        has_warned.wait()
        time.sleep(1.5)

    def run(rank):
        ddp = wrap(mlp())
        check(ddp)
        on_warning(ddp, has_warned.set)
        if rank == 0:
            save_a_long_checkpoint()
        check(ddp)
        return events(ddp, "warning")

    (), *others = launch(run, 3, transport_or_accelerator, **IMPATIENT)
    for (warning,) in others:
        assert (warning.data["cause"], warning.data["ranks"]) == ("slow", [0])
        assert "is running, after step 1" in warning.message
        assert "in save_a_long_checkpoint" in warning.message


@on_every_device(2, **IMPATIENT)
def test_a_stopped_rank_is_described_and_may_come_back(rank):
    ddp = wrap(mlp())
    pid = gathered(os.getpid())[1]
    ordinary(ddp, rank)
    meet()
    if rank == 1:
        os.kill(pid, signal.SIGSTOP)
    else:
        on_warning(ddp, lambda: os.kill(pid, signal.SIGCONT))
    check(ddp)
    if rank == 0:
        assert "is stopped (by a signal or a debugger)" in events(ddp, "warning")[0].message


def test_the_groups_timeout_ends_the_wait_with_the_same_facts(transport_or_accelerator):
    has_raised = flag()

    def run(rank):
        ddp = wrap(mlp())
        if rank == 1:
            has_raised.wait()
            wait_until(lambda: events(ddp, "error"))  # it is told, wherever it is
            return
        with pytest.raises(instep.PeerLostError, match=r"(?s)for rank 1.*stack.*group's timeout"):
            ordinary(ddp, rank)
        has_raised.set()
        assert len(events(ddp, "warning")) == 1  # at half the timeout

    launch(run, 2, transport_or_accelerator, timeout=4)


@on_ranks(3, **IMPATIENT)
@pytest.mark.parametrize("name", ["barrier", "all_reduce"])
def test_a_rank_blocked_in_torchs_collective_is_a_deadlock(rank, name):
    ddp = wrap(mlp())
    ordinary(ddp, rank)
    if rank != 2:
        with pytest.raises(instep.DesyncError) as caught:
            ordinary(ddp, rank)
        assert "ranks 0-1: waiting in step 2" in str(caught.value)
        assert f"rank 2:    blocked in torch.distributed.{name} after step 1" in str(caught.value)
    dist.barrier() if name == "barrier" else dist.all_reduce(torch.ones(1))


@on_ranks(2, **IMPATIENT)
def test_a_rank_that_waits_on_an_asynchronous_collective_is_shown_doing_so(rank):
    ddp = wrap(mlp())
    if rank == 0:
        on_warning(ddp, lambda: dist.all_reduce(torch.ones(1)))
    else:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        work.wait()
    ordinary(ddp, rank)
    assert rank == 1 or "work.wait()" in events(ddp, "warning")[0].message


@on_ranks(3, **IMPATIENT)
def test_a_collective_that_others_will_complete_is_no_deadlock(rank):
    pair = dist.new_group([1, 2])
    ddp = wrap(mlp())
    if rank == 2:
        time.sleep(2.5)
    if rank != 0:
        dist.barrier(pair)
    check(ddp)


@on_every_device(2, **IMPATIENT)
def test_two_wrappers_in_opposite_order(rank):
    wrappers = [wrap(mlp()), wrap(mlp())]
    with pytest.raises(instep.DesyncError, match="in different wrappers"):
        ordinary(wrappers[rank], rank)


@on_every_device(3, **IMPATIENT)
@pytest.mark.parametrize("waits_in", ["a call of a sharded optimizer", "the training loop"])
def test_a_rank_that_skips_a_batch_is_told_so(rank, waits_in):
    ddp, data = wrap(mlp()), torch.zeros(30)
    loader = torch.utils.data.DataLoader(data, batch_sampler=instep.GlobalBatchSampler(data, 3))
    kind = instep.OSS if "optimizer" in waits_in else torch.optim.SGD
    optimizer = kind(ddp.parameters(), lr=0.1)
    with (
        pytest.raises(instep.DesyncError, match=rf"(?s)^rank 1 skipped a step.*{waits_in}"),
        instep.Run(ddp, loader, optimizer) as run,
    ):
        for _ in run.batches():
            if (rank, run.step) != (1, 2):
                ordinary(ddp, rank)
            optimizer.step()


@on_ranks(2)
def test_the_rank_that_first_sees_crossed_wrappers_tells_the_other_before_leaving(rank):
    os.environ["INSTEP_PATIENCE"] = "0.1" if rank == 0 else "60"  # so that rank 0 asks sooner
    wrappers = [wrap(mlp()), wrap(mlp())]
    time.sleep(0.3 * rank)
    with pytest.raises(instep.DesyncError, match="in different wrappers"):
        ordinary(wrappers[rank], rank)


@on_every_device(2)
def test_two_wrappers_that_one_backward_reaches_in_opposite_order(rank, size):
    wrappers = [wrap(mlp()), wrap(mlp())]
    expected = [mean_gradients(ddp.module, ordinary, range(size)) for ddp in wrappers]
    sum(ddp(batch(rank)).square().mean() for ddp in wrappers[:: 1 - 2 * rank]).backward()
    for ddp, gradients in zip(wrappers, expected, strict=True):
        assert_gradients(ddp.module, gradients)


@on_every_device(2)
def test_a_buffer_sync_against_a_gradient(rank):
    ddp = wrap(mlp(norm=True))
    output = ddp(batch(rank))
    with pytest.raises(instep.DesyncError, match="rank 1: syncing buffers before a forward"):
        ddp(batch(rank)) if rank == 1 else output.sum().backward()


@on_every_device(3, transports=EVERY, timeout=600, deadline=60)
def test_a_backward_that_raises_on_one_rank_is_reported_to_the_others(rank):
    ddp = wrap(mlp())
    check(ddp)
    hook = ddp.module[2].weight.register_hook(lambda grad: 1 / 0 if rank == 1 else grad)
    error, words = (ZeroDivisionError, None) if rank == 1 else (instep.DesyncError, "on rank 1")
    with pytest.raises(error, match=words):
        ordinary(ddp, rank)
    hook.remove()
    check(ddp)


def test_ctrl_c_ends_a_wait_and_tells_the_others(transport_or_accelerator):
    is_interrupted, has_heard = flag(), flag()

    def run(rank):
        ddp = wrap(mlp())
        if rank == 1:
            is_interrupted.wait()
            with pytest.raises(instep.DesyncError, match="was interrupted"):
                ordinary(ddp, rank)
            return has_heard.set()
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            ordinary(ddp, rank)
        is_interrupted.set()
        has_heard.wait()

    launch(run, 2, transport_or_accelerator, timeout=600, deadline=60)
