"""A rank dies or leaves. The group's timeout is far away, so only a diagnosis ends the wait."""

import ctypes
import gc
import itertools
import multiprocessing
import os
import signal
import socket
import subprocess
import time

import pytest
import torch
import torch.distributed as dist

import instep
from devices import synchronize
from instep._comm.gloo import GlooFactory
from oracle import batch, check, check_steps, events, mlp, ordinary, wrap
from ranks import (
    EVERY,
    die,
    flag,
    gathered,
    launch,
    meet,
    on_every_device,
    on_ranks,
    script_in_a_fork,
    torchrun,
    wait_until,
)
from sharded import Pair

CLONE_NEWNS = 0x00020000
FAR = {"timeout": 600, "deadline": 60}


def die_in_forward(ddp):
    ddp.module[2].register_forward_hook(lambda *_: die())
    ordinary(ddp, 1)


def die_in_backward(ddp):
    ddp.module[0].weight.register_hook(lambda _: die())
    ordinary(ddp, 1)


@on_every_device(2, 3, transports=EVERY, dying=[1], **FAR)
@pytest.mark.parametrize("death", [lambda ddp: die(), die_in_forward, die_in_backward])
def test_a_killed_rank_is_named_and_the_others_can_still_save(rank, death, tmp_path):
    ddp = wrap(mlp())
    pid = gathered(os.getpid())[1]
    for step in range(2):
        ordinary(ddp, rank, step)
    synchronize()
    meet()
    if rank == 1:
        death(ddp)
    with pytest.raises(instep.PeerLostError, match="lost rank 1 in step 3") as caught:
        ordinary(ddp, rank)
    host = os.environ.get("INSTEP_HOST") and "node1"
    assert f"rank 1 (host {host or socket.gethostname()}, pid {pid})" in str(caught.value)
    assert events(ddp, "error")[0].data == {"cause": "lost", "ranks": [1], "step": 3}
    with pytest.raises(instep.PeerLostError, match="earlier error: lost rank 1"):
        ddp(batch(rank))
    assert "would hang" not in str(caught.value)
    torch.save(
        {name: value.cpu() for name, value in ddp.state_dict().items()}, tmp_path / f"{rank}.pt"
    )


@on_ranks(3, transports=["auto"], dying=[2], **FAR)
def test_on_another_host_a_closed_connection_is_the_sign(rank):
    os.environ["INSTEP_HOST"] = f"node{rank}"
    ddp = wrap(mlp())
    ordinary(ddp, rank)
    meet()
    if rank == 2:
        die()
    with pytest.raises(instep.PeerLostError, match=r"host node2.*closed its connection"):
        ordinary(ddp, rank)


def test_losing_the_rank_that_hosts_the_store(transport, tmp_path):
    is_listening, has_stepped = flag(), [flag() for _ in range(3)]

    def connect(rank):
        if rank != 0:
            is_listening.wait()
            return dist.TCPStore("127.0.0.1", int((tmp_path / "port").read_text()))
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        (tmp_path / "port").write_text(str(store.port))
        is_listening.set()
        return store

    def run(rank):
        ddp = wrap(mlp())
        ordinary(ddp, rank)
        has_stepped[rank].set()
        if rank == 0:
            for stepped in has_stepped:
                stepped.wait()
            die()
        with pytest.raises(instep.PeerLostError, match="lost rank 0"):
            ordinary(ddp, rank)

    launch(run, 3, transport, before=connect, dying=[0], **FAR)


@pytest.mark.parametrize("how", ["exited", "dropped the wrapper", "destroyed its process group"])
def test_a_rank_that_stops_early_is_named_with_step_counts(transport_or_accelerator, how):
    has_raised = flag()

    def run(rank):
        ddp = wrap(mlp())
        for step in range(2):
            ordinary(ddp, rank, step)
        synchronize()
        if rank == 1:
            if how == "exited":
                globals()["kept_until_exit"] = ddp
                return
            if how == "dropped the wrapper":
                del ddp
            else:
                dist.destroy_process_group()
            has_raised.wait()
            return
        with pytest.raises(instep.DesyncError, match=r"(?s)join\(\).*skip_backward\(\)") as caught:
            ordinary(ddp, rank)
        has_raised.set()
        assert "ranks 0, 2: finished 2 steps, and went on to step 3" in str(caught.value)
        assert f"rank 1:     finished 2 steps, then {how}" in str(caught.value)

    launch(run, 3, transport_or_accelerator, **FAR)


@on_ranks(2, transports=EVERY)
def test_forked_workers_disturb_nothing(rank):
    ddp = wrap(mlp())
    data = [batch(rank, step) for step in range(4)]
    for _ in range(2):
        for x in torch.utils.data.DataLoader(data, batch_size=None, num_workers=2):
            ddp(x).sum().backward()
    if (child := os.fork()) == 0:
        try:
            ordinary(ddp, rank)
        except instep.Error as error:
            del ddp
            gc.collect()
            os._exit(0 if "forked process" in str(error) else 1)
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    check_steps(ddp)


@pytest.mark.parametrize("transport", ["shm", "c10d"])
def test_a_forked_child_does_not_hide_its_parents_death(transport):
    has_raised = flag()

    def run(rank):
        ddp = wrap(mlp())
        check(ddp)
        meet()
        if rank == 1:
            if os.fork() == 0:  # holds the parent's sockets open
                has_raised.wait()
                os._exit(0)
            die()
        with pytest.raises(instep.PeerLostError, match="lost rank 1"):
            ordinary(ddp, rank)
        has_raised.set()

    launch(run, 2, transport, dying=[1], **FAR)


SCRIPT = """
import os, sys, torch, torch.distributed as dist, instep

def train(rank, store, crash):
    if not dist.is_initialized():
        dist.init_process_group("gloo", store, rank=rank, world_size=2)
    ddp = instep.DistributedDataParallel(torch.nn.Linear(2, 2))
    for step in range(3):
        if crash and (rank, step) == (1, 2):
            raise KeyError("label")
        ddp(torch.ones(2)).sum().backward()
    return ddp

if __name__ == "__main__":
    if len(sys.argv) > 1:
        spawn = torch.multiprocessing.get_context("spawn")
        ranks = [spawn.Process(target=train, args=(r, sys.argv[1], True)) for r in range(2)]
        [rank.start() for rank in ranks]
        [rank.join() for rank in ranks]
    else:
        kept = []
        for os.environ["INSTEP_TRANSPORT"] in ("shm", "c10d"):
            kept.append(train(int(os.environ["RANK"]), None, False))
        assert [ddp.stats()["transport"] for ddp in kept] == ["shm", "c10d"]
"""


def test_a_healthy_job_ends_in_silence_on_either_transport(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    result = torchrun(tmp_path / "job.py")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_an_uncaught_exception_is_quoted_to_the_others(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    result = script_in_a_fork(tmp_path / "job.py", f"file://{tmp_path}/store")
    assert "instep.PeerLostError: lost rank 1 in step 3" in result.stderr
    assert "then crashed with KeyError: 'label'" in result.stderr


@pytest.mark.parametrize(("transport", "nth"), [("shm", 1), ("c10d", 2), ("c10d", 4), ("hosts", 2)])
@pytest.mark.parametrize("is_killed", [True, False])
def test_a_rank_that_ends_while_gloo_connects_is_named(transport, nth, is_killed):
    size = 2 if transport == "shm" else 3
    has_heard = {rank: flag() for rank in range(size) if rank != 1}

    def run(rank):
        calls, make = itertools.count(1), GlooFactory.make

        def strike(*arguments):
            if next(calls) == nth:
                os.kill(os.getpid(), signal.SIGKILL if is_killed else signal.SIGINT)
                time.sleep(600)
            return make(*arguments)

        if rank == 1:
            GlooFactory.make = strike
            with pytest.raises(KeyboardInterrupt):
                wrap(mlp())
            return
        with pytest.raises(instep.Error, match=r"(lost )?rank 1 (in|stopped|did not take part)"):
            wrap(mlp())
        has_heard[rank].set()
        for theirs in has_heard.values():
            theirs.wait()

    launch(run, size, transport, dying=[1] * is_killed, **FAR)


@pytest.mark.sim
def test_on_nccl_alone_a_rank_that_freezes_while_gloo_connects_is_named_at_the_timeout():
    def run(rank):
        if rank == 1:
            GlooFactory.make = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(instep.PeerLostError, match="rank 1 did not take part"):
            wrap(mlp())

    launch(run, 2, "sim", dying=[1], timeout=2)


@pytest.mark.parametrize("during", ["backward", "update"])
@on_ranks(2, dying=[1], **FAR)
def test_under_oss_the_error_says_what_is_gone(rank, during):
    pair = Pair()
    pair.train(1)
    meet()
    if rank == 1 and during == "backward":
        die()
    pair.oss.optim.register_step_post_hook(lambda *_: die() if rank == 1 else None)
    with pytest.raises(instep.PeerLostError, match="optimizer's state is gone") as caught:
        ordinary(pair.model, rank)
        pair.oss.step()
    assert "can still save" not in str(caught.value)
    assert caught.match("parameters are whole" if during == "backward" else "only partly updated")
    if during == "backward":
        pair.compare()


def test_a_peer_that_proc_hides_is_not_taken_for_dead():
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode != 0:
        pytest.skip("needs the right to make mount namespaces")
    pids = multiprocessing.RawArray("i", 2)

    def hide_peer(rank):
        pids[rank] = os.getpid()
        wait_until(lambda: all(pids))
        assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
        for arguments in ["--make-rprivate /", f"-t tmpfs none /proc/{pids[1 - rank]}"]:
            subprocess.run(["mount", *arguments.split()], check=True)

    def run(rank):
        ddp = wrap(mlp())
        time.sleep(0.6 * rank)
        check(ddp)

    launch(run, 2, "c10d", before=hide_peer)


def test_an_early_exit_is_noticed_in_the_oldest_of_many_wrappers():
    kept = []

    def run(rank):
        kept.extend(wrap(torch.nn.Linear(2, 2)) for _ in range(135))
        kept[0](torch.ones(2)).sum().backward()
        if rank == 0:
            with pytest.raises(instep.DesyncError, match=r"rank 1: +finished 1 step, then exited"):
                kept[0](torch.ones(2)).sum().backward()

    launch(run, 2, "shm", timeout=600, deadline=60)
