import contextlib
import copy
import random

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer

from devices import here
from oracle import (
    WIDTH,
    Layers,
    assert_gradients,
    assert_same_everywhere,
    batch,
    check,
    events,
    gradients,
    mlp,
    ordinary,
    wrap,
)
from ranks import EVERY, on_every_device

pytestmark = pytest.mark.shares_ranks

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


@on_every_device(3)
@pytest.mark.parametrize("kind", ["plain", "views", "hooked", "sparse"])
def test_backwards_add_up_before_a_step_whichever_of_them_synchronise(rank, kind):
    def loss(layers, rank, number):
        if kind == "sparse":
            return layers[0](torch.tensor([rank, number % WIDTH]).to(here())).sum()
        used = layers[:1] if number % 3 == 2 else layers
        return nn.Sequential(*used)(batch(rank, number)).square().mean()

    module = Layers(3)
    if kind == "sparse":
        module.layers[0] = nn.Embedding(WIDTH, 2, sparse=True).to(here())
    ddp = wrap(module, gradient_as_bucket_view=kind == "views")
    if kind == "hooked":
        ddp.register_comm_hook(None, allreduce_hook)
    alone, rng = copy.deepcopy(module), random.Random(0)
    # s synchronises, l is under no_sync(), and z and n clear the gradients.
    windows = ["ss", "sls", "ls", "slzs", "slns", "szs", "sss"]
    calls = "".join(rng.choice("zn") + window for window in windows * 2)
    ends = [len(calls), calls.rindex("ss", 0, 30) + 1, 2]
    with ddp.join():
        for number, call in enumerate(calls[: ends[rank]]):
            if call in "zn":
                for model in (ddp, alone):
                    model.zero_grad(set_to_none=call == "n")
                continue
            with ddp.no_sync() if call == "l" else contextlib.nullcontext():
                ddp(lambda layers, number=number: loss(layers, rank, number)).backward()
            for other in range(3):
                if number < ends[other]:
                    loss(alone.layers, other, number).backward()
            if call == "s":
                thirds = {k: g if g is None else g / 3 for k, g in gradients(alone).items()}
                assert_gradients(module, thirds)
    assert_same_everywhere(ddp.state_dict())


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
