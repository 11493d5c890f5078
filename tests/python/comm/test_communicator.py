"""A communicator is made from a store and a list of members, and replaced under a live wrapper."""

import copy
import datetime

import pytest
import torch
import torch.distributed as dist

import instep
from instep._comm import groups
from oracle import (
    Layers,
    assert_gradients,
    batch,
    check_steps,
    descend,
    mean_gradients,
    mlp,
    ordinary,
    wrap,
)
from ranks import EVERY, TRANSPORTS, die, launch, meet, on_every_device, on_ranks


def group_of(members):
    """It asks nothing of the default group but its store."""
    store = dist.PrefixStore(f"members {members}", dist.group.WORLD.get_group_store())
    return groups.from_store(store, members, dist.get_rank(), datetime.timedelta(seconds=60))


def train_among(members, ddp, turn=ordinary, steps=3):
    for step in range(steps):
        ddp.zero_grad()
        means = mean_gradients(ddp.module, lambda m, r, step=step: turn(m, r, step), members)
        turn(ddp, dist.get_rank(), step)
        assert_gradients(ddp.module, means)
        descend(ddp)


def backwards_through_the_layers(model, rank, step=0):
    """The plan that this teaches is not the one that a new wrapper guesses."""
    model(lambda f: f[0](f[2](f[1](batch(rank, step))))).square().mean().backward()


@on_ranks(3, transports=EVERY)
def test_members_need_no_other_group_and_take_their_ranks_from_the_list(rank):
    members = [2, 0]
    if rank in members:
        torch.manual_seed(rank)
        ddp = wrap(mlp(), process_group=group_of(members))
        torch.manual_seed(members[0])
        torch.testing.assert_close(ddp.module.state_dict(), mlp().state_dict(), atol=0, rtol=0)
        train_among(members, ddp)
    meet()


@pytest.mark.parametrize("lost", [0, 1])
@pytest.mark.parametrize("transport", [*TRANSPORTS, "hosts"])
def test_survivors_go_on_with_the_same_wrapper(lost, transport):
    def run(rank):
        ddp = wrap(mlp())
        check_steps(ddp)
        meet()
        if rank == lost:
            die()
        with pytest.raises(instep.PeerLostError, match=f"lost rank {lost}"):
            ordinary(ddp, rank)
        survivors = [other for other in range(3) if other != lost]
        ddp._update_process_group(group_of(survivors))
        train_among(survivors, ddp)

    launch(run, 3, transport, dying=[lost])


@pytest.mark.parametrize("newcomer", [0, 2])
@on_every_device(3)
def test_a_newcomer_takes_the_plan_that_the_others_have_learnt(rank, newcomer):
    old = [other for other in range(3) if other != newcomer]
    few, alone = dist.new_group(old), dist.new_group([newcomer])
    ddp = wrap(Layers(), process_group=few if rank in old else alone)
    first = copy.deepcopy(ddp.module.state_dict())
    if rank in old:
        check_steps(ddp, backwards_through_the_layers, steps=5)
        ddp.module.load_state_dict(first)
    ddp._update_process_group(dist.new_group())
    check_steps(ddp, backwards_through_the_layers, steps=5)


@on_ranks(3)
def test_ranks_with_one_version_number_and_other_sources_are_refused(rank):
    with pytest.MonkeyPatch.context() as patch:
        if rank == 1:
            patch.setattr("instep._comm.members.package_digest", lambda: "0123456789abcdef")
        with pytest.raises(instep.MismatchError, match=r"different versions.*sources 0123456789ab"):
            wrap(mlp())
    check_steps(wrap(mlp()))


@on_ranks(2, transports=["shm"])
def test_a_rendezvous_leaves_no_key_behind():
    def keys():
        meet()
        found = sorted(dist.group.WORLD.get_group_store().list_keys())
        meet()
        return found

    wrap(mlp())
    before = keys()
    wrap(mlp())
    assert keys() == before
