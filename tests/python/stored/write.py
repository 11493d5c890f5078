"""Writes the files that users can hold, with whichever instep is installed.

The ones here were written by the release 1faab3d, and must not be written again:
torchrun --standalone --nproc-per-node 2 write.py FOLDER
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.nn.parallel.distributed import _MixedPrecision

import instep

WIDTH = 6


def model():
    """The tests' ``mlp()``, with a first bias that they know."""
    torch.manual_seed(0)
    layers = [layer for _ in range(3) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    layers[0].bias.data = torch.arange(float(WIDTH))
    return nn.Sequential(*layers)


def train(module, optimizer, ranks):
    for step in range(3):
        for rank in ranks:
            rows = torch.linspace(-1, rank + step, 4 * WIDTH).view(4, WIDTH)
            (module(rows).square().mean() / len(ranks)).backward()
        optimizer.step()
        optimizer.zero_grad()


def main(folder):
    dist.init_process_group("gloo")
    rank, low = dist.get_rank(), torch.bfloat16
    with instep.patch():
        patched = nn.parallel.DistributedDataParallel(model(), bucket_cap_mb=2)
    mixed = instep.DistributedDataParallel(model(), mixed_precision=_MixedPrecision(low, low, low))
    module = model()
    oss = instep.OSS(module.parameters(), torch.optim.AdamW, lr=0.02)
    sharded = instep.ShardedDataParallel(module, oss)
    for name, wrapper in {"patched": patched, "mixed-precision": mixed, "sharded": sharded}.items():
        if rank == 0:
            torch.save(wrapper, folder / f"wrapper-1-{name}.pt")

    train(sharded, oss, [rank])
    whole = {"module": module.state_dict(), "optimizer": oss.state_dict()}
    if rank == 0:
        torch.save(whole, folder / "oss-1.pt")
    own = get_optimizer_state_dict(sharded, oss)
    torch.save(own, folder / f"oss-1-rank-{rank}.pt")
    dcp.save({"optim": own}, checkpoint_id=folder / "checkpoint-1")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
