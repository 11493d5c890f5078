import contextlib
import json
import pathlib
import re
import shutil
import time

import pytest
import torch

import instep
from devices import ACCELERATORS, case
from instep import _trace
from instep.__main__ import main
from oracle import events, mlp, ordinary, wrap
from ranks import die, flag, launch, on_ranks
from sharded import sharded

STORED = pathlib.Path(__file__).parent.with_name("stored") / "traces-1"


def train(rank, steps=6, pause=0.05):
    ddp = wrap(mlp())
    ddp.module.register_forward_hook(lambda *_: time.sleep(pause * (rank == 1)))
    for step in range(steps):
        ordinary(ddp, rank, step)
    return ddp


def spans(path, name):
    return [event for event in json.loads(path.read_text()) if event["name"] == name]


@pytest.fixture
def traces(tmp_path):
    """Three ranks, of which rank 1 was slow."""
    return shutil.copytree(STORED, tmp_path / "traces")


@on_ranks(2)
def test_stats_say_where_the_time_went(rank):
    stats = train(rank).stats()
    assert (stats["steps"], stats["bytes"], stats["unused_parameters"]) == (6, 6 * 504, [])
    assert stats["communication_seconds"] > 0
    larger, smaller = ("compute_seconds", "waiting_seconds")[:: 1 if rank == 1 else -1]
    assert stats[larger] > stats[smaller] >= 0


PARTS = ("compute", "communication", "waiting", "other")


@pytest.mark.parametrize("where", [case(kind, kind=kind) for kind in ("shm", *ACCELERATORS)])
@pytest.mark.parametrize("kind", ["plain", "buffers", "sharded", "join"])
def test_a_slow_loader_is_its_own_ranks_time_and_the_others_wait(kind, where, tmp_path, capsys):
    has_begun = [flag() for _ in range(6)]

    def run(rank):
        model, ends = mlp(norm=kind == "buffers"), []
        ddp = (
            sharded(model, instep.OSS(model.parameters(), lr=1))
            if kind == "sharded"
            else wrap(model)
        )
        ddp.logger.add_callback(lambda event: event.kind == "step" and ends.append(event.data))
        with ddp.join() if kind == "join" else contextlib.nullcontext():
            for step in range(6):
                if rank == 1:
                    has_begun[step].wait()
                    time.sleep(0.1)
                else:
                    has_begun[step].set()
                ordinary(ddp, rank, step)
            stats = ddp.stats()
        total = sum(stats[f"{part}_seconds"] for part in PARTS)
        assert total == pytest.approx(ends[5]["end"] - ends[0]["start"], rel=0.01)
        # The sleeps are certain, whatever else the machine is doing.
        assert stats["other_seconds" if rank == 1 else "waiting_seconds"] > 0.25

    launch(run, 2, where, INSTEP_TRACE=tmp_path)
    assert main(["report", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    assert "Straggler: rank 1" in output and "look at its data loader" in output
    for row in output.splitlines()[1:3]:
        assert sum(float(share[:-1]) for share in row.split()[3:]) == pytest.approx(100, abs=0.3)
        assert float(row.split()[2]) > 80


@on_ranks(2)
def test_the_profiler_shows_waiting_apart_from_moving_data(rank):
    ddp = wrap(mlp(norm=True))
    ordinary(ddp, rank)
    ddp.module[1].running_mean += 1  # or the step before has sent all that there is to send
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ordinary(ddp, rank)
    waits = [event for event in profile.events() if event.name == "instep::wait_for_ranks"]
    assert len(waits) >= 3, "before the buffers, and at the beginning and end of backward"
    assert not any(wait.cpu_parent and "instep::" in wait.cpu_parent.name for wait in waits)
    assert {"instep::finish", "instep::broadcast_buffers"} <= {e.name for e in profile.events()}


def test_a_run_can_be_reported_on(transport, tmp_path, capsys):
    launch(lambda rank: train(rank).stats(), 3, transport, INSTEP_TRACE=tmp_path / "new")
    assert main(["report", str(tmp_path / "new")]) == 0
    assert "Straggler: rank 1" in capsys.readouterr().out
    assert len(spans(tmp_path / "new" / "merged.json", "step")) == 18


def test_a_trace_is_bounded_and_whole_after_a_kill(tmp_path, monkeypatch):
    monkeypatch.setattr(_trace, "MOST_BYTES", 20_000)
    launch(lambda rank: (train(rank, 100, 0), die()), 1, dying=[0], INSTEP_TRACE=tmp_path)
    path = tmp_path / "rank-0.json"
    assert path.stat().st_size <= 20_000
    assert spans(path, "step")[-1]["args"]["step"] == 100


def test_names_stay_text(tmp_path):
    name = '"]}\n<script>\\'

    def run(rank):
        ddp = wrap(torch.nn.ModuleDict({name: torch.nn.Linear(1, 1)}))
        ddp.module.forward = ddp.module[name].forward
        ddp(torch.tensor([torch.nan])).backward()

    launch(run, 2, INSTEP_TRACE=tmp_path)
    assert main(["report", str(tmp_path)]) == 0
    assert name in spans(tmp_path / "merged.json", "warning")[0]["args"]["message"]


def test_a_folder_that_cannot_be_written_is_only_a_warning(tmp_path):
    (tmp_path / "file").touch()
    ((warning,),) = launch(
        lambda rank: events(train(rank), "warning"), 1, INSTEP_TRACE=tmp_path / "file"
    )
    assert warning.data["cause"] == "trace"


def test_clocks_are_aligned(traces):
    path = traces / "rank-2.json"
    path.write_text(path.read_text().replace('"ts":', '"ts":5'))  # another host's clock
    assert main(["report", str(traces)]) == 0
    ends = [e["ts"] for e in spans(traces / "merged.json", "communication")]
    assert len(ends) == 9
    assert max(ends) - min(ends) < 1e6


def test_missing_and_cut_files_are_reported_not_fatal(traces, capsys):
    (traces / "rank-2.json").unlink()
    path = traces / "rank-0.json"
    whole = path.read_bytes()
    for length in range(len(whole) - 2, -1, -97):
        path.write_bytes(whole[:length])
        assert main(["report", str(traces)]) == 0
        output = capsys.readouterr().out
        assert "rank-0.json is cut off" in output
        assert "2 is missing" in output


def test_traces_stored_in_format_1_are_read(traces, capsys):
    assert main(["report", str(traces)]) == 0
    output = capsys.readouterr().out
    assert "Straggler: rank 1, last in 3 of 3 steps" in output
    assert "Exposed communication: " in output


@pytest.mark.parametrize(
    ("folder", "words"), [("absent", "not a folder"), ("", "no readable trace")]
)
def test_nothing_to_report_on_is_an_error(tmp_path, capsys, folder, words):
    assert main(["report", str(tmp_path / folder)]) == 1
    assert words in capsys.readouterr().err


@on_ranks(2)
def test_buckets_appear_in_torchs_profiler(rank):
    ddp = wrap(mlp())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ordinary(ddp, rank)
    assert [event.name for event in profile.events()].count("instep::bucket") == 6


@pytest.mark.parametrize("number", ["1e999", "NaN", "-Infinity", "1" + "0" * 400])
@pytest.mark.parametrize("field", ["rank", "world_size", "dur", "ts", "waiting_seconds"])
def test_a_number_that_no_trace_holds_is_damage(traces, capsys, field, number):
    path = traces / "rank-0.json"
    path.write_text(re.sub(rf'"{field}":[-\d.e]+', f'"{field}":{number}', path.read_text()))
    assert main(["report", str(traces)]) == 0
    assert "rank-0.json is cut off" in capsys.readouterr().out


@on_ranks(1, INSTEP_TRACE="~nobody of this name/traces")
def test_an_unknown_home_folder_is_a_warning(rank):
    assert events(train(rank, 1), "warning")[0].data["cause"] == "trace"
