"""What each rank tells the others of itself, when a group gets its first communicator."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import socket
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from instep import _C
from instep._binary.sources import package_digest
from instep._comm import descriptors, groups
from instep._comm.addresses import Offer, make_offer
from instep._comm.all_gather import all_gather
from instep._comm.check_in import SET_UP, StoreCheckIn
from instep._logger import Logger, raise_logged
from instep._version import __version__


class Process(NamedTuple):
    """A rank's, in the order in which ``PeerMonitor`` takes the fields."""

    host: str
    pid: int
    started: int
    is_visible: bool  # in this rank's /proc


class Members(NamedTuple):
    processes: list[Process]  # by rank
    offers: list[Offer]  # by rank. Empty if the group has a Gloo backend, whose addresses serve.
    nonce: str  # the same on all ranks, and new in each set-up


def introduce(group: dist.ProcessGroup, host: str, connections: int, log: Logger) -> Members:
    """Collective. Raises unless all ranks run one version, and can make ``connections`` more."""
    # A process with no descriptor left could not even read what it would say of itself.
    shortage = descriptors.shortage(connections)
    mine = {"shortage": shortage} if shortage else _describe_self(group, host)
    with StoreCheckIn(group, SET_UP, log) as check_in:
        everyone = all_gather(group, mine, check_in)
    descriptors.refuse_if_short([theirs.get("shortage", "") for theirs in everyone], log)
    _require_one_version(everyone, log)
    return Members(
        [Process(m["host"], m["pid"], m["started"], _is_visible(m, mine)) for m in everyone],
        [Offer(**theirs["offer"]) for theirs in everyone if "offer" in theirs],
        everyone[0]["nonce"],
    )


def _describe_self(group: dist.ProcessGroup, host: str) -> dict[str, Any]:
    mine: dict[str, Any] = {
        "version": f"{__version__} (sources {package_digest()[:12]})",
        "host": host,
        "pid": os.getpid(),
        "started": _C.process_start(os.getpid()),
        "pid_space": _namespace("pid") if _has_own_proc() else uuid.uuid4().hex,
        "nonce": uuid.uuid4().hex,
    }
    if not groups.gloo_devices(group):
        network = f"{socket.gethostname()} {_namespace('net')}"
        mine["offer"] = dataclasses.asdict(make_offer(host, network, groups.store_of(group)))
    return mine


def _require_one_version(everyone: Sequence[dict[str, Any]], log: Logger) -> None:
    if len(versions := {theirs["version"] for theirs in everyone}) > 1:
        error = _C.MismatchError(
            f"ranks run different versions of instep: {', '.join(sorted(versions))}. "
            "Install the same one on every host."
        )
        raise_logged(log, error, "mismatch")


def _is_visible(theirs: dict[str, Any], mine: dict[str, Any]) -> bool:
    """/proc may hide other processes, which must not pass for dead ones."""
    is_here = all(theirs[key] == mine[key] for key in ("host", "pid_space"))
    return is_here and (
        0 != _C.process_start(theirs["pid"]) == theirs["started"] or _has_ended(theirs["pid"])
    )


def _has_ended(pid: int) -> bool:
    """Unlike /proc, a signal finds a hidden process too."""
    with contextlib.suppress(OSError):
        return _C.process_start(pid) == 0 and bool(Path(f"/proc/{pid}/stat").read_bytes())
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _has_own_proc() -> bool:
    """Under ``unshare --pid``, /proc may still show the outer namespace's numbers."""
    return os.path.realpath("/proc/self") == f"/proc/{os.getpid()}"


def _namespace(kind: str) -> str:
    """Equal for processes that share a kernel, and its namespace of that kind."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink(f'/proc/self/ns/{kind}')}"
    except OSError:
        return uuid.uuid4().hex
