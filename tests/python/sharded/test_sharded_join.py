"""A rank that is out of data goes on updating the parameters that it owns."""

import math
import pickle

import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms.join import Join

import instep
from oracle import batch, ordinary
from ranks import on_every_device, on_ranks
from sharded import WRAPPERS, Pair, plain, scaler, sharded, torchs

pytestmark = pytest.mark.shares_ranks

BATCHES = [1, 5, 0]


def together(pair):
    return Join([pair.model, pair.oss])


def alone(pair):
    return pair.model.join()


def twin_backward(pair, step, seed):
    active = [rank for rank, count in enumerate(BATCHES) if step < count]
    pair.steps = seed
    pair.twin_backward(ordinary, active, len(active) / len(BATCHES))


@pytest.mark.parametrize(
    ("wrap", "join"), [*[(wrap, together) for wrap in WRAPPERS], (sharded, alone), (plain, alone)]
)
@on_every_device(3, transports=["shm", "c10d"])
def test_with_a_schedule_clipping_and_loss_scaling(rank, wrap, join):
    pair = Pair(optim=optim.SGD, wrap=wrap, lr=0.5, momentum=0.9)
    for _ in range(2):
        scaling = scaler()
        with join(pair):
            for step in range(BATCHES[rank]):
                pair.oss.param_groups[0]["lr"] = 1 / (step + 1)
                loss = pair.model(batch(rank, step)).square().mean()
                scaling.scale(loss * (math.inf if step == 2 else 1)).backward()
                scaling.unscale_(pair.oss)
                pair.oss.clip_grad_norm(0.05)
                scaling.step(pair.oss)
                scaling.update()
                pair.oss.zero_grad()
        for step in (0, 1, 3, 4):
            pair.plain.param_groups[0]["lr"] = 1 / (step + 1)
            twin_backward(pair, step, step)
            nn.utils.clip_grad_norm_(pair.twin.parameters(), 0.05)
            pair.plain.step()
            pair.plain.zero_grad()
        pair.compare(2e-6)
    pair.compare_state(pair.oss.state_dict())
    if wrap is not torchs:
        pair.train(2, tolerance=2e-6)


@pytest.mark.parametrize("wrap", [sharded, plain])
@pytest.mark.parametrize("set_to_none", [True, False])
@on_every_device(3, transports=["shm"])
def test_with_accumulation_and_gradients_changed_by_hand(rank, wrap, set_to_none):
    def finish(module, optimizer):
        for param in module.parameters():
            param.grad.div_(3).add_(param.data, alpha=0.01)
        optimizer.step()

    pair = Pair(optim=optim.SGD, wrap=wrap, lr=0.5)
    with pair.model.join():
        for step in range(BATCHES[rank]):
            loss = pair.model(batch(rank, step)).square().mean()
            pair.oss.zero_grad(set_to_none)
            if wrap is sharded:  # a whole gradient would be averaged again, with the joined ranks'
                loss.backward()
            with pair.model.no_sync():
                ordinary(pair.model, rank, step + 10)
            ordinary(pair.model, rank, step + 20)
            finish(pair.module, pair.oss)
            pair.oss.consolidate_state_dict(1)
    for step in range(max(BATCHES)):
        pair.plain.zero_grad()
        for seed in [step] * (wrap is sharded) + [step + 10, step + 20]:
            twin_backward(pair, step, seed)
        finish(pair.twin, pair.plain)
    pair.compare(2e-6)


@on_every_device(2, transports=["shm"])
def test_with_no_wrapper_at_all(rank):
    pair = Pair(optim=optim.SGD, wrap=lambda module, *_, **__: module, lr=1.0)
    before = pair.module[0].weight.clone()
    with Join([pair.oss]):
        for _ in range(1 + 2 * rank):
            pair.module[0].weight.grad = torch.ones_like(before)
            pair.oss.step()
    torch.testing.assert_close(pair.module[0].weight, before - 3)


@pytest.mark.parametrize("wrap", [sharded, plain])
@on_every_device(2)
def test_settings_of_every_form_reach_a_joined_rank_and_nothing_is_unpickled(rank, wrap):
    def set_for(step, optimizer):
        optimizer.param_groups[0].update(
            lr=torch.tensor(0.01 * (step + 1)), betas=(0.5, 0.9 - 0.1 * step), note=print
        )

    pair = Pair(optim=optim.Adam, wrap=wrap, foreach=False)
    with pytest.MonkeyPatch.context() as patch, pair.model.join():
        patch.setattr(pickle, "loads", lambda *_: pytest.fail("a peer's data was unpickled"))
        for step in range(1 + 2 * rank):
            set_for(step, pair.oss)
            ordinary(pair.model, rank, step)
            pair.oss.step()
            pair.oss.zero_grad()
    for step, active in enumerate([[0, 1], [1], [1]]):
        set_for(step, pair.plain)
        pair.steps = step
        pair.twin_backward(ordinary, active, len(active) / 2)
        pair.plain.step()
        pair.plain.zero_grad()
    pair.compare()
    assert pair.oss.param_groups[0]["betas"] == pair.plain.param_groups[0]["betas"]


@on_ranks(2)
def test_a_sparse_gradient_reaches_the_joined_rank_that_owns_it(rank):
    table = nn.Embedding(4, 3, sparse=True)
    oss = instep.OSS(table.parameters(), optim.SGD, lr=1.0)
    expected = table.weight.detach().clone()
    for late in range(2):
        expected[late] -= 3
        with Join([oss]):
            for _ in range(3 if rank == late else 0):
                oss.zero_grad()
                table(torch.tensor([late])).sum().backward()
                oss.step()
        torch.testing.assert_close(table.weight.detach(), expected)
