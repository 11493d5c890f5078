"""The last screen of a job that fails, the survivors' time to save, and ``instep exec``."""

import itertools
import os
import re
import signal
import subprocess
import sys
import textwrap

import pytest

from instep.__main__ import main
from instep._launch.summary import summarize
from jobs import Job
from ranks import instep_command, wait_until

RUN = ["run", "--standalone", "--local-addr=127.0.0.1"]
TRAIN = """
import os, pathlib, signal, sys, time
import torch, torch.distributed as dist

def load_batch():
    raise KeyError("label")

def train(rank, size, ending, store=None):
    dist.init_process_group("gloo", store, rank=rank, world_size=size)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    try:
        for step in range(9):
            if (rank, step) == (1, 2):
                load_batch() if ending == "raise" else os.kill(os.getpid(), signal.SIGKILL)
            model(torch.randn(2)).sum().backward()
    except RuntimeError:
        time.sleep(1 if rank == 0 else 240)
        pathlib.Path(f"{__file__}.saved by {rank}").touch()
        raise
"""


def write(folder, text):
    (folder / "train.py").write_text(TRAIN + textwrap.dedent(text))
    return folder / "train.py"


def summary_of(output, command):
    before, found, summary = output.rpartition(f"instep {command}: the job failed")
    assert found and "the job failed" not in before, output
    assert len(summary.splitlines()) < 25
    return summary


def test_survivors_save_and_the_summary_blames_the_rank_that_raised(tmp_path):
    with Job(tmp_path, None) as job:
        write(job.folder, 'train(int(os.environ["RANK"]), 2, "raise")')
        job.add_host(*RUN[1:], "--nproc-per-node=2")
        assert job.wait() == [1] and (job.folder / "train.py.saved by 0").exists()
    summary = summary_of(output := job.output(), "run")
    assert summary.startswith(" because of rank 1.\n") and summary.count("lost rank 1") == 1
    assert "in load_batch" in summary and summary.endswith("\n  KeyError: 'label'\n")
    assert output.count("is active on 2 ranks; transport: shm") == 1
    assert "local_rank: 0" not in output


def test_exec_patches_spawned_ranks_and_ends_those_that_outstay_the_grace_period(tmp_path):
    script = write(
        tmp_path,
        """
        if __name__ == "__main__":
            arguments = 3, "kill", f"file://{__file__}.store"
            torch.multiprocessing.start_processes(train, arguments, 3, start_method="fork")
        """,
    )
    result = instep_command("exec", "--grace-period=6", sys.executable, script)
    summary = summary_of(result.stderr, "exec")
    assert result.returncode == 1 and "process 1 terminated with signal SIGKILL" in result.stderr
    assert [path.name for path in tmp_path.glob("*saved*")] == ["train.py.saved by 0"]
    assert summary.startswith(
        " because of rank 1.\nStopped at the end of the --grace-period: rank 2."
    )
    assert "was ended by signal 9" in summary.splitlines()[-1]
    assert "Waiting up to 6 s for " in result.stderr


def test_exec_awaits_ranks_that_outlive_the_command(tmp_path):
    script = write(
        tmp_path,
        """
        rank = 0 if os.fork() == 0 else 2 if os.fork() == 0 else 1
        train(rank, 3, "raise", f"file://{__file__}.store")
        """,
    )
    result = instep_command("exec", "--grace-period=5", sys.executable, script)
    assert summary_of(result.stderr, "exec").endswith("KeyError: 'label'\n")
    assert [path.name for path in tmp_path.glob("*saved*")] == ["train.py.saved by 0"]


@pytest.mark.parametrize(("copies", "port"), [(1, "29511"), (2, "os.environ['MASTER_PORT']")])
def test_run_on_a_script_that_spawns_its_own_ranks_says_to_use_exec(tmp_path, copies, port):
    with Job(tmp_path, None) as job:
        write(
            job.folder,
            f"""
            os.environ["MASTER_PORT"] = str({port})
            torch.multiprocessing.start_processes(train, (3, "raise"), 3, start_method="fork")
            """,
        )
        job.add_host(*RUN[1:], f"--nproc-per-node={copies}", "--grace-period=600")
        assert job.wait() == [1]
    assert "`instep exec python SCRIPT" in summary_of(job.output(), "run")


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        (["sh", "-c", "exit 0"], 0, ""),
        (["--", "sh", "-c", "exit 3", "--help"], 3, "instep exec: sh exited with status 3."),
        (["sh", "-c", "kill -SEGV $$"], 139, "sh was ended by signal 11"),
        (["no-such-program"], 127, "cannot start no-such-program: No such file"),
        ([__file__], 126, "Permission denied"),
        (
            [sys.executable, "-c", "1 / 0"],
            1,
            "raised:\n    File .*\n(    .*\n)*  ZeroDivisionError",
        ),
    ],
)
def test_exec_has_the_commands_status(command, status, words, capfd):
    before = dict(os.environ)
    assert main(["exec", *command]) == status
    output = capfd.readouterr().err
    assert re.search(words, output) and bool(output) == bool(words)
    assert os.environ == before


@pytest.mark.parametrize(
    "arguments", [[], ["--"], ["--grace-period=-1", "sh"], ["--grace-period=nan", "sh"]]
)
def test_exec_refuses_bad_arguments(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["exec", *arguments])
    assert re.search("needs a command|not a number of seconds", capsys.readouterr().err)


def test_for_srun_the_jobs_folder_is_where_other_hosts_see_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "srun").write_text(
        '#!/bin/sh\ntest -d "$_INSTEP_JOB" && dirname "$_INSTEP_JOB" >seen'
    )
    (tmp_path / "srun").chmod(0o755)
    assert main(["exec", "./srun"]) == 0
    assert (tmp_path / "seen").read_text() == f"{tmp_path}\n"
    assert sorted(os.listdir()) == ["seen", "srun"]


def test_exec_passes_signals_on(tmp_path):
    shell = "trap 'touch usr1' USR1; trap 'exit 7' TERM; touch ready; while :; do sleep 0.05; done"
    command = [sys.executable, "-m", "instep", "exec", "sh", "-c", shell]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE) as launcher:
        try:
            wait_until((tmp_path / "ready").exists, 120)
            launcher.send_signal(signal.SIGUSR1)
            wait_until((tmp_path / "usr1").exists)
        finally:
            launcher.terminate()
        assert launcher.communicate(timeout=60)[1] == b"" and launcher.returncode == 7


def own(rank, when, text=None, pid=None, **more):
    crash = text and {"frames": "", "text": text, "time": when}
    about = {"host": "node", "pid": pid or 100 + rank, "rank": rank, "attempt": 0}
    return {**about, "crash": crash, "exited": when, **more}


def seen(rank, when, status):
    return {"host": "node", "pid": 100 + rank, "rank": rank, "status": status, "ended": when}


def found(message, ranks, when=5):
    return {"diagnosis": {"message": message, "ranks": ranks, "time": when}, "started": 1}


CLOSED = "RuntimeError: Connection closed by peer"


@pytest.mark.parametrize(
    ("records", "opening", "ending"),
    [
        pytest.param(
            [own(0, 1, CLOSED), own(1, 2, "KeyError"), seen(0, 3, 1), seen(1, 4, 1)],
            "because of rank 1.",
            "Rank 1 (host node, pid 101) raised:\n  KeyError",
            id="a closed connection is a result, though it was seen first",
        ),
        pytest.param(
            [own(0, 1, "ValueError"), seen(0, 2, 1), seen(1, 2, -9)],
            "because of rank 1.",
            "as the out-of-memory killer would.",
            id="a kill comes before any exception",
        ),
        pytest.param(
            [own(rank, rank, "ImportError") for rank in range(3)],
            "because of ranks 0-2.",
            "Ranks 0-2 each raised:\n  ImportError",
            id="equal exceptions are shown once",
        ),
        pytest.param(
            [
                own(r, 6, "instep.MismatchError: odd\nmore", **found("odd\nmore", [1]))
                for r in (0, 1)
            ],
            "because of rank 1.",
            "What instep found:\n  odd\n  more",
            id="the diagnosis is not repeated as an exception",
        ),
        pytest.param(
            [seen(0, 9, 1), own(0, 8, "KeyError", pid=7), own(0, 1, "OSError", pid=8)],
            "because of rank 0.",
            "Rank 0 (host node, pid 7) raised:\n  KeyError",
            id="Python inside a shell, with a helper that failed long before",
        ),
        pytest.param(
            [
                own(None, 1, "ProcessRaisedException", pid=7),
                own(None, 2, "KeyError", pid=101),
                seen(1, 3, 1),
            ],
            "because of rank 1.",
            "raised:\n  KeyError",
            id="a spawned process has the rank that its launcher gave it",
        ),
        pytest.param(
            [own(0, 6, **found("rank 9 left", [9])), seen(0, 7, 1), seen(1, 8, None)],
            "because of rank 9.\nStopped at the end of the --grace-period: rank 1.",
            "What instep found:\n  rank 9 left",
            id="the rank at fault is on another host",
        ),
    ],
)
def test_the_summary_finds_the_first_cause(records, opening, ending):
    for order in itertools.permutations(records):
        summary = summarize(order, "instep run")
        assert summary.startswith(f"instep run: the job failed {opening}\n")
        assert summary.endswith(ending)
