import os
import pathlib
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep
from oracle import check, check_steps, events, mlp, ordinary, wrap
from ranks import EVERY, gathered, in_soak, on_ranks


def shared_bytes():
    lines = pathlib.Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if "instep-" in line and "memfd" in line]
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def open_segments():
    links = (os.path.realpath(path) for path in pathlib.Path("/proc/self/fd").iterdir())
    return [link for link in links if "memfd:instep-" in link]


@on_ranks(2, 7, transports=["auto", " SHM "])
def test_one_host_gets_a_small_segment_that_goes_with_the_wrapper(size):
    ddp = wrap(mlp())
    assert ddp.stats()["transport"] == "shm"
    assert 0 < shared_bytes() <= size * (4 << 20)
    assert len(open_segments()) == 1
    del ddp
    assert shared_bytes() == 0 and open_segments() == []


@on_ranks(2, transports=["c10d"], backends=["instep"])
def test_the_backend_makes_no_segment_without_shared_memory():
    torch.distributed.all_reduce(total := torch.ones(1))
    assert total.item() == 2 and open_segments() == []


@on_ranks(3, transports=["auto"])
def test_all_fall_back_together_and_say_why_once(rank, monkeypatch):
    attach = instep._C.Segment.attach
    if rank == 2:  # as in another container, where that path is not there
        monkeypatch.setattr(instep._C.Segment, "attach", lambda t, *a: attach("/absent" + t, *a))
    ddp = wrap(mlp())
    check(ddp)
    assert ddp.stats()["transport"] == "c10d"
    (warning,) = [e for theirs in gathered(events(ddp, "warning")) for e in theirs]
    assert "rank 2 cannot reach shared memory" in warning.message
    os.environ["INSTEP_TRANSPORT"] = "shm"
    with pytest.raises(instep.Error, match="INSTEP_TRANSPORT=shm cannot be used"):
        wrap(mlp())


@on_ranks(7, transports=["auto"])
@pytest.mark.parametrize("hosts", [in_soak("aaabbbb"), "abcabca", in_soak("aaaaaab")])
def test_hosts_may_hold_unequal_and_interleaved_ranks(rank, hosts):
    os.environ["INSTEP_HOST"] = hosts[rank]
    torch.manual_seed(rank)
    ddp = wrap(nn.Sequential(mlp(norm=True), nn.Linear(6, 300_000)), bucket_cap_mb=None)
    assert ddp.stats()["transport"] == "shm+c10d"
    assert shared_bytes() <= hosts.count(hosts[rank]) * (4 << 20)
    check_steps(ddp, steps=1)
    ddp.verify()


@on_ranks(2, transports=["auto"])
def test_ranks_on_hosts_of_their_own_use_c10d(rank):
    os.environ["INSTEP_HOST"] = f"node{rank}"
    ddp = wrap(mlp())
    check(ddp)
    assert ddp.stats()["transport"] == "c10d"
    assert events(ddp, "warning") == []


@on_ranks(2, transports=["auto"])
@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("INSTEP_TRANSPORT", "pigeon", "Use one of: auto, shm, c10d"),
        ("INSTEP_PATIENCE", "soon", "positive number of seconds"),
        ("INSTEP_PATIENCE", "-1", "positive number of seconds"),
    ],
)
def test_a_bad_variable_on_one_rank_is_an_error_on_all(rank, name, value, words):
    if rank == 1:
        os.environ[name] = value
    with pytest.raises(instep.Error, match=f"on rank 1, {name} .*{words}"):
        wrap(mlp())
    dist.barrier()


@on_ranks(2, transports=EVERY)
def test_waiting_for_a_slow_rank_keeps_no_core_busy(rank):
    ddp = wrap(mlp())
    if rank == 1:
        time.sleep(2)
    before = time.process_time()
    ordinary(ddp, rank)
    assert time.process_time() - before < 0.5


@on_ranks(3, transports=EVERY)
@pytest.mark.parametrize("interface", ["lo", ""])
def test_a_group_without_gloo_needs_none_from_the_user(monkeypatch, interface):
    """As with NCCL alone."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", interface)
    monkeypatch.setattr(instep._comm.groups, "gloo_devices", lambda group: None)
    check_steps(wrap(mlp(norm=True)))
