"""Runs one host's processes of an elastic job, and replaces those that are lost.

torch's agent is of no use here: when one process fails, it restarts them all.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping
from typing import Protocol

from instep._elastic import records
from instep._elastic.hosts import TICK_SECONDS, Hosts
from instep._elastic.membership import Proposal
from instep._elastic.records import Directory, Record

_FIRST_DELAY_SECONDS = 0.5
_LONGEST_DELAY_SECONDS = 30.0
_STABLE_SECONDS = 60.0  # after which a process's failure starts the back-off afresh
_LAST_CALL_SECONDS = 2.0  # for more hosts, or those of a job that is already running
_LONGEST_SILENCE_SECONDS = 60.0


class Process(Protocol):
    """It leads a process group of its own."""

    @property
    def pid(self) -> int: ...
    def poll(self) -> int | None: ...


@dataclasses.dataclass(frozen=True)
class Options:
    processes: int  # on this host
    fewest_hosts: int = 1
    most_hosts: int = 1
    fewest_ranks: int = 1
    most_restarts: int = 10
    grace_period: float = 30.0
    join_timeout: float = 600.0


@dataclasses.dataclass
class _Slot:
    """One of the host's places for a rank."""

    number: int
    name: str
    rank: int = 0  # in the environment
    process: Process | None = None
    started: float = 0.0
    due: float | None = 0.0  # when a process is to start
    delay: float = 0.0


def say(message: str) -> None:
    print(f"instep run: {message}", file=sys.stderr, flush=True)


class Agent:
    """``start(variables)`` starts a process with those added to its environment."""

    def __init__(
        self, options: Options, hosts: Hosts, start: Callable[[Mapping[str, str]], Process]
    ) -> None:
        self._options = options
        self._hosts = hosts
        self._start = start
        self._slots = [_Slot(n, f"{hosts.name}/{n}") for n in range(options.processes)]
        self._records: dict[str, Record] = {slot.name: {} for slot in self._slots}
        self._restarts = 0
        self._signal = 0
        self._deadline: float | None = None  # for the processes to end
        self._has_failed_after_run = False

    def run(self) -> tuple[int, str]:
        """Returns the exit status, and the reason if it is not 0. Call it on the main thread."""
        numbers = signal.SIGTERM, signal.SIGINT, signal.SIGHUP
        before = {number: signal.signal(number, self._pass_on) for number in numbers}
        try:
            if problem := self._await_hosts():
                return (128 + self._signal if self._signal else 1), problem
            while True:
                directory = self._look()
                if all(slot.process is None and slot.due is None for slot in self._slots):
                    return self._outcome(directory)
                time.sleep(TICK_SECONDS)
        finally:
            for slot in self._slots:
                _kill(slot)
            self._hosts.close()
            for number, handler in before.items():
                signal.signal(number, handler)

    def _pass_on(self, number: int, _: object) -> None:
        self._signal = number
        self._deadline = self._deadline or time.monotonic() + self._options.grace_period
        for slot in self._slots:
            if slot.process is not None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(slot.process.pid, number)

    def _await_hosts(self) -> str:
        options, hosts = self._options, self._hosts
        began = changed = time.monotonic()
        arrived: list[list[str]] = []
        while not (founders := hosts.update(self._records)["founders"]):
            before, arrived, now = arrived, hosts.candidates(), time.monotonic()
            changed = changed if len(before) == len(arrived) else now
            is_full = len(arrived) >= options.most_hosts or now - changed > _LAST_CALL_SECONDS
            if hosts.is_first and len(arrived) >= options.fewest_hosts and is_full:
                hosts.found([name for names in arrived for name in names])
            elif self._signal or now - began > options.join_timeout:
                return (
                    f"only {len(arrived)} of {options.fewest_hosts} hosts had arrived after "
                    f"{now - began:.0f} s. Give all the same --rdzv-endpoint and --rdzv-id."
                )
            else:
                time.sleep(TICK_SECONDS)
        self._size, self._joined = len(founders), time.monotonic()
        for slot in self._slots:
            is_founder = slot.name in founders
            slot.rank = founders.index(slot.name) if is_founder else len(founders) + slot.number
        return ""

    def _look(self) -> Directory:
        ended = [slot for slot in self._slots if slot.process and self._read(slot, slot.process)]
        directory = self._hosts.update(self._records)
        obstacle = self._why_no_newcomers(directory)
        for slot in ended:
            self._after_exit(slot, directory, obstacle)
        known = (r["proposal"] for r in directory["records"].values() if "proposal" in r)
        evicted = {name for fields in known for name in Proposal.decode(fields).evicted}
        is_late = self._deadline is not None and time.monotonic() > self._deadline
        for slot in self._slots:
            is_wanted = not obstacle or self._is_member(slot.name, directory)
            if is_late or not is_wanted:
                slot.due = None
            if is_late or not is_wanted or slot.name in evicted:
                _kill(slot)
            if slot.due is not None and time.monotonic() >= slot.due:
                self._launch(slot)
        return directory

    def _read(self, slot: _Slot, process: Process) -> bool:
        """Whether it has ended. Its record is then final."""
        status, store = process.poll(), self._hosts.store
        record: Record = json.loads(store.get(slot.name))
        record["label"] = f"pid {process.pid} on {socket.gethostname()}"
        if status is not None:
            record["status"] = status
        self._records[slot.name] = record
        return status is not None

    def _is_member(self, name: str, directory: Directory) -> bool:
        role = directory["records"].get(name, {}).get("role")
        return name in directory["founders"] or role in ("member", "finished")

    def _is_done(self, name: str, directory: Directory) -> bool:
        record = directory["records"][name]
        is_member = self._is_member(name, directory)
        return record.get("role") == "finished" or (is_member and record.get("status") == 0)

    def _why_no_newcomers(self, directory: Directory) -> str:
        everybody = directory["records"]
        if self._signal or records.stop_in(directory):
            return "the job is stopping"
        if any(self._is_done(name, directory) for name in everybody):
            return "training has finished"
        if any(record.get("is_cut_off") for record in self._records.values()):
            return "this host is cut off from most ranks"
        # A newcomer has the state a moment before it says so.
        has_members = any(
            records.is_running(record)
            and (self._is_member(name, directory) or "proposal" in record)
            and self._hosts.silence_of(records.host_of(name)) < _LONGEST_SILENCE_SECONDS
            for name, record in everybody.items()
        )
        is_founder = not self._records.keys().isdisjoint(directory["founders"])
        is_listening = not is_founder and time.monotonic() - self._joined < _LAST_CALL_SECONDS
        return "" if has_members or is_listening else "no rank is left"

    def _after_exit(self, slot: _Slot, directory: Directory, obstacle: str) -> None:
        _kill(slot)  # its children, which hold its connections open
        slot.process, now = None, time.monotonic()
        record, options = self._records[slot.name], self._options
        status = record["status"]
        if records.stop_in(directory):
            self._deadline = self._deadline or now + options.grace_period
            return None
        if status == 0 or (obstacle and not self._is_member(slot.name, directory)):
            return None
        self._has_failed_after_run |= status > 0 and record.get("role") == "finished"
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        if not obstacle and self._restarts >= options.most_restarts:
            obstacle = f"--max-restarts is {options.most_restarts}"
        if obstacle:
            return say(f"{record['label']} {how}. It is not replaced, since {obstacle}.")
        self._restarts += 1
        longer = min(max(2 * slot.delay, _FIRST_DELAY_SECONDS), _LONGEST_DELAY_SECONDS)
        slot.delay = longer if now - slot.started < _STABLE_SECONDS else _FIRST_DELAY_SECONDS
        slot.name, slot.due = f"{self._hosts.name}/{len(self._records)}", now + slot.delay
        self._records[slot.name] = {}
        count = f"{self._restarts} of {options.most_restarts}"
        say(f"{record['label']} {how}. Starting a replacement in {slot.delay:g} s ({count}).")

    def _launch(self, slot: _Slot) -> None:
        store, options = self._hosts.store, self._options
        store.set(slot.name, "{}")
        settings = records.Settings(
            name=slot.name, port=store.port, launcher=os.getpid(), fewest_ranks=options.fewest_ranks
        )
        restart = max(0, int(slot.name.partition("/")[2]) - options.processes + 1)
        variables = {
            records.SETTINGS: json.dumps(settings),
            "RANK": slot.rank,
            "WORLD_SIZE": max(self._size, slot.rank + 1),
            "LOCAL_RANK": slot.number,
            "LOCAL_WORLD_SIZE": options.processes,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": store.port,
            "TORCHELASTIC_RESTART_COUNT": restart,
            "TORCHELASTIC_MAX_RESTARTS": options.most_restarts,
        }
        slot.process = self._start({name: str(value) for name, value in variables.items()})
        slot.started, slot.due = time.monotonic(), None

    def _outcome(self, directory: Directory) -> tuple[int, str]:
        if stop := records.stop_in(directory):
            return stop["status"], stop["reason"]
        if self._signal:
            return 128 + self._signal, f"stopped by signal {self._signal}."
        if self._has_failed_after_run:
            return 1, "training finished, but the script failed after it."
        if any(self._is_done(name, directory) for name in directory["records"]):
            return 0, ""
        return 1, f"{self._why_no_newcomers(directory) or 'this host has no ranks left'}."


def _kill(slot: _Slot) -> None:
    if slot.process is not None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(slot.process.pid, signal.SIGKILL)
