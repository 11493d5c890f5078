"""run.steps() beside accumulation by hand, with a slow rank, and with an ordered sum.

instep run --nproc-per-node 2 benchmarks/micro_batches.py
"""

import argparse
import contextlib
import copy
import statistics
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import instep
from models import MODELS
from timing import row

MICRO_BATCHES = 6  # in a step, on two ranks
TURN_SECONDS = 0.3
SETTLING_SECONDS = 8


class Trainer:
    """``slowness`` is the time that rank 1 idles for each second that it computes."""

    def __init__(self, stack, module, batch, slowness=0):
        self.ddp = instep.DistributedDataParallel(copy.deepcopy(module))
        self.optimizer = torch.optim.AdamW(self.ddp.parameters(), lr=1e-5, fused=True)
        self._stack, self._slowness = stack, slowness * dist.get_rank()
        self._batch = batch.roll(dist.get_rank(), -1)
        self._is_deterministic = False

    def _loader(self):
        indices = range(10**9)
        sampler = instep.GlobalBatchSampler(indices, MICRO_BATCHES, micro_batch_size=1)
        return DataLoader(indices, batch_sampler=sampler, collate_fn=lambda _: self._batch)

    def by_hand(self):
        batches, count = iter(self._loader()), MICRO_BATCHES // dist.get_world_size()

        def accumulate():
            for number in range(count):
                with self.ddp.no_sync() if number < count - 1 else contextlib.nullcontext():
                    self._backward(next(batches), count)

        self._accumulate = accumulate
        return self

    def in_a_run(self, is_ordered=False, is_deterministic=False):
        """Deterministic kernels have a cost of their own, which is not the sum's."""
        run = self._stack.enter_context(instep.Run(self.ddp, self._loader(), self.optimizer))
        steps, self._is_deterministic = run.steps(), is_deterministic

        def accumulate():
            for batch in next(steps):
                self._backward(batch)

        self._accumulate = accumulate
        torch.use_deterministic_algorithms(is_ordered)  # the first step decides
        accumulate()
        return self

    def _backward(self, batch, divisor=None):
        began = time.thread_time()
        loss = self.ddp(batch).square().mean()
        if self._slowness:  # for the last backward, which waits for the other rank
            time.sleep(self._slowness * self._seconds)
        (loss / divisor if divisor else loss).backward()
        if not self.ddp.require_backward_grad_sync:
            self._seconds = time.thread_time() - began

    _seconds = 0.0

    def seconds_per_step(self, steps):
        torch.use_deterministic_algorithms(self._is_deterministic)
        dist.barrier()
        began = time.perf_counter()
        for _ in range(steps):
            self.optimizer.zero_grad()
            self._accumulate()
            self.optimizer.step()
        seconds = torch.tensor((time.perf_counter() - began) / steps)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return seconds.item()


def compare(first, second, rounds, settles=False):
    """The first one's median step, and the median of each round's ratio of the second's to it."""
    warm = max(trainer.seconds_per_step(2) for trainer in (first, second))
    if settles:
        second.seconds_per_step(max(20, round(SETTLING_SECONDS / warm)))
    steps, times = max(1, round(TURN_SECONDS / warm)), {first: [], second: []}
    for number in range(rounds):
        for trainer in list(times)[:: 1 if number % 2 else -1]:
            times[trainer].append(trainer.seconds_per_step(steps))
    ratios = (ours / base for base, ours in zip(*times.values(), strict=True))
    return statistics.median(times[first]), statistics.median(ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    dist.init_process_group("instep")
    row("", "By hand, ms", "`run.steps()`", "Ordered sum, against the plain one")
    row(*["---"] * 4)
    for name in options.models:
        made = MODELS[name]()
        with contextlib.ExitStack() as stack:
            pair = Trainer(stack, *made).by_hand(), Trainer(stack, *made).in_a_run()
            seconds, ratio = compare(*pair, options.rounds)
        with contextlib.ExitStack() as stack:
            pair = (Trainer(stack, *made).in_a_run(own, True) for own in (False, True))
            ordered = compare(*pair, options.rounds)[1]
        row(name, f"{1e3 * seconds:.3g}", f"{ratio - 1:+.1%}", f"{ordered - 1:+.1%}")
    with contextlib.ExitStack() as stack:
        made = MODELS["transformer"]()
        pair = Trainer(stack, *made, 1).by_hand(), Trainer(stack, *made, 1).in_a_run()
        ratio = compare(*pair, options.rounds, settles=True)[1]
    if dist.get_rank() == 0:
        print(f"\nWith rank 1 at half speed, transformer is {1 / ratio:.2f}x as fast as by hand.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
