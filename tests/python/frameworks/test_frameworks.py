"""Real frameworks under ``instep.patch()``, and the fine-tuning example."""

import json
import os
import pathlib
import random
import shutil
import sys

import pytest
import torch

import instep
from in_frameworks import needs_frameworks, with_frameworks
from instep._checkpoints.folder import Folder
from instep._ddp import registry
from instep._state.packing import unpack
from oracle import assert_same_everywhere
from ranks import die, in_soak, launch, wait_until
from scripts import output_of, output_of_example

EXAMPLES = pathlib.Path(__file__).parents[3] / "examples"
pytestmark = needs_frameworks


def import_frameworks():
    global finetune, frameworks
    sys.path.append(str(EXAMPLES))
    import finetune

    import frameworks


def as_launched(body, size=2, **options):
    def before(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))

    return launch(body, size, before=before, **frameworks.LAUNCHED, **options)


def final_weights(job, options, folder, patched):
    def body(rank):
        steps = []
        if patched:
            instep.patch()
            add = registry.add_wrapper
            pytest.MonkeyPatch().setattr(
                registry,
                "add_wrapper",
                lambda ddp, *rest: (add(ddp, *rest), ddp.logger.add_callback(steps.append)),
            )
        module = getattr(frameworks, job)(str(folder), **options)
        assert any(event.kind == "step" for event in steps) == patched
        assert_same_everywhere(dict(module.named_parameters()))
        if options.get("resume"):
            torch.testing.assert_close(
                *(dict(module[run].named_parameters()) for run in ("resumed", "whole"))
            )
        return module.state_dict()

    return as_launched(body)[0]


TWICE = {"gradient_accumulation_steps": 2}
CASES = {
    "trainer": ("trainer", {}),
    "trainer, accumulating, resumed": ("trainer", {**TWICE, "resume": True}),
    "trainer, checkpointed": ("trainer", {**TWICE, "reentrant": False}),
    "trainer, reentrant": ("trainer", {**TWICE, "reentrant": True}),
    "trainer, bfloat16, best model": ("trainer", {"bf16": True, "load_best_model_at_end": True}),
    "trainer, lora, resumed": (
        "trainer",
        {**TWICE, "lora": True, "reentrant": False, "resume": True},
    ),
    "accelerate, accumulating, resumed": ("accelerate", {**TWICE, "resume": True}),
    "accelerate, reentrant": ("accelerate", {**TWICE, "reentrant": True}),
    "accelerate, lora, resumed": ("accelerate", {"lora": True, "reentrant": False, "resume": True}),
    "accelerate, uneven": ("accelerate_on_uneven_inputs", {}),
    "lightning, accumulating, resumed": (
        "lightning_trainer",
        {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5, "resume": True},
    ),
    "lightning, bucket views": ("lightning_trainer", {"ddp": {"gradient_as_bucket_view": True}}),
    "lightning, manual": ("lightning_trainer", {"kind": "Manual", "resume": True}),
    "lightning, manual, two optimizers": (
        "lightning_trainer",
        {"kind": "Adversarial", "ddp": {"find_unused_parameters": True}},
    ),
    "fabric, accumulating, resumed": ("fabric", {"accumulate": 2, "resume": True}),
    "fabric, two models": ("fabric_with_two_models", {}),
}
# Each option of these is also in one of the other cases.
REPEATS = {
    "trainer",
    "trainer, accumulating, resumed",
    "trainer, checkpointed",
    "accelerate, reentrant",
    "accelerate, lora, resumed",
}


@pytest.mark.parametrize("case", [in_soak(case) if case in REPEATS else case for case in CASES])
@with_frameworks
def test_a_framework_ends_with_the_same_weights_as_under_torch(case, tmp_path):
    ours = final_weights(*CASES[case], tmp_path / "instep", patched=True)
    torchs = final_weights(*CASES[case], tmp_path / "torch", patched=False)
    torch.testing.assert_close(ours, torchs, atol=0, rtol=0)


@with_frameworks
def test_lora_trains_under_reentrant_checkpoints_which_torchs_wrapper_refuses(tmp_path):
    ours, torchs = (
        final_weights("trainer", {"lora": True, "reentrant": flag}, tmp_path / f"{flag}", flag)
        for flag in (True, False)
    )
    torch.testing.assert_close(ours, torchs)


# The example.

FLAGS = [[], ["--sharded"], ["--torch-ddp"], ["--sharded", "--torch-ddp"]]


def example(folder, dropout=0.1):
    """Returns a function that runs it on a tiny model, and gives the losses and the weights."""
    chance = random.Random(0)
    paragraphs = [range(chance.randrange(8), chance.randrange(10, 32)) for _ in range(9)]
    (folder / "text").write_text("\n\n".join(" ".join(map(str, words)) for words in paragraphs))
    launch(lambda rank: frameworks.save_tiny_pretrained(folder / "tiny", dropout), 1)

    def run(output, *flags, size=2, before=None, **options):
        arguments = [folder / "text", "--model", folder / "tiny", "--output", folder / output]
        arguments += ["--steps=16", "--save-every=5", "--length=12", "--lr=0.01", *flags]

        def body(rank):
            if before:
                before(rank)
            finetune.finetune(finetune.parse(list(map(str, arguments))))

        launch(body, size, **options)
        return saved_in(folder / output)

    return run


def saved_in(output):
    _, packed = Folder(output / "run", None, 1).newest_sound(pytest.fail)
    return torch.tensor(unpack("stateful.1", packed)["losses"]), unpack("model", packed)


@with_frameworks
def test_the_example_has_the_losses_of_one_process_under_any_flags(tmp_path):
    run = example(tmp_path, dropout=0)
    alone, _ = run("alone", "--torch-ddp", "--batch-size=4", size=1)
    assert alone[-1] < alone[0] - 0.5
    for flags in FLAGS[::3]:  # and the other two below
        losses, _ = run("".join(["two", *flags]), *flags)
        torch.testing.assert_close(losses, alone, atol=1e-4, rtol=0)
    # A checkpoint suits other flags, and another number of ranks.
    run("mixed", "--sharded", "--steps=6")
    run("mixed", "--torch-ddp", "--steps=11")
    losses, _ = run("mixed", "--sharded", size=4)
    torch.testing.assert_close(losses, alone, atol=1e-4, rtol=0)


@pytest.mark.soak
@with_frameworks
def test_the_example_has_the_same_bits_on_any_number_of_ranks(tmp_path):
    run, flags = example(tmp_path), ("--deterministic", "--global-batch-size=6", "--steps=6")
    run("resized", *flags, "--steps=3", size=3)
    alone, resized = (run(name, *flags, size=size)[1] for name, size in [("1", 1), ("resized", 2)])
    torch.testing.assert_close(resized, alone, atol=0, rtol=0)


@pytest.mark.sim
@with_frameworks
def test_the_example_has_the_same_losses_on_an_accelerator(tmp_path):
    expected, _ = example(tmp_path, dropout=0)("cpu", "--steps=4")
    for flags in FLAGS[:2]:
        output = tmp_path / "".join(["sim", *flags])
        arguments = [tmp_path / "text", "--model", tmp_path / "tiny", "--output", output, *flags]
        arguments += ["--steps=4", "--length=12", "--lr=0.01"]
        assert " on sim" in output_of_example("finetune.py", *arguments, is_simulated=True)
        torch.testing.assert_close(saved_in(output)[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("flags", [in_soak(FLAGS[0]), FLAGS[1]], ids=" ".join)
@with_frameworks
def test_the_example_resumes_after_a_kill_as_if_nothing_had_happened(flags, tmp_path):
    def die_in_step_8(rank):
        steps, train_step = iter(range(7)), finetune.train_step

        def step_or_die(*arguments):
            if next(steps, None) is None:
                wait_until(lambda: any((tmp_path / "killed" / "run").glob("step-5-epoch-?")))
                die()
            return train_step(*arguments)

        finetune.train_step = step_or_die

    def allow_11_steps(rank):
        steps, train_step = iter(range(11)), finetune.train_step
        finetune.train_step = lambda *a: (next(steps), train_step(*a))[1]

    run = example(tmp_path)
    whole = run("whole", *flags)
    assert len(run("killed", *flags, before=die_in_step_8, dying=[0, 1])[0]) == 5
    torch.testing.assert_close(run("killed", *flags, before=allow_11_steps), whole)
    lines = (tmp_path / "killed" / "losses.csv").read_text().splitlines()
    assert float(lines[16].removeprefix("16,")) == pytest.approx(whole[0][-1].item(), abs=1e-6)
    # What it saved is a model that it can start from.
    assert run("again", "--model", tmp_path / "killed" / "model", "--steps=1")[0] < whole[0][0]


@with_frameworks
def test_the_changelogs_step_brings_in_the_single_file_that_instep_0_1_saved(tmp_path):
    run = example(tmp_path, dropout=0)
    (tmp_path / "old").mkdir()
    stored = pathlib.Path(__file__).parent.with_name("stored")
    shutil.copy(stored / "finetune-0.1.pt", tmp_path / "old" / "checkpoint.pt")
    # The file has 2 of the 4 steps whose losses that version of the script printed here.
    expected = torch.tensor(json.loads((stored / "finetune-0.1.json").read_text()))
    root = pathlib.Path(__file__).parents[3]
    code = (root / "CHANGELOG.md").read_text().split("```python\n")[-1].partition("```")[0]
    (script := tmp_path / "convert.py").write_text(code)
    shutil.copy(root / "examples" / "finetune.py", tmp_path)
    arguments = "--model", tmp_path / "tiny", "--output", tmp_path / "old", "--length=12"
    output_of(script, tmp_path / "text", *arguments, "--lr=0.01")
    run("old", "--steps=3")
    torch.testing.assert_close(run("old", "--steps=4", size=1)[0], expected, atol=1e-4, rtol=0)


@with_frameworks
def test_the_example_refuses_what_it_cannot_train_on(tmp_path):
    def body(rank):
        for content, flags, message in [
            (b" \n", [], "no paragraph"),
            (b"1\n\n2", [], "no paragraph"),
            (b"\xff1 2", [], "not UTF-8"),
            (b"1 2 3", ["--length=17"], "at most 16 tokens"),
        ]:
            (tmp_path / "text").write_bytes(content)
            arguments = [str(tmp_path / "text"), "--model", str(tmp_path / "tiny"), *flags]
            with pytest.raises(SystemExit, match=message):
                finetune.finetune(finetune.parse(arguments))

    example(tmp_path)
    launch(body, 1)
