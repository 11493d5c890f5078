"""Forked processes that serve as the ranks of one test after another.

A new process spends about 0.1 s on its first use of torch, which is more than most tests take. A
module whose tests change nothing outside their process group is marked ``reuses_ranks``. A
test there that does, or that relies on a rank's exit, is marked ``fresh_ranks``.
"""

import contextlib
import gc
import multiprocessing
import multiprocessing.connection
import os
import time

import torch.distributed as dist

import devices

_FORK = multiprocessing.get_context("fork")
# Bodies and their parameters, by id. The ranks were forked after collection, and have them too.
_known = {}
_pools = {}


def admit(item):
    """Lets a collected test run on live ranks, if it is marked so."""
    body = getattr(item.function, "body", None)
    if (
        body
        and item.get_closest_marker("reuses_ranks")
        and not item.get_closest_marker("fresh_ranks")
    ):
        _known.update({id(value): value for value in (body, *item.callspec.params.values())})


def knows(*values):
    return not os.environ.get("NOPOOL") and all(id(value) in _known for value in values)


def run(kind, size, function, values, seconds, grace):
    """Each rank's ``function(rank, **values)``, which returns a problem or None.

    Ranks of different ``kind`` are different processes. After any problem, all are replaced.
    """
    ranks = _pools.setdefault(kind, [])
    while len(ranks) < size:
        ours, theirs = _FORK.Pipe()
        process = _FORK.Process(target=_serve, args=(len(ranks), ours, theirs))
        process.start()
        theirs.close()
        ranks.append((process, ours))
    problems = ["still running"] * size
    try:
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(ranks[:size])}
        for pipe in waiting:
            pipe.send((function, {name: id(value) for name, value in values.items()}))
        deadline = time.monotonic() + seconds
        while waiting and (
            ready := multiprocessing.connection.wait(waiting, deadline - time.monotonic())
        ):
            rank = waiting.pop(ready[0])
            problems[rank] = "its process ended"
            with contextlib.suppress(EOFError, OSError):
                problems[rank] = ready[0].recv()
            if problems[rank]:
                deadline = min(deadline, time.monotonic() + grace)
    finally:
        if any(problems):
            close(kind)
    return problems


def close(*kinds):
    for kind in kinds or list(_pools):
        for process, pipe in _pools.pop(kind):
            process.kill()
            process.join()
            pipe.close()


def _serve(rank, ours, pipe):
    ours.close()
    environment = dict(os.environ)
    gc.freeze()
    with contextlib.suppress(EOFError):
        while True:
            function, ids = pipe.recv()
            problem = function(rank, **{name: _known[key] for name, key in ids.items()})
            devices.reset()
            gc.collect()  # so that the test's wrappers leave before their group does
            if dist.is_initialized():
                dist.destroy_process_group()
            gc.collect()
            gc.freeze()  # what is left, so that collections stay quick
            os.environ.clear()
            os.environ.update(environment)
            pipe.send(problem)
    os._exit(0)
