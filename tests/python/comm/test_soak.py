"""Seeded faults at random moments, and a long healthy run. ``make soak`` runs them in full."""

import ctypes
import gc
import os
import pathlib
import random
import signal
import sys
import threading
import time

import pytest

import instep
from devices import ACCELERATORS, case
from oracle import events, wrap
from ramp import Ramp, checked_step
from ranks import gathered, in_soak, launch

FAULTS = ("kill", "stop", "delay", "leave", "raise")
LENGTH = 400_000  # so that a step is mostly exchange, and faults land in the middle of one


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        is_full = metafunc.config.getoption("--full-soak")
        cases = [
            (seed, ("shm", "c10d", "hosts")[seed % 3]) for seed in range(500 if is_full else 5)
        ]
        for kind in ACCELERATORS:
            cases += [case(seed, kind, kind=kind) for seed in range(100 if is_full else 5)]
        metafunc.parametrize(("seed", "transport"), cases)


def test_a_fault_never_hangs_or_spoils_a_gradient(seed, transport):
    rng = random.Random(seed)
    fault = FAULTS[seed % 5]
    size = rng.choice([2, 3, 4])
    victim, moment, fault_step = rng.randrange(size), rng.uniform(0, 0.05), rng.randrange(1, 8)
    pause, has_worker = rng.uniform(0.01, 1.5), rng.random() < 0.5

    def strike(pid):
        time.sleep(moment)
        os.kill(pid, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        if fault == "stop":
            time.sleep(pause)
            os.kill(pid, signal.SIGCONT)

    def train(ddp, rank):
        for step in range(10**9 if fault == "kill" else 30):
            hook = None
            if (rank, step) == (victim, fault_step):
                if fault == "leave":
                    return
                action = {"delay": lambda _: time.sleep(pause), "raise": lambda _: 1 / 0}.get(fault)
                hook = action and ddp.module.params[seed % 4].register_hook(action)
            if fault == "raise" and step == fault_step:
                with pytest.raises(ZeroDivisionError if rank == victim else instep.DesyncError):
                    checked_step(ddp, rank, size, step)
            else:
                checked_step(ddp, rank, size, step)
            if hook:
                hook.remove()

    def run(rank):
        pytest.MonkeyPatch().setattr(instep._comm.topology, "has_spare_cores", lambda _: has_worker)
        ddp = wrap(Ramp(LENGTH))
        pid = gathered(os.getpid())[victim]
        checked_step(ddp, rank, size, 0)
        if fault in ("kill", "stop") and rank == (victim + 1) % size:
            threading.Thread(target=strike, args=(pid,)).start()
        if fault in ("kill", "leave") and rank != victim:
            error = instep.PeerLostError if fault == "kill" else instep.DesyncError
            with pytest.raises(error, match=f"^(lost )?rank {victim} "):
                train(ddp, rank)
        else:
            train(ddp, rank)

    dying = [victim] if fault == "kill" else []
    launch(
        run,
        size,
        transport,
        timeout=600,
        deadline=60,
        dying=dying,
        INSTEP_PATIENCE=1 if fault != "raise" else 60,
    )


def resident_bytes():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def allocated():
    """Bytes in use from malloc, and Python's objects. Unlike pages, they show a small leak."""

    class Statistics(ctypes.Structure):
        _fields_ = [
            (name, ctypes.c_size_t)
            for name in ["a", "b", "c", "d", "mapped", "f", "g", "used", "i", "j"]
        ]

    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Statistics
    heap = mallinfo()
    return heap.used + heap.mapped, sys.getallocatedblocks()


@pytest.mark.parametrize("transport", ["shm", in_soak("c10d")])
def test_a_healthy_run_raises_no_alarm_and_keeps_its_memory_flat(transport, request):
    steps = 100_000 if request.config.getoption("--full-soak") else 2000

    def run(rank):
        ddp = wrap(Ramp(10), bucket_cap_mb=1)
        readings = []
        for step in range(1001 + steps):
            if step in (1000, 1000 + steps // 2, 1000 + steps):
                readings.append((resident_bytes(), *allocated()))
            checked_step(ddp, rank, 2, step)
        print(f"rank {rank} grew by {readings[2][0] - readings[0][0]} bytes in {steps} steps")
        assert readings[2][0] - readings[0][0] < 1 << 20
        # A leak shows in both halves. Python itself grows a table now and then.
        _, heap, objects = (min(b - a, c - b) for a, b, c in zip(*readings, strict=True))
        assert heap < 64 << 10 and objects < 500
        assert events(ddp, "warning") + events(ddp, "error") == []

    launch(run, 2, transport, deadline=3000)
