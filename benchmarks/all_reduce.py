"""Time a float32 all_reduce on instep's backend, Gloo and one copy_, taking turns.

torchrun --standalone --nproc-per-node 2 benchmarks/all_reduce.py
mpirun -n 2 python benchmarks/all_reduce.py    (adds MPI, called through mpi4py)
"""

import argparse
import os
import statistics

import torch
import torch.distributed as dist

import instep  # noqa: F401  # registers the backend
from timing import row, seconds_per_call

TURN_SECONDS = 0.03


def start():
    """Returns the contenders, each of which turns a tensor into a function to time."""
    contenders = {}
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        from mpi4py import MPI

        def over_mpi(tensor):
            array = tensor.numpy()
            return lambda: world.Allreduce(MPI.IN_PLACE, array)

        world = MPI.COMM_WORLD
        is_first = world.rank == 0
        store = is_first and dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        port = world.bcast(is_first and store.port)
        store = store or dist.TCPStore("127.0.0.1", port)
        dist.init_process_group("gloo", store=store, rank=world.rank, world_size=world.size)
        contenders["MPI"] = over_mpi
    else:
        dist.init_process_group("gloo")
    ours = dist.new_group(backend="instep")

    def copy(tensor):
        twin = torch.ones_like(tensor)
        return lambda: twin.copy_(tensor)

    return {
        "instep": lambda tensor: lambda: dist.all_reduce(tensor, group=ours),
        "Gloo": lambda tensor: lambda: dist.all_reduce(tensor),
        **contenders,
        "copy_": copy,
    }


def deepspeed():
    from deepspeed.ops.op_builder.cpu import ShareMemCommBuilder

    os.environ["LOCAL_SIZE"] = str(dist.get_world_size())
    ShareMemCommBuilder().load(verbose=False).initialize(dist.get_world_size(), dist.get_rank())
    return lambda tensor: lambda: torch.ops.deepspeed.inference_all_reduce_(tensor)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--kib", type=int, nargs="+", default=[1, 16, 64, 256, 1024, 4096, 16384, 65536]
    )
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--deepspeed", action="store_true", help="add its shared-memory all-reduce")
    options = parser.parse_args()
    torch.set_num_threads(1)
    contenders = start()
    if options.deepspeed:
        contenders["DeepSpeed"] = deepspeed()

    others = list(contenders)[1:]
    row("KiB", *(f"{name}, µs" for name in contenders), *(f"{name} / instep" for name in others))
    row(*["---"] * 2 * len(contenders))
    for kib in options.kib:
        tensor = torch.zeros(kib * 256)
        calls = {name: make(tensor) for name, make in contenders.items()}
        counts = {n: max(3, int(TURN_SECONDS / seconds_per_call(c, 5))) for n, c in calls.items()}
        rounds = [
            {name: seconds_per_call(call, counts[name]) for name, call in calls.items()}
            for _ in range(options.rounds)
        ]
        times = {name: statistics.median(r[name] for r in rounds) for name in calls}
        ratios = [f"{times[name] / times['instep']:.2f}" for name in others]
        row(f"{kib:,}", *(f"{1e6 * seconds:,.0f}" for seconds in times.values()), *ratios)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
