"""A model of whole steps on GPUs: python benchmarks/virtual_clock.py

Both wrappers really run, on two ranks of the simulated accelerator, with the parameter shapes of
real models. The simulator records what each queues on which stream. A virtual clock then replays
that with the costs below. No figure here is a measurement. It needs `make build-tests`.
"""

import argparse
import collections
import dataclasses
import itertools
import logging
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as TorchDDP

import instep
from shapes import SHAPES

SIMULATOR = Path(__file__).parents[1] / "tests" / "simulator"
HOST, MAIN = -1, 0  # streams
COLLECTIVES = ("all_reduce", "reduce", "broadcast", "all_gather")

MEMORY_BYTES_PER_SECOND = 2.5e12
KERNEL_SECONDS = 2e-6  # on the device, besides its bytes
LAUNCH_SECONDS = 5e-6  # on the host
CALL_SECONDS = 25e-6  # on the host, for a call of the backend
POLL_SECONDS = 40e-6  # until a host that waits for its device notices
TENSOR_SECONDS = 5e-6  # on the backend's stream, for each further tensor of a coalesced call


@dataclasses.dataclass(frozen=True)
class Cluster:
    ranks: int
    latency: float  # of a collective
    bus_bandwidth: float
    round: float  # of small messages between the hosts

    def seconds(self, entry):
        ring = (self.ranks - 1) / self.ranks
        passes = {"all_reduce": 2 * ring, "reduce_scatter": ring, "all_gather": ring}
        size = max(entry.bytes_read, entry.bytes_written)
        return (
            self.latency
            + TENSOR_SECONDS * (entry.tensors - 1)
            + passes.get(entry.name, 1) * size / self.bus_bandwidth
        )


CLUSTERS = {
    "8 on one host": Cluster(8, 25e-6, 400e9, 35e-6),
    "64 on a network": Cluster(64, 100e-6, 200e9, 200e-6),
}


def bytes_of(entry):
    """The simulator lists an argument that is read and written once, and `out` apart."""
    return (
        entry.bytes_read or entry.bytes_written * ("zero" not in entry.name)
    ) + entry.bytes_written


def replay(timeline, cluster, contention):
    """Seconds until the main stream has passed the timeline's last entry.

    A kernel on another stream delays the main one by ``contention`` times its own duration.
    """
    clock, ends = collections.defaultdict(float), {}
    for entry in timeline:
        stream, seconds = entry.stream, 0
        if entry.name.startswith("host "):
            clock[HOST] += float(entry.name.split()[1])
        elif entry.name == "wait" and stream == HOST:  # which a round follows
            clock[HOST] = max(clock[HOST], ends.get(entry.after, 0) + POLL_SECONDS) + cluster.round
        elif entry.name == "wait":
            clock[stream] = max(clock[stream], ends.get(entry.after, 0))
        elif entry.name.startswith(COLLECTIVES):
            clock[HOST] += CALL_SECONDS
            seconds = cluster.seconds(entry)
        elif entry.name.startswith("compute "):
            clock[HOST] += LAUNCH_SECONDS
            seconds = float(entry.name.split()[1])
        else:
            clock[HOST] += LAUNCH_SECONDS
            seconds = KERNEL_SECONDS + bytes_of(entry) / MEMORY_BYTES_PER_SECOND
            if stream != MAIN:
                clock[MAIN] += contention * seconds
        clock[stream] = max(clock[stream], clock[HOST]) + seconds
        ends[stream, entry.tick] = clock[stream]
    return clock[MAIN]


class Layer(torch.autograd.Function):
    """Takes ``seconds`` forward and twice that backward, and computes nothing."""

    @staticmethod
    def forward(ctx, x, param, seconds):
        ctx.param, ctx.seconds = param, seconds
        torch.sim.mark_stream(f"compute {seconds}")
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx, gradient):
        torch.sim.mark_stream(f"compute {2 * ctx.seconds}")
        return gradient, torch.empty_like(ctx.param), None


class Model(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.shapes = shapes
        self.params = torch.nn.ParameterList(
            torch.empty(length, dtype=shapes.dtype, device="sim") for length in shapes.params
        )
        for index, (length, dtype) in enumerate(shapes.buffers):
            self.register_buffer(f"buffer{index}", torch.zeros(length, dtype=dtype, device="sim"))

    def forward(self, x):
        for param, seconds in zip(self.params, self.shapes.forward_seconds(), strict=True):
            x = Layer.apply(x, param, seconds)
        return x


def record(wrap, shapes, steps=3):
    """The timeline of some steady steps, their number, and the peak of device memory."""
    model = wrap(Model(shapes))
    x = torch.zeros((), device="sim")
    for step in range(2 + steps):
        if step == 2:
            torch.sim.take_timeline()
            torch.sim.reset_peak_bytes()
        model.zero_grad()
        model(x).backward(x)
    timeline = torch.sim.take_timeline()
    torch.accelerator.synchronize()
    return timeline, steps, torch.sim.peak_bytes()


def contenders(caps):
    yield ("no sync", None, None), lambda model: model
    for (name, wrapper), cap, views in itertools.product(
        {"torch": TorchDDP, "instep": instep.DistributedDataParallel}.items(), caps, (False, True)
    ):
        options = {"bucket_cap_mb": cap, "gradient_as_bucket_view": views}
        yield (name, cap, views), lambda m, wrapper=wrapper, options=options: wrapper(m, **options)


def compare(name, caps, contentions):
    records = {key: record(wrap, SHAPES[name]) for key, wrap in contenders(caps)}

    def calls(wrapper, cap):
        timeline, steps, _ = records[wrapper, cap, False]
        return sum(entry.name.startswith(COLLECTIVES) for entry in timeline) // steps

    extra = (records["instep", caps[0], False][2] - records["no sync", None, None][2]) / 2**20
    counts = ", ".join(f"{calls('instep', cap)} / {calls('torch', cap)}" for cap in caps)
    for label, cluster in CLUSTERS.items():
        cells = []
        for contention in contentions:
            ms = {
                key: 1e3 * replay(timeline, cluster, contention) / steps
                for key, (timeline, steps, _) in records.items()
            }
            alone = ms["no sync", None, None]
            ours, theirs = (min(v for k, v in ms.items() if k[0] == w) for w in ("instep", "torch"))
            default = ms["instep", caps[0], False]
            cells.append(f"{default - alone:.2f} / {ours - alone:.2f} / {theirs - alone:.2f}")
        yield f"| {name} | {label} | {alone:.0f} | {' | '.join(cells)} | {counts} | {extra:.0f} |"


def enter_simulator(rank, store):
    sys.path.insert(0, str(SIMULATOR))
    import simulator

    simulator.register()
    torch.set_num_threads(1)
    torch.sim.start_timeline()
    dist.init_process_group("simnccl", f"file://{store}", rank=rank, world_size=2)
    # Large tensors hold no real values, so the checks on them find fault.
    logging.getLogger("instep").setLevel(logging.ERROR)


def run(rank, store, options):
    enter_simulator(rank, store)
    added = " | ".join(f"added ms, contention {share:g}" for share in options.contention)
    lines = [
        "Added: instep by default / instep's best / torch's best. Calls: instep / torch, by cap.",
        f"| model | ranks | no sync, ms | {added} | calls | instep, extra MiB |",
        "| --- " * (5 + len(options.contention)) + "|",
    ]
    tables = (compare(name, options.caps, options.contention) for name in options.models)
    for line in itertools.chain(lines, *tables):
        if rank == 0:
            print(line, flush=True)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--caps", nargs="+", type=int, default=[None, 200], help="bucket_cap_mb")
    parser.add_argument("--contention", nargs="+", type=float, default=[0, 1])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (os.path.join(folder, "store"), options), 2)


if __name__ == "__main__":
    main()
