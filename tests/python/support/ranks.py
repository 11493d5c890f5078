"""Runs a function on real ranks: forked processes that share a process group."""

import contextlib
import datetime
import functools
import inspect
import multiprocessing
import multiprocessing.connection
import os
import pathlib
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback

import pytest
import torch
import torch.distributed as dist

import devices
from instep import _logger

# "hosts" deals the ranks out to two pretended hosts, which mixes the other two from 3 ranks up.
TRANSPORTS = ("shm", "c10d")
EVERY = object()  # for tests whose subject is how data moves: all transports that the size allows
_DEFAULT = EVERY if os.environ.get("SWEEP_TRANSPORTS") else ("shm",)
ALL_SIZES = (1, 2, 3, 4, 7)
_warnings = []
_FORK = multiprocessing.get_context("fork")
_GRACE_SECONDS = 3


def launch(
    body,
    size=2,
    transport="auto",
    *,
    backend=None,
    cpu_backend="gloo",
    set_device=True,
    timeout=60,
    deadline=120,
    dying=(),
    before=None,
    **env,
):
    """Returns each rank's ``body(rank)``, and fails the test if any raises, dies or hangs.

    Ranks in ``dying`` may die, and then give None. ``before(rank)`` runs before the group is made,
    and may return the store for it. ``timeout`` is the group's. An accelerator in the place of
    ``transport`` becomes the ranks' device, on a group that is NCCL alone unless ``backend`` says
    otherwise. A finding of the simulator fails the test.
    """
    is_on_accelerator = transport in devices.KINDS
    with tempfile.TemporaryDirectory() as folder:
        marks = [pathlib.Path(folder, f"connected {rank}") for rank in range(size)]

        def run(rank):
            signal.signal(signal.SIGINT, signal.default_int_handler)
            _logger.listeners.append(
                lambda _, e: e.kind == "warning" and _warnings.append(e.message)
            )
            os.environ.update(INSTEP_TRANSPORT=transport, **{k: str(v) for k, v in env.items()})
            if transport == "hosts":
                os.environ.update(INSTEP_TRANSPORT="auto", INSTEP_HOST=f"node{rank % 2}")
            try:
                name = backend or cpu_backend
                if is_on_accelerator:
                    os.environ.update(INSTEP_TRANSPORT="auto")
                    name = devices.enter(
                        transport, rank, size, backend or "nccl", set_device=set_device
                    )
                store = (before and before(rank)) or dist.FileStore(f"{folder}/store", -1)
                limit = datetime.timedelta(seconds=timeout)
                dist.init_process_group(
                    name, rank=rank, world_size=size, store=store, timeout=limit
                )
                marks[rank].touch()
                torch.manual_seed(0)
                outcome = None, body(rank)
                devices.assert_no_findings()
                # Gloo fails on a rank that is still connecting when another leaves.
                wait_until(lambda: all(m.exists() for r, m in enumerate(marks) if r not in dying))
            except BaseException:
                outcome = traceback.format_exc(), None
            with open(f"{folder}/{rank}", "wb") as file:
                pickle.dump(outcome, file)
            sys.exit(outcome[0] is not None)

        processes = [_FORK.Process(target=run, args=(rank,)) for rank in range(size)]
        try:
            for process in processes:
                process.start()
            _await(processes, dying, time.monotonic() + deadline)
            codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
                process.join()
        outcomes = [_outcome(f"{folder}/{r}", code, r in dying) for r, code in enumerate(codes)]
    if problems := [f"rank {r}: {problem}" for r, (problem, _) in enumerate(outcomes) if problem]:
        pytest.fail("\n".join(problems), pytrace=False)
    return [value for _, value in outcomes]


def _await(processes, dying, deadline):
    def running():
        return {rank: p.sentinel for rank, p in enumerate(processes) if p.exitcode is None}

    awaited = set(range(len(processes))) - set(dying) or set(dying)
    while (left := running()).keys() & awaited and time.monotonic() < deadline:
        multiprocessing.connection.wait(left.values(), 0.1)
        if any(p.exitcode and rank not in dying for rank, p in enumerate(processes)):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)


def _outcome(path, code, may_die):
    problem, value = None, None
    with contextlib.suppress(FileNotFoundError, EOFError), open(path, "rb") as file:
        problem, value = pickle.load(file)
    if not problem and code != 0 and not may_die:
        problem = "still running" if code is None else f"exit code {code}"
    return problem, value


def on_ranks(*sizes, transports=_DEFAULT, accelerators=(), backends=None, **options):
    """Makes a test run on every rank.

    It may ask for ``rank``, ``size``, ``transport`` and ``device``. On each of ``accelerators`` it
    runs once more, with the largest of the sizes up to 3.
    """
    cases = []
    for size in sizes:
        every = TRANSPORTS + ("hosts",) * (size > 2)
        chosen = every if transports is EVERY else transports
        cases += [(size, transport) for transport in chosen]
    most = max((size for size in sizes if size <= 3), default=sizes[0])
    cases += [devices.case(most, kind, kind=kind) for kind in accelerators]

    def decorate(body):
        wanted = list(inspect.signature(body).parameters)

        def test(size, transport, **fixtures):
            def run(rank):
                known = {"rank": rank, "size": size, "transport": transport, **fixtures}
                known["device"] = devices.here()
                body(**{name: known[name] for name in wanted})

            backend = {"backend": fixtures["backend"]} if backends else {}
            launch(run, size, transport, **options, **backend)

        names = dict.fromkeys(["size", "transport", *["backend"] * bool(backends), *wanted])
        names = [name for name in names if name not in ("rank", "device")]
        kind = inspect.Parameter.KEYWORD_ONLY
        test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        test.pytestmark = getattr(body, "pytestmark", [])
        if backends:
            test = pytest.mark.parametrize("backend", backends)(test)
        return pytest.mark.parametrize(("size", "transport"), cases)(test)

    return decorate


on_every_device = functools.partial(on_ranks, accelerators=devices.ACCELERATORS)
on_accelerators = functools.partial(on_every_device, transports=())
on_simulator = functools.partial(on_ranks, transports=(), accelerators=["sim"])


def warned():
    """What instep has warned this rank of."""
    return "\n".join(_warnings)


def gathered(value, group=None):
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def flag():
    """Something for ranks to wait on without using their group. Make it before ``launch``."""
    return _Flag()


class _Flag:
    # multiprocessing's Event holds a lock, which a rank that is killed could take with it.
    def __init__(self):
        self._moment = _FORK.RawValue("d", 0)

    def set(self):
        self._moment.value = time.monotonic()

    def wait(self):
        wait_until(lambda: self._moment.value)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


def meet():
    """A barrier after which a rank may die without disturbing the others' barrier."""
    store = dist.group.WORLD.get_group_store()
    arrived = store.add("met", 1)
    wait_until(lambda: store.add("met", 0) >= arrived + -arrived % dist.get_world_size())


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def python(*arguments, **env):
    """Runs a fresh interpreter to its end."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=240
    )


def torchrun(script, *arguments, **env):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return python(*launcher, "--nproc-per-node=2", script, *arguments, **env)
