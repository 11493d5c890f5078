import pathlib
import re
import shutil

import torch

import instep
from ranks import python, torchrun

ROOT = pathlib.Path(__file__).parents[2]


def test_the_demo_learns_the_digits():
    result = torchrun(ROOT / "examples" / "digits.py")
    assert result.returncode == 0, result.stderr
    assert "transport: shm" in result.stdout
    assert float(re.search(r"accuracy ([\d.]+)%", result.stdout)[1]) >= 97


def test_an_import_beside_another_torch_says_what_to_run(tmp_path):
    package = pathlib.Path(instep.__file__).parent
    shutil.copytree(package, tmp_path / "instep", ignore=shutil.ignore_patterns("*.so"))
    (tmp_path / "instep" / "_built_for.txt").write_text("2.0.0\n")
    error = python("-c", "import instep", PYTHONPATH=str(tmp_path)).stderr
    assert f"built for torch 2.0.0, but torch {torch.__version__} is installed" in error
    assert "pip install --force-reinstall --no-deps" in error


def test_the_stubs_name_what_the_module_has():
    stubs = pathlib.Path(instep.__file__).with_name("_C.pyi").read_text()
    declared = set(re.findall(r"^(?:class |def )?([A-Za-z]\w+)[(:]", stubs, re.MULTILINE))
    assert declared == {name for name in dir(instep._C) if not name.startswith("_")}


def test_the_doctor_reports_and_tests_the_installation():
    result = python("-m", "instep", "doctor")
    assert result.returncode == 0, result.stdout + result.stderr
    can_build = torch.version.cuda and shutil.which("nvcc")
    assert f"CUDA kernels: {'built' if can_build else 'not built, because'}" in result.stdout
    assert result.stdout.count(": passed") >= 3
