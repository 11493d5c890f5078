"""Jobs that are killed, paused and cut at any moment end with the right weights, or say why not."""

import contextlib
import os
import random
import signal
import threading
import time

import torch
import torch.distributed as dist

import loops
from instep import _C
from instep._checkpoints import files
from jobs import Job, free_port, is_first, note
from loops import Kinds, assert_same_bits
from ranks import die, launch

TIMEOUT = 4


def pytest_generate_tests(metafunc):
    is_full = metafunc.config.getoption("--full-soak")
    counts = (40, 1) if "hosts" in metafunc.fixturenames else (160, 1)
    metafunc.parametrize("seed", range(counts[not is_full]))


def script_of(kinds, folder, rng, on_fault):
    """Three faults, each at one place, in one rank, the first time that it gets there so often."""
    places = ["set-up", "evaluation", "export", "save", "epoch's start", "epoch's end"]
    places += ["before forward", "before backward", "after backward", "in the update"] * 2
    plan = []
    for place in rng.choices(places, k=3):
        times = 1 if place in ("set-up", "export") else 3 if " " not in place[:7] else 8
        plan.append((place, rng.randint(1, times), rng.randrange(2), rng.random()))
    save_every = folder and rng.choice([None, 2, 3])

    def script():
        counts = dict.fromkeys(places, 0)

        def tick(place):
            counts[place] = counts.get(place, 0) + 1
            for number, (*where, draw) in enumerate(plan):
                if where == [place, counts[place], dist.get_rank()] and is_first(f"{number}"):
                    note("fault", place=place)
                    on_fault(draw)

        sync = files.sync
        files.sync = lambda path: (tick("save"), sync(path))
        return loops.train(kinds, folder, tick, save_every)

    return script


def kill_or_pause(draw):
    if draw < 0.4:
        die()
    elif draw < 0.7:  # at whatever the rank does next
        threading.Timer((draw - 0.4) / 10, die).start()
    else:
        note(
            "pause", seconds=0.3 if draw < 0.9 else 2 * TIMEOUT, start=_C.process_start(os.getpid())
        )
        os.kill(os.getpid(), signal.SIGSTOP)


def wake_the_paused(job):
    for entry in job.notes("pause"):
        is_due = time.monotonic() > entry["time"] + entry["seconds"]
        if is_due and _C.process_start(entry["pid"]) == entry["start"]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(entry["pid"], signal.SIGCONT)


def watch(job, each):
    deadline = time.monotonic() + 240
    while job.is_running():
        assert time.monotonic() < deadline, "the job hangs"
        each()
        time.sleep(0.02)
    return job.wait()


def test_on_one_host(seed, tmp_path, record_property):
    rng, kinds = random.Random(seed), Kinds.draw(seed)
    folder = rng.choice([None, tmp_path / "run"])
    with Job(tmp_path, script_of(kinds, folder, rng, kill_or_pause), TIMEOUT) as job:
        job.add_host("--elastic", "--nproc-per-node=2")
        (status,) = watch(job, lambda: wake_the_paused(job))
    record_property("outcome", [status, len(job.notes("fault")), len(job.attempts())])
    if status:
        assert "3 attempts failed after step" in job.output()
    else:
        assert_same_bits(job.results(), launch(lambda rank: loops.train(kinds, None)))


def test_across_network_namespaces(seed, hosts, tmp_path, record_property):
    """Nothing in these loops depends on the number of ranks, which may change."""
    rng = random.Random(seed)
    random_kinds = dict.fromkeys(["dropout", "batch_norm", "augments", "perturbs"], False)
    kinds = Kinds.draw(seed, own_meter=False, subgroup=False, evaluates=False, **random_kinds)

    def on_fault(draw):
        if draw < 0.3:
            die()
        note("cut", seconds=1 if draw < 0.6 else 15)
        time.sleep(0.1)

    def cut_and_mend():
        cuts = job.notes("cut")
        is_cut = any(time.monotonic() < entry["time"] + entry["seconds"] for entry in cuts)
        if is_cut != state[-1]:
            hosts.set_link("down" if is_cut else "up")
            state.append(is_cut)

    state = [False]
    options = "--elastic", "--nnodes=2", f"--rdzv-endpoint=10.77.0.1:{free_port()}"
    with Job(tmp_path, script_of(kinds, tmp_path / "run", rng, on_fault), TIMEOUT) as job:
        for host in range(2):
            conf = f"--rdzv-conf=is_host={1 - host},join_timeout=40"
            job.add_host(*options, conf, f"--node-rank={host}", enter=lambda h=host: hosts.enter(h))
        statuses = watch(job, cut_and_mend)
    record_property("outcome", [statuses, len(job.notes("fault")), job.attempts()])
    for host, status in enumerate(statuses):
        assert status == 0 or "\ninstep run: " in job.output(host)
    if 0 in statuses:
        results = job.results()
        assert len(results) == job.attempts()[-1]
        expected = launch(lambda rank: loops.train(kinds, None), len(results))
        torch.testing.assert_close(results, expected, atol=1e-4, rtol=0)
