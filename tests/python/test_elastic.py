"""Under --elastic the survivors go on, and end with the weights of one undisturbed process."""

import functools
import os
import re
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import devices
import instep
import training
from elastic import Job, free_port, is_first, is_replacement, note, run_job
from instep._comm.peers import Peers
from instep._elastic.connection import Connection
from ranks import die, launch, python, wait_until
from training import accumulating, adversarial, assert_undisturbed, ordinary, scaled, train, twice

ON_ACCELERATORS = [devices.case(kind, kind=kind) for kind in devices.ACCELERATORS]


def started_as(*ranks):
    return int(os.environ["RANK"]) in ranks and not is_replacement()


def at(step, action, *ranks):
    def on_step(run, job):
        note("pass", step=run.step, rank=dist.get_rank(), size=dist.get_world_size())
        if run.step == step and started_as(*ranks) and is_first(f"{os.getpid()} {step}"):
            action()

    return on_step


def until_there_are(size, after, on_step):
    """Keeps the job going, in evaluation between steps, until that many have asked to join."""

    def wait(run, job):
        on_step(run, job)
        if run.step > after and dist.get_world_size() < size:
            link = dist.group.WORLD.link
            wait_until(lambda: len(link.waiting()) >= size - dist.get_world_size())
            time.sleep(0.3)

    return wait


def passes(job, pid):
    return [(n["step"], n["rank"], n["size"]) for n in job.notes("pass") if n["pid"] == pid]


@pytest.mark.parametrize(
    ("lost", "body"), [((0,), ordinary), ((1, 3), scaled), ((0, 1, 2), accumulating)]
)
def test_the_survivors_repeat_the_step_and_take_new_ranks(lost, body, tmp_path):
    job = run_job(tmp_path, lambda: train(body, at(10, die, *lost)), 4)
    assert_undisturbed(job.succeed(), body)
    size = 4 - len(lost)
    by_rank = sorted(passes(job, entry["pid"]) for entry in job.notes("result"))
    assert len(by_rank) == size
    for rank, seen in enumerate(by_rank):
        assert [step for step, _, _ in seen] == [*range(11), *range(10, training.STEPS)]
        assert {place[1:] for place in seen[11:]} == {(rank, size)}


def test_the_first_pass_of_a_repeated_step_has_no_gradients(tmp_path):
    def body(job, x, y, step):
        job.optimizer.zero_grad()
        training.loss_of(job, x, y).backward()
        note("backward", step=step, has=[p.grad is not None for p in job.module.parameters()])
        training.update(job)

    job = run_job(tmp_path, lambda: train(body, at(4, die, 0), workers=2), 2)
    assert len(job.succeed()) == 1
    assert_undisturbed(job.results())
    fourth = [entry["has"] for entry in job.notes("backward") if entry["step"] == 4]
    assert fourth == [[False] * 4, [True] * 4]


@pytest.mark.parametrize("device", [None, *ON_ACCELERATORS])
def test_a_replacement_gets_the_state_from_a_peer(device, tmp_path):
    def script():
        dist.barrier()
        return train(accumulating, until_there_are(3, 8, at(8, die, 0)))

    job = run_job(tmp_path, script, 3, device=device, most_restarts=1)
    assert len(job.succeed()) == 3
    assert_undisturbed(job.results(), accumulating)
    (first, *_, last) = passes(job, job.notes("started")[-1]["pid"])
    assert 8 < first[0] < 12
    assert last == (training.STEPS - 1, 2, 3)


def test_a_replacement_that_outlives_every_rank_with_the_state_says_so(tmp_path):
    def script():
        def lose_the_last(run, job):
            at(8, die, 0)(run, job)
            if dist.get_world_size() == 1:
                Peers.broadcast = lambda *_, **__: die()

        return train(ordinary, until_there_are(2, 8, lose_the_last))

    job = run_job(tmp_path, script, 2, most_restarts=1)
    assert job.wait() == [1]
    (error,) = job.errors()
    assert error.startswith("PeerLostError: every rank that had the training state was lost")


@pytest.mark.parametrize("device", ON_ACCELERATORS)
def test_no_update_is_queued_behind_a_collective_that_a_lost_rank_never_ran(device, tmp_path):
    def body(job, x, y, step):
        job.optimizer.zero_grad()
        loss = training.loss_of(job, x, y)
        if step == 5 and started_as(1):  # its host gets through backward, and its device does not
            devices.delay_stream(30)
            signal.setitimer(signal.ITIMER_REAL, 1)
        loss.backward()
        training.update(job)

    assert_undisturbed(run_job(tmp_path, lambda: train(body), 3, device=device).succeed())


@pytest.mark.parametrize("device", [None, *ON_ACCELERATORS])
@pytest.mark.parametrize(("body", "step"), [(adversarial, 1), (adversarial, 9), (twice, 9)])
def test_a_loss_between_two_updates_undoes_the_first(body, step, device, tmp_path):
    """Rank 0 is lost in the step's first pass, and rank 1 in its second."""
    countdown = iter([False, True])

    @functools.wraps(body)
    def losing(job, x, y, now):
        def between():
            if now == step and (started_as(0) or (started_as(1) and next(countdown))):
                die()

        body(job, x, y, now, between)

    job = run_job(tmp_path, lambda: train(losing, at(-1, die)), 4, device=device)
    assert_undisturbed(job.succeed(), body)
    for entry in job.notes("result"):
        assert [seen for seen, _, _ in passes(job, entry["pid"])].count(step) == 3


def test_a_rank_that_lost_the_end_of_a_backward_takes_the_step_from_one_that_did_not(tmp_path):
    def body(job, x, y, step):
        job.optimizer.zero_grad()
        training.loss_of(job, x, y).backward()
        if step == 5 and started_as(0):
            dist.group.WORLD.interrupt(is_timeout=False)
        if step == 5 and started_as(1):
            die()
        training.update(job)

    job = run_job(tmp_path, lambda: train(body, at(-1, die)), 3)
    assert_undisturbed(job.succeed())
    for entry in job.notes("result"):
        assert [step for step, _, _ in passes(job, entry["pid"])] == list(range(training.STEPS))


@pytest.mark.parametrize("place", range(4))
def test_the_scripts_reductions_complete_among_the_survivors(place, tmp_path):
    def reduce_at(here, step):
        if (here, step) == (place, 6) and started_as(0):
            die()
        mine = 10 ** int(os.environ["RANK"])
        total, largest = torch.tensor([mine]), torch.tensor(float(mine))
        dist.all_reduce(total)
        dist.all_reduce(largest, dist.ReduceOp.MAX, async_op=True).wait()
        dist.barrier()
        note("sum", value=total.item(), is_after=(step, here) >= (6, place))
        assert largest == 100

    def body(job, x, y, step):
        reduce_at(0, step)
        job.optimizer.zero_grad()
        training.loss_of(job, x, y).backward()
        reduce_at(1, step)
        training.update(job)
        reduce_at(2, step)

    def script():
        job = training.make()
        with instep.Run(job.ddp, job.loader, *job.stateful) as run:
            for _ in run.epochs(training.EPOCHS):
                training.between_epochs(job)
                for x, y in run.batches():
                    body(job, x, y, run.step)
                reduce_at(3, run.step - 1)
                training.between_epochs(job)
        assert dist.get_process_group_ranks(dist.group.WORLD) == [0, 1]
        dist.all_gather_object(everybody := [None, None], int(os.environ["RANK"]))
        assert everybody == [1, 2]
        return training.result_of(job)

    job = run_job(tmp_path, script, 3)
    assert_undisturbed(job.succeed())
    assert {entry["value"] for entry in job.notes("sum") if entry["is_after"]} == {110}


def test_a_rank_that_lost_the_end_of_a_collective_gets_the_others_result(tmp_path):
    def script():
        group, tensor = dist.group.WORLD, torch.tensor([10.0 ** dist.get_rank()])
        if started_as(0):
            run = group._connection.for_cpu.allreduce

            def run_and_fail(*arguments):
                run(*arguments)
                raise instep.PeerLostError("as if it had happened in the last moment")

            group._connection.for_cpu = type("Failing", (), {"allreduce": run_and_fail})
        dist.all_reduce(tensor)
        if started_as(2):
            die()
        dist.barrier()
        return tensor.item()

    assert run_job(tmp_path, script, 3).succeed() == [111, 111]


def die_in(owner, name, call):
    calls, method = iter(range(call)), getattr(owner, name)
    setattr(owner, name, lambda *a, **k: die() if next(calls, None) is None else method(*a, **k))


@pytest.mark.parametrize(
    "moment",
    [(Connection, "__init__", 0), (Connection, "finish", 0), (Peers, "exchange", 1)],
    ids=str,
)
def test_another_rank_may_die_during_the_recovery(moment, tmp_path):
    def on_step(run, job):
        at(4, die, 2)(run, job)
        if run.step == 4 and started_as(0):
            dist.group.WORLD.current()
            assert dist.group.WORLD._alone
            die_in(*moment)

    job = run_job(tmp_path, lambda: train(on_step=on_step), 4)
    assert len(job.succeed()) == 2
    assert_undisturbed(job.results())


@pytest.mark.parametrize("moment", ["start", "wrapping"])
def test_a_rank_may_die_before_training_begins(moment, tmp_path):
    def script():
        if started_as(0):
            die()
        if started_as(2):
            nn.Linear.reset_parameters = lambda layer: nn.init.ones_(layer.weight)
        return train()

    before = lambda: moment == "start" and started_as(0) and die()  # noqa: E731
    assert_undisturbed(run_job(tmp_path, script, 3, before=before).succeed())


def test_a_slow_rank_is_waited_for(tmp_path):
    def on_step(run, job):
        at(3, die, 0)(run, job)
        at(3, lambda: time.sleep(4), 1)(run, job)

    job = run_job(tmp_path, lambda: train(on_step=on_step), 3)
    assert len(job.succeed()) == 2
    assert_undisturbed(job.results())


def test_a_stopped_rank_is_evicted_at_the_timeout(tmp_path):
    on_step = at(3, lambda: os.kill(os.getpid(), signal.SIGSTOP), 0)
    job = run_job(tmp_path, lambda: train(on_step=on_step), 3, timeout=4)
    assert len(job.succeed()) == 2
    assert_undisturbed(job.results())


def freeze_the_host():
    note("frozen")
    os.kill(os.getppid(), signal.SIGSTOP)
    os.kill(os.getpid(), signal.SIGSTOP)


def test_an_evicted_rank_that_wakes_up_changes_nothing(tmp_path):
    def on_step(run, job):
        at(3, freeze_the_host, 2)(run, job)
        if run.step == 12:
            wait_until(lambda: jobs[0].notes("ended"))

    script = lambda: train(on_step=on_step, checkpoint=tmp_path / "run", save_every=10)  # noqa: E731
    endpoint, hosts = ("127.0.0.1", free_port()), {"fewest_hosts": 2, "most_hosts": 2}
    jobs = [Job(tmp_path, script, timeout=4)]
    with jobs[0] as job:
        job.add_host(2, endpoint, **hosts)
        frozen = job.add_host(1, endpoint, **hosts)
        wait_until(lambda: any(entry["step"] == 12 for entry in job.notes("pass")))
        os.kill(job.notes("frozen")[0]["pid"], signal.SIGCONT)
        time.sleep(0.5)
        os.kill(frozen.pid, signal.SIGCONT)
        assert job.wait() == [0, 1]
    assert passes(job, job.notes("frozen")[0]["pid"])[-1][0] == 3
    assert [path.name for path in (tmp_path / "run").glob("step-*")] == ["step-21-epoch-3"]
    assert len(job.results()) == 2
    assert_undisturbed(job.results())


def test_an_evicted_host_that_wakes_up_after_the_job_does_not_train_alone(tmp_path):
    endpoint, hosts = ("127.0.0.1", free_port()), {"fewest_hosts": 2, "most_hosts": 2}
    with Job(tmp_path, lambda: train(on_step=at(3, freeze_the_host, 2)), timeout=4) as job:
        first = job.add_host(2, endpoint, **hosts)
        frozen = job.add_host(1, endpoint, **hosts)
        wait_until(lambda: not first.is_alive())
        os.kill(job.notes("frozen")[0]["pid"], signal.SIGCONT)
        os.kill(frozen.pid, signal.SIGCONT)
        assert job.wait() == [0, 1]
    assert passes(job, job.notes("frozen")[0]["pid"])[-1][0] == 3
    assert ["cannot reach a majority" in error for error in job.errors()] == [True]


def test_a_link_that_is_cut_while_ranks_connect_holds_up_neither_side(hosts, tmp_path):
    def cut_before_finishing():
        finish = Connection.finish

        def cut_and_finish(connection):
            if connection.group.size() == 3 and is_first("cut"):
                hosts.set_link("down")
            finish(connection)

        Connection.finish = cut_and_finish

    def on_step(run, job):
        at(1, cut_before_finishing, 3)(run, job)
        at(3, die, 2)(run, job)

    with Job(tmp_path, lambda: train(on_step=on_step), timeout=4) as job:
        for host in range(2):
            enter = functools.partial(hosts.enter, host)
            job.add_host(2, ("10.77.0.1", 29400), enter, fewest_hosts=2, most_hosts=2)
        assert job.wait() == [0, 1]
    assert_undisturbed(job.results())
    assert ["cannot reach a majority" in error for error in job.errors()] == [True]


@pytest.mark.parametrize("lost", [0, 1])
def test_either_host_may_be_lost_and_come_back(lost, tmp_path):
    def on_step(run, job):
        at(5, lambda: (note("dying"), os.kill(os.getppid(), signal.SIGKILL), die()), 2 * lost)(
            run, job
        )

    endpoint, hosts = ("127.0.0.1", free_port()), {"fewest_hosts": 2, "most_hosts": 2}
    with Job(tmp_path, lambda: train(on_step=until_there_are(4, 8, on_step))) as job:
        job.add_host(2, endpoint, **hosts)
        time.sleep(0.5)  # so that it keeps the endpoint's store
        job.add_host(2, endpoint, **hosts)
        wait_until(lambda: any(entry["size"] == 2 for entry in job.notes("pass")))
        job.add_host(2, endpoint, **hosts)
        assert job.wait() == [-9 * (lost == 0), -9 * (lost == 1), 0]
    assert (job.errors(), len(job.results())) == ([], 4)
    assert_undisturbed(job.results())


def gathering(job, x, y, step):
    dist.all_gather_object([None] * dist.get_world_size(), step)
    ordinary(job, x, y, step)


def in_two_updates(job, x, y, step):
    """With no warning: no earlier step has had a backward after its update."""
    ordinary(job, x, y, step)
    if step == 9:
        die() if started_as(1) else job.ddp(x).sum().backward()


@pytest.mark.parametrize(
    ("body", "fewest", "step", "reason"),
    [
        (ordinary, 3, 9, "only 2 ranks are left, and --min-ranks is 3"),
        (gathering, 1, 9, "(allgather|all_gather_single) cannot be completed without it"),
        (in_two_updates, 1, 8, "neither\nfinished nor repeated"),
    ],
)
def test_a_job_that_cannot_go_on_saves_and_says_why(body, fewest, step, reason, tmp_path):
    on_step = at(9 if body is not in_two_updates else -1, die, 1)
    saving = {"checkpoint": tmp_path / "run", "save_every": 4}
    job = run_job(tmp_path, lambda: train(body, on_step, **saving), 3, fewest_ranks=fewest)
    assert job.wait() == [1]
    assert re.search(reason, job.notes("ended")[0]["reason"])
    assert [bool(re.search(reason, error)) for error in job.errors()] == [True, True]
    assert [path.name for path in (tmp_path / "run").glob("step-*")] == [f"step-{step}-epoch-1"]
    assert_undisturbed(launch(lambda rank: train(**saving), 2))


def test_sigterm_to_the_launcher_saves_and_stops(tmp_path):
    def preempt():
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(0.5)

    saving = {"checkpoint": tmp_path / "run"}
    job = run_job(tmp_path, lambda: train(on_step=at(9, preempt, 1), **saving), 2, most_restarts=1)
    assert (job.wait(), len(job.notes("started"))) == ([143], 2)
    assert [path.name for path in (tmp_path / "run").glob("step-*")] == ["step-10-epoch-1"]
    assert_undisturbed(run_job(tmp_path, lambda: train(**saving), 3).succeed())


def test_replacements_have_a_limit_and_come_ever_more_slowly(tmp_path):
    def on_step(run, job):
        at(2, die, 1)(run, job)
        if run.step == 5:
            wait_until(lambda: len(jobs[0].notes("started")) == 4)
            time.sleep(0.3)

    jobs = [Job(tmp_path, lambda: die() if is_replacement() else train(on_step=on_step))]
    with jobs[0] as job:
        job.add_host(2, most_restarts=2)
        assert_undisturbed(job.succeed())
    first, second = (entry["time"] for entry in job.notes("started")[2:])
    assert second - first >= 1


def test_a_loop_without_a_run_stops_and_does_not_train_on_alone(tmp_path):
    def script():
        job = training.make()
        for step, (x, y) in enumerate(job.loader):
            if step == 2 and started_as(0):
                die()
            ordinary(job, x, y, step)

    job = run_job(tmp_path, script, 3)
    assert ["train in an instep.Run" in error for error in job.errors()] == [True, True]


def test_a_healthy_group_runs_every_collective(tmp_path):
    def script():
        rank, mine = dist.get_rank(), torch.full([2], dist.get_rank() + 1.0)
        dist.broadcast_object_list(objects := [rank], src=1)
        dist.reduce(total := mine.clone(), dst=1)
        dist.all_to_all_single(swapped := torch.empty(2), mine)
        dist.reduce_scatter(part := torch.empty(2), [mine, 2 * mine])
        dist.send(mine, 1) if rank == 0 else dist.recv(mine, 0)
        instep.verify_params_across_processes(None, [mine])
        summed = instep.functional.all_reduce(mine)
        return [rank, *objects, *(t[-1].item() for t in (total, swapped, part, summed))]

    results = sorted(run_job(tmp_path, script, 2).succeed())
    assert results == [[0, 1, 1, 2, 3, 2], [1, 1, 3, 2, 6, 2]]


def test_what_cannot_survive_a_loss_is_refused(tmp_path):
    def before():
        with pytest.raises(instep.Error, match="the backend cannot be 'gloo'"):
            dist.init_process_group("gloo")

    def script():
        with pytest.raises(instep.Error, match="OSS cannot be used under --elastic"):
            training.make(sharded=True)
        with pytest.raises(instep.Error, match="no other process groups"):
            dist.new_group()
        return dist.get_backend()

    assert run_job(tmp_path, script, 2, before=before).succeed() == ["instep", "instep"]


SCRIPT = """
import os, sys, time, torch, torch.distributed as dist
sys.path.insert(0, {folder!r})
import training

def on_step(run, job):
    if run.step == 4 and os.environ["RANK"] + os.environ["TORCHELASTIC_RESTART_COUNT"] == "00":
        raise MemoryError("for a test")
    while run.step == 8 and dist.get_world_size() == 1 and not dist.group.WORLD.link.waiting():
        time.sleep(0.1)
    time.sleep(0.3 * (run.step == 8))

dist.init_process_group("instep")
torch.save(training.train(on_step=on_step), f"{{sys.argv[1]}}/{{dist.get_rank()}}.pt")
dist.destroy_process_group()
"""


def test_the_command_replaces_a_rank_that_crashed(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT.format(folder=os.path.dirname(__file__)))
    done = python("-m", "instep", "run", "--elastic", "--nproc-per-node=2", script, tmp_path)
    assert done.returncode == 0, done.stderr
    assert_undisturbed([torch.load(tmp_path / f"{rank}.pt") for rank in range(2)])
    for line in ["Starting a replacement", "was lost. Going on with 1 rank.", "has joined"]:
        assert line in done.stderr
    assert "restart the job" not in done.stderr
    assert done.stderr.count("is active on") == 1
