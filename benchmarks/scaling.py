"""Set-up time, step time and memory per rank as ranks are added: python benchmarks/scaling.py"""

import multiprocessing
import os
import pathlib
import tempfile
import time

import torch
import torch.distributed as dist

import instep
from models import small

STEPS = 100
LAYOUTS = [
    (2, 1),
    (8, 1),
    (16, 1),
    (32, 1),
    (8, 4),
    (32, 4),
    (64, 4),
    (64, 8),
]  # ranks, and hosts to pretend


def own_mib():
    """With shared pages divided among their users."""
    lines = pathlib.Path("/proc/self/smaps_rollup").read_text().splitlines()
    return (
        sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
        / 1024
    )


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def train(rank, ranks, hosts, store, results):
    os.environ["INSTEP_HOST"] = f"node{rank * hosts // ranks}"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    module, batch = small()
    module(batch).sum().backward()
    dist.barrier()
    memory, held, begin = own_mib(), descriptors(), time.perf_counter()
    model = instep.DistributedDataParallel(module)
    ready = time.perf_counter()
    for _ in range(STEPS):
        model.zero_grad()
        model(batch).square().mean().backward()
    step = 1e3 * (time.perf_counter() - ready) / STEPS
    results.put((ready - begin, step, own_mib() - memory, descriptors() - held))
    dist.barrier()


def main():
    torch.set_num_threads(1)
    fork = multiprocessing.get_context("fork")
    print("| ranks | hosts | set-up, s | step, ms | MiB added | descriptors added |")
    print("| --- " * 6 + "|")
    for ranks, hosts in LAYOUTS:
        results = fork.SimpleQueue()
        with tempfile.TemporaryDirectory() as folder:
            arguments = (ranks, hosts, f"{folder}/store", results)
            torch.multiprocessing.start_processes(train, arguments, ranks, start_method="fork")
        setup, step, memory, files = map(
            max, zip(*(results.get() for _ in range(ranks)), strict=True)
        )
        print(f"| {ranks} | {hosts} | {setup:.2f} | {step:.2f} | {memory:.1f} | {files} |")


if __name__ == "__main__":
    main()
