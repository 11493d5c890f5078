"""Faults on a real link between two network namespaces."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep
from instep._comm.addresses import matches_nccl_pattern
from oracle import check, events, mlp, ordinary, wrap
from ranks import die, flag, launch, meet


def store_kept_by_rank_0(address):
    """Make it before ``launch``. Each rank calls it, on its own host."""
    is_listening = flag()

    def connect(rank):
        if rank != 0:
            is_listening.wait()
        made = dist.TCPStore(address, 29500, is_master=rank == 0, wait_for_workers=False)
        is_listening.set()
        return made

    return connect


def train_until_cut(hosts, rank):
    ddp = wrap(mlp())
    check(ddp)
    meet()
    store = dist.group.WORLD.get_group_store()  # a file, so it needs no link
    if rank == 0:
        hosts.set_link("down")
        store.set("cut", "")
    store.wait(["cut"])
    return ddp


def test_a_cut_link_is_a_warning_and_training_goes_on_when_it_is_mended(hosts):
    def run(rank):
        ddp = train_until_cut(hosts, rank)
        if rank == 0:
            ddp.logger.add_callback(lambda event: event.kind == "warning" and hosts.set_link("up"))
        check(ddp)
        return events(ddp, "warning")

    (warning,), _ = launch(run, before=hosts.enter, INSTEP_PATIENCE=1)
    assert "host node1" in warning.message
    assert "does not answer (frozen, or cut off); last seen after step 1" in warning.message


def test_a_link_that_stays_cut_is_an_error_on_both_sides_at_the_timeout(hosts):
    def run(rank):
        ddp = train_until_cut(hosts, rank)
        with pytest.raises(instep.PeerLostError, match=f"(?s)for rank {1 - rank}.*cut off"):
            ordinary(ddp, rank)

    launch(run, before=hosts.enter, timeout=4)


@pytest.mark.parametrize("is_first", [False, True])
def test_a_store_that_is_cut_off_ends_the_set_up_of_a_wrapper_at_the_timeout(hosts, is_first):
    connect, has_wrapped, is_cut = store_kept_by_rank_0("10.77.0.1"), flag(), flag()

    def before(rank):
        hosts.enter(rank)
        return connect(rank)

    def run(rank):
        dist.barrier() if is_first else check(wrap(mlp()))
        if rank == 0:
            has_wrapped.wait()
            hosts.set_link("down")
            is_cut.set()
        else:
            has_wrapped.set()
            is_cut.wait()
        theirs = "did not take part" if is_first else "store did not answer"
        with pytest.raises(instep.PeerLostError, match=["rank 1", theirs][rank]):
            wrap(mlp())

    launch(run, before=before, timeout=3, deadline=40)


def test_a_rank_killed_on_the_other_host(hosts):
    def run(rank):
        ddp = wrap(mlp())
        check(ddp)
        meet()
        if rank == 3:
            die()
        with pytest.raises(instep.PeerLostError, match=r"(?s)lost rank 3.*host node1"):
            ordinary(ddp, rank)

    launch(run, 4, before=lambda rank: hosts.enter(rank // 2), dying=[3], timeout=600, deadline=60)


def bytes_from_this_host(hosts, host, action):
    dist.barrier()
    before = hosts.bytes_sent(host)
    dist.barrier()
    action()
    dist.barrier()
    return hosts.bytes_sent(host) - before


@pytest.mark.parametrize("host_of", [(0, 1), (0, 0, 1, 1), (0, 1, 1, 0, 1)])
def test_each_host_sends_the_gradients_once(hosts, host_of):
    def run(rank):
        ddp = wrap(nn.Linear(2000, 2000), bucket_cap_mb=None)
        loss = ddp(torch.ones(2000)).sum()
        sent = bytes_from_this_host(hosts, host_of[rank], loss.backward)
        assert 0.99 < sent / ddp.stats()["bytes"] < 1.1

    launch(run, len(host_of), before=lambda rank: hosts.enter(host_of[rank]))


@pytest.mark.parametrize("host_of", [(0, 1), (0, 0, 1, 1), (0, 1, 1, 0)])
def test_a_sharded_step_sends_no_more_than_that(hosts, host_of):
    def run(rank):
        module = nn.Sequential(*(nn.Linear(1000, 1000) for _ in range(4)))
        oss = instep.OSS(module.parameters(), lr=0.1)
        model = instep.ShardedDataParallel(module, oss)

        def step():
            oss.zero_grad()
            model(torch.ones(1000)).sum().backward()
            oss.step()

        step()
        size = sum(param.nbytes for param in module.parameters())
        assert 0.99 < bytes_from_this_host(hosts, host_of[rank], step) / size < 1.1

    launch(run, len(host_of), before=lambda rank: hosts.enter(host_of[rank]))


@pytest.mark.parametrize("host_of", [(0, 1), (0, 0, 1, 1)])
def test_the_backends_reductions_cross_the_network_once(hosts, host_of):
    def run(rank):
        whole = torch.ones(4_000_000)
        part = torch.empty(len(whole) // len(host_of))

        def share_sent(action):
            return bytes_from_this_host(hosts, host_of[rank], action) / whole.nbytes

        scattered = share_sent(lambda: dist.reduce_scatter(part, list(whole.chunk(len(host_of)))))
        assert scattered == pytest.approx(0.5, abs=0.05)
        assert share_sent(lambda: dist.reduce(whole, 0)) == pytest.approx(host_of[rank], abs=0.05)

    launch(run, len(host_of), backend="instep", before=lambda rank: hosts.enter(host_of[rank]))


# A group that is NCCL alone, on hosts whose own names resolve to 127.0.1.1.


def launch_on_debian(hosts, folder, body, store="node0", **env):
    """Two ranks on the first host, which keeps the store, and one on the second."""
    connect = store_kept_by_rank_0(store)

    def before(rank):
        hosts.enter_as_debian(rank // 2, folder)
        os.environ.update(env)
        return None if store is None else connect(rank)

    return launch(body, 3, "sim", before=before, timeout=600, deadline=60)


@pytest.mark.sim
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"store": "10.77.0.1"},
        {"store": None},
        {"NCCL_SOCKET_IFNAME": "lin"},
        {"NCCL_SOCKET_IFNAME": "^docker"},
        {"NCCL_SOCKET_IFNAME": "docker", "GLOO_SOCKET_IFNAME": "link0"},
    ],
    ids=str,
)
def test_a_job_that_runs_on_nccl_needs_no_further_settings(hosts, tmp_path, settings):
    def run(rank):
        ddp = wrap(mlp())
        check(ddp)
        assert ddp.stats()["transport"] == "shm+c10d"

    hosts.add_dead_end("docker0", is_silent=True)
    launch_on_debian(hosts, tmp_path, run, **settings)


@pytest.mark.sim
@pytest.mark.parametrize(
    ("name", "value", "is_silent", "words"),
    [
        ("GLOO_SOCKET_IFNAME", "lo", False, "cannot reach the loopback address of ranks 0-2"),
        ("NCCL_SOCKET_IFNAME", "=link", False, "no address to listen on for ranks 0-2"),
        ("NCCL_SOCKET_IFNAME", "eth", False, "host node1, at 10.78.0.2, chosen by NCCL_SOCKET"),
        ("NCCL_SOCKET_IFNAME", "eth", True, "still trying after 2 s"),
    ],
)
def test_a_connection_that_cannot_be_made_is_the_same_error_on_every_rank(
    hosts, tmp_path, monkeypatch, name, value, is_silent, words
):
    def run(rank):
        with pytest.raises(instep.Error) as caught:
            wrap(mlp())
        return str(caught.value)

    monkeypatch.setattr(instep._comm.gloo, "_CONNECT_SECONDS", 2)
    hosts.add_dead_end("eth0", is_silent)
    (message,) = set(launch_on_debian(hosts, tmp_path, run, **{name: value}))
    for part in (words, "ranks 0-1: host node0", "Set NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME"):
        assert part in message


@pytest.mark.parametrize(
    ("pattern", "chosen"),
    [
        ("eth", ["eth0", "eth10"]),
        ("=eth1,ib0", ["ib0"]),
        ("ib, eth1", ["eth10", "ib0"]),
        ("^docker,lo", ["eth0", "eth10", "ib0"]),
        ("^=eth,lo", ["docker0", "eth0", "eth10", "ib0"]),
    ],
)
def test_nccls_syntax_for_interfaces(pattern, chosen):
    names = ["docker0", "eth0", "eth10", "ib0", "lo"]
    assert [name for name in names if matches_nccl_pattern(name, pattern)] == chosen
