"""Buckets overlap a backward that issues other collectives, if all ranks run it alike."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep
from devices import here, synchronize
from oracle import (
    WIDTH,
    Layers,
    assert_gradients,
    batch,
    check,
    check_steps,
    gradients,
    mean_gradients,
    mlp,
    ordinary,
    wrap,
)
from ranks import on_accelerators, on_simulator
from sharded import Pair


def tally(*_):
    dist.all_reduce(torch.ones(1, device=here()))


class Tallied(torch.autograd.Function):
    """As SyncBatchNorm, it has a collective each way, and for an empty batch gives no gradient."""

    @staticmethod
    def forward(ctx, x, communicates, is_empty):
        ctx.communicates, ctx.is_empty = communicates, is_empty
        ctx.set_materialize_grads(False)
        if communicates:
            tally()
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        if ctx.communicates:
            tally()
        return None if ctx.is_empty else gradient, None, None


def chain(model, rank, step=0, order=range(4), empty_at=None):
    communicates = isinstance(model, instep.DistributedDataParallel)

    def forward(layers):
        x = batch(rank, step)
        for place, index in enumerate(order):
            x = Tallied.apply(layers[index](x).tanh(), communicates, place == empty_at)
        return x

    model(forward).square().mean().backward()


def overlapped(ddp):
    return ddp.stats()["no_overlap_reason"] is None


def with_sync_batch_norm():
    return nn.SyncBatchNorm.convert_sync_batchnorm(mlp(norm=True))


@on_accelerators(2)
@pytest.mark.parametrize("views", [False, True])
def test_sync_batch_norm_overlaps_from_the_second_step_with_torchs_result(rank, views):
    ddp = wrap(with_sync_batch_norm(), gradient_as_bucket_view=views)
    theirs = nn.parallel.DistributedDataParallel(copy.deepcopy(ddp.module))
    for step in range(4):
        for model in (ddp, theirs):
            model.zero_grad()
            ordinary(model, rank, step)
        assert_gradients(ddp.module, gradients(theirs.module))
        assert overlapped(ddp) == (step > 0)
    assert ddp.stats()["buckets_started_early"] == 3 * 12
    assert [e for e in ddp.logger.events if e.data.get("cause") == "overlap"] == []


@on_accelerators(3)
@pytest.mark.parametrize("views", [False, True])
@pytest.mark.parametrize("empty", [[1], [0, 1, 2]], ids=["one", "all"])
def test_a_rank_whose_gradients_are_none_starts_its_buckets_with_the_others(views, empty):
    ddp = wrap(Layers(), gradient_as_bucket_view=views)
    check_steps(ddp, chain)
    check(ddp, lambda model, rank: chain(model, rank, empty_at=1 if rank in empty else None))
    assert overlapped(ddp)
    assert (ddp.module.layers[0].weight.grad is None) == (len(empty) == 3)


@on_accelerators(2)
@pytest.mark.parametrize("empty", [[1], [0, 1]], ids=["one", "all"])
def test_so_does_a_sharded_one(empty):
    def turn(model, rank, step):
        chain(model, rank, step, empty_at=1 if step == 3 and rank in empty else None)

    pair = Pair(Layers())
    pair.train(3, turn)
    assert overlapped(pair.model)


@on_accelerators(3)
def test_in_any_mix_of_graphs_and_weights_steps_overlap_only_when_ranks_agree():
    orders = [(0, 1, 2, 3), (3, 1, 2, 0), (0, 1, 1, 3)]
    ddp, choices, seen = wrap(Layers()), random.Random(0), []
    for _ in range(24):
        by_rank = [choices.choice(orders)] * 3
        if choices.random() < 0.3:
            by_rank[choices.randrange(3)] = choices.choice(orders)
        dropping = choices.randrange(15)

        def turn(model, rank, by_rank=by_rank, dropping=dropping):
            model.set_batch_weight(0.0 if rank == dropping else 1.0)
            chain(model, rank, order=by_rank[rank])

        check(ddp, turn)
        is_known = all(order in [past[r] for past in seen] for r, order in enumerate(by_rank))
        assert overlapped(ddp) == (len(set(by_rank)) == 1 and is_known and dropping >= 3)
        seen.append(by_rank)


@on_simulator(2)
def test_a_collective_that_moves_on_one_rank_is_an_error_and_never_silent(rank):
    def turn(at):
        def forward(layers):
            x = batch(rank)
            for index, layer in enumerate(layers):
                x = Tallied.apply(layer(x), index == at, False)
            return x

        ddp(forward).sum().backward()

    ddp = wrap(Layers())
    for _ in range(2):
        turn(at=1)
    with pytest.raises(instep.DesyncError, match="at different points of a backward"):
        turn(at=1 + rank)
    synchronize()
    assert all(finding.startswith("mismatch") for finding in torch.sim.take_findings())


@on_accelerators(2)
@pytest.mark.parametrize("is_alike", [True, False])
def test_a_new_hook_with_a_collective_overlaps_at_once_if_ranks_put_it_alike(rank, is_alike):
    ddp = wrap(Layers())
    check_steps(ddp, chain)
    weight = ddp.module.layers[1 if is_alike else 1 + rank].weight

    def turn(model, rank):
        if model is ddp:
            weight.register_hook(tally)
        chain(model, rank)

    check(ddp, turn)
    assert overlapped(ddp) == is_alike


def two_wrappers():
    both = nn.ModuleList([mlp(2), mlp(2)])
    return both, [wrap(part) for part in both]


def check_two(both, wrappers, rank, order_of):
    def turn(parts, rank):
        first, second = (parts[index] for index in order_of(rank))
        second(first(batch(rank))).square().mean().backward()

    both.zero_grad()
    expected = mean_gradients(both, lambda twin, r: turn(twin.module, r), range(2))
    turn(wrappers, rank)
    assert_gradients(both, expected)


@on_accelerators(2)
def test_two_wrappers_in_one_backward_both_come_to_overlap(rank):
    both, wrappers = two_wrappers()
    for _ in range(7):
        check_two(both, wrappers, rank, lambda _: (0, 1))
    assert list(map(overlapped, wrappers)) == [True, True]


@on_accelerators(2)
def test_ranks_may_then_run_them_in_any_order(rank):
    both, wrappers = two_wrappers()
    for orders in [[(0, 1)] * 2] * 7 + [[(1, 0)] * 2] * 3 + [[(0, 1), (1, 0)]] * 3:
        check_two(both, wrappers, rank, orders.__getitem__)


@on_accelerators(2)
def test_a_failure_after_the_last_other_collective_can_be_recovered_from(rank):
    def fail(_):
        if is_failing and rank == 1:
            raise ZeroDivisionError

    both, wrappers = two_wrappers()
    is_failing = False
    both[0][0].weight.register_hook(fail)
    for _ in range(7):
        check_two(both, wrappers, rank, lambda _: (0, 1))
    is_failing = True
    with pytest.raises(ZeroDivisionError if rank else instep.DesyncError):
        wrappers[1](wrappers[0](torch.ones(1, WIDTH, device=here()))).sum().backward()
    is_failing = False
    check_two(both, wrappers, rank, lambda _: (0, 1))
