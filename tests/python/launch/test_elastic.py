"""The launcher: after a loss the survivors save, all ranks start again, and Run resumes."""

import os
import re
import signal
import time

import pytest
import torch
import torch.distributed as dist

import devices
import jobs
import loops
from instep import _C
from instep._recovery import progress
from jobs import Job, attempt, free_port, is_first, note, run_job
from loops import Kinds, assert_same_bits
from ranks import die, launch, wait_until
from training import assert_undisturbed, train


def once(step, action, rank=0):
    def on_step(run, job):
        note("step", step=run.step, rank=dist.get_rank(), size=dist.get_world_size())
        if (run.step, dist.get_rank()) == (step, rank) and is_first(f"{step} {rank}"):
            action()

    return on_step


def steps_of(job, rank=0):
    return [entry["step"] for entry in job.notes("step") if entry["rank"] == rank]


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.parametrize(
    ("lost", "settings"),
    [
        (0, {}),
        (2, {"backend": "gloo"}),
        *(devices.case(1, {"device": kind}, kind=kind) for kind in devices.ACCELERATORS),
    ],
)
def test_a_kill_costs_one_restart_and_no_step(lost, settings, tmp_path):
    script = lambda: train(on_step=once(10, die, lost))  # noqa: E731
    job, status = run_job(tmp_path, script, "--elastic", ranks=3, **settings)
    assert (status, job.attempts()) == (0, [3, 3])
    assert steps_of(job, lost) == [*range(11), *range(10, 21)]
    assert_undisturbed(job.results())
    assert f"rank {lost} was ended by signal 9" in job.output()
    assert job.output().count("resuming after step 10") == 1
    assert not job.leftovers, "the private folder is gone"


def test_a_sharded_optimizer_and_a_subgroup_resume_from_the_last_checkpoint(tmp_path):
    kinds = Kinds(dropout=True, batch_norm=True, sharded=True, subgroup=True, evaluates=True)

    def tick(place):
        if (place, dist.get_rank()) == ("evaluation", 1) and is_first("kill"):
            die()

    job, status = run_job(
        tmp_path, lambda: loops.train(kinds, tmp_path / "run", tick, 2), "--elastic"
    )
    assert (status, job.attempts()) == (0, [2, 2])
    assert_same_bits(job.results(), launch(lambda rank: loops.train(kinds, None)))


def test_a_kill_after_a_loop_that_broke_trains_no_further(tmp_path):
    kinds = Kinds(dropout=True, limit=12, evaluates=True)
    tick = lambda place: place == "export" and attempt() < 2 and dist.get_rank() == 0 and die()  # noqa: E731
    job, status = run_job(tmp_path, lambda: loops.train(kinds, None, tick), "--elastic")
    assert (status, job.attempts()) == (0, [2, 2, 2])
    assert_same_bits(job.results(), launch(lambda rank: loops.train(kinds, None)))


def test_a_rank_that_stays_hung_is_killed_at_the_timeout(tmp_path):
    job, status = run_job(tmp_path, lambda: train(on_step=once(5, freeze)), "--elastic", timeout=3)
    assert (status, job.attempts()) == (0, [2, 2])
    assert_undisturbed(job.results())


def test_three_failures_at_one_step_stop_the_job_and_name_the_samples(tmp_path):
    def on_step(run, job):
        if (run.step, dist.get_rank()) == (9, 1):
            raise ValueError("a bad sample")

    script = lambda: train(on_step=on_step, checkpoint=tmp_path / "run", sharded=True)  # noqa: E731
    job, status = run_job(tmp_path, script, "--elastic")
    samples = torch.randperm(50, generator=torch.Generator().manual_seed(6))[20:24].tolist()
    assert (status, job.attempts()) == (1, [2, 2, 2])
    assert "3 attempts failed after step 9" in job.output()
    assert f"in step 10, rank 1 had the samples {samples}" in job.output()
    assert (tmp_path / "run" / "step-9-epoch-1").exists()


def test_restarts_that_follow_progress_are_free_unless_the_limit_was_given(tmp_path):
    def script():
        return train(
            on_step=lambda run, _: run.step == attempt() + 1 <= 11 and dist.get_rank() and die()
        )

    job, status = run_job(tmp_path, script, "--elastic")
    assert (status, len(job.attempts())) == (0, 12)
    assert_undisturbed(job.results())
    job, status = run_job(tmp_path, script, "--elastic", "--max-restarts", 1)
    assert (status, len(job.attempts())) == (1, 2)
    assert "no restart is left of the 1" in job.output()


def slowly(run, job):
    note("step", step=run.step, rank=dist.get_rank(), size=dist.get_world_size())
    if run.step == 4 and not (jobs.current.folder / "go").exists():
        note("waiting")
        wait_until((jobs.current.folder / "go").exists)


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGTERM, 143), (signal.SIGUSR1, 143), (signal.SIGINT, 130), (signal.SIGHUP, 143)],
)
def test_a_signal_to_the_launcher_saves_and_stops(number, status, tmp_path):
    folder = tmp_path / "run"
    with Job(tmp_path, lambda: train(on_step=slowly, checkpoint=folder, workers=1)) as job:
        launcher = job.add_host(
            "--elastic",
            "--nproc-per-node=2",
            enter=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
        )
        job.await_note("waiting")
        os.kill(launcher.pid, number)
        wait_until(lambda: has_caught(job))
        (job.folder / "go").touch()
        assert (job.wait(), job.attempts()) == ([status], [2])
    assert f"stopped after step 5 on {number.name}, and saved." in job.output()
    assert_undisturbed(launch(lambda rank: train(checkpoint=folder)))


def has_caught(job):
    return any(
        progress.Progress(path).signal for path in job.temporary.glob("instep-run-*/progress *")
    )


def test_nohup_is_respected_and_a_script_keeps_its_own_sigusr1(tmp_path):
    def script():
        signal.signal(signal.SIGUSR1, lambda *_: (jobs.current.folder / "go").touch())
        return train(on_step=slowly)

    with Job(tmp_path, script) as job:
        launcher = job.add_host(
            "--nproc-per-node=2", enter=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)
        )
        job.await_note("waiting")
        os.kill(launcher.pid, signal.SIGHUP)
        os.kill(launcher.pid, signal.SIGUSR1)
        assert job.wait() == [0]
    assert_undisturbed(job.results())


def test_sigterm_in_a_long_evaluation_saves_within_the_grace_period(tmp_path):
    kinds, folder = Kinds(dropout=True, batch_norm=True, evaluates=True), tmp_path / "run"
    tick = lambda place: place == "evaluation" and (note("waiting"), time.sleep(600))  # noqa: E731
    with Job(tmp_path, lambda: loops.train(kinds, folder, tick)) as job:
        launcher = job.add_host("--nproc-per-node=2", "--grace-period=3")
        wait_until(lambda: len(job.notes("waiting")) == 2)
        launcher.terminate()
        assert job.wait() == [143]
    assert [path.name for path in folder.glob("step-*")] == ["step-5-epoch-0"]
    resumed, expected = (launch(lambda _, f=f: loops.train(kinds, f)) for f in (folder, None))
    assert_same_bits(resumed, expected)


def test_a_stopped_job_that_named_no_folder_keeps_its_checkpoint(tmp_path):
    with Job(tmp_path, lambda: train(on_step=slowly)) as job:
        launcher = job.add_host("--elastic", "--nproc-per-node=2")
        job.await_note("waiting")
        launcher.terminate()
        wait_until(lambda: has_caught(job))
        (job.folder / "go").touch()
        assert job.wait() == [143]
        (kept,) = re.findall(r'pass checkpoint="(.*)"', job.output())
        resumed, status = run_job(tmp_path, lambda: train(on_step=once(-1, die), checkpoint=kept))
    assert (status, steps_of(resumed)[0]) == (0, steps_of(job)[-1] + 1)
    assert_undisturbed(resumed.results())


def test_ranks_that_outlast_the_grace_period_are_no_clean_stop(tmp_path):
    def script():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        note("waiting")
        time.sleep(600)

    with Job(tmp_path, script) as job:
        launcher = job.add_host("--grace-period=0.2")
        job.await_note("waiting")
        launcher.terminate()
        assert job.wait() == [137]


def test_the_ranks_of_a_killed_launcher_save_and_end(tmp_path):
    with Job(tmp_path, lambda: train(on_step=slowly, checkpoint=tmp_path / "run")) as job:
        launcher = job.add_host("--nproc-per-node=2")
        job.await_note("waiting")
        launcher.kill()
        wait_until(lambda: has_caught(job))
        (job.folder / "go").touch()
        wait_until(lambda: not any(_C.process_start(e["pid"]) for e in job.notes("started")))
        wait_until(lambda: not list(job.temporary.glob("instep-run-*")))
    assert (tmp_path / "run" / "step-5-epoch-0").exists()


def test_torchruns_logs_are_kept_for_each_attempt(tmp_path):
    def script():
        print(f"attempt {attempt()} of {os.environ['ROLE_NAME']}", flush=True)
        dist.barrier()
        assert attempt()

    options = "--elastic", "--role=trainer", "--tee=3", f"--log-dir={tmp_path / 'logs'}"
    job, status = run_job(tmp_path, script, *options)
    assert status == 0
    assert "[trainer1]:attempt 1 of trainer" in job.output()
    assert len(list(tmp_path.glob("logs/*/attempt_*/*/stdout.log"))) == 4


def test_a_job_on_one_host_listens_on_loopback_alone(tmp_path):
    def script():
        train(epochs=1)
        own = {
            os.readlink(e.path)
            for p in ("self", os.getppid())
            for e in os.scandir(f"/proc/{p}/fd")
            if os.path.exists(e.path)
        }
        rows = [line.split() for kind in ("tcp", "tcp6") for line in open(f"/proc/net/{kind}")]  # noqa: SIM115
        return {r[1].partition(":")[0] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in own}

    job, status = run_job(tmp_path, script, backend="gloo")
    assert (status, job.results()) == (0, [{"0100007F"}] * 2)


# Several hosts.


def hosts_options(port, nnodes="2", *more):
    return "--elastic", f"--nnodes={nnodes}", f"--rdzv-endpoint=127.0.0.1:{port}", *more


def add_first_host(job, *options):
    """It keeps the endpoint."""
    return job.add_host(*options, "--rdzv-conf=is_host=1,last_call_timeout=1")


def add_later_host(job, *options, **settings):
    return job.add_host(
        *options, "--node-rank=1", "--rdzv-conf=is_host=0,last_call_timeout=1", **settings
    )


def in_own_folder(tmp_path, **options):
    return lambda: train(checkpoint=tmp_path / os.environ["INSTEP_HOST"], **options)


def test_a_lost_host_is_left_behind_and_a_new_one_joins_with_no_step_lost(tmp_path):
    def on_step(run, job):
        slowly(run, job)
        if run.step >= 8 and dist.get_world_size() == 1:
            note("alone")
            wait_until(lambda: progress.own().request)

    options = hosts_options(free_port())
    with Job(tmp_path, in_own_folder(tmp_path, on_step=on_step)) as job:
        add_first_host(job, *options)
        add_later_host(job, *options, "--nproc-per-node=2")
        wait_until(lambda: len(job.notes("waiting")) == 3)
        job.signal_host(1, signal.SIGKILL)
        (job.folder / "go").touch()
        job.await_note("alone")
        add_later_host(job, *options)
        assert (job.wait(), job.attempts()) == ([0, -9, 0], [3, 1, 2])
    assert steps_of(job) == [*range(5), *range(4, 21)]
    assert_undisturbed(job.results())


@pytest.mark.parametrize(
    ("lost", "more", "reason"),
    [
        (0, (), r"the host of the endpoint 127.0.0.1:\d+ was lost .* Step 4 is saved here"),
        (1, ("--min-ranks=2",), "only 1 rank is left, and --min-ranks is 2"),
    ],
)
def test_a_job_that_cannot_go_on_saves_and_says_why(lost, more, reason, tmp_path):
    options = hosts_options(free_port(), "2", *more)
    with Job(tmp_path, in_own_folder(tmp_path, on_step=slowly)) as job:
        add_first_host(job, *options)
        add_later_host(job, *options)
        wait_until(lambda: len(job.notes("waiting")) == 2)
        job.signal_host(lost, signal.SIGKILL)
        (job.folder / "go").touch()
        assert job.wait()[1 - lost] == 1
    assert re.search(reason, job.output(1 - lost))
    folder = tmp_path / f"node{1 - lost}"
    assert (folder / "step-4-epoch-0").exists()
    assert_undisturbed(launch(lambda rank: train(checkpoint=folder), 1))


def test_a_frozen_host_that_wakes_up_does_not_train_beside_the_others(tmp_path):
    def on_step(run, job):
        slowly(run, job)
        if run.step >= 8 and dist.get_world_size() == 1 and os.environ["INSTEP_HOST"] == "node0":
            note("alone")
            wait_until(lambda: progress.own().request)

    options = hosts_options(free_port())
    with Job(tmp_path, lambda: train(on_step=on_step), timeout=3) as job:
        add_first_host(job, *options)
        add_later_host(job, *options)
        wait_until(lambda: len(job.notes("waiting")) == 2)
        job.signal_host(1, signal.SIGSTOP)
        (job.folder / "go").touch()
        job.await_note("alone")
        job.signal_host(1, signal.SIGCONT)
        assert (job.wait(), job.attempts()) == ([0, 0], [2, 1, 2])
    assert_undisturbed(job.results())


def test_launchers_of_another_job_are_refused_by_name(tmp_path):
    options = hosts_options(free_port())
    with Job(tmp_path, lambda: train(on_step=slowly)) as job:
        add_first_host(job, *options)
        add_later_host(job, *options)
        job.await_note("waiting")
        strangers = [add_later_host(job, *options, name="other.py"), add_later_host(job, *options)]
        wait_until(lambda: not any(stranger.is_alive() for stranger in strangers))
        (job.folder / "go").touch()
        assert (job.wait(), job.attempts()) == ([0, 0, 1, 1], [2])
    assert "its script is train.py, and this launcher's is other.py" in job.output(2)
    assert "already has the 2 hosts that --nnodes allows" in job.output(3)


def test_static_hosts_restart_together_and_end_with_one_status(tmp_path):
    def script():
        result = train(on_step=once(6, die, 1), checkpoint=tmp_path / "run")
        assert dist.get_rank() == 0, "the export fails"
        return result

    options = "--nnodes=2", f"--master-port={free_port()}", "--max-restarts=1"
    with Job(tmp_path, script) as job:
        job.add_host(*options, "--node-rank=1")
        job.add_host(*options, "--node-rank=0")
        assert (job.wait(), job.attempts()) == ([1, 1], [2, 2])
    assert {(entry["host"], entry["rank"]) for entry in job.notes("started")} == {(0, 1), (1, 0)}
    assert "the export fails" in job.output(0)
    assert_undisturbed(job.results())


def test_node_rank_0_keeps_the_endpoint_although_it_goes_by_another_name(tmp_path, monkeypatch):
    backend = "torch.distributed.elastic.rendezvous.c10d_rendezvous_backend"
    monkeypatch.setattr(f"{backend}._matches_machine_hostname", lambda _: False)
    options = hosts_options(free_port())
    with Job(tmp_path, dist.get_world_size) as job:
        for rank in range(2):
            job.add_host(*options, f"--node-rank={rank}")
        assert (job.wait(), job.results()) == ([0, 0], [2, 2])


def test_a_port_that_another_job_has_is_refused_at_once(tmp_path):
    port = f"--master-port={free_port()}"
    with Job(tmp_path, lambda: train(on_step=slowly)) as job:
        job.add_host(port)
        job.await_note("waiting")
        job.add_host(port, name="other.py").join(60)
        (job.folder / "go").touch()
        assert job.wait() == [0, 1]
    assert "is in use by a job that runs train.py" in job.output(1)
