"""A buffer is each rank's own only for as long as its size differs between the ranks."""

import pytest
import torch
from torch import nn

from devices import here
from oracle import check, events, mlp, wrap
from ranks import on_every_device


class Remembers(nn.Sequential):
    def __init__(self):
        super().__init__(*mlp(norm=True))
        self.register_buffer("first", torch.zeros(1))
        self.register_buffer("second", torch.zeros(1))


@on_every_device(3)
@pytest.mark.parametrize("movers", [(0, 1, 2), (2,)])
def test_it_is_broadcast_again_once_the_sizes_agree(rank, movers):
    def filled(length):
        return torch.full((length,), float(rank), device=here())

    def step():
        check(ddp)
        return model.first.tolist(), model.second.tolist()

    ddp = wrap(model := Remembers())
    length = 2 + (rank == 2)
    model.first, model.second = filled(length), filled(length)
    assert step() == step() == ([rank] * length, [rank] * length)
    agreed = 2 if movers == (2,) else 5
    if rank in movers:
        model.first = filled(agreed)
    assert step() == ([0] * agreed, [rank] * length)
    if rank in movers:
        model.second = filled(agreed)
    assert step() == ([0] * agreed, [0] * agreed)
    assert events(ddp, "warning") == []
