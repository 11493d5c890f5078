"""Builds the compiled module with CMake, against the torch that is already installed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


def describe_torch() -> str | None:
    """The user's own torch if there is one, or else the build environment's."""
    # pip isolates a build through these variables. Without them, Python sees what the user has.
    outer = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    for environment in (outer, os.environ):
        command = [sys.executable, ROOT / "cmake" / "describe_torch.py"]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        if result.returncode == 0:
            return result.stdout.splitlines()[-1]
    return None


class CMakeBuild(build_ext):
    def run(self) -> None:
        if TORCH is None:
            sys.exit("instep builds against torch, which cannot be imported. Install it first.")
        # An editable install shares the Makefile's folder, so later builds are incremental.
        folder = ROOT / "build" / "dev" if self.editable_mode else Path(self.build_temp).resolve()
        output = (ROOT / "python" if self.editable_mode else Path(self.build_lib)) / "instep"
        options = {
            "Python_EXECUTABLE": sys.executable,
            "INSTEP_TORCH": TORCH,
            "INSTEP_OUTPUT_DIR": output.resolve(),
            # The last build's ninja may have gone with its temporary environment.
            "CMAKE_MAKE_PROGRAM": shutil.which("ninja"),
        }
        definitions = [f"-D{name}={value}" for name, value in options.items()]
        subprocess.run(["cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *definitions], check=True)
        jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
        subprocess.run(["cmake", "--build", folder, "--target", "_C", "-j", jobs], check=True)


TORCH = describe_torch()

setup(
    ext_modules=[Extension("instep._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    # With no torch to match, build for the one that the installer is about to choose.
    setup_requires=[] if TORCH else ["torch>=2.11"],
)
