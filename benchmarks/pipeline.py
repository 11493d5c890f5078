"""How far micro-batches overlap: two stages of four Linear(1024, 1024), on a core each.

torchrun --standalone --nproc-per-node 2 benchmarks/pipeline.py
"""

import argparse
import os
import statistics
import time

import torch
import torch.distributed.autograd as dist_autograd
from torch import nn
from torch.distributed import rpc

from instep.pipeline import DistributedLoss, RemoteModuleParams, create_sequence_pipeline

WIDTH, LAYERS, ROWS = 1024, 8, 2048
SETTINGS = [(1, "never"), (4, "never"), (8, "never"), (16, "never"), (8, "except_last")]


def measure(rounds):
    layers = [RemoteModuleParams(nn.Linear, (WIDTH, WIDTH))] * LAYERS
    pipe = create_sequence_pipeline(layers, [LAYERS // 2] * 2, ["worker0/cpu", "worker1/cpu"])
    criterion = DistributedLoss(nn.MSELoss)
    x, target = torch.randn(2, ROWS, WIDTH).unbind()
    x, target = x.clone(), target.clone()  # RPC would send the storage that they share

    def seconds(setting):
        pipe.chunks, pipe.checkpoint = setting
        begin = time.perf_counter()
        with dist_autograd.context() as context_id:
            criterion(pipe(x), rpc.RRef(target)).backward(context_id)
        return time.perf_counter() - begin

    times = [[seconds(setting) for setting in SETTINGS] for _ in range(1 + rounds)][1:]
    print("| chunks | checkpoint | forward + backward, ms | speed | range |")
    print("| --- | --- | --- | --- | --- |")
    for index, (chunks, checkpoint) in enumerate(SETTINGS):
        speeds = [row[0] / row[index] for row in times]
        median = statistics.median(row[index] for row in times)
        print(
            f"| {chunks} | {checkpoint} | {1e3 * median:,.0f} | {statistics.median(speeds):.2f}x "
            f"| {min(speeds):.2f}x to {max(speeds):.2f}x |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--sockets", action="store_true", help="keep RPC off shared memory")
    options = parser.parse_args()
    rank, cores = int(os.environ["RANK"]), sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[rank % len(cores)]})  # RPC's threads inherit it
    torch.set_num_threads(1)
    transport = {"_transports": ["uv"]} if options.sockets else {}
    rpc.init_rpc(
        f"worker{rank}",
        rank=rank,
        world_size=2,
        rpc_backend_options=rpc.TensorPipeRpcBackendOptions(**transport),
    )
    if rank == 0:
        measure(options.rounds)
    rpc.shutdown()


if __name__ == "__main__":
    main()
