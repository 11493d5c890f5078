"""``instep run``. Most cases start one process the way that it would, to spare the launcher."""

import argparse
import json
import os
import pathlib
import re
import signal
import subprocess
import sys
import textwrap

import pytest

import instep
from instep._cli import run as run_command
from instep._launch import job, start, worker
from ranks import instep_command, on_simulator, python, wait_until

STARTUP = pathlib.Path(instep.__file__).with_name("_launch") / "startup"
LOCAL = ["--standalone", "--local-addr=127.0.0.1"]
WARNING = "none on this host wrapped a model"
IS_PATCHED = """
from torch.nn.parallel import DistributedDataParallel as DDP
import instep
print("patched:", issubclass(DDP, instep.DistributedDataParallel))
"""
WRAP = """
def wrap():
    import torch
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
"""


@pytest.fixture(autouse=True)
def untuned_allocator(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("MALLOC_", "GLIBC_TUNABLES"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def script(tmp_path):
    def write(text, name="train.py"):
        (tmp_path / name).write_text(textwrap.dedent(text))
        return tmp_path / name

    return write


def run_in_a_fork(*arguments, ranks=2):
    return instep_command("run", *LOCAL, f"--nproc-per-node={ranks}", *arguments)


def as_a_worker(*arguments, also=(), **env):
    folders = [STARTUP, *also, os.environ.get("PYTHONPATH")]
    result = python(*arguments, PYTHONPATH=os.pathsep.join(map(str, filter(None, folders))), **env)
    assert result.returncode == 0, result.stderr
    return result


def test_an_unchanged_script_trains_on_insteps_reducer_and_sees_what_torchrun_shows_it(script):
    path = script("""
        import json, os, sys
        had_torch = "torch" in sys.modules
        import torch
        from torch.nn.parallel import DistributedDataParallel

        torch.distributed.init_process_group("gloo")
        rank = torch.distributed.get_rank()
        model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([2.0 + 2 * rank])).backward()
        seen = {
            "gradient": model.module.weight.grad.item(),
            "steps": model.stats()["steps"],
            "start": [__name__, __file__, sys.argv, sys.path[0], had_torch],
            "keeps": torch.ones(1 << 20).sum().item() <= sys.modules["instep"]._C.kept_bytes(),
        }
        with open(f"{__file__}.{rank}", "w") as file:
            json.dump(seen, file)
    """)
    arguments = ["--help", "--no-allocator-tuning", "two words"]
    result = run_in_a_fork(path, *arguments)
    assert result.returncode == 0, result.stderr
    assert WARNING not in result.stderr
    start = ["__main__", str(path), [str(path), *arguments], str(path.parent), False]
    for rank in range(2):
        seen = json.loads(pathlib.Path(f"{path}.{rank}").read_text())
        assert seen == {"gradient": 3, "steps": 1, "start": start, "keeps": True}


@on_simulator(1)
def test_beside_an_accelerator_the_allocator_is_left_alone():
    assert (
        start._for_ranks(argparse.Namespace(no_allocator_tuning=False, elastic=False), False) == {}
    )


def test_several_ranks_that_never_wrap_get_one_warning(script):
    script("import torch, instep; torch.ones(1 << 20); print(f'kept {instep._C.kept_bytes()}.')")
    shell = script(f'#!/bin/sh\ncd "$(dirname "$0")" && "{sys.executable}" -m train', "train.sh")
    shell.chmod(0o755)
    result = run_in_a_fork("--no-allocator-tuning", "--no-python", shell)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count(WARNING) == 1 and "use_cpu=True" in result.stderr
    assert result.stdout.count("kept 0.") == 2


def test_one_rank_gets_no_warning_and_run_path_is_patched_too(script):
    result = run_in_a_fork("--run-path", "--start-method=fork", script(IS_PATCHED), ranks=1)
    assert result.returncode == 0, result.stderr
    assert "patched: True" in result.stdout and WARNING not in result.stderr


def test_a_failed_rank_fails_the_command_with_its_own_traceback(script):
    result = run_in_a_fork(script("raise KeyError('lost')"))
    assert result.returncode == 1
    assert result.stderr.endswith("raise KeyError('lost')\n  KeyError: 'lost'\n")
    assert "the job failed because of ranks 0-1." in result.stderr
    assert "_cli/run.py" not in result.stderr and WARNING not in result.stderr


def test_a_signal_ends_the_ranks_and_leaves_no_files(script, tmp_path):
    script(
        """
        import os, pathlib, time
        folder = pathlib.Path(__file__).parent
        (folder / f"{os.getpid()}.pid").touch()
        time.sleep(240)
        """,
        "sleeper.py",
    )
    command = [sys.executable, "-m", "instep", "run", *LOCAL, "--nproc-per-node=2"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([*command, "-m", "sleeper"], cwd=tmp_path, env=environment) as launcher:
        try:
            wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2, 120)
            assert list(tmp_path.glob("instep-run-*"))
        finally:
            launcher.terminate()
        assert launcher.wait(120) == 128 + signal.SIGTERM
    assert not any(os.path.exists(f"/proc/{path.stem}") for path in tmp_path.glob("*.pid"))
    assert not list(tmp_path.glob("instep-run-*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the script"),
        (["absent.py"], "there is no script at absent.py"),
        (["--nnodes=3:2", __file__], "--nnodes is '3:2'"),
        (["--nnodes=many", __file__], "--nnodes is 'many'"),
        (["--nproc-per-node=0", __file__], "gives no ranks"),
        (["--nproc-per-node=two", __file__], "--nproc-per-node: .* two"),
        (["--max-restarts=-1", __file__], "--max-restarts must not be negative"),
        (["--grace-period=soon", __file__], "'soon' is not a number of seconds"),
        (["--no-python", "no-such-program"], "there is no program called no-such-program"),
        (["--no-python", "-m", "sh"], "-m needs Python"),
        (["--colour", __file__], "unrecognized arguments: --colour"),
    ],
)
def test_bad_arguments_are_refused_before_any_rank_starts(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_command.main(arguments)
    assert re.search(f"instep run: error: .*{message}", capsys.readouterr().err)


def test_the_help_names_only_options_that_exist(capsys):
    assert run_command.main(["--help"]) == 0
    named = set(re.findall(r" (--?[a-z][a-z-]*)", capsys.readouterr().out)) - {"--epochs"}
    with pytest.raises(SystemExit, match="0"):
        run_command.main(["--standalone", "--help"])
    assert "--no-allocator-tuning" in named
    assert named <= set(re.findall(r"--?[a-z][a-z-]*", capsys.readouterr().out))


def test_the_patch_comes_when_instep_is_imported_first_or_torch_was_only_looked_for():
    looks = "import importlib.util; importlib.util.find_spec('torch'); import instep"
    assert "patched: True" in as_a_worker("-c", looks + IS_PATCHED).stdout


def test_the_installations_own_sitecustomize_still_runs(script, tmp_path):
    script("import torch; OWN = True", "sitecustomize.py")
    code = f"import sitecustomize; assert sitecustomize.OWN{IS_PATCHED}"
    assert "patched: True" in as_a_worker("-c", code, also=[tmp_path]).stdout


def test_another_python_that_lacks_instep_says_so_and_goes_on(script, tmp_path):
    script("", "torch.py")
    code = "import sitecustomize, torch"  # -S hides the installation, and skips sitecustomize
    result = python("-S", "-c", code, PYTHONPATH=f"{STARTUP}{os.pathsep}{tmp_path}")
    assert result.returncode == 0 and "has no instep" in result.stderr


def test_a_process_whose_torch_is_too_old_says_so_and_goes_on(script, tmp_path):
    code = "import torch; print('went on')"
    old = """
        __version__, compiled_with_cxx11_abi = "1.13.0", bool
        class version:
            git_version = cuda = hip = debug = None
        """
    script(old, "torch.py")
    result = as_a_worker("-c", code, also=[tmp_path])
    assert "went on" in result.stdout and "needs torch 2.11 or later" in result.stderr


def test_wrappers_count_in_forks_and_before_an_abrupt_exit(tmp_path):
    code = f"""{WRAP}
import multiprocessing, os, torch
from instep._launch import job, worker
def fork(target):
    child = multiprocessing.get_context("fork").Process(target=target)
    child.start()
    child.join()
    assert child.exitcode == 0
fork(int)
assert not job.is_claimed(worker.WRAPPED)
fork(lambda: (wrap(), os._exit(0)))"""
    as_a_worker("-c", code, **{job.FOLDER: str(tmp_path)})
    assert job.is_claimed(worker.WRAPPED, tmp_path)
