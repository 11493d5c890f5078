"""What the launcher prints last when a job has failed: a pure function of the job's records."""

from __future__ import annotations

import math
import re
import signal
import textwrap
from collections.abc import Sequence

from instep import _C
from instep._launch.job import Diagnosis, Record

_MOST_ENDINGS = 2
# What torch's backends raise on the survivors of another rank's failure.
_LOST_CONNECTION = re.compile(
    r"Connection (closed|reset)|Broken pipe|DistNetworkError|remote process"
)


def summarize(records: Sequence[Record], command: str) -> str | None:
    """None if the records show no failure."""
    ranks = _by_rank(records)
    diagnosis = _first_diagnosis(records)
    failed = [record for record in ranks if _has_failed(record)]
    if diagnosis is None and not failed:
        return None
    blamed, shown = _blame(records)
    lines = [
        f"{command}: the job failed" + (f" because of {_C.name_ranks(blamed)}." if blamed else ".")
    ]
    if stopped := [
        r["rank"] for r in ranks if r.get("status", 0) is None and r["rank"] is not None
    ]:
        lines.append(f"Stopped at the end of the --grace-period: {_C.name_ranks(stopped)}.")
    if diagnosis is not None:
        lines += ["What instep found:", _indent(diagnosis["message"])]
        shown = [record for record in shown if _adds_to(diagnosis, record)]
    return "\n".join(lines + _endings(shown))


def _blame(records: Sequence[Record]) -> tuple[list[int], list[Record]]:
    """The ranks at fault, and the records that there are of them."""
    ranks = _by_rank(records)
    if (diagnosis := _first_diagnosis(records)) is not None:
        return sorted(diagnosis["ranks"]), [r for r in ranks if r["rank"] in diagnosis["ranks"]]
    failed = sorted(filter(_has_failed, ranks), key=_order_of_failure)
    shown = [r for r in ranks if r in failed and _ending(r) == _ending(failed[0])]
    return [record["rank"] for record in shown if record["rank"] is not None], shown


def at_fault(records: Sequence[Record]) -> list[int]:
    return _blame(records)[0]


def describe_cause(records: Sequence[Record]) -> str:
    """In a few words, for a job that goes on."""
    blamed, shown = _blame(records)
    if not blamed:
        return "a rank has failed"
    crash, status = (shown[0].get("crash"), shown[0].get("status")) if shown else (None, None)
    if crash:
        return f"{_C.name_ranks(blamed)} raised {crash['text'].splitlines()[0].rstrip('.')}"
    return f"{_C.name_ranks(blamed)} {describe_status(status) if status else 'did not answer'}"


def _by_rank(records: Sequence[Record]) -> list[Record]:
    """One for each rank. A rank may be a shell with Python inside, and have helper processes."""
    processes: dict[tuple[str, int], Record] = {}
    # A process knows its rank better than its launcher does, so its own record comes last.
    for record in sorted(records, key=lambda record: "status" not in record):
        known = processes.setdefault((record["host"], record["pid"]), {})
        rank = known.get("rank") if record["rank"] is None else record["rank"]
        known.update(record)
        known["rank"] = rank
    ranks: dict[int | None, Record] = {}
    for process in sorted(processes.values(), key=_likeness_to_a_rank):
        known = ranks.get(process["rank"], {})
        ranks[process["rank"]] = merged = process.copy()
        if "status" in known and "status" not in process:
            merged["status"], merged["ended"] = known["status"], known["ended"]
    # A process with no rank is a launcher, whose own failure only follows its ranks'.
    numbered = [ranks[rank] for rank in sorted(rank for rank in ranks if rank is not None)]
    is_telling = any(_has_failed(record) or record.get("diagnosis") for record in numbered)
    return numbered if is_telling else list(ranks.values())


def _likeness_to_a_rank(process: Record) -> tuple[bool, bool, float]:
    is_launched_python = "status" in process and "exited" in process
    return "started" in process, is_launched_python, process.get("exited", 0)


def _has_failed(record: Record) -> bool:
    return bool(record.get("status", record.get("crash")))


def _first_diagnosis(records: Sequence[Record]) -> Diagnosis | None:
    """A rank that was killed may have recovered from its own long before."""
    found = [(r, diagnosis) for r in records if (diagnosis := r.get("diagnosis"))]
    found.sort(key=lambda pair: ("exited" not in pair[0], pair[1]["time"]))
    return found[0][1] if found else None


def _order_of_failure(record: Record) -> tuple[bool, float]:
    """A launcher learns of a kill late, but a kill is no result of another rank's failure."""
    crash = record.get("crash")
    if crash:
        return bool(_LOST_CONNECTION.search(crash["text"])), crash["time"]
    return False, record.get(
        "exited", -math.inf if (record.get("status") or 0) < 0 else record["ended"]
    )


def _adds_to(diagnosis: Diagnosis, record: Record) -> bool:
    """Whether the rank's ending is more than a result of what the diagnosis says."""
    if crash := record.get("crash"):
        is_echo = diagnosis["message"].partition("\n")[0] in crash["text"]
        return not is_echo and not _LOST_CONNECTION.search(crash["text"])
    return bool(record.get("status"))


def _ending(record: Record) -> str:
    if crash := record.get("crash"):
        return f"raised:\n{_indent(crash['frames'] + crash['text'])}"
    return f"{describe_status(record.get('status') or 0)}."


def describe_status(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    killed = f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return killed + ", as the out-of-memory killer would" * (-status == signal.SIGKILL)


def _endings(records: Sequence[Record]) -> list[str]:
    alike: dict[str, list[Record]] = {}
    for record in records:
        alike.setdefault(_ending(record), []).append(record)
    return [f"{_name(group)} {ending}" for ending, group in alike.items()][:_MOST_ENDINGS]


def _name(records: Sequence[Record]) -> str:
    ranks = [record["rank"] for record in records if record["rank"] is not None]
    name = _C.name_ranks(ranks).capitalize() if ranks else "The program"
    if len(records) > 1:
        return f"{name} each"
    return f"{name} (host {records[0]['host']}, pid {records[0]['pid']})"


def _indent(text: str) -> str:
    return textwrap.indent(text.rstrip(), "  ")
