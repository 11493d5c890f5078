"""The seconds that a kill costs under instep run --elastic and torchrun, and that a lost host does.

python benchmarks/survival.py [--plot docs/survival.svg]  # the plot needs matplotlib
"""

import argparse
import contextlib
import itertools
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

from models import small

RANKS, BATCH, STEPS = 3, 96, 1500
KILLS = {300: 0, 700: 1, 1100: 2}  # step, and rank
SAVE_EVERY = 50  # for torch
PAUSE_SECONDS = 0.02  # in each step, in place of a larger model's work
LAUNCHERS = {
    "undisturbed": "instep run --elastic",
    "instep run --elastic": "instep run --elastic",
    "torchrun --max-restarts": "torch.distributed.run --standalone --max-restarts=3",
}


def set_up():
    torch.manual_seed(0)
    module, inputs = small()[0], torch.randn(STEPS * BATCH, 64)
    dataset = TensorDataset(inputs, (inputs @ torch.randn(64, 10)).argmax(1))
    return module, torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.5), dataset


def train_step(ddp, optimizer, x, y, step, folder):
    is_doomed = KILLS.get(step) == dist.get_rank() and (folder / "kills").exists()
    if is_doomed and not (mark := folder / f"killed at {step}").exists():
        mark.write_text(str(time.time()))
        os.kill(os.getpid(), signal.SIGKILL)
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(ddp(x), y)
    loss.backward()
    optimizer.step()
    dist.all_reduce(total := loss.detach() * len(x) / BATCH)
    if dist.get_rank() == 0:
        with open(folder / "log", "a") as file:
            print(json.dumps([step, time.time(), total.item()]), file=file)
    time.sleep(PAUSE_SECONDS)


def with_instep(folder):
    import instep

    dist.init_process_group("instep")
    module, optimizer, dataset = set_up()
    ddp = instep.DistributedDataParallel(module)
    sampler = instep.GlobalBatchSampler(dataset, BATCH, shuffle=False)
    with instep.Run(ddp, DataLoader(dataset, batch_sampler=sampler), optimizer) as run:
        for x, y in run.batches():
            train_step(ddp, optimizer, x, y, run.step, folder)


def with_torch(folder):
    dist.init_process_group("gloo")
    (module, optimizer, dataset), first = set_up(), 0
    if (path := folder / "checkpoint").exists():
        weights, moments, first = torch.load(path)
        module.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    ddp = torch.nn.parallel.DistributedDataParallel(module)
    for step in range(first, STEPS):
        indices = torch.arange(step * BATCH, (step + 1) * BATCH).chunk(RANKS)[dist.get_rank()]
        train_step(ddp, optimizer, *dataset[indices], step, folder)
        # Just before each kill, so that torch repeats no steps.
        if (step + 1) % SAVE_EVERY == 0 and dist.get_rank() == 0:
            torch.save([module.state_dict(), optimizer.state_dict(), step + 1], folder / "part")
            (folder / "part").replace(path)


def run_job(name):
    """The log, and for each kill the seconds until that step was done."""
    with tempfile.TemporaryDirectory() as text:
        folder = Path(text)
        if name != "undisturbed":
            (folder / "kills").touch()
        command = [sys.executable, "-m", *LAUNCHERS[name].split(), f"--nproc-per-node={RANKS}"]
        environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        done = subprocess.run(
            [*command, __file__, "--rank-in", text], env=environment, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(done.stderr)
        log = [json.loads(line) for line in (folder / "log").read_text().splitlines()]
        marks = {int(path.name.split()[-1]): path.read_text() for path in folder.glob("killed*")}
    ended = {step: moment for step, moment, _ in log}
    return log, [ended[step] - float(mark) for step, mark in sorted(marks.items())]


def descendants(pid):
    children = Path(f"/proc/{pid}/task").glob("*/children")
    found = [int(child) for path in children for child in path.read_text().split()]
    return [pid, *(process for child in found for process in descendants(child))]


def lose_a_host():
    """The longest pause, when one of two launchers is killed with all of its processes."""
    with tempfile.TemporaryDirectory() as text, socket.create_server(("127.0.0.1", 0)) as probe:
        log, endpoint = Path(text, "log"), f"--rdzv-endpoint=127.0.0.1:{probe.getsockname()[1]}"
        probe.close()
        command = [sys.executable, "-m", "instep", "run", "--elastic", "--nnodes=2", endpoint]
        first, second = (
            subprocess.Popen(
                [*command, f"--node-rank={host}", __file__, "--rank-in", text],
                env=os.environ | {"INSTEP_HOST": f"host{host}", "TMPDIR": text},
                stderr=subprocess.DEVNULL,
            )
            for host in range(2)
        )
        while first.poll() is None and not (log.exists() and log.read_text().count("\n") > 700):
            time.sleep(0.1)
        for pid in descendants(second.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        if (first.wait(600), second.wait()) != (0, -signal.SIGKILL):
            sys.exit("the job did not survive its lost host.")
        times = [json.loads(line)[1] for line in log.read_text().splitlines()]
    return max(after - before for before, after in itertools.pairwise(times))


def plot(logs, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "instep"})
    figure, axes = plt.subplots(figsize=(6.5, 4), layout="constrained")
    for name, log in logs.items():
        parts = [log[first : first + 25] for first in range(0, len(log), 25)]
        points = [(part[0][1], part[-1][1], statistics.mean(e[2] for e in part)) for part in parts]
        times = [moment - log[0][1] for begin, end, _ in points for moment in (begin, end)]
        style = {"linewidth": 5, "color": "lightgrey"} if name == "undisturbed" else {}
        (line,) = axes.plot(times, [p[2] for p in points for _ in range(2)], label=name, **style)
        if not style:
            kills = [(points[s // 25 - 1][1] - log[0][1], points[s // 25 - 1][2]) for s in KILLS]
            axes.plot(*zip(*kills, strict=True), "x", color=line.get_color())
    axes.set(xlabel="seconds", ylabel="loss, mean of 25 steps", yscale="log")
    axes.set_title("Three ranks, through three kills (x)")
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--rank-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank_in:
        is_elastic = any(name.startswith("_INSTEP") for name in os.environ)
        (with_instep if is_elastic else with_torch)(options.rank_in)
        return dist.destroy_process_group()
    print(
        "| | From a kill to the end of its step, s | Longest pause, s | Whole run, s | Last loss |"
    )
    print("| --- " * 5 + "|")
    logs = {}
    for name in LAUNCHERS:
        log, lost = run_job(name)
        logs[name] = log
        pause = max(after[1] - before[1] for before, after in itertools.pairwise(log))
        cells = ", ".join(f"{seconds:.2f}" for seconds in lost), f"{pause:.2f}"
        print(
            "|",
            " | ".join([name, *cells, f"{log[-1][1] - log[0][1]:.1f}", f"{log[-1][2]:.6f}"]),
            "|",
        )
    print(f"\nA lost host costs {lose_a_host():.1f} s.")
    if options.plot:
        plot(logs, options.plot)


if __name__ == "__main__":
    main()
