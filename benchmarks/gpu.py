"""Step time, extra memory and packing bandwidth on an accelerator: python benchmarks/gpu.py

Two ranks run on the accelerator's own backend. With one card they share it, and NCCL is told that
they are on different hosts; a run on one rank then adds each wrapper's own overhead.
"""

import argparse
import copy
import datetime
import gc
import os
import random
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity

import instep
from models import LARGE_MODELS, MODELS
from step_time import CONTENDERS, TorchDDP

WRAPPERS = {
    **{name: wrap for name, wrap in CONTENDERS.items() if name != "barrier only"},
    "torch views": lambda m: TorchDDP(m, gradient_as_bucket_view=True),
    "instep views": lambda m: instep.DistributedDataParallel(m, gradient_as_bucket_view=True),
}
ALL_MODELS = {**MODELS, **LARGE_MODELS}


def run_steps(model, batch, count):
    """Seconds for each."""
    torch.accelerator.synchronize()
    begin = time.perf_counter()
    for _ in range(count):
        model.zero_grad()
        model(batch).square().mean().backward()
    torch.accelerator.synchronize()
    return (time.perf_counter() - begin) / count


def peak_mib(wrap, module, batch):
    module, memory = copy.deepcopy(module), torch.get_device_module(batch.device)
    gc.collect()  # or an earlier wrapper might be freed during the measurement
    memory.reset_peak_memory_stats()
    before = memory.memory_allocated()
    run_steps(wrap(module), batch, 3)
    return (memory.max_memory_allocated() - before) / 2**20


def compare(name, device, rounds, steps):
    """A table's row, with each wrapper's time and the memory that it adds."""
    module, batch = (part.to(device) for part in ALL_MODELS[name]())
    run_steps(copy.deepcopy(module), batch, 1)  # the libraries keep workspaces from their first use
    peaks = {key: peak_mib(wrap, module, batch) for key, wrap in WRAPPERS.items()}
    models = {key: wrap(copy.deepcopy(module)) for key, wrap in WRAPPERS.items()}
    times = {key: [] for key in models}
    order = random.Random(0)  # the same on all ranks; nobody always follows the same neighbour
    for _ in range(1 + rounds):
        for key in order.sample(list(models), len(models)):
            times[key].append(run_steps(models[key], batch, steps))
    ms = {key: 1e3 * statistics.median(turns[1:]) for key, turns in times.items()}
    cells = [f"{ms[key]:.1f} ms, {peaks[key] - peaks['no sync']:+.0f} MiB" for key in models]
    return f"| {name} | {' | '.join(cells)} |"


class ManyTensors(torch.nn.Module):
    def __init__(self, count, length):
        super().__init__()
        self.params = torch.nn.ParameterList(torch.ones(length) for _ in range(count))

    def forward(self):
        return torch.cat(list(self.params)).sum()


def packing_bandwidth(device, repeats):
    """Pack and unpack of 24 MiB in 1,000 tensors, as shares of a device copy's speed."""
    count, length = 1000, 6288
    module = ManyTensors(count, length).to(device)
    ddp = instep.DistributedDataParallel(module, bucket_cap_mb=30)
    source, target = torch.ones(2, count * length, device=device)
    activity = ProfilerActivity.CUDA if device.type == "cuda" else ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profile:
        for _ in range(repeats):
            ddp().backward()
            target.copy_(source)
        torch.accelerator.synchronize()
    return describe_bandwidth([(e.name, e.device_time) for e in profile.events()], repeats)


def describe_bandwidth(kernels, repeats):
    """``kernels`` are names and durations, in the order they ran."""
    moves = [duration for name, duration in kernels if "move_tiles" in name]
    # The longest copies are the ones that were made for the comparison.
    copies = sorted(duration for name, duration in kernels if "DtoD" in name)[-repeats:]
    if not moves or not copies:
        return f"No packing kernel was seen. CUDA kernels: {instep._C.cuda_kernels}"
    pack, unpack = (statistics.median(copies) / statistics.median(moves[i::2]) for i in (0, 1))
    return f"Pack runs at {pack:.0%} and unpack at {unpack:.0%} of a device copy's bandwidth."


def run(rank, size, store, options):
    cards = torch.accelerator.device_count()
    device = torch.device(torch.accelerator.current_accelerator().type, rank % cards)
    if size > cards:  # NCCL refuses two ranks on one card, unless it takes them for different hosts
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.accelerator.set_device_index(device.index)
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, f"file://{store}", datetime.timedelta(minutes=2), size, rank)

    def say(text):
        if rank == 0:
            print(text, flush=True)

    say(f"\n| {backend}, {size} rank(s) on {min(size, cards)} device(s) | {' | '.join(WRAPPERS)} |")
    say("| --- " * (1 + len(WRAPPERS)) + "|")
    is_slow = size > cards  # the data then goes through sockets
    rounds, steps = options.rounds or (5 if is_slow else 9), options.steps or (2 if is_slow else 5)
    for name in options.models:
        say(compare(name, device, rounds, steps))
    if not is_slow:
        say(packing_bandwidth(device, 2 * steps))
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=ALL_MODELS, default=list(LARGE_MODELS))
    parser.add_argument("--rounds", type=int, help="in which the wrappers take turns")
    parser.add_argument("--steps", type=int, help="in each turn")
    parser.add_argument("--ranks", type=int, nargs="+", help="one table for each number")
    options = parser.parse_args()
    cards = torch.accelerator.device_count()
    if cards == 0:
        parser.error("this benchmark needs an accelerator")
    for size in options.ranks or ((2,) if cards > 1 else (1, 2)):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(run, (size, f"{folder}/store", options), size)


if __name__ == "__main__":
    main()
