"""Warm starts: ranks are forked from a process that has imported torch, and done nothing else.

The first attempt starts cold, and shows whether the script prepares anything for that import.
"""

from __future__ import annotations

import builtins
import contextlib
import ctypes
import importlib
import importlib.machinery
import json
import os
import runpy
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import torch

from instep._launch import job
from instep._waiting import poll

# Claims in the job's folder. sitecustomize makes the second.
IMPORTED = "torch was imported"
COLD = "the script prepares for torch"

_SERVE = (
    "__import__('sys').path[0] or __import__('sys').path.pop(0);"
    "__import__('importlib').import_module('instep._launch.warm').serve()"
)
_READY_SECONDS = 120
_LONGEST_MESSAGE = 1 << 22
_SET_CHILD_SUBREAPER = 36
_ACCELERATORS = ("/dev/nvidia", "/dev/kfd", "/dev/dri", "/dev/accel")


class Forked:
    """As much of a ``Popen`` as torch's agent uses."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self, timeout: float = _READY_SECONDS) -> int:
        poll(lambda: self.poll() is not None, timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("a rank", timeout)
        return self.returncode


class Server:
    """The launcher's end. ``python`` is the interpreter that a cold start would use."""

    def __init__(self, python: str) -> None:
        self._python = python
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.settimeout(_READY_SECONDS)
        with theirs:
            self._process = subprocess.Popen(
                [python, "-u", "-c", _SERVE, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def start(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        files: Sequence[IO[str] | None],
    ) -> Forked | None:
        """``files`` are its standard output and error. None if it must start cold."""
        is_plain = list(command[:2]) == [self._python, "-u"]
        if not (is_plain and job.is_claimed(IMPORTED)) or job.is_claimed(COLD):
            return None
        request = json.dumps([command[2:], dict(environment)]).encode()
        descriptors = [file.fileno() if file else number for number, file in enumerate(files, 1)]
        prctl = ctypes.CDLL(None).prctl
        # The rank's parent ends at once, which makes it this process's child.
        if prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
            return None
        try:
            socket.send_fds(self._socket, [request], descriptors)
            return Forked(int(self._socket.recv(32)))
        except (OSError, ValueError):  # the server has refused, or is gone
            self.close()
            return None
        finally:
            prctl(_SET_CHILD_SUBREAPER, 0, 0, 0, 0)

    def close(self) -> None:
        self._socket.close()
        self._process.kill()
        self._process.wait()


def note_import() -> None:
    """In a rank, which may have found another torch than the server will."""
    if "RANK" in os.environ and not job.claim(IMPORTED, torch.__file__):
        job.claim(COLD, "yes")


def serve() -> None:
    """It returns only in a rank, when the script has."""
    first_environment = set(os.environ)
    importlib.import_module("torch._dynamo")  # every optimizer does, and it takes as long as torch
    with socket.socket(fileno=int(sys.argv[1])) as launcher:
        while True:
            request, descriptors, _, _ = socket.recv_fds(launcher, _LONGEST_MESSAGE, 2)
            if not request or not _can_fork(json.loads(request)[0]):
                os._exit(0)
            if (pid := _fork_twice()) == 0:
                break
            for descriptor in descriptors:
                os.close(descriptor)
            launcher.send(str(pid).encode())
    arguments, environment = json.loads(request)
    for number, descriptor in enumerate(descriptors, 1):
        os.dup2(descriptor, number)
        os.close(descriptor)
    for name in first_environment - set(environment):
        os.environ.pop(name, None)
    os.environ.update(environment)
    torch.default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    _run(arguments)


def _first_path(arguments: Sequence[str]) -> str:
    return os.getcwd() if arguments[0] == "-m" else os.path.dirname(os.path.realpath(arguments[0]))


def _can_fork(arguments: Sequence[str]) -> bool:
    if arguments[0] != "-m" and not (arguments[0].endswith(".py") and os.path.isfile(arguments[0])):
        return False
    held = []
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            held.append(os.readlink(path))
    if threading.active_count() > 1 or any(path.startswith(_ACCELERATORS) for path in held):
        return False
    # A module beside the script would have been imported in place of one that is here.
    folder = _first_path(arguments)
    beside = {entry.partition(".")[0] for entry in os.listdir(folder)} - {"__main__"}
    for name in beside & set(sys.modules):
        spec = importlib.machinery.PathFinder.find_spec(name, [folder])
        if spec and spec.origin not in (None, getattr(sys.modules[name], "__file__", None)):
            return False
    return job.claim(IMPORTED, torch.__file__)


def _fork_twice() -> int:
    """The grandchild's id, once it leads a session and its parent has ended. In it, 0."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        parent = os.getpid()
        if os.fork() != 0:
            os._exit(0)
        # Or a script that watches its parent would see it die.
        poll(lambda: os.getppid() != parent, _READY_SECONDS)
        os.setsid()
        os.write(writer, str(os.getpid()).encode())
    os.close(writer)
    with open(reader, "rb") as pipe:
        if child == 0:
            return 0
        os.waitpid(child, 0)
        return int(pipe.read())


def _run(arguments: list[str]) -> None:
    """As the interpreter would, in the real ``__main__``."""
    sys.orig_argv = [sys.orig_argv[0], "-u", *arguments]
    importlib.invalidate_caches()
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, _first_path(arguments))
    if arguments[0] == "-m":
        sys.argv = ["-m", *arguments[2:]]
        run_as_main: Any = vars(runpy)["_run_module_as_main"]
        run_as_main(arguments[1])
        return
    sys.argv, path = arguments, os.path.abspath(arguments[0])
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    names = vars(sys.modules["__main__"])
    names.update(__file__=path, __cached__=None, __loader__=loader)
    builtins.exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), names)
