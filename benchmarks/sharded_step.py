"""Time a whole AdamW step of the transformer, sharded and not, taking turns.

pip install fairscale==0.4.13    # optional
torchrun --standalone --nproc-per-node 2 benchmarks/sharded_step.py
"""

import argparse
import copy
import random
import statistics

import torch
import torch.distributed as dist

from models import transformer
from sharded_setups import SETUPS
from timing import row, seconds_per_call


def stepper(setup, module, batch, **defaults):
    model, optimizer = setup(copy.deepcopy(module), lr=1e-4, **defaults)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--fused", action="store_true", help="use AdamW's fused kernel")
    options = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    module, batch = transformer()
    steps = {
        name: stepper(setup, module, batch, fused=options.fused or None)
        for name, setup in SETUPS.items()
    }
    times = {name: [] for name in steps}
    order = random.Random(0)
    for _ in range(options.rounds + 1):
        for name in order.sample(list(steps), len(steps)):
            times[name].append(seconds_per_call(steps[name], 1))
    medians = {name: statistics.median(samples[1:]) for name, samples in times.items()}
    best = min(seconds for name, seconds in medians.items() if not name.startswith("instep"))
    row("", "ms per step", "speed against the fastest peer")
    row(*["---"] * 3)
    for name, seconds in medians.items():
        row(name, f"{1e3 * seconds:.0f}", f"{best / seconds:.2f}x")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
