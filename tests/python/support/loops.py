"""Training scripts as people write them, built from a seed, that can be disturbed anywhere."""

import contextlib
import dataclasses
import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader, Dataset

import instep
from devices import here

EPOCHS, SAMPLES, BATCH = 3, 27, 6
STEPS = 5 * EPOCHS


@dataclasses.dataclass(frozen=True)
class Kinds:
    dropout: bool = False
    batch_norm: bool = False
    augments: bool = False  # with the generators of torch, NumPy and Python, and the data's own
    workers: int = 0
    persistent: bool = False
    accumulates: int = 1
    scaler: bool = False
    average: bool = False
    own_meter: bool = False  # which differs between the ranks
    second_optimizer: bool = False  # which steps less often
    unfreezes: bool = False  # and adds a group
    evaluates: bool = False
    perturbs: bool = False  # the weights, at both ends of an epoch
    peeks: bool = False  # at the loader
    limit: int | None = None  # of steps, reached by `break`
    sharded: bool = False
    subgroup: bool = False  # for a collective of the script's own

    @classmethod
    def draw(cls, seed, **fixed):
        rng = random.Random(seed)
        flags = [field.name for field in dataclasses.fields(cls) if field.type is bool]
        kinds = {name: rng.random() < (0.2 if name in _RARE else 0.5) for name in flags}
        kinds |= {"workers": rng.choice([0, 0, 2]), "accumulates": rng.choice([1, 1, 2, 3])}
        kinds |= {"limit": rng.choice([None, None, 10, 12])} | fixed
        return cls(**kinds)


_RARE = ("own_meter", "sharded")


class Samples(Dataset):
    def __init__(self, augments):
        self.x = torch.randn(SAMPLES, 4, generator=torch.Generator().manual_seed(1))
        self.augments = augments
        self.own = [np.random.default_rng(1), random.Random(2)]

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        noise = torch.rand(()) + sum(own.random() for own in (np.random, random, *self.own))
        noise *= self.augments
        return self.x[index] + 0.1 * noise, self.x[index].sum().sin().unsqueeze(0)


def _model(kinds):
    torch.manual_seed(0)
    layers = [nn.Linear(4, 8), nn.Tanh()]
    layers += [nn.Unflatten(1, (2, 4)), nn.BatchNorm1d(2), nn.Flatten()] * kinds.batch_norm
    layers += [nn.Dropout(0.3)] * kinds.dropout
    module = nn.Sequential(*layers, nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)).to(here())
    module[0].requires_grad_(not kinds.unfreezes)
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(100 + dist.get_rank())
    return module


def _perturb(module):
    with torch.no_grad():
        noise = torch.randn(1).to(here())
        dist.broadcast(noise, 0)
        module[-1].bias.add_(noise * 0.01)


def train(kinds, folder, tick=lambda place: None, save_every=None):
    """``tick(place)`` is called wherever something could go wrong. Returns all that was trained."""
    tick("set-up")
    module = _model(kinds)
    ddp = instep.DistributedDataParallel(module)
    group = dist.new_group([0, dist.get_world_size() - 1]) if kinds.subgroup else None
    head = list(module[-1].parameters())
    rest = [p for p in list(module.parameters())[:-2] if p.requires_grad]
    params = rest if kinds.second_optimizer else rest + head
    if kinds.sharded:
        optimizer = instep.OSS(params, torch.optim.Adam, lr=0.02)
    else:
        optimizer = torch.optim.Adam(params, lr=0.02)
    second = torch.optim.SGD(head, 0.01, momentum=0.9)
    schedule = lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=3, enabled=kinds.scaler)
    average = swa_utils.AveragedModel(module[-1])
    counters = {"best": float("inf"), "updates": 0, "meter": 0.0}
    data = Samples(kinds.augments)
    loader = DataLoader(
        data,
        batch_sampler=instep.GlobalBatchSampler(data, BATCH),
        num_workers=kinds.workers,
        persistent_workers=kinds.persistent and kinds.workers > 0,
    )
    if kinds.peeks:
        next(iter(loader))

    def step(number, x, y):
        is_last = (number + 1) % kinds.accumulates == 0
        tick("before forward")
        with contextlib.nullcontext() if is_last else ddp.no_sync():
            loss = (ddp(x.to(here())) - y.to(here())).square().mean()
            counters["meter"] += loss.item() if kinds.own_meter else 1
            tick("before backward")
            scaler.scale(loss).backward()
        tick("after backward")
        if is_last:
            scaler.step(optimizer)
            tick("in the update")
            scaler.update()
            optimizer.zero_grad()
            counters["updates"] += 1
            if kinds.average:
                average.update_parameters(module[-1])
        if kinds.second_optimizer and (number + 1) % (2 * kinds.accumulates) == 0:
            second.step()
            second.zero_grad()
        if kinds.subgroup and dist.get_rank() in (0, dist.get_world_size() - 1):
            dist.all_reduce(torch.ones(1, device=here()), group=group)
        if kinds.peeks and number == 6:
            with torch.random.fork_rng([]):
                next(iter(loader))
        tick("after the update")

    def evaluate():
        ddp.eval()
        with torch.no_grad():
            loss = ddp(data.x.to(here())).square().mean()
        tick("evaluation")
        dist.all_reduce(loss)
        if loss.item() < counters["best"]:
            counters["best"] = loss.item()
        if dist.get_rank() == 0:
            torch.rand(3)  # as a sample that is logged would draw
        ddp.train()

    stateful = optimizer, second, schedule, scaler, average, counters
    with instep.Run(ddp, loader, *stateful, checkpoint=folder, save_every=save_every) as run:
        for epoch in run.epochs(EPOCHS):
            tick("epoch's start")
            if kinds.unfreezes and epoch == 1:
                module[0].requires_grad_(True)
                optimizer.add_param_group({"params": module[0].parameters(), "lr": 0.01})
            if kinds.perturbs:
                _perturb(module)
            for x, y in run.batches():
                step(run.step, x, y)
                if run.step + 1 == kinds.limit:
                    break
            if kinds.evaluates:
                evaluate()
            tick("epoch's end")
            schedule.step()
            if kinds.perturbs and kinds.limit is None:
                _perturb(module)
            if run.step == kinds.limit:
                break
    tick("export")
    state = module.state_dict() if dist.get_rank() == 0 else dict(module.named_parameters())
    state |= {f"average.{name}": value for name, value in average.state_dict().items()}
    state = {name: value.detach().cpu().clone() for name, value in state.items()}
    rates = [group["lr"] for group in optimizer.param_groups]
    return state | counters | {"rates": rates, "scale": scaler.get_scale(), "step": run.step}


def assert_same_bits(results, expected):
    torch.testing.assert_close(results, expected, atol=0, rtol=0)
