"""Time forward + backward under instep, torch's DDP and no synchronisation, taking turns.

torchrun --standalone --nproc-per-node 2 benchmarks/step_time.py
"""

import argparse
import contextlib
import copy
import inspect
import random
import statistics
import subprocess
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as TorchDDP

import instep
from models import MODELS
from timing import row, seconds_per_call

TURN_SECONDS = 0.1


def tuned_torch(module):
    options = {"gradient_as_bucket_view": True, "bucket_cap_mb": 5}
    if "batched_grad_copy" in inspect.signature(TorchDDP).parameters:
        options["batched_grad_copy"] = True
    return TorchDDP(module, **options)


def lazy_torch(module):
    return TorchDDP(module, lazy_bucket_allocation=True)


class InLockstep(torch.nn.Module):
    """Moves no data, but waits for the slowest rank in each step, as any wrapper has to."""

    def __init__(self, module):
        super().__init__()
        self.module = module
        self.group = dist.new_group(backend="instep")
        self.blocking = dist.BarrierOptions()
        self.blocking.asyncOp = False

    def forward(self, batch):
        self.group.barrier(self.blocking)
        return self.module(batch)


CONTENDERS = {
    "no sync": lambda module: module,
    "barrier only": InLockstep,
    "instep": instep.DistributedDataParallel,
    "torch": TorchDDP,
    "torch tuned": tuned_torch,
}
if "lazy_bucket_allocation" in inspect.signature(TorchDDP).parameters:
    CONTENDERS["torch lazy"] = lazy_torch


def seconds_per_step(model, batch, steps):
    def step():
        model.zero_grad()
        model(batch).square().mean().backward()

    return seconds_per_call(step, steps)


def measure(make, rounds):
    """Each contender's median."""
    module, batch = make()
    models = {name: wrap(copy.deepcopy(module)) for name, wrap in CONTENDERS.items()}
    warm = {name: seconds_per_step(model, batch, 3) for name, model in models.items()}
    steps = max(2, round(TURN_SECONDS / warm["torch"]))
    times = {name: [] for name in models}
    order = random.Random(0)  # the same on all ranks; nobody always follows the same neighbour
    for _ in range(rounds):
        for name in order.sample(list(models), len(models)):
            times[name].append(seconds_per_step(models[name], batch, steps))
    return {name: statistics.median(samples) for name, samples in times.items()}


@contextlib.contextmanager
def busy_processes(count):
    """They compete for the cores, as loader workers do, and end with this rank."""
    code = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**5))"
    processes = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(count)]
    yield
    for process in processes:
        process.kill()
        process.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--busy", type=int, default=0, help="busy processes for each rank")
    options = parser.parse_args()
    torch.set_num_threads(1)
    instep._C.keep_freed_memory()  # as under `instep run`, and for all contenders
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())

    row("ms per step", *CONTENDERS, "speed-up over torch's best", "behind the barrier")
    row(*["---"] * (len(CONTENDERS) + 3))
    gains, lags = [], []
    for name in options.models:
        with busy_processes(options.busy):
            times = measure(MODELS[name], options.rounds)
        best = min(seconds for who, seconds in times.items() if who.startswith("torch"))
        gains.append(best / times["instep"])
        lags.append(times["instep"] / times["barrier only"])
        cells = [f"{1e3 * seconds:#.4g}".rstrip(".") for seconds in times.values()]
        row(name, *cells, f"{gains[-1]:.2f}x", f"{lags[-1] - 1:+.1%}")
    gain, lag = statistics.geometric_mean(gains), statistics.geometric_mean(lags)
    row("geometric mean", *[""] * len(CONTENDERS), f"{gain:.2f}x", f"{lag - 1:+.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
