import importlib.metadata
import pathlib
import re
import shutil
import subprocess
import sys
import venv

import pytest
import torch

import instep
from devices import simulated_environment
from instep._binary.sources import Sources
from ranks import python, torchrun
from scripts import output_of, output_of_example

ROOT = pathlib.Path(__file__).parents[3]


@pytest.mark.soak
def test_the_demo_learns_the_digits_under_torchrun():
    result = torchrun(ROOT / "examples" / "digits.py", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"accuracy ([\d.]+)%", result.stdout)[1]) >= 97


def test_the_demo_learns_the_digits(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    output = output_of_example("digits.py", "--epochs=3")
    assert "transport: shm" in output
    assert float(re.search(r"accuracy ([\d.]+)%", output)[1]) >= 95


@pytest.mark.sim
def test_the_demo_learns_them_on_an_accelerator():
    output = output_of_example("digits.py", "--epochs=3", is_simulated=True)
    assert "2 ranks on sim, transport: simnccl" in output
    assert float(re.search(r"accuracy ([\d.]+)%", output)[1]) >= 95


@pytest.mark.soak
@pytest.mark.sim
def test_the_gpu_benchmark_runs_to_its_end():
    options = ["--models=small", "--rounds=1", "--steps=1"]
    output = output_of(ROOT / "benchmarks" / "gpu.py", *options, size=1, is_simulated=True)
    assert re.search(r"\| small( \| [\d.]+ ms, [+-]\d+ MiB){6,} \|", output)
    assert "No packing kernel was seen" in output


@pytest.mark.sim
def test_the_model_of_steps_runs_to_its_end():
    options = ["--models", "ResNet-50", "--caps", "25", "--contention", "0"]
    output = output_of(ROOT / "benchmarks" / "virtual_clock.py", *options, size=1)
    rows = re.findall(r"\| ResNet-50 \|.*\| (\d+) / (\d+) \| \d+ \|", output)
    assert len(rows) == 2 and all(0 < int(ours) <= int(theirs) for ours, theirs in rows)


def test_the_stubs_name_what_the_module_has():
    stubs = pathlib.Path(instep.__file__).with_name("_C.pyi").read_text()
    declared = set(re.findall(r"^(?:class |def )?([A-Za-z]\w+)[(:]", stubs, re.MULTILINE))
    assert declared == {name for name in dir(instep._C) if not name.startswith("_")}


def test_the_doctor_reports_and_tests_the_installation():
    result = python("-m", "instep", "doctor", **simulated_environment())
    assert result.returncode == 0, result.stdout + result.stderr
    can_build = torch.version.cuda and shutil.which("nvcc")
    assert f"CUDA kernels: {'built' if can_build else 'not built, because'}" in result.stdout
    assert f"Compiled module: {instep._C.__file__}" in result.stdout
    assert result.stdout.count(": passed") == 4
    assert "sim, simnccl group" in result.stdout


def test_the_public_names_are_listed_and_the_core_ones_are_loaded():
    assert set(instep.__all__) <= set(dir(instep))
    assert vars(instep)["DistributedDataParallel"].__module__ == "instep"
    assert vars(instep)["_verify_model_across_ranks"] is instep.verify_model_across_ranks
    assert sys.modules["instep._C"] is instep._C


def test_a_wheel_made_with_no_torch_in_sight_carries_everything(tmp_path):
    """It is made from the sdist, which must then have held everything too."""
    tools, source = tmp_path / "tools", tmp_path / "source"
    tools.mkdir()
    distribution = importlib.metadata.distribution("setuptools")
    for top in {file.parts[0] for file in distribution.files} - {".."}:
        (tools / top).symlink_to(distribution.locate_file(top))
    venv.create(tmp_path / "bare")
    Sources(ROOT).write_to(source)
    for name in ("LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, source)
    shutil.copytree(ROOT / "python" / "instep", source / "python" / "instep")

    def make(kind, folder):
        code = f"from setuptools import build_meta; build_meta.build_{kind}({str(tmp_path)!r})"
        command = [tmp_path / "bare" / "bin" / "python", "-c", code]
        subprocess.run(command, cwd=folder, env={"PYTHONPATH": tools}, check=True, timeout=120)

    make("sdist", source)
    subprocess.run(["tar", "xf", *tmp_path.glob("*.tar.gz")], cwd=tmp_path, check=True)
    make("wheel", tmp_path / f"instep-{instep.__version__}")
    wheel = tmp_path / f"instep-{instep.__version__}-py3-none-any.whl"
    shutil.unpack_archive(wheel, tmp_path / "installed", "zip")

    def files(package, pattern):
        return {path.relative_to(package) for path in package.rglob(pattern)}

    package = tmp_path / "installed" / "instep"
    assert Sources.of(package).digest() == Sources(ROOT).digest()
    assert files(package, "*.py") == files(ROOT / "python" / "instep", "*.py")
    assert len(files(package, "py.typed") | files(package, "_C.pyi")) == 2
    assert not files(package, "*.so") | files(package, "_built_for.txt")
