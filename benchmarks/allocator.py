"""Step time and peak memory under glibc's allocator, under instep's, and under any other.

python benchmarks/allocator.py [--preload libjemalloc.so.2 ...]

Each allocator has a process of its own, with one thread, and they take turns.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import resource
import statistics
import time

import torch

from instep._launch import allocator
from models import MODELS

WARM_UP_STEPS = 2
DEADLINE_SECONDS = 600


def training(model, loss):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def distilgpt2(lengths):
    from transformers import GPT2Config, GPT2LMHeadModel

    model, rng = GPT2LMHeadModel(GPT2Config(n_layer=6)), random.Random(0)

    def loss():
        words = torch.randint(50_000, (2, rng.choice(lengths)))
        return model(words, labels=words).loss

    return training(model, loss)


def of_models(name):
    model, batch = MODELS[name]()
    return training(model, lambda: model(batch).square().mean())


def evaluation():
    """It makes 35 MiB of logits for each batch, and keeps only the predictions."""
    model, kept = torch.nn.Linear(4, 50_000).requires_grad_(False), []
    return lambda: kept.extend(model(torch.ones(180 + n, 4)).amax(1) for n in range(8))


WORKLOADS = {
    "distilgpt2": lambda: distilgpt2([64]),
    "varying": lambda: distilgpt2(range(16, 192)),
    "evaluation": evaluation,
    **{name: lambda name=name: of_models(name) for name in ("wide", "resnet", "transformer")},
}


def serve(workload, pipe):
    allocator.install()
    step = WORKLOADS[workload]()
    while pipe.recv():
        began = time.perf_counter()
        step()
        seconds = time.perf_counter() - began
        pipe.send((seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))


@contextlib.contextmanager
def process(workload, environment):
    """Yields a function that takes a step, and returns its seconds and the peak MiB so far."""

    def step():
        mine.send(True)
        if not mine.poll(DEADLINE_SECONDS):
            raise TimeoutError(f"{workload} did not finish a step")
        return mine.recv()

    spawn, before = multiprocessing.get_context("spawn"), dict(os.environ)
    mine, theirs = spawn.Pipe()
    os.environ.update(environment, OMP_NUM_THREADS="1")
    (child := spawn.Process(target=serve, args=(workload, theirs), daemon=True)).start()
    os.environ.clear()
    os.environ.update(before)
    theirs.close()
    yield step
    mine.send(False)
    child.join(DEADLINE_SECONDS)


def compare(workload, environment, rounds):
    """With glibc's alone, since memory that lies idle for seconds goes back to the kernel."""
    with process(workload, {}) as glibc, process(workload, environment) as other:
        turns = [(glibc(), other()) for _ in range(WARM_UP_STEPS + rounds)][WARM_UP_STEPS:]
    ratio = statistics.median(theirs[0] / base[0] for base, theirs in turns)
    (_, base), (_, peak) = turns[-1]
    return f"{ratio:.2f}x, {peak / base - 1:+.0%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--preload", nargs="*", default=[], help="libraries for LD_PRELOAD")
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()
    allocators = {"instep": {allocator.KEEPS: "1"}}
    allocators |= {name: {"LD_PRELOAD": name} for name in options.preload}
    print("| Time and peak against glibc's |", " | ".join(allocators), "|")
    print("| --- " * (1 + len(allocators)) + "|")
    for workload in options.workloads:
        cells = [compare(workload, settings, options.rounds) for settings in allocators.values()]
        print("|", " | ".join([workload, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
