"""Time a whole AdamW step, sharded and not, taking turns.

pip install fairscale==0.4.13    # optional
torchrun --standalone --nproc-per-node 2 benchmarks/sharded_step.py
"""

import argparse
import copy
import random
import statistics

import torch
import torch.distributed as dist

import instep
from models import MODELS
from sharded_setups import SETUPS
from timing import row, seconds_per_call


def stepper(setup, module, batch, **defaults):
    model, optimizer = setup(copy.deepcopy(module), lr=1e-4, **defaults)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def measure(make, setups, rounds, fused):
    """Each set-up's median."""
    module, batch = make()
    steps = {name: stepper(SETUPS[name], module, batch, fused=fused or None) for name in setups}
    times = {name: [] for name in steps}
    order = random.Random(0)
    for _ in range(rounds + 1):
        for name in order.sample(list(steps), len(steps)):
            times[name].append(seconds_per_call(steps[name], 1))
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["transformer"])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--fused", action="store_true", help="use AdamW's fused kernel")
    parser.add_argument("--no-peers", action="store_true", help="compare with instep's plain step")
    options = parser.parse_args()
    torch.set_num_threads(1)
    instep._C.keep_freed_memory()  # as under `instep run`, and for all contenders
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    ours = [name for name in SETUPS if name.startswith("instep")]
    setups = ours if options.no_peers else list(SETUPS)
    rivals = ["instep, plain DDP"] if options.no_peers else [n for n in SETUPS if n not in ours]
    times = [measure(MODELS[m], setups, options.rounds, options.fused) for m in options.models]
    row("ms per step", *options.models, "speed against the fastest of: " + "; ".join(rivals))
    row(*["---"] * (len(times) + 2))
    for name in setups:
        speed = statistics.geometric_mean(min(t[r] for r in rivals) / t[name] for t in times)
        row(name, *(f"{1e3 * t[name]:.1f}" for t in times), f"{speed:.2f}x")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
