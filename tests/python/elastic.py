"""Runs elastic jobs with real launchers, whose processes are forks that need not import torch."""

import contextlib
import ctypes
import datetime
import json
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import time
import traceback

import torch.distributed as dist

import devices
from instep._elastic import agent
from instep._elastic.hosts import Hosts
from instep._elastic.install import install
from ranks import wait_until

_FORK = multiprocessing.get_context("fork")
_notes = None


def note(what, **facts):
    """From any of a job's processes."""
    line = json.dumps({"what": what, "pid": os.getpid(), "time": time.monotonic(), **facts})
    with open(_notes, "a") as file:
        file.write(line + "\n")


def is_first(name):
    """True for one call in the whole job."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(f"{_notes} {name}")
        return True
    return False


def is_replacement():
    return os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _parent_of(pid):
    with open(f"/proc/{pid}/stat") as file:
        return int(file.read().rpartition(")")[2].split()[1])


class _Spare:
    """Forked before the launcher has threads or sockets."""

    def __init__(self, work):
        theirs, self._pipe = _FORK.Pipe(duplex=False)
        self._process = _FORK.Process(target=self._run, args=(theirs, work))
        self._process.start()
        self.pid = self._process.pid
        os.setpgid(self.pid, self.pid)

    @staticmethod
    def _run(pipe, work):
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # when the launcher ends
        os.environ.update(pipe.recv())
        work()

    def start(self, variables):
        self._pipe.send(variables)
        return self

    def poll(self):
        status = self._process.exitcode
        if status is not None and status < 0 and status != -signal.SIGKILL:
            note("crashed", signal=-status)
        return status


class Job:
    """``script()`` runs after ``init_process_group``, and ``results()`` has what it returns."""

    def __init__(self, folder, script, timeout=60, device=None, before=None):
        global _notes
        self._folder, self._script, self._before = folder, script, before
        self._timeout, self._device = timeout, device
        self._notes = _notes = folder / f"notes {time.monotonic()}"
        self._notes.touch()
        self._launchers = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for launcher in self._launchers:
            launcher.kill()
            launcher.join()

    def _work(self):
        note("started")
        install()
        backend = "instep"
        if self._device:
            rank = int(os.environ["LOCAL_RANK"])
            name = devices.enter(self._device, rank, 4, "nccl")
            backend = f"cpu:instep,{self._device}:{name}"
        try:
            if self._before is not None:
                self._before()
            dist.init_process_group(backend, timeout=datetime.timedelta(seconds=self._timeout))
            result = self._script()
            devices.assert_no_findings()
        except Exception as error:
            note("raised", error=f"{type(error).__name__}: {error}", trace=traceback.format_exc())
            sys.exit(1)
        note("result", value=pickle.dumps(result).hex())
        dist.destroy_process_group()

    def add_host(self, processes, endpoint=None, enter=None, **options):
        """Returns the launcher's process."""
        limits = agent.Options(processes, **{"most_restarts": 0, **options})
        order = len(self._launchers)

        def launch():
            if endpoint is not None:
                os.environ["INSTEP_HOST"] = f"node{order}"
            if enter is not None:
                enter()
            spares = [_Spare(self._work) for _ in range(processes + limits.most_restarts)]
            hosts = Hosts(endpoint, None, "test", order)
            status, reason = agent.Agent(limits, hosts, lambda v: spares.pop().start(v)).run()
            note("ended", status=status, reason=reason)
            os._exit(status)

        self._launchers.append(_FORK.Process(target=launch))
        self._launchers[-1].start()
        return self._launchers[-1]

    def notes(self, what):
        lines = self._notes.read_text().rpartition("\n")[0].splitlines()
        return [entry for entry in map(json.loads, lines) if entry["what"] == what]

    @contextlib.contextmanager
    def workers(self):
        """A pidfd for each live one, since the pid of one that ended may by now be a stranger's."""
        launchers = {launcher.pid for launcher in self._launchers if launcher.is_alive()}
        with contextlib.ExitStack() as stack:
            found = []
            for entry in self.notes("started"):
                with contextlib.suppress(OSError):
                    stack.callback(os.close, pidfd := os.pidfd_open(entry["pid"]))
                    if _parent_of(entry["pid"]) in launchers:
                        found.append(pidfd)
            yield found

    def is_running(self):
        return any(launcher.is_alive() for launcher in self._launchers)

    def wait(self):
        """The launchers' exit statuses."""
        wait_until(lambda: not self.is_running(), 120)
        return [launcher.exitcode for launcher in self._launchers]

    def errors(self):
        return [entry["error"] for entry in self.notes("raised")]

    def results(self):
        return [pickle.loads(bytes.fromhex(entry["value"])) for entry in self.notes("result")]

    def succeed(self):
        statuses = self.wait()
        assert not (raised := self.notes("raised")), "\n".join(entry["trace"] for entry in raised)
        assert set(statuses) == {0}, self.notes("ended")
        return self.results()


def run_job(folder, script, processes, timeout=60, device=None, before=None, **options):
    """On one host, to its end."""
    with Job(folder, script, timeout, device, before) as job:
        job.add_host(processes, **options)
        job.wait()
    return job
