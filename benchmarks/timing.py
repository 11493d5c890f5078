"""What the benchmarks that run under a launcher share."""

import time

import torch
import torch.distributed as dist


def seconds_per_call(call, count):
    """On the slowest rank."""
    dist.barrier()
    call()  # warms the caches, and lines the ranks up better than the barrier does
    begin = time.perf_counter()
    for _ in range(count):
        call()
    seconds = torch.tensor((time.perf_counter() - begin) / count, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def row(*cells):
    if dist.get_rank() == 0:
        print("|", " | ".join(cells), "|", flush=True)
