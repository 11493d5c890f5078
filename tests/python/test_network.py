"""Faults on a real link between two network namespaces."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep
from network import two_hosts
from oracle import check, events, mlp, ordinary, wrap
from ranks import die, launch, meet


@pytest.fixture
def hosts():
    with two_hosts() as made:
        if made is None:
            pytest.skip("needs iproute2, and the right to make network namespaces")
        yield made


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


@pytest.mark.parametrize("host_of", [(0, 1), (0, 0, 1, 1), (0, 1, 1, 0, 1)])
def test_each_host_sends_the_gradients_once(hosts, host_of):
    def run(rank):
        ddp = wrap(nn.Linear(2000, 2000), bucket_cap_mb=None)
        dist.barrier()
        before = hosts.bytes_sent(host_of[rank])
        dist.barrier()
        ddp(torch.ones(2000)).sum().backward()
        dist.barrier()
        assert 0.99 < (hosts.bytes_sent(host_of[rank]) - before) / ddp.stats()["bytes"] < 1.1

    launch(run, len(host_of), before=lambda rank: hosts.enter(host_of[rank]))
