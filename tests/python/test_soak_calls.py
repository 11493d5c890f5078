"""Seeded signals at random moments of every call that communicates. ``make soak`` runs them all."""

import contextlib
import itertools
import multiprocessing.util
import os
import random
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import instep
from devices import ACCELERATORS, case
from oracle import mlp, ordinary, wrap
from ranks import launch, meet, wait_until
from sharded import sharded
from test_soak import Ramp, checked_step

LENGTH = 50_000
SIGNALS = (signal.SIGKILL, signal.SIGINT, signal.SIGTERM, signal.SIGSTOP)


class Preempted(Exception):
    pass


# Each makes what it needs, and returns the call that is repeated.


def constructor(rank, size):
    alive = []
    return lambda turn: alive.append(wrap(mlp(norm=True))) or turn % 4 or alive.clear()


def step(rank, size):
    wrappers = [wrap(Ramp(LENGTH)) for _ in range(3)]
    return lambda turn: checked_step(wrappers[turn % 3], rank, size, turn)


def join(rank, size):
    ddp = wrap(mlp(norm=True))

    def call(turn):
        with ddp.join():
            for number in range(1 + (rank + turn) % size):
                ordinary(ddp, rank, number)

    return call


def comm_hook(rank, size):
    ddp = wrap(Ramp(LENGTH))
    ddp.register_comm_hook(None, allreduce_hook)
    return lambda turn: checked_step(ddp, rank, size, turn)


def _sharded_step(rank, model):
    oss = instep.OSS(model.parameters(), torch.optim.SGD, lr=1e-3, momentum=0.5)
    ddp = sharded(model, oss)
    return oss, lambda: (ordinary(ddp, rank), oss.clip_grad_norm(1), oss.step(), oss.zero_grad())


def optimizer_step(rank, size):
    _, train = _sharded_step(rank, mlp())
    return lambda turn: train()


def state_dict(rank, size):
    oss, train = _sharded_step(rank, mlp())
    train()

    def call(turn):
        assert len(oss.state_dict()["state"]) == 6

    return call


def backend_collective(rank, size):
    def call(turn):
        values = torch.full((LENGTH,), float(rank))
        work = dist.all_reduce(values, async_op=True)
        dist.barrier() if turn % 2 else dist.broadcast(torch.ones(3), turn % size)
        work.wait()
        assert values.unique().tolist() == [sum(range(size))]

    return call


CALLS = (constructor, step, join, comm_hook, optimizer_step, state_dict, backend_collective)


def pytest_generate_tests(metafunc):
    is_full = metafunc.config.getoption("--full-soak")
    if "call" in metafunc.fixturenames:
        calls = itertools.cycle(CALLS)
        seeds = range(420 if is_full else 28)
        cases = [(s, next(calls), ("shm", "c10d", "hosts")[s % 3]) for s in seeds]
        for kind in ACCELERATORS:
            calls = itertools.cycle(CALLS[:-1])
            seeds = range(0, 120, 1 if is_full else 21)
            cases += [case(seed + seed // 12, next(calls), kind, kind=kind) for seed in seeds]
        metafunc.parametrize(("seed", "call", "where"), cases)
    elif "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(60 if is_full else 4))


def prepare_for(number):
    def preempt(*_):
        raise Preempted

    def send_again(unraisable):
        # Python drops what a handler raises inside a weak reference's callback.
        assert callable(unraisable.object) and unraisable.exc_type in (Preempted, KeyboardInterrupt)
        threading.Timer(0.01, os.kill, (os.getpid(), number)).start()

    signal.signal(signal.SIGTERM, preempt)
    sys.unraisablehook = send_again


def test_a_signal_in_any_call_reaches_its_rank_and_every_other_is_told(seed, call, where):
    rng, number = random.Random(seed), SIGNALS[seed % 4]
    size = rng.choice([2, 3, 4])
    victim, moment, pause = rng.randrange(size), rng.uniform(0, 0.1), rng.uniform(0.01, 1.2)
    pid, struck = multiprocessing.RawValue("i", 0), multiprocessing.RawValue("d", 0)

    def strike():
        wait_until(lambda: pid.value)
        time.sleep(moment)
        struck.value = time.monotonic()
        os.kill(pid.value, number)
        if number == signal.SIGSTOP:
            time.sleep(pause)
            os.kill(pid.value, signal.SIGCONT)

    def repeat(once, rank):
        if rank == victim:
            pid.value = os.getpid()
        for turn in range(40) if number == signal.SIGSTOP else itertools.count():
            once(turn)

    def run(rank):
        prepare_for(number)
        once, striker = call(rank, size), threading.Thread(target=strike)
        meet()
        if rank == (victim + 1) % size:
            striker.start()
        if number == signal.SIGSTOP:
            repeat(once, rank)
            if striker.ident:
                striker.join()
            return meet()
        if rank == victim:
            with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else Preempted):
                repeat(once, rank)
            return None
        names_it = (
            rf"(?m)^(lost |.*earlier error: (lost )?)?rank {victim} (in|stopped|did not take)"
        )
        with pytest.raises(instep.Error, match=names_it):
            repeat(once, rank)
        print(f"told after {time.monotonic() - struck.value:.2f} s")
        return None

    backend = "instep" if call is backend_collective else None
    dying = [victim] * (number == signal.SIGKILL)
    launch(run, size, where, backend=backend, timeout=600, deadline=40, dying=dying)


def test_a_signal_while_ranks_exit_holds_up_nobody(seed):
    rng, number = random.Random(seed), SIGNALS[seed % 3]
    victim, moment = rng.randrange(3), rng.uniform(0, 0.01)

    def run(rank):
        globals()["kept_until_exit"] = wrappers = [wrap(Ramp(LENGTH)) for _ in range(2)]
        checked_step(wrappers[0], rank, 3, 0)
        # The victim may end its last step, and then die before its last bytes have left.
        with contextlib.suppress(instep.PeerLostError):
            checked_step(wrappers[1], rank, 3, 0)
        if rank == victim:
            timer = threading.Timer(moment, os.kill, (os.getpid(), number))
            timer.daemon = True
            try:
                timer.start()
                multiprocessing.util._exit_function()  # what a forked rank does last
            finally:
                os._exit(0)

    backend, transport = rng.choice(["gloo", "instep"]), rng.choice(["shm", "c10d", "hosts"])
    launch(run, 3, transport, backend=backend, timeout=600, deadline=40, dying=[victim])
