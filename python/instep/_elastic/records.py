"""What ranks and launchers write in the stores, as JSON."""

from __future__ import annotations

from typing import Any, Literal, TypedDict

SETTINGS = "_INSTEP_ELASTIC"  # the environment variable
DIRECTORY = "directory"  # a key. A process's own record is under its name.


class Settings(TypedDict):
    name: str  # "HOST/NUMBER", where HOST is new for each launcher
    port: int  # of the launcher's store
    launcher: int  # its process id
    fewest_ranks: int


class Stop(TypedDict):
    reason: str
    status: int


class Record(TypedDict, total=False):
    """About one process."""

    # What it says of itself. A "member" has the training state, and "finished" has left its Run.
    role: Literal["waiting", "member", "finished"]
    proposal: list[Any]
    has_left: bool
    is_cut_off: bool
    stop: Stop  # for the whole job
    # What launchers say.
    label: str
    status: int
    vanished_after: float  # the seconds between its launcher's last news and the proof of its end


class Directory(TypedDict):
    """All that one launcher knows."""

    founders: list[str]
    records: dict[str, Record]
    stores: dict[str, tuple[str, int]]  # by host


def host_of(name: str) -> str:
    return name.partition("/")[0]


def is_running(record: Record) -> bool:
    return not ("status" in record or record.get("has_left") or "vanished_after" in record)


def stop_in(directory: Directory) -> Stop | None:
    return next((r["stop"] for r in directory["records"].values() if "stop" in r), None)
