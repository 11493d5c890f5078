"""``instep report``: reads the ranks' traces, says where the time went, and merges them."""

from __future__ import annotations

import collections
import dataclasses
import json
import statistics
from pathlib import Path
from typing import Any

from instep import _C
from instep._trace import VERSION

MERGED = "merged.json"
_MOST_ROWS = 16
_MOST_RANKS = 1 << 20
_LARGEST_NUMBER = 1e30
# A rank is a straggler if the others spend at least this share of their steps waiting.
_NOTABLE_WAIT = 0.05

_StepKey = tuple[str, int]  # a track's name, which all its ranks share, and the step's number


@dataclasses.dataclass
class Step:
    start: float  # moments are in microseconds
    agreed: float  # the one that all ranks share
    end: float
    compute: float
    communication: float
    waiting: float
    other: float = 0.0

    @property
    def seconds(self) -> float:
        return self.compute + self.communication + self.waiting + self.other


@dataclasses.dataclass
class Trace:
    rank: int
    world_size: int
    events: list[dict[str, Any]]
    steps: dict[_StepKey, Step]

    def share(self, part: str) -> float:
        total = sum(step.seconds for step in self.steps.values())
        return sum(getattr(step, part) for step in self.steps.values()) / total if total else 0.0


def report(folder: Path) -> str:
    """Returns the text to print. Raises ``Error`` if there is nothing to report on."""
    if not folder.is_dir():
        raise _C.Error(f"{folder} is not a folder. Name the one that INSTEP_TRACE was set to.")
    notes: list[str] = []
    found = (read(path, notes) for path in sorted(folder.glob("rank-*.json")))
    traces = sorted((trace for trace in found if trace is not None), key=lambda trace: trace.rank)
    if not traces:
        advice = f"{folder} holds no readable trace. Train with INSTEP_TRACE={folder} first."
        raise _C.Error("\n".join([*notes, advice]))
    world_size = max(trace.world_size for trace in traces)
    if missing := sorted(set(range(world_size)) - {trace.rank for trace in traces}):
        notes.append(f"The trace of {_C.name_ranks(missing)} is missing.")
    try:
        (folder / MERGED).write_text(json.dumps(merge(traces)))
        notes.append(f"Merged timeline, for Perfetto: {folder / MERGED}")
    except OSError as error:
        notes.append(f"The merged timeline could not be written: {error}")
    return "\n".join([*_summary([trace for trace in traces if trace.steps]), *notes])


def read(path: Path, notes: list[str]) -> Trace | None:
    """All whole lines of a trace. What is wrong with the file goes into ``notes``."""
    try:
        first, *lines = path.read_bytes().split(b"\n")
        events = _parse(first + b"]")
        about = events[0]["args"]
        if about["version"] != VERSION:
            notes.append(f"{path.name} has format {about['version']!r}. Upgrade instep to read it.")
            return None
        trace = Trace(int(about["rank"]), int(about["world_size"]), events, {})
        if not 0 <= trace.rank < trace.world_size <= _MOST_RANKS:
            raise ValueError(about)
    except (OSError, ValueError, LookupError, TypeError):
        notes.append(f"{path.name} is cut off at its start, or is no trace; left out.")
        return None
    tracks: dict[int, str] = {}
    is_whole = lines[-2:] == [b"]", b""]
    for line in lines[:-2] if is_whole else lines:
        try:
            _add_line(trace, tracks, _parse(b"[" + line[1:] + b"]"))
        except (ValueError, LookupError, TypeError):
            is_whole = False
    _add_other_time(trace.steps)
    if not is_whole:
        notes.append(f"{path.name} is cut off or damaged; its whole steps were used.")
    return trace


def _add_other_time(steps: dict[_StepKey, Step]) -> None:
    """Gives each step what is left of the time since the rank's last, of whichever wrapper."""
    last_end = None
    for (track, number), step in sorted(steps.items(), key=lambda item: item[1].end):
        is_after_gap = number > 1 and (track, number - 1) not in steps
        since = step.start if last_end is None or is_after_gap else last_end
        step.other = max(0.0, (step.end - since) / 1e6 - step.seconds)
        last_end = step.end


def _parse(text: bytes) -> Any:
    def finite(digits: str) -> float:
        if not abs(number := float(digits)) < _LARGEST_NUMBER:
            raise ValueError(digits)
        return number

    def whole(digits: str) -> int:
        finite(digits)
        return int(digits)

    return json.loads(text, parse_float=finite, parse_int=whole, parse_constant=finite)


def _add_line(trace: Trace, tracks: dict[int, str], events: list[dict[str, Any]]) -> None:
    by_name = {event["name"]: event for event in events}
    if track := by_name.get("thread_name"):
        tracks[track["tid"]] = track["args"]["name"]
    if step := by_name.get("step"):
        totals = step["args"]
        trace.steps[tracks[step["tid"]], int(totals["step"])] = Step(
            float(step["ts"]),
            float(by_name["communication"]["ts"]),
            float(step["ts"] + step["dur"]),
            float(totals["compute_seconds"]),
            float(totals["communication_seconds"]),
            float(totals["waiting_seconds"]),
        )
    trace.events += events


def merge(traces: list[Trace]) -> list[dict[str, Any]]:
    """All events on one clock, starting at 0. Ranks that share no step keep their own."""
    shared: dict[_StepKey, float] = {}
    merged = []
    for trace in traces:
        gaps = [shared[key] - step.agreed for key, step in trace.steps.items() if key in shared]
        shift = round(statistics.median(gaps)) if gaps else 0
        for key, step in trace.steps.items():
            shared.setdefault(key, step.agreed + shift)
        merged += [{**e, "ts": e["ts"] + shift} if "ts" in e else e for e in trace.events]
    origin = min((event["ts"] for event in merged if "ts" in event), default=0)
    return [{**e, "ts": e["ts"] - origin} if "ts" in e else e for e in merged]


def _summary(traces: list[Trace]) -> list[str]:
    if not traces:
        return ["No step was finished."]
    lines = ["rank   steps   ms/step   compute   communication   waiting     other"]
    shown = sorted(traces, key=lambda trace: trace.share("waiting"))[:_MOST_ROWS]
    for trace in sorted(shown, key=lambda trace: trace.rank):
        milliseconds = 1e3 * statistics.mean(step.seconds for step in trace.steps.values())
        lines.append(
            f"{trace.rank:4}{len(trace.steps):8}{milliseconds:10.2f}{trace.share('compute'):10.1%}"
            f"{trace.share('communication'):16.1%}{trace.share('waiting'):10.1%}"
            f"{trace.share('other'):10.1%}"
        )
    if len(traces) > len(shown):
        lines.append(f"and {len(traces) - len(shown)} more ranks, which waited longer")
    exposed = statistics.mean(trace.share("communication") for trace in traces)
    return [*lines, "", _straggler(traces), f"Exposed communication: {exposed:.1%} of the step."]


def _straggler(traces: list[Trace]) -> str:
    """The rank that arrives last is the one that does not wait."""
    waits: dict[_StepKey, dict[int, float]] = collections.defaultdict(dict)
    for trace in traces:
        for key, step in trace.steps.items():
            waits[key][trace.rank] = step.waiting
    contested = [by_rank for by_rank in waits.values() if len(by_rank) > 1]
    if not contested:
        return "Straggler: unknown, since no step has the traces of two ranks."
    times_last: collections.Counter[int] = collections.Counter()
    caused: dict[int, float] = collections.defaultdict(float)
    for by_rank in contested:
        last = min(by_rank, key=by_rank.__getitem__)
        times_last[last] += 1
        caused[last] += statistics.mean(by_rank.values()) - by_rank[last]
    rank = max(caused, key=caused.__getitem__)
    others = statistics.mean(trace.share("waiting") for trace in traces if trace.rank != rank)
    if others < _NOTABLE_WAIT:
        return f"Straggler: none; ranks wait for {others:.1%} of the step."
    verdict = (
        f"Straggler: rank {rank}, last in {times_last[rank]} of {len(contested)} steps; "
        f"the others wait for {others:.1%} of the step."
    )
    return f"{verdict}\n{_where_it_loses(traces, rank)}"


def _where_it_loses(traces: list[Trace], rank: int) -> str:
    def excess(part: str) -> float:
        times = {
            t.rank: statistics.mean(getattr(s, part) for s in t.steps.values()) for t in traces
        }
        return float(1e3 * (times.pop(rank) - statistics.mean(times.values())))

    if excess("other") > excess("compute"):
        return (
            f"It spends {excess('other'):.2f} ms a step more than they do outside forward and "
            "backward: look at its data loader."
        )
    return f"Its forward and backward take {excess('compute'):.2f} ms a step longer than theirs."
