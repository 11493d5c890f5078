"""Seconds from a fault on rank 1 to the error on rank 0: python benchmarks/faults.py"""

import logging
import multiprocessing
import os
import signal
import tempfile
import time

import torch
import torch.distributed as dist

import instep
from models import small

TRIALS = 10
FAULTS = {
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exited": lambda: None,
    "destroyed its group": lambda: (dist.destroy_process_group(), time.sleep(3)),
    "Ctrl-C on rank 0": None,
}


def train(rank, fault, hosts, store, moments):
    logging.getLogger("instep").addHandler(logging.NullHandler())
    os.environ["INSTEP_HOST"] = f"node{rank % hosts}"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    module, batch = small()
    model = instep.DistributedDataParallel(module)
    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        moments[2] = os.getpid()
        try:
            model(batch).sum().backward()
        except (instep.Error, KeyboardInterrupt):
            moments[1] = time.monotonic()
        return
    time.sleep(0.1 + os.getpid() * 0.137 % 0.5)  # anywhere between two of rank 0's looks
    moments[0] = time.monotonic()
    if FAULTS[fault] is None:
        os.kill(int(moments[2]), signal.SIGINT)
        time.sleep(3)
    else:
        FAULTS[fault]()


def seconds_to_error(fault, hosts):
    fork = multiprocessing.get_context("fork")
    moments = fork.RawArray("d", 3)
    with tempfile.TemporaryDirectory() as folder:
        arguments = (fault, hosts, f"{folder}/store", moments)
        ranks = [fork.Process(target=train, args=(rank, *arguments)) for rank in range(2)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
            ranks[1].kill()
    assert moments[1] > 0, "rank 0 raised nothing"
    return moments[1] - moments[0]


def main():
    torch.set_num_threads(1)
    print(f"| worst of {TRIALS}, s | one host | two hosts |\n| --- | --- | --- |")
    for fault in FAULTS:
        worst = [max(seconds_to_error(fault, hosts) for _ in range(TRIALS)) for hosts in (1, 2)]
        print(f"| {fault} | {worst[0]:.2f} | {worst[1]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
