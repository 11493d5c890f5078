"""Runs a script of ``unchanged_scripts`` under the launcher, with faults, or under torch alone."""

import contextlib
import functools
import os
import signal
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import frameworks
import jobs
import unchanged_scripts
from ranks import launch


class Fault(NamedTuple):
    """It happens once, when that rank comes to that place in that step."""

    number: signal.Signals
    rank: int | None  # None for the launcher and all of its processes
    place: str
    step: int
    delay: float = 0  # seconds, in which the rank goes on


def kill(rank, place, step):
    return Fault(signal.SIGKILL, rank, place, step)


def preempt(place, step):
    return Fault(signal.SIGTERM, None, place, step)


def under_torch(script, folder, size=2, **options):
    def before(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))

    body = functools.partial(getattr(unchanged_scripts, script), folder, **options)
    settings = frameworks.LAUNCHED | {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    return launch(lambda _: body(), size, before=before, **settings)[0]


_undisturbed = {}


def undisturbed(script, **options):
    if (key := repr((script, options))) not in _undisturbed:
        with tempfile.TemporaryDirectory() as folder:
            _undisturbed[key] = under_torch(script, Path(folder), **options)
    return _undisturbed[key]


def _strike(fault):
    jobs.note("fault", fault=str(fault), attempt=jobs.attempt())
    launcher = jobs.current.notes("launcher")[-1]["pid"]
    others = [pid for pid in jobs.family(launcher) if pid != os.getpid()]
    for pid in [*others * (fault.rank is None), os.getpid()]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, fault.number)
    time.sleep(0.01)


def with_faults(script, folder, faults, options):
    """The body of a job's ranks."""
    rank, last = dist.get_rank(), {"step": 0, "earlier": 0}

    def at(place, step):
        if place == "returned":  # steps count on through the script's calls
            last["earlier"] += 10
        elif place != "save":
            step += last["earlier"]
        if place == "update":
            last["step"] = step
        jobs.note(place, rank=rank, step=step, attempt=jobs.attempt())
        for fault in faults:
            is_here = (fault.place, fault.step, fault.rank or 0) == (place, step, rank)
            if is_here and jobs.is_first(str(fault)):
                timer = threading.Timer(fault.delay, _strike, [fault])
                timer.daemon = True
                timer.start() if fault.delay else _strike(fault)

    def save(*args, save=torch.save, **kwargs):
        save(*args, **kwargs)
        at("save", last["step"])

    torch.save = save
    return getattr(unchanged_scripts, script)(folder, at, **options)


def start(script, folder, faults=(), flags=(), ranks=2, device=None, **options):
    folder.mkdir(exist_ok=True)
    body = functools.partial(with_faults, script, folder, faults, options)
    job = jobs.Job(folder.parent, body, device=device, backend="gloo")
    job.add_host("--nproc-per-node", ranks, *flags, enter=lambda: jobs.note("launcher"))
    return job


def run(*args, **kwargs):
    """To its end. Returns the job and its status."""
    with start(*args, **kwargs) as job:
        (status,) = job.wait()
    return job, status


def updates(*launches):
    """The steps that any rank has made, in each attempt of each launch."""
    found = {}
    for number, job in enumerate(launches):
        for note in job.notes("update"):
            found.setdefault((number, note["attempt"]), set()).add(note["step"])
    return [step for _, steps in sorted(found.items()) for step in sorted(steps)]


def assert_same(outcome, expected):
    torch.testing.assert_close(outcome["weights"], expected["weights"], rtol=0, atol=0)
    rest = [{k: v for k, v in one.items() if k != "weights"} for one in (outcome, expected)]
    assert rest[0] == rest[1], rest
