"""How many calls an accelerator's backend gets in a step. A coalesced call counts as one."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep
from devices import here
from ranks import in_soak, on_simulator

MIB = 2**18  # in float32 values


class Weights(nn.Module):
    def __init__(self, lengths):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(n, device=here()) for n in lengths)

    def forward(self):
        return sum(weight.sum() for weight in self.weights)


def calls_in_a_steady_step(model, optimizer=None):
    for _ in range(3):
        torch.sim.take_counts()
        model.zero_grad()
        model().backward()
        if optimizer:
            optimizer.step()
    return torch.sim.take_counts()["collectives"]


@on_simulator(2)
@pytest.mark.parametrize("views", [False, in_soak(True)])
def test_the_cap_sets_the_number_of_calls_which_is_at_most_torchs(views):
    def calls(wrapper, cap):
        module = Weights([9 * MIB, 1000, 2 * MIB, 1000] * 3)
        return calls_in_a_steady_step(
            wrapper(module, bucket_cap_mb=cap, gradient_as_bucket_view=views)
        )

    ours = {cap: calls(instep.DistributedDataParallel, cap) for cap in (5, 15, 100)}
    assert ours[5] > ours[15] > ours[100]
    for cap, count in ours.items():
        assert count <= calls(nn.parallel.DistributedDataParallel, cap)


@on_simulator(4)
def test_a_sharded_step_makes_no_more_calls_on_four_ranks_than_on_two(rank):
    def calls(group):
        module = Weights([MIB, 1000] * 8)
        oss = instep.OSS(module.parameters(), group=group, lr=0.1)
        return calls_in_a_steady_step(instep.ShardedDataParallel(module, oss, group), oss)

    pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    assert calls(None) <= calls(pairs[rank // 2])
