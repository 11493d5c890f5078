"""Peak memory of a rank that trains a 100M-parameter transformer with AdamW, on four ranks.

python benchmarks/sharded_memory.py
"""

import argparse
import tempfile
from pathlib import Path

import torch
import torch._dynamo  # or the first optimizer would import it, and count it
import torch.distributed as dist
from torch import nn

from sharded_setups import SETUPS

RANKS, VOCABULARY, WIDTH, LAYERS = 4, 8192, 768, 12
BUCKET_MIB = 32


def resident_mib(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def untied_transformer():
    layers = [
        nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, 0.0, batch_first=True)
        for _ in range(LAYERS)
    ]
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))


def loss_of(model):
    return model(torch.randint(VOCABULARY, (2, 64))).square().mean()


def train(rank, name, store, peaks):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    before = resident_mib("VmRSS")
    model, optimizer = SETUPS[name](untied_transformer(), lr=1e-4)
    for _ in range(4):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    peaks.put(resident_mib("VmHWM") - before)
    dist.destroy_process_group()


def ideal_mib():
    module = untied_transformer()
    held = {param.untyped_storage().data_ptr(): 0 for param in module.parameters()}

    def note(tensor):
        held.setdefault(tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss_of(module)
    params = sum(param.nbytes for param in module.parameters())
    return (params * (1 + 3 / RANKS) + sum(held.values())) / 2**20 + BUCKET_MIB


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=SETUPS, default=list(SETUPS))
    names = parser.parse_args().only
    print("| | MiB above the start, on the worst rank |\n| --- | --- |")
    print(f"| parameters + (gradients + state) / {RANKS} + a bucket + activations | ", end="")
    print(f"{ideal_mib():.0f} |", flush=True)
    for name in names:
        peaks = torch.multiprocessing.get_context("spawn").SimpleQueue()
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(train, (name, f"{folder}/store", peaks), RANKS)
        print(f"| {name} | {max(peaks.get() for _ in range(RANKS)):.0f} |", flush=True)


if __name__ == "__main__":
    main()
