"""How long a save stalls training, and its extra memory, beside torch's async_save.

torchrun --standalone --nproc-per-node 2 benchmarks/saving.py [--mib 256]
"""

import argparse
import ctypes
import gc
import re
import shutil
import statistics
import tempfile
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.data import DataLoader

import instep
from timing import row

TENSORS = 64


class Weights(nn.Module):
    """Large, but with next to nothing to train, so that a step's time is the save's."""

    def __init__(self, mib):
        super().__init__()
        torch.manual_seed(0)
        self.trained = nn.Linear(1, 1)
        self.frozen = nn.ParameterList(torch.rand(mib * 2**18 // TENSORS) for _ in range(TENSORS))
        self.frozen.requires_grad_(False)

    def forward(self, x):
        return self.trained(x)


def memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(start, finish):
    """The slowest rank's stall, and the MiB that all ranks' peaks added."""
    time.sleep(1)  # torch frees its copy after it has reported the save as done
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # so that no copy from the last save is still at hand
    dist.barrier()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, began = memory("VmRSS"), time.perf_counter()
    pending = start()
    stall = torch.tensor(time.perf_counter() - began)
    finish(pending)
    dist.all_reduce(stall, dist.ReduceOp.MAX)
    dist.all_reduce(extra := torch.tensor(memory("VmHWM") - before))
    return stall.item(), extra.item()


def await_writer(_):
    for thread in threading.enumerate():
        if thread.name == "instep save":
            thread.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mib", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    dist.init_process_group("instep")
    torchs_group = dist.new_group(backend="gloo")
    dist.broadcast_object_list(names := [tempfile.mkdtemp() if dist.get_rank() == 0 else None])
    folder, ddp = Path(names[0]), instep.DistributedDataParallel(Weights(options.mib))
    optimizer = torch.optim.SGD(ddp.module.trained.parameters())
    indices = range(10_000)
    loader = DataLoader(indices, batch_sampler=instep.GlobalBatchSampler(indices, 16))

    def save_with_torch():
        state = {"model": ddp.module.state_dict()}
        return dcp.async_save(state, checkpoint_id=folder / "torch", process_group=torchs_group)

    def step():
        ddp(torch.ones(1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        next(batches)  # which ends the step

    ours, theirs = [], []
    saving = {"checkpoint": folder / "run", "save_every": 1, "keep": 1}
    with instep.Run(ddp, loader, optimizer, **saving) as run:
        next(batches := run.batches())
        for _ in range(options.rounds):
            ours.append(measure(step, await_writer))
            theirs.append(measure(save_with_torch, lambda future: future.result()))
    row(f"{options.mib} MiB", "Stall, ms", "Extra memory on the host, MiB")
    row(*["---"] * 3)
    for name, results in (("`Run`", ours), ("`async_save`", theirs)):
        stall, extra = map(statistics.median, zip(*results, strict=True))
        row(name, f"{1e3 * stall:.0f}", f"{extra:.0f}")
    if dist.get_rank() == 0:
        shutil.rmtree(folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
