"""A model whose mean gradient is known without an oracle, so that a step is quick to check."""

import torch
from torch import nn


class Ramp(nn.Module):
    """Every element of every gradient is the input."""

    def __init__(self, length):
        super().__init__()
        self.params = nn.ParameterList(torch.zeros(n) for n in (3, length, 100, length))

    def forward(self, x):
        return sum(param.sum() for param in self.params) * x


def checked_step(ddp, rank, size, step):
    ddp.zero_grad()
    ddp(float(12 * (rank + step % 100))).backward()
    mean = 12 * (step % 100) + 6 * (size - 1)
    for param in ddp.parameters():
        low, high = param.grad.aminmax()
        assert mean - 1e-3 < low <= high < mean + 1e-3
