"""A run's folder: what is kept, what is trusted, and what `instep checkpoints` says of it."""

import collections
import contextlib
import io
import json
import os
import pickle
import random
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import instep
import training
from instep import _unpickle
from instep.__main__ import main
from instep._checkpoints import claims, files, staging
from instep._checkpoints.folder import Folder
from instep._recovery import saving
from instep._state.packing import digest, pack, unpack
from ranks import flag, launch, on_ranks, warned
from training import assert_undisturbed, ordinary, train

STORED = Path(__file__).parent.with_name("stored")


def saved(folder):
    names = (path.name for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(names, key=lambda name: (len(name), name))


def flip_a_bit(checkpoint):
    path = checkpoint / "__0_0.distcp"
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def loop(folder, each, epochs=3, **options):
    job = training.make()
    with instep.Run(job.ddp, job.loader, *job.stateful, checkpoint=folder, **options) as run:
        for _ in run.epochs(epochs):
            for x, y in run.batches():
                ordinary(job, x, y, run.step)
                each(run, job)
    return job


@on_ranks(2)
def test_the_newest_are_kept_with_the_last_finite_one_and_the_named(rank, tmp_path):
    def each(run, job):
        if run.step in (1, 3):
            run.save("best")
        if run.step == 5:
            job.module[0].weight.data.fill_(float("nan"))

    loop(tmp_path, each, epochs=2, save_every=2, keep=2)
    assert saved(tmp_path) == ["best", "step-4-epoch-0", "step-12-epoch-1", "step-14-epoch-2"]
    assert files.about(files.read_sound(tmp_path / "best")[0])["position"][0] == 4

    steps = []
    loop(tmp_path, lambda run, _: steps.append(run.step), epochs=1)
    assert steps == [4, 5, 6]
    assert (tmp_path / "step-14-epoch-2.not-finite").exists()
    assert ("step-14-epoch-2 has NaN or infinity in model.0.weight" in warned()) == (rank == 0)


@on_ranks(1)
def test_a_mask_of_infinities_is_no_fault(tmp_path):
    for expected in (0, 7):
        job = training.make()
        job.module.register_buffer("mask", torch.full([3], -torch.inf))
        with instep.Run(job.ddp, job.loader, job.optimizer, checkpoint=tmp_path) as run:
            assert run.step == expected
            for x, y in run.batches():
                ordinary(job, x, y, run.step)


def test_a_damaged_checkpoint_is_passed_over_and_the_last_one_is_refused(tmp_path):
    launch(lambda rank: train(checkpoint=tmp_path, save_every=5, epochs=1))
    flip_a_bit(tmp_path / "step-7-epoch-1")
    shutil.copytree(tmp_path / "step-7-epoch-1", tmp_path / "alone" / "step-7-epoch-1")

    def run(rank):
        with pytest.raises(instep.Error, match=r"(?s)step-7-epoch-1 is damaged.*no older one"):
            train(checkpoint=tmp_path / "alone")
        result = train(checkpoint=tmp_path)
        assert ("the checksum of __0_0.distcp is wrong" in warned()) == (rank == 0)
        return result

    assert_undisturbed(launch(run))
    assert saved(tmp_path / "alone") == ["step-7-epoch-1"]


def test_no_corruption_of_a_checkpoint_loads(tmp_path, request):
    (source,) = (STORED / "run-format-2").iterdir()
    rng, target = random.Random(0), tmp_path / "checkpoint"
    assert files.read_sound(source)[0]
    for _ in range(1000 if request.config.getoption("--full-soak") else 100):
        shutil.rmtree(target, ignore_errors=True)
        path = rng.choice(sorted(Path(shutil.copytree(source, target)).iterdir()))
        before = path.read_bytes()
        at, length = rng.randrange(len(before)), rng.choice([1, 2, 64, 4096])
        flipped = bytes([before[at] ^ 1 << rng.randrange(8)])
        head, rest = before[:at], before[at + length :]
        after = rng.choice(
            [
                head + flipped + before[at + 1 :],
                head,
                head + rest,
                head + bytes(length) + rest,
                head + rng.randbytes(length) + rest,
                before + rng.randbytes(length),
                None,
            ]
        )
        if after != before:
            path.unlink() if after is None else path.write_bytes(after)
            with pytest.raises(files.DamagedError):
                files.read_sound(target)


def test_a_later_format_is_named_and_left_alone(tmp_path):
    (path,) = Path(shutil.copytree(STORED / "run-format-2", tmp_path / "run")).iterdir()
    index = json.loads((path / "index.json").read_text())["index"] | {"format": 3}
    (path / "index.json").write_text(files._with_checksum(json.dumps(index)))
    with pytest.raises(instep.Error, match="its format is 3, and this instep reads 2"):
        Folder(path.parent, None, 3).newest_sound(pytest.fail)


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_runs_from_the_index_of_format_1(tmp_path):
    (path,) = Path(shutil.copytree(STORED / "run", tmp_path / "run")).iterdir()
    (path / ".metadata").write_bytes(pickle.dumps(Runs(str(tmp_path / "ran"))))
    with pytest.raises(files.DamagedError):
        files.read_sound(path)
    assert not (tmp_path / "ran").exists()


def test_only_plain_data_and_the_live_states_classes_are_unpickled(tmp_path):
    plain = [
        np.float32(1),
        collections.deque([1], 3),
        collections.Counter("ab"),
        {"a", "b"},
        Path(),
    ]
    assert unpack("x", pack("x", plain)) == plain
    assert unpack("x", pack("x", np.arange(3))).tolist() == [0, 1, 2]
    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.float8_e5m2):
        for sent in (torch.arange(6.0).to(dtype)[1::2], torch.ones(0).to(dtype)):
            received = _unpickle.loads(pickle.dumps(sent))
            assert (received.dtype, received.tolist()) == (dtype, sent.tolist())
    with pytest.raises(pickle.UnpicklingError, match=r"it names posix\.mkdir"):
        _unpickle.loads(pickle.dumps(Runs(str(tmp_path / "ran"))))
    assert not (tmp_path / "ran").exists()
    own = pickle.dumps(training.Average())
    with pytest.raises(pickle.UnpicklingError, match=r"training\.Average"):
        _unpickle.loads(own)
    assert _unpickle.loads(own, training.Average).count == 0
    with pytest.raises(pickle.UnpicklingError, match="changes a class"):
        _unpickle.loads(b"ctraining\nAverage\n(N}Vcount\nI1\nstb.", training.Average)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.complex64, torch.int64])
def test_a_digest_and_a_copy_go_by_the_values_whatever_the_layout(dtype, tmp_path):
    whole = (torch.rand(70, 131) * 2).long().to(dtype)
    views = {"t": whole.t(), "slice": whole.view(-1)[1:], "none": whole[:0], "one": whole[0, 0]}
    files.write(tmp_path, staging.stage(views), [])
    for key, copy in files.read(tmp_path, files.verify(tmp_path)).items():
        assert torch.equal(copy, views[key])
        assert digest(copy) == digest(views[key])
    other = whole.clone()
    other[3, 5] = 1 - int(other[3, 5].abs() if dtype.is_complex else other[3, 5])
    assert len({digest(whole), digest(other), digest(whole.flip(0))}) == 3


@on_ranks(2)
def test_training_goes_on_while_a_save_is_written_and_does_not_change_it(rank, tmp_path):
    write, may_write, weights = files.write, threading.Event(), {}
    files.write = lambda *arguments: (may_write.wait(60), write(*arguments))

    def each(run, job):
        weights[run.step + 1] = job.module[0].weight.detach().clone()
        if run.step == 6:
            assert not list(tmp_path.glob("step-*"))
            may_write.set()

    loop(tmp_path, each, epochs=1, save_every=4)
    packed, _ = files.read_sound(tmp_path / "step-4-epoch-0")
    assert torch.equal(packed["model.0.weight"], weights[4])


@on_ranks(2)
def test_with_no_save_every_the_clock_decides(tmp_path):
    assert [saving.interval_for(stall) for stall in (0.1, 2, 30)] == [60, 200, 900]

    def each(run, job):
        if run.step == 2:
            saving.time = type("Later", (), {"time": time.time})
            saving.time.monotonic = lambda: time.monotonic() + 61

    loop(tmp_path, each, epochs=1)
    assert saved(tmp_path) == ["step-3-epoch-0", "step-7-epoch-1"]


def test_a_folder_that_a_live_job_holds_is_refused(tmp_path):
    has_entered, may_end = flag(), flag()

    def first(rank):
        each = lambda *_: (has_entered.set(), may_end.wait())  # noqa: E731
        return train(on_step=each, checkpoint=tmp_path)

    def second(rank):
        has_entered.wait()
        with pytest.raises(instep.Error, match=r"another job is using .*: process \d+ on"):
            train(checkpoint=tmp_path)
        may_end.set()

    if (child := os.fork()) == 0:
        with contextlib.ExitStack() as stack:
            stack.push(lambda kind, *_: os._exit(kind is not None))
            launch(second)
    assert_undisturbed(launch(first))
    assert os.waitpid(child, 0)[1] == 0


def test_an_owner_on_another_host_counts_while_it_beats(tmp_path, monkeypatch):
    owner = tmp_path / ".owner-theirs-0"
    owner.write_text(json.dumps({"machine": "elsewhere", "pid": 7, "job": "theirs"}))
    monkeypatch.setattr(time, "sleep", lambda _: os.utime(owner, (0, time.time() + 1)))
    with pytest.raises(instep.Error, match="process 7 on elsewhere"):
        Folder(tmp_path, None, 3).own("mine-0", "mine")
    os.utime(owner, (0, time.time() - 6 * claims.BEAT_SECONDS))
    Folder(tmp_path, None, 3).own("mine-0", "mine")
    assert not owner.exists()


def test_what_dead_writers_left_is_cleared_and_nothing_of_the_users(tmp_path):
    for name in ("step-3-epoch-0.part-0123abcd", ".replaced-best", "notes", "step-3-plots"):
        (tmp_path / name).mkdir()
    (tmp_path / ".writing-step-3-epoch-0").touch()
    folder = Folder(tmp_path, None, 3)
    folder.own("mine-0", "mine")
    with pytest.raises(instep.Error, match="notes is no checkpoint"):
        folder.write("notes", {"x": torch.ones(1)}, [])
    folder.disown()
    assert sorted(os.listdir(tmp_path)) == ["best", "notes", "step-3-plots"]


@on_ranks(1)
def test_a_name_that_is_no_plain_word_is_refused(tmp_path):
    job = training.make()
    with instep.Run(job.ddp, job.loader, checkpoint=tmp_path) as run:
        for name in ("", "../best", ".best", "step-1-epoch-0", 3):
            with pytest.raises(ValueError, match="cannot name a checkpoint"):
                run.save(name)


def command(*arguments):
    with contextlib.redirect_stdout(out := io.StringIO()), contextlib.redirect_stderr(out):
        return main(["checkpoints", *map(str, arguments)]), out.getvalue()


def test_the_command_lists_checks_and_exports(tmp_path):
    folder, export = tmp_path / "run", tmp_path / "model.safetensors"
    (trained,) = launch(lambda rank: train(checkpoint=folder, save_every=5, epochs=1), 1)
    shutil.copytree(STORED / "run" / "step-10-epoch-1", folder / "old")
    flip_a_bit(Path(shutil.copytree(folder / "step-7-epoch-1", folder / "step-9-epoch-1")))
    status, text = command(folder, "--export", export)
    rows = {line.split()[0]: line for line in text.splitlines()}
    assert status == 0
    assert rows["step-5-epoch-0"].split()[1::5] == ["5", "sound"]
    assert "damaged: the checksum" in rows["step-9-epoch-1"]
    assert "sound (format 1 has no checksums)" in rows["old"]
    weights = load_file(export)
    assert set(weights) == set(training.make(is_plain=True).module.state_dict())
    assert all(torch.equal(weights[name], trained[name]) for name in weights)

    assert command(tmp_path / "absent")[0] == 1
    assert command(tmp_path) == (1, f"instep: there is no checkpoint in {tmp_path}.\n")
    assert command(folder / "step-9-epoch-1", "--export", export)[0] == 1
    assert "No such file" in command(folder, "--export", tmp_path / "absent" / "file")[1]
