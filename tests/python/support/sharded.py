"""A sharded model and optimizer, beside plain ones in one process that sees every rank's batch."""

import copy
import warnings

import torch
import torch.distributed as dist
from torch import nn

import instep
from devices import here
from oracle import assert_same_everywhere, mean_gradients, mlp, ordinary


def sharded(module, optimizers, **options):
    return instep.ShardedDataParallel(module, optimizers, **{"reduce_buffer_size": 0, **options})


def plain(module, _, **options):
    return instep.DistributedDataParallel(module, **options)


def torchs(module, _, **options):
    return nn.parallel.DistributedDataParallel(module, **options)


WRAPPERS = [sharded, plain, torchs]


class Pair:
    def __init__(
        self,
        module=None,
        optim=torch.optim.AdamW,
        wrap=sharded,
        choose=nn.Module.parameters,
        group=None,
        **defaults,
    ):
        self.module = mlp() if module is None else module.to(here())
        self.twin = copy.deepcopy(self.module)
        self.group = group
        self.ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
        defaults = {"lr": 0.02, **defaults}
        self.oss = instep.OSS(choose(self.module), optim, group, **defaults)
        self.plain = optim(choose(self.twin), **defaults)
        self.model = wrap(self.module, self.oss, process_group=group)
        self.steps = 0

    def backward(self, turn=ordinary):
        """Runs ``turn(model, rank, step)`` on both sides. Gradients add up."""
        self.steps += 1
        self.twin_backward(turn, self.ranks)
        turn(self.model, dist.get_rank(), self.steps)

    def twin_backward(self, turn, ranks, scale=1):
        means = mean_gradients(self.twin, lambda model, r: turn(model, r, self.steps), ranks)
        for name, param in self.twin.named_parameters():
            if means[name] is not None:
                mean = (scale * means[name]).to(param.dtype)
                param.grad = mean if param.grad is None else param.grad + mean

    def step(self, tolerance=2e-5):
        for optimizer in (self.oss, self.plain):
            optimizer.step()
            optimizer.zero_grad()
        self.compare(tolerance)

    def train(self, steps=3, turn=ordinary, **options):
        for _ in range(steps):
            self.backward(turn)
            self.step(**options)
        assert_same_everywhere(dict(self.module.named_parameters()), self.group)

    def compare(self, tolerance=2e-5):
        ours, theirs = dict(self.module.named_parameters()), dict(self.twin.named_parameters())
        ours, theirs = ({k: v.detach().cpu() for k, v in d.items()} for d in (ours, theirs))
        torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)

    def compare_state(self, saved):
        expected = self.plain.state_dict()
        assert saved["param_groups"] == expected["param_groups"]
        torch.testing.assert_close(
            saved["state"], expected["state"], atol=1e-5, rtol=1e-4, check_device=False
        )


def state_elements(optimizer):
    tensors = [value for state in optimizer.state.values() for value in state.values()]
    return sum(value.numel() for value in tensors if torch.is_tensor(value) and value.dim())


def scaler(**options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.amp.GradScaler(here().type, **options)
