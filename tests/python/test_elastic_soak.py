"""Random kills, pauses and cut links. A job ends with one process's weights, or resumes."""

import contextlib
import functools
import random
import signal
import time

import torch
import torch.distributed as dist

import training
from elastic import Job, note
from ranks import launch, wait_until

EPOCHS = 12
TIMEOUT = 4
BODIES = (training.ordinary, training.accumulating, training.scaled, training.adversarial)


def script(body, folder):
    @functools.wraps(body)
    def paced(job, x, y, step):
        note("pass", step=step)
        body(job, x, y, step)
        dist.all_reduce(torch.ones(1))
        time.sleep(0.01)

    return training.train(paced, epochs=EPOCHS, checkpoint=folder, save_every=10)


def send(pidfd, number):
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(pidfd, number)


def strike(alive, rng, hosts):
    """Returns whether a majority may be lost."""
    kind = rng.choice(
        ["kill"] * 5 + ["kill two", "pause", "freeze"] + ["blink", "cut"] * bool(hosts)
    )
    if kind in ("blink", "cut"):
        hosts.set_link("down")
        time.sleep(rng.uniform(0.1, 1) + (TIMEOUT + 5) * (kind == "cut"))
        hosts.set_link("up")
        return True
    victims = rng.sample(alive, min(len(alive), 1 + (kind == "kill two")))
    for pidfd in victims:
        note("killed" if "kill" in kind else "paused")
        send(pidfd, signal.SIGKILL if "kill" in kind else signal.SIGSTOP)
        time.sleep(rng.uniform(0, 0.3))
    if "kill" not in kind:
        time.sleep(rng.uniform(0, 1) + (TIMEOUT + 4) * (kind == "freeze"))
        for pidfd in victims:
            send(pidfd, signal.SIGCONT)
    return kind == "freeze"


def survive(seed, folder, hosts):
    """Returns whether the job had to be started again."""
    rng = random.Random(seed)
    body = rng.choice(BODIES)
    work = functools.partial(script, body, folder / "run")
    sizes = [rng.randint(2, 3), rng.randint(1, 2)] if hosts else [rng.randint(3, 4)]
    moment = "pass" if rng.random() < 0.85 else "started"
    with Job(folder, work, TIMEOUT) as job:
        if hosts is None:
            job.add_host(sizes[0], most_restarts=4)
        for host in range(2 if hosts else 0):
            enter, both = functools.partial(hosts.enter, host), {"fewest_hosts": 2, "most_hosts": 2}
            job.add_host(sizes[host], ("10.77.0.1", 29400), enter, most_restarts=3, **both)
        wait_until(lambda: job.notes(moment))
        may_stop = False
        for _ in range(rng.randint(1, 3)):
            time.sleep(rng.uniform(0, 0.6))
            with job.workers() as alive:
                may_stop |= job.is_running() and strike(alive, rng, hosts)
        statuses = job.wait()
    are_all_killed = len(job.notes("killed")) >= sum(sizes)
    expected = ["majority", "gone on without"] * may_stop
    expected += ["every rank that had the training state"] * (may_stop or are_all_killed)
    for entry in job.notes("raised"):
        assert any(text in entry["error"] for text in expected), entry["trace"]
    assert not job.notes("crashed")
    results = job.results()
    if has_stopped := not results:
        reasons = [entry["reason"] for entry in job.notes("ended")]
        is_none_left = are_all_killed and all("no rank is left" in text for text in reasons)
        assert may_stop or 0 in statuses or is_none_left, reasons
        results = launch(lambda rank: training.train(body, None, EPOCHS, folder / "run"), 2)
    training.assert_undisturbed(results, body, EPOCHS)
    return has_stopped


def pytest_generate_tests(metafunc):
    is_full = metafunc.config.getoption("--full-soak")
    metafunc.parametrize("seed", range(100 if is_full else 2))


def test_on_one_host(seed, tmp_path, record_property):
    record_property("resumed", survive(seed, tmp_path, None))


def test_across_network_namespaces(seed, hosts, tmp_path, record_property):
    record_property("resumed", survive(1000 + seed, tmp_path, hosts))
