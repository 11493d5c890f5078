"""What the checks for drift, NaN and unaveraged gradients add to a step.

The watchdog is idle in a healthy one.

torchrun --standalone --nproc-per-node 2 benchmarks/checks.py
"""

import statistics
import time

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

import instep
from models import MODELS

SECONDS = 20


def own_seconds(model, batch):
    """One step's time in instep: up to the module's forward, and in moving the gradients.

    Whole steps vary by more than the checks cost, and both checks run in these two parts.
    """
    model.zero_grad()
    entered = []
    hook = model.module.register_forward_pre_hook(lambda *_: entered.append(time.perf_counter()))
    before = model.stats()["communication_seconds"]
    begin = time.perf_counter()
    model(batch).square().mean().backward()
    whole = time.perf_counter() - begin
    hook.remove()
    return entered[0] - begin + model.stats()["communication_seconds"] - before, whole


def unaveraged_check_seconds(model, batch):
    """The check is a hook after the optimizer's step, so it is timed between two others."""
    optimizer, moments = torch.optim.SGD(model.parameters(), 0.0), []
    optimizer.register_step_post_hook(lambda *_: moments.append(time.perf_counter()))
    with register_optimizer_step_post_hook(lambda *_: moments.append(time.perf_counter())):
        for _ in range(21):
            own_seconds(model, batch)
            optimizer.step()
    return statistics.median(b - a for a, b in zip(moments[::2], moments[1::2], strict=True))


def main():
    torch.set_num_threads(1)
    instep._C.keep_freed_memory()  # as under `instep run`, and for all contenders
    dist.init_process_group("gloo")
    lines = ["| model | drift and NaN, µs | share | unaveraged, µs | share |", "| --- " * 5 + "|"]
    for name, make in MODELS.items():
        module, batch = make()
        checked, unchecked = (instep.DistributedDataParallel(m) for m in (module, make()[0]))
        options = unchecked._adapter.options
        options.checks_drift = options.checks_finite = False
        unchecked._adapter.reducer.set_options(options)
        warm = torch.tensor([own_seconds(checked, batch)[1] for _ in range(3)][-1])
        dist.broadcast(warm, 0)
        pairs = [
            (own_seconds(checked, batch), own_seconds(unchecked, batch))
            for _ in range(int(SECONDS / 2 / warm))
        ]
        added = statistics.median(on[0] - off[0] for on, off in pairs)
        step = statistics.median(off[1] for _, off in pairs)
        del unchecked
        costs = added, unaveraged_check_seconds(checked, batch)
        lines.append(f"| {name} |" + "".join(f" {1e6 * c:,.1f} | {c / step:.1%} |" for c in costs))
    if dist.get_rank() == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
