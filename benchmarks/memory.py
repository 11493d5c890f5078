"""Peak memory that each wrapper adds to training 384 MiB of parameters on two ranks.

python benchmarks/memory.py
"""

import os
import resource
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP

import instep

RANKS = 2


def instep_over(transport, **options):
    def wrap(module):
        os.environ["INSTEP_TRANSPORT"] = transport
        return instep.DistributedDataParallel(module, **options)

    return wrap


CONTENDERS = {
    "no sync": lambda module: module,
    "instep, shared memory": instep_over("shm"),
    "instep, c10d": instep_over("c10d"),
    "torch": TorchDDP,
    "torch, bucket views": lambda module: TorchDDP(module, gradient_as_bucket_view=True),
}
# Gradients that travel in place, and gradients that c10d has to pack.
SHAPES = {"24 x 16 MiB": (24, 2048), "384 x 1 MiB": (384, 512)}


def train(rank, contender, shape, store, peaks):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    layers, width = SHAPES[shape]
    model = CONTENDERS[contender](
        nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
    )
    for _ in range(4):
        model.zero_grad()
        model(torch.randn(2, width)).sum().backward()
    peaks.put(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    dist.destroy_process_group()


def peak_mib(contender, shape):
    peaks = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (contender, shape, f"{folder}/store", peaks), RANKS)
    return max(peaks.get() for _ in range(RANKS))


def main():
    # glibc otherwise keeps some freed tensors resident, by chance, and blurs the comparison.
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(128 << 10))
    baseline = {shape: peak_mib("no sync", shape) for shape in SHAPES}
    print("| MiB added to a rank's peak |", " | ".join(SHAPES), "|")
    print("| --- " * (len(SHAPES) + 1) + "|")
    for contender in list(CONTENDERS)[1:]:
        added = [f"{peak_mib(contender, shape) - baseline[shape]:.0f}" for shape in SHAPES]
        print(f"| {contender} |", " | ".join(added), "|", flush=True)


if __name__ == "__main__":
    main()
