"""Seeded signals at random moments of every call that communicates. ``make soak`` runs them all."""

import contextlib
import itertools
import logging
import multiprocessing.util
import os
import random
import re
import signal
import sys
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import instep
from devices import ACCELERATORS, case, here
from oracle import mlp, ordinary, wrap
from ramp import Ramp, checked_step
from ranks import die, flag, launch, meet, wait_until
from sharded import sharded

LENGTH = 50_000
SIGNALS = (signal.SIGKILL, signal.SIGINT, signal.SIGTERM, signal.SIGSTOP)


class Preempted(Exception):
    pass


# Each makes what it needs, and returns the call that is repeated.


def constructor(rank, size):
    # On NCCL alone, nothing shows the death of a rank that has yet to introduce itself.
    alive = [None if here().type == "cpu" else wrap(mlp())]

    def call(turn):
        alive.append(wrap(mlp(norm=True)))
        if turn % 4 == 0:
            del alive[1:]

    return call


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
    def hook(state, bucket):
        # With no `then`: torch makes a RuntimeError of what a signal handler raises in a callback.
        return dist.all_reduce(bucket.buffer().div_(size), async_op=True).get_future()

    ddp = wrap(Ramp(LENGTH))
    ddp.register_comm_hook(None, hook)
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
        seeds = range(420 if is_full else len(CALLS))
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


def naming(victim):
    """What the other ranks may be told, depending on where the signal found it."""
    before_name = "lost |backward raised on |.*earlier error: (lost )?"
    return (
        rf"(?m)^({before_name})?rank {victim} (in|stopped|did not take)"
        rf"|the optimizer raised on another rank.\n  rank {victim}: Preempted"
    )


def test_a_signal_in_any_call_reaches_its_rank_and_every_other_is_told(seed, call, where):
    rng, number = random.Random(seed), SIGNALS[seed % 4]
    size = rng.choice([2, 3, 4])
    victim, moment, pause = rng.randrange(size), rng.uniform(0, 0.1), rng.uniform(0.01, 1.2)
    pid, struck = multiprocessing.RawValue("i", 0), multiprocessing.RawValue("d", 0)
    told = multiprocessing.RawArray("b", size)
    names_it = naming(victim)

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

    def note_told(rank):
        if not told[rank]:
            print(f"told after {time.monotonic() - struck.value:.2f} s", flush=True)
        told[rank] = True

    def await_all_told():
        wait_until(lambda: sum(told) == size - 1)

    def end_if_told(record):
        """A host that is waiting for its device in the user's code can only log the loss."""
        if record.levelno == logging.ERROR and re.search(names_it, record.event.message):
            note_told(dist.get_rank())
            threading.Thread(target=lambda: (await_all_told(), os._exit(0)), daemon=True).start()
        return True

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
            return die() if where in ACCELERATORS else None  # its device's queue ends with it
        if where in ACCELERATORS:
            logging.getLogger("instep").addFilter(end_if_told)
        with pytest.raises(instep.Error) as raised:
            repeat(once, rank)
        assert told[rank] or re.search(names_it, str(raised.value)), raised.value
        return note_told(rank)

    backend = "instep" if call is backend_collective else None
    is_fatal = number != signal.SIGSTOP
    dying = [victim] * (number == signal.SIGKILL or (is_fatal and where in ACCELERATORS))
    launch(run, size, where, backend=backend, timeout=600, deadline=40, dying=dying)
    assert list(told) == [is_fatal and rank != victim for rank in range(size)]


@pytest.mark.sim
@pytest.mark.parametrize("moment", ["addresses.revise", "in_background"])
def test_a_death_while_ranks_connect_on_nccl_alone_is_told_to_other_hosts_too(moment):
    def run(rank):
        os.environ["INSTEP_HOST"] = f"node{rank % 2}"
        if rank == 2:
            mock.patch(f"instep._comm.gloo.{moment}", lambda *_: die()).start()
        with pytest.raises(instep.PeerLostError, match="rank 2 did not take part"):
            wrap(mlp())

    launch(run, 3, "sim", timeout=600, deadline=30, dying=[2])


def test_a_rank_that_raises_between_two_tensors_of_a_state_dict_tells_the_others():
    finished = flag()

    def run(rank):
        oss, train = _sharded_step(rank, mlp())
        train()
        if rank == 0:
            with pytest.raises(instep.DesyncError, match="rank 1 stopped"):
                oss.state_dict()
            return finished.set()
        all_gather = "instep._sharded.protocol.OptimizerProtocol.all_gather"
        mock.patch(all_gather, side_effect=Preempted).start()
        with pytest.raises(Preempted):
            oss.state_dict()
        return finished.wait()

    launch(run, 2, timeout=600, deadline=30)


def test_a_hook_that_raises_after_its_collective_is_not_run_again():
    def run(rank):
        calls = []

        def hook(state, bucket):
            calls.append(allreduce_hook(state, bucket))
            if rank == 1 and len(calls) == before + 1:
                calls[-1].wait()
                raise Preempted
            return calls[-1]

        ddp, before = wrap(mlp()), -1
        ddp.register_comm_hook(None, hook)
        for _ in range(2):
            ordinary(ddp, rank)
        before = len(calls)
        with pytest.raises(Preempted if rank else instep.Error, match=None if rank else "rank 1"):
            ordinary(ddp, rank)
        assert rank == 0 or len(calls) == before + 1

    launch(run, 2, timeout=600, deadline=30)


def test_a_signal_just_after_a_hook_returned_a_complete_future_is_not_dropped():
    def run(rank):
        def signal_in_any_callback(frame, event, _):
            """Or, if no Python code is called back, right afterwards."""
            caller = {"call": frame.f_back, "return": frame}.get(event)
            if caller and caller.f_code.co_name == "add_done_callback":
                signal.raise_signal(signal.SIGTERM)

        def hook(state, bucket):
            future = torch.futures.Future()
            future.set_result(bucket.buffer())
            sys.setprofile(signal_in_any_callback)
            return future

        prepare_for(signal.SIGTERM)
        ddp = wrap(mlp())
        ddp.register_comm_hook(None, hook)
        with pytest.raises(Preempted):
            ordinary(ddp, rank)

    launch(run, 1, deadline=30)


def test_a_signal_in_the_inner_optimizer_names_its_rank_and_keeps_the_replicas_equal():
    def run(rank):
        prepare_for(signal.SIGTERM)
        oss, train = _sharded_step(rank, model := mlp())
        if rank == 0:
            oss.optim.register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGTERM))
        with pytest.raises(instep.Error if rank else Preempted) as raised:
            train()
        assert rank == 0 or re.search(naming(0), str(raised.value)), raised.value
        return [param.tolist() for param in model.parameters()]

    first, second = launch(run, 2, deadline=30)
    assert first == second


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
