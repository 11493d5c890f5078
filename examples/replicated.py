"""Follow which tensors are the same on all ranks, and standardise a sharded table with them.

torchrun --standalone --nproc-per-node 2 examples/replicated.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import instep
from instep import ReplicatedTensor


def say(text):
    if dist.get_rank() == 0:
        print(text)


def main():
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    table = 5 + 3 * torch.randn(64, 4)
    probe = ReplicatedTensor(torch.randn(2, 4))

    # Each rank has some of the rows, and takes what it needs from its own copy of the statistics.
    rows = distribute_tensor(table, init_device_mesh("cpu", (size,)), [Shard(0)])
    standard = (rows - ReplicatedTensor(table.mean(0))) / ReplicatedTensor(table.std(0))
    say(f"standardised: {type(standard).__name__}, deviation {standard.full_tensor().std():.2f}")

    # A wrapper's parameters count as replicated, however differently the ranks began.
    torch.manual_seed(rank)
    model = instep.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.Dropout()))
    model(standard.to_local()).square().mean().backward()
    with torch.no_grad():
        for param in model.parameters():
            param -= 0.1 * param.grad
        say(f"with dropout: {type(model(probe)).__name__}")
        answer = model.eval()(probe)
    say(f"in evaluation: {type(answer).__name__}, validates: {answer.validate()}")

    if rank == size - 1:
        answer[0, 0] = 0.0
    try:
        answer.validate()
    except ValueError as error:
        say(f"after one rank changed it: {error}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
