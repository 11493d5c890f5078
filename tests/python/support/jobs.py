"""Runs real launchers. They and their ranks are forks of the tests, and need not import torch."""

import atexit
import contextlib
import datetime
import json
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

import devices
from instep._cli import run as run_command
from instep._frameworks import install
from instep._launch import agent, warm, worker
from instep._launch import job as records
from ranks import wait_until, write_to

_FORK = multiprocessing.get_context("fork")
current = None  # the Job, in its ranks


def note(what, **facts):
    """From any of a job's processes."""
    line = json.dumps({"what": what, "pid": os.getpid(), "time": time.monotonic(), **facts})
    with open(current.folder / "notes", "a") as file:
        file.write(line + "\n")


def is_first(name):
    """True for one call in the whole job."""
    with contextlib.suppress(FileExistsError):
        (current.folder / f"first {name}").mkdir()
        return True
    return False


def attempt():
    return int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class _Server(warm.Server):
    """The product's, but a fork of this process, and for the first attempt too."""

    def __init__(self, python):
        self._python = python
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        records.claim(warm.IMPORTED, warm.torch.__file__)
        if os.fork() == 0:
            self._socket.close()
            os.setsid()
            nothing = os.open(os.devnull, os.O_RDWR)  # a library may close its pipe after a fork
            for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2}:
                if os.path.exists(path := f"/proc/self/fd/{descriptor}") and "pipe" in os.readlink(
                    path
                ):
                    os.dup2(nothing, descriptor)  # the guardian waits for its pipe to close
            warm._ACCELERATORS = ()  # counting the cards opened the driver, but made no context
            sys.argv = ["", str(theirs.detach())]
            os._exit(_serve())
        theirs.close()

    def close(self):
        self._socket.close()


def _after_import(name, action):
    if name in install.EXTENSIONS and name in sys.modules:
        action(sys.modules[name])


def _serve():
    atexit._clear()
    worker.enter(_after_import)
    try:
        warm.serve()
        status = 0
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException as error:
        sys.last_value, status = error, 1
        traceback.print_exc()
    atexit._run_exitfuncs()
    sys.stderr.flush()
    return status


def _run_with_forks(launcher, config, program, arguments, run=agent.Launcher.run):
    server = _Server(program)
    SubprocessHandler._popen = lambda own, *start: server.start(*start, (own._stdout, own._stderr))
    warm.Server = lambda _: server
    return run(launcher, config, program, arguments)


class Job:
    """``script()`` runs after ``init_process_group``, and ``results()`` has what it returns."""

    def __init__(self, folder, script, timeout=60, device=None, backend="instep"):
        self.folder = folder / f"job {time.monotonic_ns()}"
        self.folder.mkdir()
        (self.folder / "notes").touch()
        self._script, self._timeout, self._device, self._backend = script, timeout, device, backend
        self._launchers = []
        self.temporary = Path(tempfile.mkdtemp())  # short, for the loaders' sockets

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for host, launcher in enumerate(self._launchers):
            if launcher.is_alive():
                self.signal_host(host, signal.SIGKILL)
            launcher.join()
            print(f"--- host {host}\n{self.output(host)}")
        self.leftovers = [path.name for path in self.temporary.glob("instep-*")]
        shutil.rmtree(self.temporary, ignore_errors=True)

    def work(self):
        note("started", rank=int(os.environ["RANK"]), attempt=attempt(), host=self._host)
        backend = self._backend
        if self._device:
            backend = devices.enter(self._device, int(os.environ["LOCAL_RANK"]), 4, "nccl")
        dist.init_process_group(backend, timeout=datetime.timedelta(seconds=self._timeout))
        result = self._script()
        devices.assert_no_findings()
        note("result", value=pickle.dumps(result).hex(), rank=dist.get_rank(), attempt=attempt())
        dist.barrier()

    def add_host(self, *options, enter=None, name="train.py"):
        """Starts a launcher with those options, and returns its process."""
        host, script = len(self._launchers), self.folder / name
        if not script.exists():
            script.write_text("import jobs\n\njobs.current.work()\n")

        def launch():
            global current
            current, self._host = self, host
            write_to(*[self.folder / f"output {host}"] * 2)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            os.environ.update(INSTEP_HOST=f"node{host}", TMPDIR=str(self.temporary))
            tempfile.tempdir = None
            if enter is not None:
                enter()
            agent.Launcher.run = _run_with_forks
            sys.exit(run_command.main([*map(str, options), str(script)]))

        self._launchers.append(_FORK.Process(target=launch))
        self._launchers[-1].start()
        return self._launchers[-1]

    def signal_host(self, host, number):
        """The launcher, and every process that descends from it."""
        for pid in family(self._launchers[host].pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def output(self, host=0):
        path = self.folder / f"output {host}"
        return path.read_text(errors="replace") if path.exists() else ""

    def notes(self, what):
        lines = (self.folder / "notes").read_text().rpartition("\n")[0].splitlines()
        return [entry for entry in map(json.loads, lines) if entry["what"] == what]

    def await_note(self, what, **facts):
        def has_come():
            assert self.is_running(), "the job has ended"
            return any(facts.items() <= entry.items() for entry in self.notes(what))

        wait_until(has_come)

    def is_running(self):
        return any(launcher.is_alive() for launcher in self._launchers)

    def wait(self, seconds=120):
        """The launchers' exit statuses."""
        wait_until(lambda: not self.is_running(), seconds)
        return [launcher.exitcode for launcher in self._launchers]

    def attempts(self):
        """The number of ranks that each began with."""
        started = [entry["attempt"] for entry in self.notes("started")]
        return [started.count(number) for number in sorted(set(started))]

    def results(self):
        """Of the last attempt, by rank."""
        last = max(entry["attempt"] for entry in self.notes("started"))
        found = sorted(
            (e["rank"], e["value"]) for e in self.notes("result") if e["attempt"] == last
        )
        return [pickle.loads(bytes.fromhex(value)) for _, value in found]


def family(pid):
    found = [pid]
    with contextlib.suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            for child in (task / "children").read_text().split():
                found += family(int(child))
    return found


def run_job(folder, script, *options, ranks=2, **settings):
    """On one host, to its end. Returns the job and its status."""
    with Job(folder, script, **settings) as job:
        job.add_host("--nproc-per-node", ranks, *options)
        (status,) = job.wait()
    return job, status
