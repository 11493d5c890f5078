"""What becomes of a job when an attempt has ended: a pure function of the hosts' reports."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from typing import NamedTuple

from instep._recovery.signals import exit_status

DEFAULT_RESTARTS = 10
MOST_FAILURES_AT_A_STEP = 3
KILLED = 128 + signal.SIGKILL


class Rules(NamedTuple):
    is_elastic: bool
    max_restarts: int
    forgives_progress: bool  # whether a failure after new steps starts the count again
    can_change_hosts: bool


class History(NamedTuple):
    """All that hosts carry from one attempt to the next."""

    job: str
    attempt: int = 0
    failures: int = 0  # that count against the limit
    run: int = 0  # with step, the place of the last failure
    step: int = 0
    repeats: int = 0  # failures there
    first_ranks: int = 0


class Report(NamedTuple):
    """Of one host's ranks."""

    statuses: list[int | None]  # None for one that the launcher had to kill
    signal: int = 0  # that asked the launcher or a Run to stop
    was_asked_to_restart: bool = False
    has_saved: bool = False
    run: int = 0
    step: int = 0


class Verdict(NamedTuple):
    status: int | None  # to exit with, or None to start again
    reason: str
    history: History


def may_restart(rules: Rules, history: History) -> bool:
    """Whether another failure is sure not to be the last."""
    return history.failures < rules.max_restarts and history.repeats < MOST_FAILURES_AT_A_STEP - 1


def status_after_signal(reports: Sequence[Report], number: int) -> int:
    statuses = [status for report in reports for status in report.statuses]
    clean = exit_status(number) if number == signal.SIGUSR1 else 128 + number
    if any(report.has_saved for report in reports):
        return exit_status(number)
    if None in statuses:
        return KILLED
    was_in_run = any(report.run for report in reports)
    return 1 if was_in_run and 1 in statuses else clean


def judge(
    reports: Sequence[Report | None], hosts: Sequence[str], rules: Rules, history: History
) -> Verdict:
    """A host that has gone silent has no report."""
    heard = [report for report in reports if report is not None]
    lost = ", ".join(host for host, report in zip(hosts, reports, strict=True) if report is None)
    statuses = {status for report in heard for status in report.statuses}
    if number := min((report.signal for report in heard if report.signal), default=0):
        status = status_after_signal(heard, number)
        return Verdict(
            status, "the ranks outlasted the --grace-period." * (status == KILLED), history
        )
    if not lost and statuses == {0}:
        return Verdict(0, "", history)
    history = history._replace(attempt=history.attempt + 1)
    is_asked = any(report.was_asked_to_restart for report in heard)
    if not lost and is_asked and statuses == {exit_status(signal.SIGTERM)}:
        return Verdict(None, "a host has come", history)

    place = max((report.run, report.step) for report in heard)
    last = history.run, history.step
    history = history._replace(
        failures=1 if rules.forgives_progress and place > last else history.failures + 1,
        run=place[0],
        step=place[1],
        repeats=0 if lost or not place[0] else history.repeats * (place == last) + 1,
    )
    if lost and (not rules.can_change_hosts or history.failures > rules.max_restarts):
        return Verdict(1, f"the host {lost} was lost.", history)
    if history.repeats >= MOST_FAILURES_AT_A_STEP:
        reason = f"{history.repeats} attempts failed after step {history.step}, so the job stops."
        return Verdict(1, reason, history)
    if history.failures > rules.max_restarts:
        reason = f"no restart is left of the {rules.max_restarts} that --max-restarts allows."
        return Verdict(1, reason * bool(rules.max_restarts), history)
    return Verdict(None, f"the host {lost} was lost" if lost else "", history)
