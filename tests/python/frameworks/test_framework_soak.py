"""Trainer and Lightning jobs that are killed or pre-empted at any moment end with the same bits."""

import collections
import itertools
import random
import signal

from in_frameworks import call_with_frameworks, needs_frameworks

pytestmark = needs_frameworks

WORKERS = {"num_workers": 2}
TRAINER = [
    {},
    {"save_strategy": "steps", "save_steps": 3, "load_best_model_at_end": True},
    {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1},
    {"save_strategy": "epoch", "eval_strategy": "epoch", "dataloader_num_workers": 2},
]
LIGHTNING = [
    {"val_check_interval": 4},
    {"saving": {"monitor": "held_out", "save_last": True}, "loader": WORKERS},
    {"saving": {"every_n_train_steps": 2}},
    {"saving": {}, "val_check_interval": 3, "loader": WORKERS | {"persistent_workers": True}},
]
SCRIPTS = {
    "trainer": ("trainer", {}, TRAINER),
    "lora": ("trainer", {"lora": True}, TRAINER),
    "sft": ("sft", {}, TRAINER),
    "automatic": ("fit", {}, LIGHTNING),
    "manual": ("fit", {"kind": "Manual"}, LIGHTNING),
}
KINDS = {
    "a killed rank": (signal.SIGKILL, (0, 1)),
    "SIGTERM": (signal.SIGTERM, (None, None, 0, 1)),
    "a killed host": (signal.SIGKILL, (None,)),
}


def pytest_generate_tests(metafunc):
    is_full = metafunc.config.getoption("--full-soak")
    names = SCRIPTS if is_full else ["automatic"]
    metafunc.parametrize("name", names)
    metafunc.parametrize("seed", range(32) if is_full else [2])


def import_frameworks():
    global faults, load_all
    import framework_faults as faults
    from unchanged_scripts import load_all


def places_in(script, folder, options):
    """Those that an undisturbed job passes, and how long each lasts."""
    job, _ = faults.run(script, folder, **options)
    faults.assert_same(job.results()[0], faults.undisturbed(script, **options))
    notes = [n for what in ("step", "update", "evaluation", "save") for n in job.notes(what)]
    notes = sorted((note for note in notes if note["rank"] == 0), key=lambda note: note["time"])
    pairs = itertools.pairwise(notes)
    return {(note["what"], note["step"]): then["time"] - note["time"] for note, then in pairs}


def plan(rng, places):
    """Four faults, two steps or more apart, so that each strikes a job that is training."""
    for first in (1, 3, 6, 9):
        near = [place for place in places if first <= place[1] <= first + 1]
        kind = rng.choices(list(KINDS), [5, 4, 1])[0]
        number, ranks = KINDS[kind]
        place, step = rng.choice(sorted(near))
        rank = rng.choice(ranks)
        if place == "save" and rank:  # which only rank 0 passes in Lightning
            place = "update"
        yield faults.Fault(number, rank, place, step, rng.random() * places[place, step]), kind


def survive(name, seed, folder):
    """Counts the faults, by their kind and by whether a step had to be made twice."""
    script, options, settings = SCRIPTS[name]
    options = options | settings[seed % len(settings)]
    rng = random.Random(f"{name} {seed}")
    left = {str(f): (f, kind) for f, kind in plan(rng, places_in(script, folder / "w", options))}
    attempts, status = [], None
    while status != 0:
        flags = "--resume", "--max-restarts", 9
        job, status = faults.run(
            script, folder / "run", [f for f, _ in left.values()], flags, **options
        )
        struck = [(n["attempt"], left.pop(n["fault"])[1]) for n in job.notes("fault")]
        assert status == 0 or (struck and status in (143, -signal.SIGKILL))
        load_all(folder / "run")
        for attempt in range(len(job.attempts())):
            steps = {note["step"] for note in job.notes("update") if note["attempt"] == attempt}
            attempts.append((steps, [kind for number, kind in struck if number == attempt]))
    faults.assert_same(job.results()[0], faults.undisturbed(script, **options))
    counts = collections.Counter()
    for number, (steps, kinds) in enumerate(attempts):
        is_lost = any(steps & later for later, _ in attempts[number + 1 :])
        assert not (is_lost and kinds == ["SIGTERM"])
        for kind in kinds:
            counts.update([f"faults in {name}", f"{kind}, {'some' if is_lost else 'no'} step lost"])
    return counts


def test_no_fault_changes_a_bit_or_tears_a_checkpoint(name, seed, tmp_path, record_property):
    counts = call_with_frameworks(survive, name=name, seed=seed, folder=tmp_path)
    assert counts
    for what, count in counts.items():
        record_property(what, count)
