"""What becomes of a job after an attempt."""

import random
import signal

import pytest

from instep._launch.verdict import History, Report, Rules, judge

ELASTIC, PLAIN = Rules(True, 10, True, True), Rules(False, 0, False, False)


def status_of(*reports, rules=PLAIN):
    return judge(reports, "abc"[: len(reports)], rules, History("job")).status


def test_only_ranks_that_all_ended_well_give_status_0():
    rng = random.Random(0)
    for _ in range(2000):
        reports = [
            Report(
                rng.choices([0, 0, 0, 0, 1, 143, -9, None], k=2),
                rng.choice([0, 0, 0, signal.SIGTERM]),
                rng.random() < 0.3,
                rng.random() < 0.3,
                rng.randrange(2),
                rng.randrange(3),
            )
            for _ in range(rng.randint(1, 2))
        ] + [None] * (rng.random() < 0.2)
        is_well = all(report and report[:2] == ([0, 0], 0) for report in reports)
        assert (status_of(*reports, rules=rng.choice([ELASTIC, PLAIN])) == 0) == is_well


@pytest.mark.parametrize(
    ("report", "status"),
    [
        (Report([143, 143], signal.SIGTERM, has_saved=True), 143),
        (Report([143, None], signal.SIGTERM, has_saved=True), 143),
        (Report([-10, -10], signal.SIGUSR1), 143),
        (Report([-2, -2], signal.SIGINT), 130),
        (Report([None, None], signal.SIGTERM), 137),
        (Report([1, 1], signal.SIGTERM, run=1), 1),  # the save has failed
    ],
)
def test_a_signal_ends_the_job_with_a_true_status(report, status):
    assert status_of(report, rules=ELASTIC) == status


def attempts_until_the_end(rules, report_of):
    history = History("job")
    for number in range(50):
        status, _, history = judge([report_of(number)], "a", rules, history)
        if status is not None:
            return number + 1
    return None


def test_what_counts_against_the_limit():
    assert attempts_until_the_end(ELASTIC, lambda n: Report([1])) == 11
    assert attempts_until_the_end(ELASTIC, lambda n: Report([1], run=1, step=4)) == 3
    assert attempts_until_the_end(ELASTIC, lambda n: Report([1], run=1, step=n)) is None
    given = Rules(True, 4, False, True)
    assert attempts_until_the_end(given, lambda n: Report([1], run=1, step=n)) == 5
    assert attempts_until_the_end(given, lambda n: Report([143], 0, True, True, 1, 4)) is None


def test_a_lost_host_ends_only_a_job_that_cannot_do_without_it():
    assert status_of(Report([0]), None, rules=ELASTIC) is None
    assert status_of(Report([0]), None, rules=Rules(False, 3, False, False)) == 1
