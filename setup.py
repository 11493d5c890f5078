"""Packs the sources into the package, and compiles them if there is a torch to compile for.

With no torch in sight the wheel is pure Python, and the package compiles itself when first used.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import types
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent.resolve()
PACKAGE = ROOT / "python" / "instep"

# The package's own build code, without the `__init__` that would import torch.
sys.modules["instep"] = types.ModuleType("instep")
sys.modules["instep"].__path__ = [str(PACKAGE)]

from instep._binary import BuildError  # noqa: E402
from instep._binary.build import Build, supports  # noqa: E402
from instep._binary.sources import CARRIED, Sources  # noqa: E402


def describe_torch() -> str | None:
    """The user's own torch if there is one, or else the build environment's."""
    # pip isolates a build through these variables. Without them, Python sees what the user has.
    outer = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    for environment in (outer, os.environ):
        command = [sys.executable, PACKAGE / "_binary" / "describe_torch.py"]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        if result.returncode == 0:
            return result.stdout.splitlines()[-1]
    return None


class BuildPy(build_py):
    def run(self) -> None:
        if self.editable_mode:
            return super().run()
        # What an earlier build left here would go into the wheel.
        shutil.rmtree(Path(self.build_lib, "instep"), ignore_errors=True)
        super().run()
        Sources(ROOT).write_to(Path(self.build_lib, "instep", CARRIED))


class BuildExt(build_ext):
    def run(self) -> None:
        try:
            build = Build(TORCH, sys.stdout)
            if self.editable_mode:
                # It shares the Makefile's folder, so later builds are incremental.
                return build.update(ROOT, ROOT / "build" / "dev", PACKAGE)
            with tempfile.TemporaryDirectory() as scratch:
                output = build.from_scratch(Sources(ROOT), Path(scratch))
                shutil.copytree(output, Path(self.build_lib, "instep"), dirs_exist_ok=True)
        except BuildError as error:
            sys.exit(f"instep must be compiled, but {error}")


TORCH = describe_torch()

setup(
    # The installer is about to replace a torch that is too old, so nothing is built for that.
    ext_modules=[Extension("instep._C", sources=[])]
    if TORCH and supports(TORCH.partition(";")[0])
    else [],
    cmdclass={"build_ext": BuildExt, "build_py": BuildPy},
)
