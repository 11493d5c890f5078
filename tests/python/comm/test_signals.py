"""A signal handler's exception is never lost, and a handler never deadlocks its own rank."""

import contextlib
import logging
import os
import signal
import sys
import threading

import pytest
import torch
import torch.distributed as dist

import instep
from oracle import check, mlp, ordinary, wrap
from ranks import flag, launch, on_ranks, wait_until

FAR = {"timeout": 600, "deadline": 60}


class Preempted(Exception):
    pass


def raising(kind):
    def handler(*_):
        raise kind

    signal.signal(signal.SIGTERM, handler)


def terminate_in(seconds):
    threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGTERM)).start()


@pytest.mark.parametrize("kind", [SystemExit, Preempted])
def test_a_signal_during_an_exchange_is_raised_after_it_and_costs_no_event(
    kind, transport_or_accelerator
):
    is_sent = flag()

    def terminate_once_the_hook_has_returned():
        main = threading.main_thread().ident
        wait_until(lambda: sys._current_frames()[main].f_code.co_name == "_engine_run_backward")
        os.kill(os.getpid(), signal.SIGTERM)
        is_sent.set()

    def run(rank):
        ddp, heard = wrap(mlp()), []
        ordinary(ddp, rank)
        ddp.logger.add_callback(lambda event: heard.append(event.kind))
        raising(kind)
        if rank == 1:
            ddp.module[0].weight.register_hook(lambda _: is_sent.wait())
            ordinary(ddp, rank)
        else:
            sender = threading.Thread(target=terminate_once_the_hook_has_returned)
            hook = ddp.module[0].weight.register_hook(lambda _: sender.start())
            with pytest.raises(kind):
                ordinary(ddp, rank)
            hook.remove()
        assert heard.count("step") == 1
        check(ddp)

    launch(run, 2, transport_or_accelerator)


@pytest.mark.parametrize("kind", [SystemExit, Preempted])
@on_ranks(2)
def test_a_signal_inside_a_logger_callback_is_not_taken_for_the_callbacks_fault(rank, kind):
    ddp = wrap(mlp())
    raising(kind)
    hook = ddp.logger.add_callback(
        lambda e: e.kind == "step" and signal.raise_signal(signal.SIGTERM)
    )
    with pytest.raises(kind):
        ordinary(ddp, rank)
    hook.remove()
    check(ddp)


@pytest.mark.parametrize("backend", ["gloo", "instep"])
def test_a_handler_that_destroys_the_group_and_exits_ends_a_long_wait(backend):
    has_exited = flag()

    def run(rank):
        ddp = wrap(mlp())
        if rank == 1:
            return has_exited.wait()
        signal.signal(signal.SIGTERM, lambda *_: (dist.destroy_process_group(), sys.exit(3)))
        with pytest.raises(SystemExit, match="3"):
            terminate_in(0.1)
            dist.barrier() if backend == "instep" else ordinary(ddp, rank)
        return has_exited.set()

    launch(run, backend=backend, INSTEP_PATIENCE=0.3, **FAR)


def test_a_handler_cannot_start_a_collective_inside_another():
    has_tried, errors = flag(), []

    def handler(*_):
        with contextlib.ExitStack() as stack:
            stack.callback(has_tried.set)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            errors.append(stack.enter_context(pytest.raises(instep.Error)))
            dist.barrier()

    def run(rank):
        total = torch.ones(1)
        if rank == 1:
            has_tried.wait()
        else:
            signal.signal(signal.SIGTERM, handler)
            # The warning of a slow rank is logged in the middle of the wait.
            logging.getLogger("instep").addFilter(lambda _: signal.raise_signal(signal.SIGTERM))
        dist.all_reduce(total)
        dist.all_reduce(total)
        assert total.item() == 4
        assert rank == 1 or errors[0].match("a signal handler used the process group")

    launch(run, backend="instep", INSTEP_PATIENCE=0.3, **FAR)
