"""What one process that sees every rank's batch would compute, and small models to ask it about."""

import contextlib
import copy
import hashlib
from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn

import instep
from devices import here
from ranks import gathered

WIDTH = 6


def wrap(module, **options):
    """With a bucket for each parameter, so that even tiny models start buckets during backward.

    A module that is wholly on the CPU is first moved to the rank's device.
    """
    if here().type != "cpu" and all(param.is_cpu for param in module.parameters()):
        module.to(here())
    return instep.DistributedDataParallel(module, **{"bucket_cap_mb": 1e-6, **options})


def batch(rank, step=0, rows=4):
    values = torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(1000 * step + rank))
    return values.to(here(), non_blocking=True)  # a wait for the device would hide races


def mlp(layers=3, norm=False):
    model = nn.Sequential()
    for _ in range(layers):
        model.extend([nn.Linear(WIDTH, WIDTH), *[nn.BatchNorm1d(WIDTH)] * norm, nn.Tanh()])
    return model.to(here())


class Layers(nn.Module):
    """Its forward is whatever function it is handed."""

    def __init__(self, count=4):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(count)).to(here())

    def forward(self, function):
        return function(self.layers)


def ordinary(model, rank, step=0):
    model(batch(rank, step)).square().mean().backward()


class Alone(nn.Module):
    """Stands in for the wrapper, and communicates nothing."""

    def __init__(self, module):
        super().__init__()
        self.module = module
        self.weight = 1.0

    def forward(self, *args, **kwargs):
        return self.module(*args, **kwargs)

    def no_sync(self):
        return contextlib.nullcontext()

    def set_batch_weight(self, weight):
        self.weight = weight

    def skip_backward(self):
        self.weight = 0.0


def gradients(module):
    return {
        name: None if p.grad is None else p.grad.detach().to_dense().clone()
        for name, p in module.named_parameters()
    }


def _copy_of(module):
    """A deep copy. Unaided, ``deepcopy`` spends most of its time on the empty tables of hooks."""
    values = (value for part in module.modules() for value in vars(part).values())
    empty = {id(v): type(v)() for v in values if type(v) in (dict, OrderedDict, set) and not v}
    return copy.deepcopy(module, empty)


def mean_gradients(module, turn, ranks):
    twins = [Alone(_copy_of(module)) for _ in ranks]
    for twin, rank in zip(twins, ranks, strict=True):
        twin.zero_grad()
        turn(twin, rank)
    total = sum(twin.weight for twin in twins)
    means = dict.fromkeys(gradients(module))
    for twin in twins:
        for name, gradient in gradients(twin.module).items():
            if gradient is not None and twin.weight != 0:
                share = gradient.to(torch.promote_types(gradient.dtype, torch.float64))
                means[name] = _add(means[name], share * (twin.weight / total))
    return means


def _add(a, b):
    return b if a is None else a if b is None else a + b


def assert_gradients(module, expected, tolerance=None):
    for name, actual in gradients(module).items():
        assert (actual is None) == (expected[name] is None), name
        if actual is not None:
            actual, wanted = actual.cpu(), expected[name].cpu()
            limit = tolerance or max(8 * torch.finfo(actual.dtype).eps, 1e-12)
            limit *= max(1, wanted.abs().max().item()) if actual.numel() else 1
            torch.testing.assert_close(
                actual,
                wanted.to(actual.dtype),
                atol=limit,
                rtol=0,
                msg=f"{name}: {{}}".format,
            )


def assert_same_everywhere(tensors, group=None):
    def digest(tensor):
        bits = tensor.detach().cpu().resolve_conj().contiguous().view(-1).view(torch.uint8)
        return hashlib.sha256(bits.numpy()).digest()

    mine = {name: None if t is None else digest(t) for name, t in tensors.items()}
    for theirs in gathered(mine, group):
        assert [name for name in mine if mine[name] != theirs[name]] == []


def check(ddp, turn=ordinary, *, clear=True, tolerance=None, through=None):
    """Runs ``turn(model, rank)`` here, and compares with one process that runs every rank's."""
    group = ddp.process_group
    if clear:
        ddp.zero_grad()
    means = mean_gradients(ddp.module, turn, dist.get_process_group_ranks(group))
    expected = {name: _add(old, means[name]) for name, old in gradients(ddp.module).items()}
    turn(ddp if through is None else through, dist.get_rank())
    assert_gradients(ddp.module, expected, tolerance)
    assert_same_everywhere(gradients(ddp.module), group)


def check_steps(ddp, turn=ordinary, steps=3, **options):
    """The first step runs on a guessed plan, and the later ones on plans that were learnt."""
    for step in range(steps):
        check(ddp, lambda model, rank, step=step: turn(model, rank, step), **options)
        descend(ddp)


@torch.no_grad()
def descend(model):
    for param in model.parameters():
        if param.grad is not None:
            param.add_(param.grad, alpha=-0.05)


@torch.no_grad()
def evaluate(ddp):
    """A forward that changes no statistics, after which all ranks should have the same."""
    output = ddp.eval()(batch(0).to(next(ddp.parameters()).dtype))
    ddp.train()
    return output


def events(ddp, kind):
    return [event for event in ddp.logger.events if event.kind == kind]
