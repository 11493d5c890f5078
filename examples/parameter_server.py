"""Keep an embedding table on a parameter server, and dense layers under instep on the trainers.

The task is made up: to tell whether a bag of words has more even ones than odd ones.

torchrun --standalone --nproc-per-node 3 examples/parameter_server.py
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import autograd, rpc
from torch.distributed.nn import RemoteModule
from torch.distributed.optim import DistributedOptimizer

from instep import DistributedDataParallel

WORDS, WIDTH = 50, 8
TABLE = torch.futures.Future()  # set on the server


def fetch_table():
    return TABLE.wait()


def make_batch(rows):
    words = torch.randint(WORDS, (rows, 5))
    return words, ((words % 2).sum(1) < 3).long()


def train(table, group, steps):
    layers = nn.Sequential(nn.Linear(WIDTH, 16), nn.ReLU(), nn.Linear(16, 2))
    dense = DistributedDataParallel(layers, process_group=group)
    parameters = [*table.remote_parameters(), *map(rpc.RRef, dense.parameters())]
    optimizer = DistributedOptimizer(torch.optim.Adagrad, parameters, lr=0.2)
    for _ in range(steps):
        words, labels = make_batch(64)
        with autograd.context() as context:
            loss = nn.functional.cross_entropy(dense(table.forward(words)), labels)
            # The table's gradient goes to the server, and the dense ones are averaged.
            autograd.backward(context, [loss])
            optimizer.step(context)
    dense.verify()
    words, labels = make_batch(1000)
    with torch.no_grad():
        return (dense(table.forward(words)).argmax(1) == labels).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    trainers = dist.new_group(list(range(1, size)))
    rpc.init_rpc(f"trainer{rank}" if rank else "server", rank=rank, world_size=size)

    if rank == 0:
        table = RemoteModule("server/cpu", nn.EmbeddingBag, (WORDS, WIDTH), {"sparse": True})
        TABLE.set_result(table)
    else:
        score = train(rpc.rpc_sync("server", fetch_table), trainers, steps)
        print(f"trainer{rank}: accuracy {score:.1%}\n", end="")
    rpc.shutdown()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
