"""Step time, extra memory and packing bandwidth on a GPU: python benchmarks/gpu.py

With two cards it runs NCCL between them. With one it runs two ranks on it over Gloo, and NCCL on a
single rank, which shows each wrapper's own overhead.
"""

import argparse
import copy
import statistics
import tempfile
import time

import torch
import torch.distributed as dist

import instep
from models import LARGE_MODELS
from step_time import CONTENDERS, TorchDDP

ROUNDS = 7
STEPS = 5
WRAPPERS = {**CONTENDERS, "torch views": lambda m: TorchDDP(m, gradient_as_bucket_view=True)}


def run_steps(model, batch, count):
    """Seconds for each."""
    torch.get_device_module(batch.device).synchronize()
    begin = time.perf_counter()
    for _ in range(count):
        model.zero_grad()
        model(batch).square().mean().backward()
    torch.get_device_module(batch.device).synchronize()
    return (time.perf_counter() - begin) / count


def peak_mib(wrap, module, batch):
    module = copy.deepcopy(module)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run_steps(wrap(module), batch, 3)
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def compare(name, device, rounds, steps):
    module, batch = (part.to(device) for part in LARGE_MODELS[name]())
    peaks = {
        key: peak_mib(wrap, module, batch) if batch.is_cuda else 0 for key, wrap in WRAPPERS.items()
    }
    models = {key: wrap(copy.deepcopy(module)) for key, wrap in WRAPPERS.items()}
    turns = [
        {key: run_steps(m, batch, steps) for key, m in models.items()} for _ in range(1 + rounds)
    ]
    ms = {key: 1e3 * statistics.median(turn[key] for turn in turns[1:]) for key in models}
    best = min((key for key in ms if key.startswith("torch")), key=ms.get)
    cells = [
        ms["no sync"],
        ms["instep"],
        ms[best],
        *(peaks[k] - peaks["no sync"] for k in ("instep", best)),
    ]
    return f"| {name} | " + " | ".join(f"{cell:.1f}" for cell in cells) + f" | {best} |"


def packing_bandwidth():
    """Pack and unpack of 24 MiB in 1,000 tensors, as shares of a device copy's speed."""
    params = torch.nn.ParameterList(torch.ones(6291, device="cuda") for _ in range(1000))
    params.forward = lambda: torch.cat(list(params)).sum()
    ddp = instep.DistributedDataParallel(params, bucket_cap_mb=30)
    source, target = torch.ones(2, 6291 * 1000, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(10):
            ddp().backward()
            target.copy_(source)
        torch.cuda.synchronize()
    moves = [e.device_time for e in profile.events() if "move_tiles" in e.name]
    if not moves:
        return f"CUDA kernels: {instep._C.cuda_kernels}"
    # The ten longest copies are the ones made here.
    copy_time = statistics.median(
        sorted(e.device_time for e in profile.events() if "DtoD" in e.name)[-10:]
    )
    pack, unpack = (copy_time / statistics.median(moves[first::2]) for first in (0, 1))
    return f"Pack runs at {pack:.0%} and unpack at {unpack:.0%} of a device copy's bandwidth."


def run(rank, backend, size, store, options):
    if options.device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)

    def say(text):
        if rank == 0:
            print(text, flush=True)

    say(
        f"\n| {backend}, {size} rank(s) | no sync, ms | instep, ms | torch's best, ms "
        "| instep, extra MiB | torch, extra MiB | setting |\n" + "| --- " * 7 + "|"
    )
    for name in options.models:
        say(compare(name, options.device, *((ROUNDS, STEPS) if backend == "nccl" else (3, 2))))
    if size == 2 and options.device == "cuda":
        say(packing_bandwidth())
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=LARGE_MODELS, default=list(LARGE_MODELS))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    options = parser.parse_args()
    cards = torch.cuda.device_count()
    if options.device == "cpu":
        setups = [("gloo", 2)]
    elif cards == 0:
        print("SKIPPED: this benchmark needs a CUDA device.")
        return
    else:
        setups = [("nccl", 2)] if cards > 1 else [("nccl", 1), ("gloo", 2)]
    for backend, size in setups:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(run, (backend, size, f"{folder}/store", options), size)


if __name__ == "__main__":
    main()
