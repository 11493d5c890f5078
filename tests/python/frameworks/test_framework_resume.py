"""Unchanged Trainer and Lightning scripts under the launcher, against torch's wrapper."""

import functools
from pathlib import Path

import pytest
import torch

from in_frameworks import needs_frameworks, with_frameworks
from ranks import in_soak

pytestmark = needs_frameworks
RESTARTS = ("--max-restarts", 9)
WORKERS = {"num_workers": 2, "persistent_workers": True}
EVERY_3 = {"save_strategy": "steps", "save_steps": 3}


def import_frameworks():
    global assert_same, kill, load_all, preempt, run, under_torch, undisturbed, updates
    from framework_faults import assert_same, kill, preempt, run, under_torch, undisturbed, updates
    from unchanged_scripts import load_all


def steps_up_to(last):
    return list(range(1, last + 1))


# Step 5 ends the first epoch.
LOSSES = {
    "trainer": ("trainer", {"masks": True}),
    "lora with workers": (
        "trainer",
        {"lora": True, "masks": True, "dataloader_num_workers": 2, "eval_strategy": "epoch"},
    ),
    "sft": ("sft", {}),
    "lightning": ("fit", {"kind": "Hooked", "val_check_interval": 4}),
    "lightning with persistent workers": (
        "fit",
        {"kind": "Hooked", "loader": WORKERS, "saving": {}},
    ),
}


@pytest.mark.parametrize("case", [in_soak(c) if c == "sft" else c for c in LOSSES])
@with_frameworks
def test_a_lost_rank_costs_no_step_and_no_bit(case, tmp_path):
    script, options = LOSSES[case]
    evaluated = {"trainer": 6, "sft": 6, "lightning": 7}.get(case, 5)
    faults = [kill(1, "step", 3), kill(0, "update", 4), kill(0, "evaluation", evaluated)]
    faults += [kill(1, "step", 9)]
    job, status = run(script, tmp_path / "run", faults, RESTARTS, **options)
    assert (status, len(job.notes("fault"))) == (0, 4)
    assert_same(job.results()[0], undisturbed(script, **options))
    assert updates(job) == steps_up_to(10)
    # What was saved for the restarts has gone.
    assert load_all(tmp_path / "run") == ["epoch=1-step=10.ckpt"] * ("saving" in options)
    assert not list(tmp_path.glob("run/**/_instep/*-*=*")) + list(tmp_path.glob("run/**/*.part"))


@with_frameworks
def test_manual_optimization_goes_back_to_its_last_update(tmp_path):
    faults = [kill(0, "step", 3), kill(1, "evaluation", 5), kill(1, "step", 8)]
    job, status = run("fit", tmp_path / "run", faults, RESTARTS, kind="Manual")
    assert (status, updates(job)) == (0, steps_up_to(10))
    assert_same(job.results()[0], undisturbed("fit", kind="Manual"))


@pytest.mark.sim
@with_frameworks
def test_a_lost_rank_costs_no_step_on_an_accelerator(tmp_path):
    expected, _ = run("fit", tmp_path / "whole", device="sim")
    faults = [kill(1, "step", 3), kill(0, "step", 8)]
    job, status = run("fit", tmp_path / "run", faults, RESTARTS, device="sim")
    assert (status, updates(job)) == (0, steps_up_to(10))
    assert_same(job.results()[0], expected.results()[0])


@pytest.mark.parametrize("script", ["trainer", in_soak("fit")])
@with_frameworks
def test_a_preempted_job_goes_on_with_the_same_command(script, tmp_path):
    folder, launches = tmp_path / "run", []
    for faults, expected in ([preempt("step", 3)], 143), ([preempt("update", 5)], 143), ([], 0):
        job, status = run(script, folder, faults, ["--resume"])
        assert status == expected
        assert ("on SIGTERM, and saved" in job.output()) == bool(faults)
        assert len(load_all(folder)) == len(faults)
        launches.append(job)
    assert updates(*launches) == steps_up_to(10)
    assert_same(job.results()[0], undisturbed(script))
    again, status = run(script, folder, [], ["--resume"])
    assert (status, updates(again)) == (0, [])
    assert_same(again.results()[0], undisturbed(script))


@pytest.mark.parametrize("script", [in_soak("trainer"), "fit"])
@with_frameworks
def test_sigterm_to_one_rank_after_the_last_step_costs_no_step(script, tmp_path):
    late = preempt("end", 10)._replace(rank=1)
    job, status = run(script, tmp_path / "run", [late], RESTARTS)
    assert (status, job.attempts(), updates(job)) == (0, [2, 2], steps_up_to(10))
    assert_same(job.results()[0], undisturbed(script))


@pytest.mark.parametrize("script", ["trainer", "fit"])
@with_frameworks
def test_the_framework_alone_loads_what_a_survivor_saved(script, tmp_path):
    _, status = run(script, tmp_path / "run", [kill(0, "step", 4)], data="plain")
    (name,) = load_all(tmp_path / "run")
    assert (status, name) in ((1, "checkpoint-3"), (1, "interrupted-epoch=0-step=3.ckpt"))
    (named,) = (tmp_path / "run").rglob(name)
    outcome = under_torch(script, tmp_path / "plain", named=str(named), data="plain")
    assert outcome["step"] == 10
    if script == "trainer":  # Lightning alone repeats the epoch's first samples
        expected = undisturbed(script, data="plain")["weights"]
        torch.testing.assert_close(outcome["weights"], expected, rtol=0, atol=0)


@with_frameworks
def test_a_new_launch_starts_afresh_and_never_restarts_from_the_earlier_one(tmp_path):
    run("trainer", tmp_path / "other", [preempt("step", 7)], learning_rate=0.5)
    job, status = run("trainer", tmp_path / "other", [kill(1, "step", 1)], RESTARTS)
    assert (status, updates(job)) == (0, steps_up_to(10))
    assert_same(job.results()[0], undisturbed("trainer"))
    assert job.output().count("an interrupted run lies in") == 1
    assert load_all(tmp_path / "other") == ["checkpoint-7"]


BEST = {"load_best_model_at_end": True, "save_total_limit": 1, "patience": 2, **EVERY_3}
PERIODIC = {
    "trainer, stopping early at its best": ("trainer", BEST, 6, 3),
    "trainer, at each epoch's end": ("trainer", {"save_strategy": "epoch"}, 10, 5),
    "lightning, after a step": (
        "fit",
        {"kind": "Hooked", "saving": {"every_n_train_steps": 3}},
        6,
        3,
    ),
    "lightning, at each epoch's end": ("fit", {"saving": {"monitor": "held_out"}}, 10, 5),
    "lightning, after validation": (
        "fit",
        {"saving": {"save_last": True}, "val_check_interval": 4, "patience": 2},
        4,
        2,
    ),
    "lightning, while it accumulates": ("fit", {"saving": {}, "val_check_interval": 3}, 3, 1),
}


@pytest.mark.parametrize("case", [in_soak(c) if "trainer, at" in c else c for c in PERIODIC])
@with_frameworks
def test_a_host_killed_in_a_save_goes_on_exactly_from_the_checkpoint_before(case, tmp_path):
    script, options, torn, whole = PERIODIC[case]
    first, _ = run(script, tmp_path / "run", [kill(None, "save", torn)], **options)
    assert first.notes("fault")
    assert load_all(tmp_path / "run")
    job, status = run(script, tmp_path / "run", [], ["--resume"], **options)
    expected = undisturbed(script, **options)
    assert (status, updates(job)) == (0, steps_up_to(expected["step"])[whole:])
    assert_same(job.results()[0], expected)
    assert not list(tmp_path.glob("run/**/*.part"))


@with_frameworks
def test_a_job_begins_at_the_checkpoint_that_the_script_names(tmp_path):
    first, _ = run("trainer", tmp_path / "first", **EVERY_3)
    assert_same(first.results()[0], undisturbed("trainer", **EVERY_3))
    named = str(tmp_path / "first" / "checkpoint-3")
    job, status = run("trainer", tmp_path / "run", [kill(0, "step", 8)], RESTARTS, named=named)
    assert (status, updates(job)) == (0, steps_up_to(10)[3:])
    assert_same(job.results()[0], undisturbed("trainer"))


@pytest.mark.parametrize("name", ["trainer", "fit.ckpt"])
@with_frameworks
def test_checkpoints_stored_in_format_1_go_on_where_they_were(name, tmp_path):
    """A survivor wrote them after step 3. The weights' last bits depend on the processor."""
    stored = Path(__file__).parent.with_name("stored") / "frameworks-1" / name
    job, status = run(stored.stem, tmp_path / "run", named=str(stored))
    assert (status, updates(job)) == (0, steps_up_to(10)[3:])
    outcome, expected = job.results()[0], undisturbed(stored.stem)
    assert outcome["random"] == expected["random"]
    last = list(expected["weights"])[-1]
    torch.testing.assert_close(
        outcome["weights"][last], expected["weights"][last], rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("script", [in_soak("trainer"), "fit"])
@with_frameworks
def test_each_of_two_calls_resumes_from_its_own(script, tmp_path):
    job, status = run(script, tmp_path / "run", [kill(1, "step", 14)], RESTARTS, calls=2)
    assert (status, updates(job)) == (0, steps_up_to(20))
    assert_same(job.results()[0], undisturbed(script, calls=2))
    returned = [note["step"] for note in job.notes("returned") if note["rank"] == 0]
    assert returned[0] == returned[1] != returned[2]


@with_frameworks
def test_a_restart_finds_a_folder_that_the_script_would_name_otherwise(tmp_path):
    job, status = run("trainer_in_a_new_folder", tmp_path / "run", [kill(0, "step", 4)], RESTARTS)
    assert (status, updates(job)) == (0, steps_up_to(10))
    assert_same(job.results()[0], undisturbed("trainer"))


@pytest.mark.parametrize("script", ["trainer", "fit"])
@with_frameworks
def test_other_numbers_of_ranks_keep_the_global_batch_or_are_refused(script, tmp_path):
    launch = functools.partial(run, script, tmp_path / "run", flags=["--resume"], data="plain")
    first, _ = launch(faults=[preempt("step", 2)])
    refused, status = launch(ranks=3)
    assert (status, updates(refused)) == (1, [])
    assert "3 ranks cannot share those evenly. Start it on 1, 2 or 4 ranks." in refused.output()
    second, _ = launch(faults=[preempt("step", 7)], ranks=4)
    assert second.output().count("now has 4. Each accumulates 1 batch in a step") == 1
    last, status = launch(ranks=1)
    assert (status, updates(first, second, last)) == (0, steps_up_to(10))
    expected = undisturbed(script, data="plain")["weights"]
    torch.testing.assert_close(last.results()[0]["weights"], expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("script", ["trainer", in_soak("fit")])
@with_frameworks
def test_a_stream_keeps_its_weights_and_one_line_says_what_it_lacks(script, tmp_path):
    options = {"data": "stream", "max_steps": 4}
    job, status = run(script, tmp_path / "run", [kill(1, "step", 3)], RESTARTS, **options)
    assert (status, updates(job)) == (0, steps_up_to(4))
    assert job.output().count("the position in an IterableDataset is not protected") == 2
    if script == "trainer":  # which reads the stream up to there
        assert_same(job.results()[0], undisturbed(script, **options))


@with_frameworks
def test_what_is_unknown_trains_as_before_and_one_line_says_so(tmp_path):
    job, status = run("trainer", tmp_path / "run", [], RESTARTS, auto_find_batch_size=True)
    assert (status, list((tmp_path / "run").iterdir())) == (0, [])
    assert job.output().count("is neither saved on a failure nor resumed, since it uses auto") == 1
    assert_same(job.results()[0], undisturbed("trainer"))
