"""A model of what a Run with a checkpoint adds to a step on GPUs: python benchmarks/virtual_run.py

Such a Run waits for its device after each backward, so the device idles until the host has queued
the update. Both loops really run on the simulator, and virtual_clock.py replays them. Only the
optimizer's time on the host is a measurement.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist

import instep
from shapes import SHAPES
from virtual_clock import CLUSTERS, Model, enter_simulator, replay

# From run_step.py on the CPU.
RUN_SECONDS, RUN_SECONDS_PER_TENSOR = 300e-6, 0.7e-6
STEADY_STEPS = range(4, 7)  # after steps 4 and 8, ranks compare all of their state


def seconds_until_update(count):
    """From ``step()`` to fused AdamW's call of its kernel, on this host."""
    params = [torch.zeros(1, requires_grad=True) for _ in range(count)]
    for param in params:
        param.grad = torch.zeros(1)
    optimizer, reached, samples = torch.optim.AdamW(params, fused=True), [], []
    kernels = torch._foreach_add_, torch._fused_adamw_
    torch._foreach_add_ = torch._fused_adamw_ = lambda *_, **__: reached.append(time.perf_counter())
    for _ in range(50):
        began = time.perf_counter()
        optimizer.step()
        samples.append(reached[-1] - began)
    torch._foreach_add_, torch._fused_adamw_ = kernels
    return statistics.median(samples)


def record(model, optimizer, batches, host_seconds):
    """The timeline of the steady steps."""
    x, (before_update, between_steps) = torch.zeros((), device="sim"), host_seconds
    for step, _ in enumerate(batches):
        if step == STEADY_STEPS.start:
            torch.sim.take_timeline()
        if step == STEADY_STEPS.stop:
            # The simulator counts each parameter's steps apart, where a GPU has one kernel.
            runs = itertools.groupby(torch.sim.take_timeline(), lambda e: e.name == "aten::add")
            return [entry for is_count, run in runs for entry in list(run)[: is_count or None]]
        torch.sim.mark_stream(f"host {between_steps}")
        optimizer.zero_grad()
        model(x).backward(x)
        torch.sim.mark_stream(f"host {before_update}")
        optimizer.step()
    raise AssertionError("the batches have run out")


def compare(name, folder):
    shapes = SHAPES[name]
    before_update = seconds_until_update(len(shapes.params))
    model = instep.DistributedDataParallel(Model(shapes))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    plain = record(model, optimizer, itertools.count(), (before_update, 0))
    data = torch.zeros(100)
    loader = torch.utils.data.DataLoader(data, batch_sampler=instep.GlobalBatchSampler(data, 2))
    between_steps = RUN_SECONDS + RUN_SECONDS_PER_TENSOR * 4 * len(shapes.params)
    run = instep.Run(model, loader, optimizer, checkpoint=folder, save_every=10**9).__enter__()
    batches = run.batches()
    guarded = record(model, optimizer, batches, (before_update, between_steps))
    for label, cluster in CLUSTERS.items():
        base, ours = (1e3 * replay(t, cluster, 0) / len(STEADY_STEPS) for t in (plain, guarded))
        cells = f"{base:.1f} | {1e3 * before_update:.2f} | {ours - base:.2f}, {ours / base - 1:.2%}"
        if dist.get_rank() == 0:
            print(f"| {name} | {label} | {cells} |", flush=True)
    dist.all_reduce(done := torch.ones(1, device="sim"))
    done.item()
    os._exit(0)  # which spares the last save


def work(rank, folder, name):
    enter_simulator(rank, os.path.join(folder, "store"))
    compare(name, os.path.join(folder, "run"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=["GPT-2", "BERT-large"])
    print("| model | ranks | plain step, ms | host before the update, ms | a Run adds, ms |")
    print("| --- " * 5 + "|", flush=True)
    for name in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(work, (folder, name), 2)


if __name__ == "__main__":
    main()
