"""Buckets that share a backend with the user's collectives keep one order on all ranks.

On the CPU instep's backend plays that part: it completes work late, and fails when calls differ.
"""

import functools
import random
import select
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import instep
from devices import here, synchronize
from oracle import batch, check, check_steps, events, mlp, ordinary, wrap
from ranks import die, meet, on_accelerators, on_every_device, on_simulator, wait_until
from sharded import Pair

on_shared_group = functools.partial(on_every_device, transports=["c10d"], cpu_backend="instep")


class Branches(nn.Module):
    """No two parameters have the same size, so no two buckets can be taken for each other."""

    def __init__(self):
        super().__init__()
        self.params = nn.ParameterList(torch.randn(7 + i) for i in range(6))

    def forward(self, x, used=range(6), after_each=lambda i, hidden: None):
        for i in used:
            x = (x * self.params[i].mean()).tanh()
            x = x if (changed := after_each(i, x)) is None else changed
        return x.sum()


def on_the_users_group(hooked=False):
    with pytest.MonkeyPatch.context() as patch:
        if here().type == "cpu":
            patch.setattr(instep._comm.groups, "carries_cpu_without_gloo", lambda _: True)
        ddp = wrap(Branches())
    if hooked:
        ddp.register_comm_hook(None, allreduce_hook)
    return ddp


def tally(_=None):
    dist.all_reduce(total := torch.ones(1, device=here()))
    assert total.item() == dist.get_world_size()


def turn_with_collective(ddp, model, rank, step, used):
    def after_each(i, hidden):
        if model is ddp:
            hidden.register_hook(
                lambda _: time.sleep(random.Random(f"{rank} {step} {i}").random() / 200)
            )
            if i == 0:
                hidden.register_hook(tally)

    model(batch(rank, step), used, after_each).backward()


@on_shared_group(3)
@pytest.mark.parametrize("hooked", [False, True])
def test_alone_on_the_group_buckets_overlap_from_the_second_step(rank, hooked):
    def turn(model, rank, step):
        time.sleep(0.02 * (model is ddp and rank == step))
        model(batch(rank, step)).backward()

    ddp = on_the_users_group(hooked)
    check_steps(ddp, turn)
    assert ddp.stats()["buckets_started_early"] == 2 * 6
    check_steps(ddp, lambda model, r, step: model(batch(r), range((r + step) % 3, 6)).backward())


@on_shared_group(3)
@pytest.mark.parametrize("hooked", [False, True])
def test_with_collectives_in_backward_ranks_may_still_use_different_parameters(hooked):
    def turn(model, rank, step):
        used = [0, *random.Random(f"{rank} {step}").sample(range(1, 6), 3)]
        turn_with_collective(ddp, model, rank, step, used if step > 1 else range(6))

    ddp = on_the_users_group(hooked)
    check_steps(ddp, turn, steps=8)


@on_shared_group(2)
def test_a_collective_in_forward_holds_that_steps_buckets(rank):
    def turn(model, rank, step):
        if step != 2:
            return model(batch(rank)).backward()

        def sync_batch_norm(i, hidden):
            if model is ddp and i == 0:
                tally()
                hidden.register_hook(tally)

        return model(batch(rank), range(6 - rank), sync_batch_norm).backward()

    ddp = on_the_users_group()
    check_steps(ddp, turn, steps=4)


@on_shared_group(2)
@pytest.mark.parametrize("hooked", [False, True])
def test_a_first_collective_in_a_later_backward_is_safe_on_equal_graphs(hooked):
    ddp = on_the_users_group(hooked)
    check_steps(ddp, lambda model, rank, _: model(batch(rank)).backward())
    check_steps(ddp, lambda *arguments: turn_with_collective(ddp, *arguments, range(6)))


@on_simulator(2)
def test_on_different_graphs_it_is_an_error_and_never_silent(rank, device):
    def after_each(i, hidden):
        if i == 0:
            hidden.register_hook(lambda _: dist.all_reduce(torch.ones(1, device=device)))

    ddp = on_the_users_group()
    check_steps(ddp, lambda model, rank, _: model(batch(rank)).backward())
    with pytest.raises(instep.DesyncError, match="for the first time in step 4"):
        ddp(batch(rank), range(6 - rank), after_each).backward()
    synchronize()
    assert all(finding.startswith("mismatch") for finding in torch.sim.take_findings())


@on_simulator(3, backends=["cpu:gloo,nccl"], INSTEP_PATIENCE=0.5, deadline=30)
@pytest.mark.parametrize("case", ["appears", "moves", "on the CPU"])
def test_if_hosts_then_wait_for_their_devices_the_error_comes_all_the_same(case, rank, device):
    class Collective(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, is_here):
            ctx.is_here = is_here
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            if ctx.is_here and case == "on the CPU":
                synchronize()
                dist.all_reduce(torch.ones(1))
            elif ctx.is_here:
                dist.all_reduce(total := torch.ones(1, device=device))
                total.item()
            return gradient, None

    def turn(used, place):
        ddp(batch(rank), used, lambda i, x: Collective.apply(x, i == place)).backward()

    ddp = on_the_users_group()
    for _ in range(3):
        turn(range(6), None if case == "appears" else 2)
    torch.sim.stall_on_mismatch()
    with pytest.raises(instep.DesyncError, match="at different points among\nthe buckets"):
        turn(range(6 - (rank == 1 and case != "moves")), 2 + (rank == 1 and case == "moves"))
    meet()


@on_simulator(2, backends=["cpu:gloo,nccl"], INSTEP_PATIENCE=0.2)
def test_a_rank_that_is_only_slow_in_backward_is_no_such_error(rank):
    def collective(_):
        select.select([], [], [], rank)  # which instep cannot tell from a wait for the device
        dist.all_reduce(torch.ones(1))
        tally()

    def after_each(i, hidden):
        if i == 2:
            hidden.register_hook(collective)

    ddp = on_the_users_group()
    check_steps(ddp, lambda model, rank, _: model(batch(rank)).backward())
    ddp(batch(rank), range(6), after_each).backward()
    assert events(ddp, "error") == []


@on_shared_group(2)
def test_on_another_group_it_cannot_pair_and_holds_buckets_from_then_on(rank, device):
    def turn(model, rank, step):
        def after_each(i, hidden):
            if i == 0 and model is ddp:
                hidden.register_hook(
                    lambda _: dist.all_reduce(torch.ones(1).to(device), group=other)
                )

        model(batch(rank), range(6 - rank), after_each).backward()

    other = dist.new_group(backend="gloo" if device.type == "cpu" else None)
    ddp = on_the_users_group()
    check_steps(ddp, lambda model, rank, _: model(batch(rank)).backward())
    check_steps(ddp, turn)
    assert ddp.stats()["no_overlap_reason"] == "collective_in_backward"


def stray_collective(rank):
    if rank == 1:
        dist.all_reduce(torch.ones(7, device=here()), async_op=True)


def assert_stray_is_named(action):
    with pytest.raises(instep.DesyncError, match=r"^rank 1 issued a collective") as caught:
        action()
    assert "the last being allreduce" in str(caught.value)
    meet()
    dist.group.WORLD._get_backend(here()).abort()  # which ends the stray collective


@on_shared_group(3)
@pytest.mark.parametrize("hooked", [False, True])
def test_a_stray_collective_is_named_before_a_bucket_can_pair_with_it(rank, hooked):
    ddp = on_the_users_group(hooked)
    check_steps(ddp, lambda model, rank, _: model(batch(rank)).backward())
    stray_collective(rank)
    assert_stray_is_named(lambda: ddp(batch(rank)).backward())


@on_accelerators(2)
@pytest.mark.parametrize("place", ["buffers", "held backward", "sharded update"])
def test_nor_can_any_other_exchange(rank, place):
    pair = Pair(mlp(norm=place == "buffers"))
    if place == "held backward":
        pair.module[0].weight.register_hook(lambda _: stray_collective(rank))
        return assert_stray_is_named(lambda: ordinary(pair.model, rank))
    pair.train(1, tolerance=0.1)
    pair.backward()
    stray_collective(rank)
    assert_stray_is_named(pair.oss.step if place == "sharded update" else pair.backward)


@on_accelerators(2, dying=[1], INSTEP_PATIENCE=0.5)
def test_a_rank_that_waits_for_its_stray_collective_is_named_too(rank, device):
    ddp = wrap(mlp())
    check_steps(ddp)
    if rank == 1:
        dist.all_reduce(total := torch.ones(1, device=device))
        total.item()
    with pytest.raises(instep.DesyncError, match="rank 1: blocked behind a collective") as caught:
        ordinary(ddp, rank)
    assert "total.item()" in str(caught.value)


@on_shared_group(2)
def test_ranks_may_issue_a_collective_on_either_side_of_the_steps_beginning(rank):
    def turn(model, rank, step):
        works = []

        def issue(_=None):
            works.append(dist.all_reduce(torch.ones(1, device=here()), async_op=True))

        output = model(batch(rank))
        if model is ddp:
            output.register_hook(issue) if rank else issue()
        output.backward()
        for work in works:
            work.wait()

    ddp = on_the_users_group()
    check_steps(ddp, lambda model, rank, _: model(batch(rank)).backward())
    check_steps(ddp, turn)


@on_shared_group(3, dying=[1])
def test_a_lost_rank_is_logged_while_the_others_wait_outside_instep(rank):
    ddp = on_the_users_group()
    check(ddp, lambda model, rank: model(batch(rank)).backward())
    meet()
    if rank == 1:
        die()
    wait_until(lambda: events(ddp, "error"))  # as if for a device that waits for rank 1
    assert events(ddp, "error")[0].message.startswith("lost rank 1")
