import copy

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer

from oracle import assert_same_everywhere, batch, check, events, mlp, ordinary, wrap
from ranks import EVERY, on_every_device

STEPS = (2, 5, 0)  # by rank


def train_alone(model, make_optimizer, divide_by_all):
    optimizer = make_optimizer(model.parameters())
    for step in range(max(STEPS)):
        active = [rank for rank, steps in enumerate(STEPS) if step < steps]
        optimizer.zero_grad()
        losses = [model(batch(rank, step)).square().mean() for rank in active]
        (sum(losses) / len(STEPS if divide_by_all else active)).backward()
        optimizer.step()
    return list(model.parameters())


def train(ddp, optimizer, rank):
    for step in range(STEPS[rank]):
        optimizer.zero_grad()
        ordinary(ddp, rank, step)
        optimizer.step()


def sgd(params):
    return torch.optim.SGD(params, lr=0.1)


@on_every_device(3, transports=EVERY)
@pytest.mark.parametrize("divide_by_all", [True, False])
@pytest.mark.parametrize("hooked", [False, True])
def test_uneven_inputs_train_as_one_process_would(rank, divide_by_all, hooked):
    ddp = wrap(mlp(norm=True))
    if hooked:
        ddp.register_comm_hook(None, allreduce_hook)
    for _ in range(2):
        expected = train_alone(copy.deepcopy(ddp.module), sgd, divide_by_all)
        with ddp.join(divide_by_initial_world_size=divide_by_all):
            train(ddp, sgd(ddp.parameters()), rank)
        torch.testing.assert_close(list(ddp.parameters()), expected)
        assert_same_everywhere(ddp.state_dict())
    assert events(ddp, "warning") == []


@on_every_device(3, transports=EVERY)
def test_beside_torchs_sharded_optimizer(rank):
    ddp = wrap(mlp())
    expected = train_alone(copy.deepcopy(ddp.module), torch.optim.Adam, True)
    optimizer = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.Adam)
    with Join([ddp, optimizer]):
        train(ddp, optimizer, rank)
    torch.testing.assert_close(list(ddp.parameters()), expected)


@on_every_device(2, transports=EVERY)
def test_accumulation_evaluation_and_extra_backwards_under_join(rank):
    ddp = wrap(mlp(norm=True))
    with ddp.join():
        for step in range(1 + 2 * rank):
            with ddp.no_sync():
                ordinary(ddp, rank, step)
            loss = ddp(batch(rank)).sum()
            loss.backward(retain_graph=True)
            loss.backward()
            with torch.no_grad():
                ddp(batch(0))
            ddp(batch(0))
    assert ddp.stats()["steps"] == 6
    check(ddp)


@on_every_device(2, transports=EVERY)
def test_throw_on_early_termination_stops_every_rank(rank):
    ddp = wrap(mlp())
    with pytest.raises(RuntimeError, match="exhausted"), ddp.join(throw_on_early_termination=True):
        train(ddp, sgd(ddp.parameters()), rank)
    assert ddp.stats()["steps"] == 2
    check(ddp)


@on_every_device(2, transports=EVERY)
def test_a_disabled_join_changes_nothing():
    ddp = wrap(mlp())
    with ddp.join(enable=False):
        check(ddp)
