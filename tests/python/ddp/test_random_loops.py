"""Random models in random training loops agree with one process."""

import functools
import random

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint

import instep
from devices import here
from oracle import WIDTH, batch, check, descend, events, wrap
from ranks import EVERY, on_every_device


class Network(nn.Module):
    """Its forward takes a seed, and draws a path through the layers from it."""

    def __init__(self, rng):
        super().__init__()
        self.layers = nn.ModuleList(random_layer(rng) for _ in range(rng.randint(1, 6)))
        self.shift = nn.Parameter(torch.randn(WIDTH))
        self.table = nn.Embedding(9, WIDTH, sparse=rng.random() < 0.5)
        linears = [layer for layer in self.layers if isinstance(layer, nn.Linear)]
        if len(linears) > 1 and rng.random() < 0.3:
            linears[0].weight = linears[-1].weight

    def forward(self, x, seed, may_reenter):
        rng = random.Random(seed)
        if rng.random() < 0.4:
            x = x + self.table(torch.tensor(rng.choices(range(9), k=len(x))).to(x.device))
        heads = [self.path(rng.random(), may_reenter, 0, x) for _ in range(rng.randint(1, 2))]
        return {"heads": heads}

    def path(self, seed, may_reenter, depth, x):
        rng = random.Random(seed)
        for _ in range(rng.randint(0, 3)):
            if depth < 2 and rng.random() < 0.25:
                reenters = may_reenter and rng.random() < 0.6
                inner = functools.partial(self.path, rng.random(), reenters, depth + 1)
                x = checkpoint(inner, x, use_reentrant=reenters)
            else:
                x = rng.choice(self.layers)(x)
        return x.tanh()


def random_layer(rng):
    return rng.choice([nn.Linear, nn.Linear, lambda n, _: nn.LayerNorm(n)])(WIDTH, WIDTH)


def random_loss(model, rng, is_plain):
    x = batch(rng.randrange(1000)).double().requires_grad_()
    has_penalty = is_plain and rng.random() < 0.2
    heads = model(x, rng.random(), is_plain and not has_penalty)["heads"]
    loss = rng.choice(heads).square().mean()
    if rng.random() < 0.2:
        loss = loss + (rng.choice(heads) * model.module.shift).mean()
    if has_penalty:
        loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    return loss


def random_turn(seed, model, rank):
    """``ours`` draws what all ranks must agree on, and ``mine`` all the rest."""
    ours, mine = random.Random(seed), random.Random(f"{seed} {rank}")
    for _ in range(mine.choice([0, 0, 1, 2])):
        with model.no_sync():
            random_loss(model, mine, True).backward()
    if mine.random() < 0.2:
        with torch.no_grad():
            model(batch(0).double(), 0, False)
    shape = ours.choice(["one", "one", "weighted", "two", "retained"])
    if shape == "weighted":
        model.set_batch_weight(mine.choice([0, 0.5, 3, 40]))
    if shape in ("one", "weighted"):
        losses = [random_loss(model, mine, True) for _ in range(mine.randint(1, 2))]
        return model.skip_backward() if mine.random() < 0.15 else sum(losses).backward()
    first = random_loss(model, mine, shape == "two")
    losses = [first, random_loss(model, mine, True) if shape == "two" else first * 2]
    for loss in mine.sample(losses, 2):
        loss.backward(retain_graph=shape == "retained")
    return None


def random_change(ddp, rng):
    layers = ddp.module.layers
    index = rng.randrange(len(layers))
    match rng.randrange(12):
        case 0 | 1:
            layers[index].requires_grad_(rng.random() < 0.5)
        case 2:
            layers[index] = random_layer(rng).to(here(), torch.float64)
        case 3:
            ddp.float().double()


def fail_in_backward(ddp, rng):
    x = batch(0).double().requires_grad_()
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ddp(x, rng.random(), True)["heads"][0].sum().backward()


@on_every_device(2, 3, transports=EVERY)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_random_loops(rank, size, monkeypatch, request):
    count = 100 if request.config.getoption("--full-soak") else 3
    for seed in range(1000 * size, 1000 * size + count):
        print("seed", seed)
        rng = random.Random(seed)
        monkeypatch.setattr(
            instep._comm.topology, "has_spare_cores", lambda _, s=seed: (s + rank) % 3 == 0
        )
        if here().type == "sim":
            torch.sim.set_blocking_launches(seed % 2 == 1)
        torch.manual_seed(seed)
        ddp = wrap(
            Network(rng).double(),
            bucket_cap_mb=rng.choice([0, 0.0005, 1]),
            gradient_as_bucket_view=rng.random() < 0.3,
        )
        # NCCL has no sparse all-reduce for the hook to call.
        if rng.random() < 0.25 and not (ddp.module.table.sparse and here().type != "cpu"):
            ddp.register_comm_hook(None, allreduce_hook)
        for step in range(8):
            random_change(ddp, rng)
            if rng.random() < 0.1:
                fail_in_backward(ddp, random.Random(f"{seed} {step} {rank}"))
            check(ddp, functools.partial(random_turn, f"{seed} {step}"))
            descend(ddp)
        assert events(ddp, "warning") == []
