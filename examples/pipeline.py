"""Tell two spirals apart, with a network whose halves live on two workers.

torchrun --standalone --nproc-per-node 2 examples/pipeline.py
"""

import os

import torch
import torch.distributed.autograd as dist_autograd
from torch import nn
from torch.distributed import rpc
from torch.distributed.optim import DistributedOptimizer

from instep.pipeline import DistributedLoss, MultiProcessPipe

STEPS = 30
LAYERS = [
    ("first", nn.Linear, (2, 64), {}),
    ("relu1", nn.ReLU, (), {}),
    ("second", nn.Linear, (64, 64), {}),
    ("relu2", nn.ReLU, (), {}),
    ("dropout", nn.Dropout, (), {"p": 0.05}),
    ("head", nn.Linear, (64, 2), {}),
]


def spirals(count):
    labels = torch.randint(2, (count,))
    radius = 0.5 + 3 * torch.rand(count)
    angle = 1.5 * radius + torch.pi * labels
    return torch.stack([radius * angle.cos(), radius * angle.sin()], 1), labels


def train():
    pipe = MultiProcessPipe(
        LAYERS, balance=[2, 4], devices=["worker0/cpu", "worker1/cpu"], chunks=2
    )
    optimizer = DistributedOptimizer(torch.optim.Adam, pipe.parameter_rrefs(), lr=0.02)
    criterion = DistributedLoss(nn.CrossEntropyLoss)
    for step in range(STEPS):
        points, labels = spirals(256)
        with dist_autograd.context() as context_id:
            loss = criterion(pipe(points), rpc.RRef(labels))
            loss.backward(context_id)
            optimizer.step(context_id)
        if step % 10 == 0:
            print(f"step {step}: loss {loss.to_here():.3f}")
    points, labels = spirals(1000)
    with torch.no_grad():
        guesses = pipe.eval()(points).to_here().argmax(1)
    print(f"accuracy {(guesses == labels).float().mean():.1%} on {len(labels)} new points")


def main():
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.manual_seed(rank)
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=size)
    if rank == 0:
        train()
    rpc.shutdown()  # the other workers serve until worker0 gets here


if __name__ == "__main__":
    main()
