"""Runs a function on real ranks: forked processes that share a process group."""

import contextlib
import datetime
import functools
import gc
import importlib
import inspect
import logging
import multiprocessing
import multiprocessing.connection
import os
import pathlib
import pickle
import runpy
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
_DEADLINE_SECONDS = 120
_GRACE_SECONDS = 3


def launch(body, size=2, transport="auto", *, deadline=_DEADLINE_SECONDS, **options):
    """Returns each rank's ``body(rank)``, and fails the test if any raises, dies or hangs.

    Ranks in ``dying`` may die, and then give None. ``before(rank)`` runs before the group is made,
    and may return the store for it. ``timeout`` is the group's. An accelerator in the place of
    ``transport`` becomes the ranks' device, on a group that is NCCL alone unless ``backend`` says
    otherwise. A finding of the simulator fails the test. Other options go into the environment.
    """
    return _Ranks(body, size, transport, **options).finish(deadline)


class _Ranks:
    """Started when made. ``finish`` must follow."""

    def __init__(
        self,
        body,
        size,
        transport,
        *,
        backend=None,
        cpu_backend="gloo",
        set_device=True,
        timeout=60,
        dying=(),
        before=None,
        **env,
    ):
        self._folder, self._dying = tempfile.TemporaryDirectory(), dying
        folder = self._folder.name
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
                if transport in devices.KINDS:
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

        self.processes = []
        try:
            for rank in range(size):
                (process := _FORK.Process(target=run, args=(rank,))).start()
                self.processes.append(process)
        except BaseException:
            self._kill()
            raise

    def finish(self, seconds):
        with self._folder as folder:
            try:
                _await(self.processes, self._dying, time.monotonic() + seconds)
                codes = [process.exitcode for process in self.processes]
            finally:
                self._kill()
            outcomes = [_outcome(f"{folder}/{r}", c, r in self._dying) for r, c in enumerate(codes)]
        if problems := [f"rank {r}: {text}" for r, (text, _) in enumerate(outcomes) if text]:
            pytest.fail("\n".join(problems), pytrace=False)
        return [value for _, value in outcomes]

    def _kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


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


class SharedRanks:
    """Keeps ranks from one test to the next, a set for each way of launching them.

    The ranks are forks made after collection, so a test is sent to them as its index in ``items``.
    After a failure the next test gets new ranks.
    """

    def __init__(self, items):
        self._items, self._idle = items, {}

    def run(self, item, size, transport, **options):
        """Returns each rank's result, as ``launch`` does."""
        key = size, transport, *sorted(options.items())
        ranks, pipes = self._idle.pop(key, None) or self._start(size, transport, options)
        results, deadline = {}, time.monotonic() + _DEADLINE_SECONDS
        ends = [process.sentinel for process in ranks.processes]
        try:
            self._send(pipes, (self._items.index(item), item.funcargs.get("tmp_path")))
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting + ends, deadline - time.monotonic())
                assert ready and set(ready).isdisjoint(ends), "a rank has ended, or hangs"
                results.update((pipe, pipe.recv()) for pipe in ready)
        except BaseException:
            self._stop(ranks, pipes, _GRACE_SECONDS)  # which fails with the ranks' own errors
            raise
        self._idle[key] = ranks, pipes
        return [results[pipe] for pipe in pipes]

    def close(self):
        """Fails if a rank does not exit cleanly."""
        with contextlib.ExitStack() as stack:
            while self._idle:
                stack.callback(self._stop, *self._idle.popitem()[1], _DEADLINE_SECONDS)

    def _start(self, size, transport, options):
        ours, theirs = zip(*(_FORK.Pipe() for _ in range(size)), strict=True)

        def serve(rank):
            pipe, parent = theirs[rank], multiprocessing.parent_process().sentinel
            while pipe in multiprocessing.connection.wait([pipe, parent]):
                if (message := pipe.recv()) is None:
                    break
                index, folder = message
                item = self._items[index]
                _warnings.clear()
                torch.manual_seed(0)
                result = item.function.on_rank(rank, tmp_path=folder, **item.callspec.params)
                gc.collect()
                devices.synchronize()
                devices.assert_no_findings()
                pipe.send(result)

        return _Ranks(serve, size, transport, **options), ours

    def _send(self, pipes, message):
        for pipe in pipes:
            with contextlib.suppress(ConnectionError):  # finish() reports the rank's end
                pipe.send(message)

    def _stop(self, ranks, pipes, seconds):
        self._send(pipes, None)
        ranks.finish(seconds)


def on_ranks(
    *sizes, transports=_DEFAULT, accelerators=(), backends=None, fresh=False, soak=(), **options
):
    """Makes a test run on every rank.

    It may ask for ``rank``, ``size``, ``transport`` and ``device``. The largest of the sizes up to
    3 gets every transport and each of ``accelerators``. Outside the soak, the other sizes get one
    transport each, and those in ``soak`` none. It may call ``pytest.skip``.

    In a file marked ``shares_ranks``, tests run one after another on the same ranks. A test gets
    ranks of its own on a card, with ``dying``, ``deadline`` or a filter of warnings, or if it asks
    for a fixture besides ``tmp_path``. It must say ``fresh`` if it changes the process, or relies
    on what a process does only once.
    """
    cases = []
    most = max((size for size in sizes if size <= 3), default=sizes[0])
    for size in sizes:
        every = TRANSPORTS + ("hosts",) * (size > 2)
        chosen = every if transports is EVERY else transports
        for number, transport in enumerate(chosen):
            has_turn = size == most or (number + size) % len(chosen) == 0
            make = pytest.param if has_turn and size not in soak else in_soak
            cases.append(make(size, transport))
    cases += [devices.case(most, kind, kind=kind) for kind in accelerators]

    def decorate(body):
        wanted = list(inspect.signature(body).parameters)

        def on_rank(rank, **arguments):
            """Returns the reason, if the test skips."""
            known = {"rank": rank, "device": devices.here(), **arguments}
            try:
                body(**{name: known[name] for name in wanted})
            except pytest.skip.Exception as skip:
                return skip.msg

        def test(**arguments):
            request, place = arguments["request"], (arguments["size"], arguments["transport"])
            settings = options | ({"backend": arguments["backend"]} if backends else {})
            if not fresh and _can_share(request.node, wanted, options):
                shared = request.getfixturevalue("shared_ranks")
                skips = shared.run(request.node, *place, **settings)
            else:
                skips = launch(functools.partial(on_rank, **arguments), *place, **settings)
            if any(skips):
                pytest.skip(next(filter(None, skips)))

        names = ["size", "transport", *["backend"] * bool(backends), *wanted, "request"]
        names = [name for name in dict.fromkeys(names) if name not in ("rank", "device")]
        kind = inspect.Parameter.KEYWORD_ONLY
        test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        test.pytestmark, test.on_rank = getattr(body, "pytestmark", []), on_rank
        if backends:
            test = pytest.mark.parametrize("backend", backends)(test)
        return pytest.mark.parametrize(("size", "transport"), cases)(test)

    return decorate


def _can_share(item, wanted, options):
    marks, params = {mark.name for mark in item.iter_markers()}, item.callspec.params
    return (
        "shares_ranks" in marks
        and marks.isdisjoint(["cuda", "filterwarnings"])
        and options.keys().isdisjoint(["dying", "deadline"])
        and set(wanted) <= {"rank", "device", "tmp_path", *params}
    )


def in_soak(*values):
    """A test's parameters, for a case that only repeats what the others show."""
    return pytest.param(*values, marks=pytest.mark.soak)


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


def command(module, *arguments, **env):
    """Runs a launcher's ``main`` to its end, in a fork, which need not import torch again.

    The processes that it starts are fresh interpreters.
    """
    main = lambda: importlib.import_module(module).main(sys.argv[1:])  # noqa: E731
    return _in_a_fork(main, module, arguments, env)


def script_in_a_fork(path, *arguments, **env):
    """Likewise, for a script whose subject is the processes that it spawns."""
    main = lambda: runpy.run_path(str(path), run_name="__main__") and 0  # noqa: E731
    return _in_a_fork(main, str(path), arguments, env)


def _in_a_fork(main, name, arguments, env):
    def run():
        os.environ.update(env)
        write_to(out, err)
        sys.argv = [name, *map(str, arguments)]
        sys.exit(main())

    with tempfile.TemporaryDirectory() as folder:
        out, err = pathlib.Path(folder, "out"), pathlib.Path(folder, "err")
        (process := _FORK.Process(target=run)).start()
        try:
            process.join(240)
            assert process.exitcode is not None, f"it is still running:\n{err.read_text()}"
        finally:
            process.kill()
            process.join()
        texts = out.read_text(), err.read_text()
    return subprocess.CompletedProcess(arguments, process.exitcode, *texts)


def write_to(out, err):
    """Takes a fork's output and logging away from pytest, and appends them to those files."""
    for number, path in [(1, out), (2, err)]:
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    sys.stdout, sys.stderr = (open(n, "w", buffering=1, closefd=False) for n in (1, 2))  # noqa: SIM115
    for name, logger in [("", logging.root), *logging.root.manager.loggerDict.items()]:
        if name == "" or name.startswith("instep"):
            logger.handlers = []


def instep_command(*arguments, **env):
    return command("instep.__main__", *arguments, **env)


def torchrun(script, *arguments, **env):
    options = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    return command("torch.distributed.run", *options, script, *arguments, **env)
