import os
import subprocess
import sys
import types

import pytest

import instep
from instep.__main__ import main
from ranks import python

# What pip and uv write as bin/instep comes to this.
SCRIPT = "import sys\nfrom instep.__main__ import main\nsys.exit(main())\n"


@pytest.fixture
def without_torch(tmp_path):
    """Runs Python with a torch that ends it when imported."""
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    path = f"{tmp_path}:{instep.__path__[0]}/.."
    return lambda *arguments: python(*arguments, PYTHONPATH=path)


@pytest.mark.parametrize("way", ["script", "-m instep", "-minstep", "-W default -m instep"])
def test_help_needs_no_torch(without_torch, tmp_path, way):
    (tmp_path / "instep").write_text(SCRIPT)
    command = [tmp_path / "instep"] if way == "script" else way.split()
    text = without_torch(*command, "--help").stdout
    assert all(f"\n    {name} " in text for name in ("run", "exec", "doctor", "report", "build"))
    assert "INSTEP_CACHE" in without_torch(*command, "build", "--help").stdout
    assert without_torch(*command, "--version").stdout == f"instep {instep.__version__}\n"
    assert "torch was imported" in without_torch(*command, "doctor").stderr


def test_another_module_run_with_dash_m_starts_the_package(without_torch, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "__init__.py").write_text("import instep")
    (tmp_path / "job" / "__main__.py").touch()
    assert "torch was imported" in without_torch("-m", "job", "-m", "instep").stderr


def test_a_users_script_that_is_called_instep_starts_it_on_first_use(without_torch, tmp_path):
    (tmp_path / "instep").write_text("from instep import Logger")
    assert "torch was imported" in without_torch(tmp_path / "instep").stderr


@pytest.mark.parametrize(
    "arguments", [[], ["--help"], ["--version"], ["--", "a.py", "-h"], ["-m", "run", "--", ""]]
)
def test_run_is_given_its_arguments_untouched_and_sets_the_status(monkeypatch, arguments):
    seen = []
    launcher = types.SimpleNamespace(main=lambda given: seen.append(given) or 7)
    monkeypatch.setitem(sys.modules, "instep._cli.run", launcher)
    assert main(["run", *arguments]) == 7
    assert seen == [arguments]


def test_no_command_shows_the_help_and_fails(capsys):
    assert main([]) == 2
    assert "commands:" in capsys.readouterr().err


def test_an_unknown_command_is_refused_with_the_known_ones(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["biuld"])
    assert "build" in capsys.readouterr().err


def test_a_containers_first_process_obeys_sigterm_while_it_imports_torch(tmp_path):
    as_first = ["unshare", "--map-root-user", "--pid", "--fork"]
    if subprocess.run([*as_first, "true"]).returncode != 0:
        pytest.skip("needs the right to make a process namespace")
    (tmp_path / "torch.py").write_text("import os\nos.kill(os.getpid(), 15)\nraise SystemExit(7)")
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{instep.__path__[0]}/.."}
    command = [*as_first, sys.executable, "-m", "instep", "run", "train.py"]
    assert subprocess.run(command, env=environment, timeout=60).returncode == 143
