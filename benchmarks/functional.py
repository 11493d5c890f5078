"""Time forward + backward of instep's differentiable collectives and torch's, taking turns.

torchrun --standalone --nproc-per-node 2 benchmarks/functional.py
"""

import argparse
import statistics
import warnings

import torch
import torch.distributed as dist
import torch.distributed.nn.functional

import instep.functional
from timing import row, seconds_per_call

CONTENDERS = (instep.functional, dist.nn.functional)
CALLS = {
    "all_reduce": lambda f, x: f.all_reduce(x),
    "broadcast": lambda f, x: f.broadcast(x, 0),
    "reduce": lambda f, x: f.reduce(x, 0),
    "all_gather": lambda f, x: f.all_gather(x),
    "reduce_scatter": lambda f, x: f.reduce_scatter(x.new_empty(x.shape[1:]), x.unbind()),
    "all_to_all_single": lambda f, x: f.all_to_all_single(torch.empty_like(x), x),
}


def ratio(call, mib, rounds):
    """instep's time over torch's: the median of the rounds."""
    x = torch.randn(dist.get_world_size(), mib * 2**18 // dist.get_world_size(), requires_grad=True)

    def seconds(functional):
        def step():
            result = call(functional, x)
            results = result if isinstance(result, tuple) else (result,)
            torch.autograd.grad(results, x, [part.detach() for part in results])

        return seconds_per_call(step, max(1, 8 // mib))

    times = [[seconds(contender) for contender in CONTENDERS] for _ in range(rounds)]
    return statistics.median(ours / theirs for ours, theirs in times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mib", nargs="+", type=int, default=[1, 4, 16])
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)  # torch has deprecated its own
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    row("time over torch's", *(f"{mib} MiB" for mib in options.mib))
    row(*["---"] * (len(options.mib) + 1))
    for name, call in CALLS.items():
        row(name, *(f"{ratio(call, mib, options.rounds):.2f}x" for mib in options.mib))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
