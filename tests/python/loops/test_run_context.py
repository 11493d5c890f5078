"""Run, on ranks that do not change: it ends with one process's weights, however often it stops."""

import functools
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.data import DataLoader

import devices
import instep
import training
from instep._comm.peers import Peers
from instep._recovery.rescue import Rescuer
from ranks import die, launch, on_ranks, wait_until, warned
from training import accumulating, adversarial, assert_undisturbed, ordinary, scaled, train


def saved(folder):
    return sorted(path.name for path in folder.glob("step-*"))


def at(step, action, rank=0):
    return lambda run, job: run.step == step and dist.get_rank() == rank and action()


def sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


def stopped(**options):
    def run(rank):
        with pytest.raises(SystemExit) as stop:
            train(**options)
        assert stop.value.code == 143
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL

    return run


@pytest.mark.parametrize(
    ("size", "body"), [(1, ordinary), (3, ordinary), (3, accumulating), (3, scaled), (5, ordinary)]
)
def test_any_number_of_ranks_ends_with_the_weights_of_one_process(size, body):
    assert_undisturbed(launch(lambda rank: train(body), size), body)


def weighted(job, x, y, step):
    job.ddp.set_batch_weight(3 * len(x))
    ordinary(job, x, y, step)


def in_two_backwards(job, x, y, step):
    job.optimizer.zero_grad()
    loss = training.loss_of(job, x, y) / 2
    loss.backward(retain_graph=True)
    loss.backward()
    training.update(job)


@pytest.mark.parametrize("body", [weighted, in_two_backwards])
def test_a_rank_without_a_share_counts_for_nothing_whatever_the_loop_does(body):
    assert_undisturbed(launch(lambda rank: train(body), 3))


@pytest.mark.parametrize(("body", "device"), devices.in_turn([accumulating], [ordinary]))
def test_sigterm_to_one_rank_stops_all_and_they_resume_on_another_number(body, device, tmp_path):
    options = {"body": body, "checkpoint": tmp_path}
    launch(stopped(on_step=at(3, sigterm, rank=1), **options), 3, device)
    assert saved(tmp_path) == ["step-4-epoch-0"]
    launch(stopped(on_step=at(13, sigterm), **options), 2, device)
    assert saved(tmp_path) == ["step-14-epoch-2", "step-4-epoch-0"], "with the end of its epoch"
    assert_undisturbed(launch(lambda rank: train(**options), 3, device), body)
    assert "step-21-epoch-3" in saved(tmp_path)
    assert_undisturbed(launch(lambda rank: train(on_step=at(21, die), **options), 1, device), body)


def test_a_signal_to_the_loaders_workers_too_still_saves(tmp_path):
    def run(rank):
        os.setpgid(0, 0)

        def signal_all():
            if (helper := os.fork()) == 0:
                os.killpg(0, signal.SIGTERM)
                os._exit(0)
            os.waitpid(helper, 0)

        stopped(on_step=at(4, signal_all, rank), checkpoint=tmp_path, workers=2)(rank)

    launch(run, 2)
    assert saved(tmp_path) == ["step-5-epoch-0"]
    assert_undisturbed(launch(lambda rank: train(checkpoint=tmp_path, workers=2), 2))


def test_a_sharded_optimizer_saves_and_resumes_beside_a_plain_one(tmp_path):
    launch(stopped(on_step=at(3, sigterm), checkpoint=tmp_path, sharded="gradients"), 3)
    launch(stopped(on_step=at(8, sigterm), checkpoint=tmp_path), 2)
    results = launch(lambda rank: train(checkpoint=tmp_path, save_every=5, sharded=True), 4)
    assert_undisturbed(results)


@pytest.mark.parametrize(
    ("lost", "body", "device"), devices.in_turn((0, ordinary), (2, accumulating))
)
def test_the_survivors_save_before_they_raise(lost, body, device, tmp_path):
    def run(rank):
        with pytest.raises(instep.PeerLostError, match=f"lost rank {lost}"):
            train(body, at(10, die, lost), checkpoint=tmp_path)

    launch(run, 3, device, dying=[lost])
    assert saved(tmp_path) == ["step-10-epoch-1"]
    assert_undisturbed(launch(lambda rank: train(body, checkpoint=tmp_path), 2, device), body)


@pytest.mark.sim
def test_a_mean_that_an_aborted_neighbour_released_is_never_saved(tmp_path):
    """Rank 2's device never runs step 6. Rank 0 aborts, which lets rank 1's kernel end."""

    def body(job, x, y, step):
        job.optimizer.zero_grad()
        loss = training.loss_of(job, x, y)
        if (step, dist.get_rank()) == (5, 2):
            devices.delay_stream(30)
            signal.setitimer(signal.ITIMER_REAL, 1)
        if (step, dist.get_rank()) == (5, 1):  # it looks at its device only after rank 0 has saved
            Rescuer.loss = property(lambda _: "", lambda *_: None)  # nor does its watchdog save
            wait = Peers.await_device
            Peers.await_device = lambda *both: (
                wait_until(lambda: saved(tmp_path / "0")),
                wait(*both),
            )
        loss.backward()
        training.update(job)

    def run(rank):
        with pytest.raises(instep.PeerLostError, match="lost rank 2"):
            train(body, checkpoint=tmp_path / str(rank))

    launch(run, 3, "sim", dying=[2])
    assert saved(tmp_path / "0") == saved(tmp_path / "1") == ["step-5-epoch-0"]
    assert_undisturbed(launch(lambda rank: train(checkpoint=tmp_path / "1"), 2, "sim"))


def test_a_loss_between_two_updates_leaves_the_last_periodic_checkpoint(tmp_path):
    @functools.wraps(adversarial)
    def body(job, x, y, step):
        adversarial(job, x, y, step, lambda: (step, dist.get_rank()) == (9, 1) and die())

    def run(rank):
        with pytest.raises(instep.PeerLostError, match="lost rank 1"):
            train(body, checkpoint=tmp_path, save_every=8)
        assert "nothing more was saved, since the step's update had begun" in warned()

    launch(run, 3, dying=[1])
    assert saved(tmp_path) == ["step-8-epoch-1"]
    assert_undisturbed(launch(lambda rank: train(adversarial, checkpoint=tmp_path)), adversarial)


@pytest.mark.parametrize(("place", "step"), [(0, 9), (1, 8), (2, 8)])
def test_a_loss_in_the_scripts_own_collective_saves_only_a_whole_step(place, step, tmp_path):
    def body(job, x, y, step):
        def reduce_at(here):
            if here == place:
                if step == 9 and dist.get_rank() == 1:
                    die()
                dist.all_reduce(torch.ones(1))

        job.optimizer.zero_grad()
        training.loss_of(job, x, y).backward()
        reduce_at(0)
        nn.utils.clip_grad_norm_(job.module.parameters(), 0.5)
        job.optimizer.step()
        reduce_at(1)
        job.scheduler.step()
        job.average.update(job.module)
        reduce_at(2)

    def run(rank):
        with pytest.raises(RuntimeError):
            train(body, checkpoint=tmp_path, save_every=4)

    launch(run, 2, dying=[1])
    assert saved(tmp_path)[-1] == f"step-{step}-epoch-1"
    assert_undisturbed(launch(lambda rank: train(checkpoint=tmp_path), 2))


def test_an_error_of_the_scripts_own_saves_the_last_whole_step(tmp_path):
    def run(rank):
        with pytest.raises(ZeroDivisionError):
            train(on_step=at(5, lambda: 1 / 0), checkpoint=tmp_path, save_every=2)

    launch(run, 1)
    assert saved(tmp_path) == ["step-2-epoch-0", "step-4-epoch-0", "step-5-epoch-0"]
    assert_undisturbed(launch(lambda rank: train(checkpoint=tmp_path), 2))


@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_a_failed_save_leaves_the_last_checkpoint_whole(fault, tmp_path):
    def spoil():
        wait_until(lambda: saved(tmp_path) == ["step-5-epoch-0"])
        if fault == "kill":
            Path.rename = lambda *_: die()
        else:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    def run(rank):
        with pytest.raises(instep.Error, match=r"step 10 could not be saved.*File too large"):
            train(on_step=at(8, spoil, rank), checkpoint=tmp_path, save_every=5)

    launch(run, *((1,) if fault == "kill" else (2,)), dying=[0] * (fault == "kill"))
    assert [name for name in saved(tmp_path) if "part" not in name] == ["step-5-epoch-0"]
    assert_undisturbed(launch(lambda rank: train(checkpoint=tmp_path), 2))
    assert sorted(os.listdir(tmp_path)) == ["step-21-epoch-3", "step-5-epoch-0"]


def test_ranks_that_see_different_folders_resume_from_the_newest(tmp_path):
    launch(stopped(on_step=at(8, sigterm), checkpoint=tmp_path / "1"), 1)
    assert_undisturbed(
        launch(lambda rank: train(on_step=at(0, die), checkpoint=tmp_path / str(rank)), 3)
    )


@on_ranks(2)
def test_a_checkpoint_that_does_not_fit_is_refused_by_name_and_kept(rank, tmp_path):
    def refused(message, **options):
        with pytest.raises(instep.Error, match=message):
            train(**{"checkpoint": tmp_path, **options})

    train(epochs=1, checkpoint=tmp_path)
    path = tmp_path / "step-7-epoch-1"
    refused(rf"{path} does not fit.*0.weight is \[8, 4\] there, and \[9, 4\]", width=9)
    refused("has samples=51, but its state was saved with samples=50", samples=51)
    refused(r"state of \[Adam, ExponentialLR, Average\], and Run was given .*Scaler", body=scaled)
    refused("on rank 1, checkpoints cannot be saved in", checkpoint=[tmp_path, __file__][rank])
    refused(f"{path} is one checkpoint, and Run needs the folder", checkpoint=path)
    assert saved(tmp_path) == ["step-7-epoch-1"]


@on_ranks(1)
def test_torch_reads_the_model_from_a_checkpoint(tmp_path):
    trained, state = train(checkpoint=tmp_path), training.make().module.state_dict()
    dcp.load({"model": state}, checkpoint_id=tmp_path / "step-21-epoch-3")
    torch.testing.assert_close(state, {name: trained[name] for name in state}, atol=0, rtol=0)


@pytest.mark.parametrize("stored", ["run", "run-format-2"])
def test_a_stored_checkpoint_resumes(stored, tmp_path):
    """It was saved after step 10, with gradients that were still accumulating."""
    shutil.copytree(Path(__file__).parent.with_name("stored") / stored, tmp_path / "run")
    results = launch(lambda rank: train(accumulating, at(0, die), checkpoint=tmp_path / "run"), 2)
    assert_undisturbed(results, accumulating)


@on_ranks(2)
def test_a_loop_that_breaks_counts_the_steps_that_it_made(tmp_path):
    job = training.make()
    seen = []
    for limit, breaks_first in [(3, True), (9, False), (12, True)]:
        with instep.Run(job.ddp, job.loader, *job.stateful, checkpoint=tmp_path) as run:
            while run.step < limit:
                for x, y in run.batches():
                    if breaks_first and run.step == limit:
                        break
                    ordinary(job, x, y, run.step)
                    seen.append(run.step)
                    if not breaks_first and run.step + 1 == limit:
                        break
        assert run.step == limit
    assert seen == list(range(12))
    assert job.loader.batch_sampler.state_dict()["seen"] == 5 * training.BATCH


@on_ranks(2)
def test_bad_arguments_are_refused(rank):
    job = training.make()
    make = functools.partial(instep.Run, job.ddp, job.loader)
    for call, message in [
        (lambda: instep.Run(job.module, job.loader), "not a torch.nn.modules.container.Sequential"),
        (lambda: instep.Run(job.ddp, DataLoader(job.data)), "batch_sampler=instep.GlobalBatch"),
        (lambda: make("folder"), "a str is no dict, and has no state_dict"),
        (lambda: make(save_every=3), "Pass checkpoint too"),
        (lambda: make(checkpoint="folder", save_every=0), "save_every must be at least 1"),
        (lambda: make(keep=0), "keep must be at least 1"),
        (lambda: make(checkpoint=""), "must be the path of a folder"),
        (lambda: next(make().batches()), "in a with statement"),
    ]:
        with pytest.raises((TypeError, ValueError, instep.Error), match=message):
            call()
    with pytest.raises(instep.MismatchError, match=r"rank 1: samples=50, batch_size=9"):
        train(batch=8 + rank)
