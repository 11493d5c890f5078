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
LAYOUTS = [(2, 1), (8, 1), (16, 1), (32, 1), (32, 4)]  # ranks, and hosts to pretend


def own_mib():
    """With shared pages divided among their users."""
    lines = pathlib.Path("/proc/self/smaps_rollup").read_text().splitlines()
    return (
        sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
        / 1024
    )


def train(rank, ranks, hosts, store, results):
    os.environ["INSTEP_HOST"] = f"node{rank * hosts // ranks}"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    module, batch = small()
    module(batch).sum().backward()
    dist.barrier()
    memory, begin = own_mib(), time.perf_counter()
    model = instep.DistributedDataParallel(module)
    ready = time.perf_counter()
    for _ in range(STEPS):
        model.zero_grad()
        model(batch).square().mean().backward()
    results.put((ready - begin, 1e3 * (time.perf_counter() - ready) / STEPS, own_mib() - memory))
    dist.barrier()


def main():
    torch.set_num_threads(1)
    fork = multiprocessing.get_context("fork")
    print("| ranks | hosts | set-up, s | step, ms | step / ranks, ms | MiB added to a rank |")
    print("| --- " * 6 + "|")
    for ranks, hosts in LAYOUTS:
        results = fork.SimpleQueue()
        with tempfile.TemporaryDirectory() as folder:
            arguments = (ranks, hosts, f"{folder}/store", results)
            torch.multiprocessing.start_processes(train, arguments, ranks, start_method="fork")
        setup, step, memory = map(max, zip(*(results.get() for _ in range(ranks)), strict=True))
        print(
            f"| {ranks} | {hosts} | {setup:.2f} | {step:.2f} | {step / ranks:.2f} | {memory:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
