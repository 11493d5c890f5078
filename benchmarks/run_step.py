"""What Run adds to a healthy step, with a loader, AdamW and a scheduler, taking turns.

instep run --elastic --nproc-per-node 2 benchmarks/run_step.py [--average]
"""

import argparse
import copy
import statistics
import time

import torch
import torch.distributed as dist
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

import instep
from models import MODELS
from timing import row

TURN_SECONDS = 0.1
MOST_STEPS = 100_000


class Trainer:
    def __init__(self, module, batch, averages):
        self.ddp = instep.DistributedDataParallel(copy.deepcopy(module))
        self.optimizer = torch.optim.AdamW(self.ddp.parameters(), lr=1e-5, fused=True)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, MOST_STEPS)
        self.averages = [
            AveragedModel(self.ddp.module, multi_avg_fn=get_ema_multi_avg_fn())
        ] * averages
        # The loader does as little as it can, so that it hides nothing.
        indices = range(MOST_STEPS * dist.get_world_size())
        sampler = instep.GlobalBatchSampler(indices, dist.get_world_size())
        self.loader = DataLoader(indices, batch_sampler=sampler, collate_fn=lambda _: batch)

    def seconds_per_step(self, batches, steps):
        for step in range(steps + 1):
            if step == 1:  # the first has lined the ranks up
                begin = time.perf_counter()
            batch = next(batches)
            self.optimizer.zero_grad()
            self.ddp(batch).square().mean().backward()
            self.optimizer.step()
            self.scheduler.step()
            for average in self.averages:
                average.update_parameters(self.ddp.module)
        seconds = torch.tensor((time.perf_counter() - begin) / steps)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return seconds.item()


def measure(make, rounds, averages):
    """The plain step's median, and that of each round's ratio."""
    plain, surviving = Trainer(*(made := make()), averages), Trainer(*made, averages)
    stateful = surviving.optimizer, surviving.scheduler, *surviving.averages
    with instep.Run(surviving.ddp, surviving.loader, *stateful) as run:
        turns = {plain: iter(plain.loader), surviving: run.batches()}
        warm = [trainer.seconds_per_step(batches, 3) for trainer, batches in turns.items()]
        steps, times = max(2, round(TURN_SECONDS / warm[0])), {plain: [], surviving: []}
        for number in range(rounds):
            for trainer in list(turns)[:: 1 if number % 2 else -1]:
                times[trainer].append(trainer.seconds_per_step(turns[trainer], steps))
    ratios = (ours / base for base, ours in zip(*times.values(), strict=True))
    return statistics.median(times[plain]), statistics.median(ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument(
        "--average", action="store_true", help="keep a moving average of the weights"
    )
    options = parser.parse_args()
    dist.init_process_group("instep")
    row("", "Plain loop, ms", "In a Run")
    row(*["---"] * 3)
    for name in options.models:
        seconds, ratio = measure(MODELS[name], options.rounds, options.average)
        row(name, f"{1e3 * seconds:.3g}", f"{ratio - 1:+.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
