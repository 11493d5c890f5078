"""What a rank holds and asks grows with the hosts, and never with the ranks."""

import os
import signal
from unittest import mock

import pytest
import torch.distributed as dist

import instep
from devices import ACCELERATORS, case
from oracle import events, mlp, ordinary, wrap
from ramp import Ramp, checked_step
from ranks import die, flag, launch, meet

# Unequal hosts. Rank 4 is linked to rank 5 alone on the other host, and rank 6 to none.
HOSTS = "aabbaba"


def on_hosts(body, where="auto", hosts=HOSTS, **options):
    """With the monitors linked as in a large group."""

    def before(rank):
        os.environ["INSTEP_HOST"] = hosts[rank]
        mock.patch("instep._comm.monitor.MOST_FULLY_LINKED", 1).start()

    return launch(body, len(hosts), where, before=before, **options)


def descriptors():
    return len(os.listdir("/proc/self/fd"))


class CountingStore(dist.Store):
    """Counts the keys that are read, which leaves out polling."""

    def __init__(self, store):
        super().__init__()
        self.store, self.reads = store, 0

    def get(self, key):
        self.reads += 1
        return self.store.get(key)


for _name in ("set", "add", "check", "wait", "compare_set", "delete_key"):
    setattr(CountingStore, _name, lambda self, *args, name=_name: getattr(self.store, name)(*args))


def test_on_four_hosts_more_ranks_cost_each_no_more_descriptors_and_store_reads(tmp_path):
    def costs(size):
        stores = []

        def before(rank):
            os.environ["INSTEP_HOST"] = f"node{rank * 4 // size}"
            stores.append(CountingStore(dist.FileStore(f"{tmp_path}/{size}", -1)))
            return stores[0]

        def run(rank):
            meet()
            held, reads = descriptors(), stores[0].reads
            checked_step(ddp := wrap(Ramp(1000)), rank, size, 0)
            assert ddp.stats()["transport"] == "shm+c10d"
            added = descriptors() - held, stores[0].reads - reads
            meet()
            return added

        added, reads = zip(*launch(run, size, before=before), strict=True)
        return max(added), sum(reads) / size

    few, many = costs(8), costs(20)
    assert many[0] <= few[0]
    assert 0 < many[1] <= few[1]


@pytest.mark.parametrize("where", [case(kind, kind=kind) for kind in ("auto", *ACCELERATORS)])
@pytest.mark.parametrize("victim", [0, 6])
def test_every_survivor_names_a_dead_rank_that_few_are_linked_to(where, victim):
    def run(rank):
        ddp = wrap(mlp())
        ordinary(ddp, rank)
        [param.grad.cpu() for param in ddp.parameters()]
        meet()
        if rank == victim:
            die()
        with pytest.raises(instep.PeerLostError, match=f"^lost rank {victim} in step 2"):
            ordinary(ddp, rank)

    on_hosts(run, where, dying=[victim], timeout=600, deadline=60)


def test_every_survivor_names_a_rank_of_a_lost_host():
    def run(rank):
        ddp = wrap(mlp())
        meet()
        if HOSTS[rank] == "b":
            die()
        with pytest.raises(instep.PeerLostError, match=r"^lost rank [235] "):
            ordinary(ddp, rank)

    on_hosts(run, dying=[2, 3, 5], timeout=600, deadline=60)


def test_every_rank_learns_of_one_that_left_early():
    def run(rank):
        ddp = wrap(mlp())
        if rank != 6:
            with pytest.raises(instep.DesyncError, match=r"^rank 6 stopped while others went on"):
                ordinary(ddp, rank)

    on_hosts(run, timeout=600, deadline=60)


def test_a_late_rank_is_named_by_those_linked_to_it_and_training_goes_on():
    warned = [flag() for _ in HOSTS]

    def run(rank):
        ddp = wrap(Ramp(1000))
        ddp.logger.add_callback(lambda event: event.kind == "warning" and warned[rank].set())
        if rank == 6:
            for linked in (0, 1, 4):
                warned[linked].wait()
        checked_step(ddp, rank, len(HOSTS), 0)
        return [event.data["ranks"] for event in events(ddp, "warning")]

    named = on_hosts(run, INSTEP_PATIENCE=1)
    assert all(6 in named[linked][0] for linked in (0, 1, 4))
    assert not any(6 in ranks for other in (2, 3, 5) for ranks in named[other])


def test_a_frozen_rank_ends_every_wait_at_the_timeout():
    def run(rank):
        ddp = wrap(mlp())
        meet()
        if rank == 6:
            os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(instep.PeerLostError, match=r"(?s)for rank 6.*is stopped.*timeout"):
            ordinary(ddp, rank)

    def shortly(rank):
        mock.patch("instep._comm.groups.timeout_of", return_value=4.0).start()
        run(rank)

    on_hosts(shortly, dying=[6], deadline=60)
