"""Checks that the demo runs however instep was installed, and whichever torch comes after.

    python tools/installs.py 2.11.0 2.14.1 newest

Each torch gets a new environment outside the checkout. In each, pip and uv install the committed
tree from a wheel, an sdist and a git URL. The wheel is the same for all, and holds a module for the
first torch. It needs uv, and takes a few minutes for each compilation; ccache, if it is installed,
saves all but one for each torch.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CASES = [f"{tool}:{kind}" for tool in ("pip", "uv") for kind in ("wheel", "sdist", "git")]
DEADLINE_SECONDS = 3600


class Failure(Exception):
    pass


def expect(condition, complaint):
    if not condition:
        raise Failure(complaint)


def run(*command, **options):
    """Returns what the command printed."""
    words = list(map(str, command))
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    result = subprocess.run(words, timeout=DEADLINE_SECONDS, **merged, **options)
    expect(result.returncode == 0, f"`{shlex.join(words)}` failed:\n{result.stdout[-4000:]}")
    return result.stdout


class Environment:
    """A virtual environment with one torch, and a cache and a temporary folder of its own."""

    def __init__(self, folder, version):
        self.folder, self.cache, self.python = folder, folder / "cache", folder / "bin" / "python"
        run("uv", "venv", "--seed", "--python", sys.executable, folder)
        (folder / "tmp").mkdir()
        self.variables = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")} | {
            "INSTEP_CACHE": str(self.cache),
            "TMPDIR": str(folder / "tmp"),
            "GLOO_SOCKET_IFNAME": "lo",
            # Paths under here look alike to ccache from one build to the next.
            "CCACHE_BASEDIR": str(folder),
            "CCACHE_NOHASHDIR": "1",
        }
        if shutil.which("ccache"):
            for language in ("CXX", "CUDA"):
                self.variables.setdefault(f"CMAKE_{language}_COMPILER_LAUNCHER", "ccache")
        torch = "torch" if version == "newest" else f"torch=={version}"
        self.run("uv", "pip", "install", "--python", self.python, torch, "scikit-learn", "tqdm")
        self.torch = self.torch_version()

    def run(self, *command, **variables):
        # It is never activated, so instep must find its own CMake and ninja.
        return run(*command, cwd=self.folder, env=self.variables | variables)

    def torch_version(self):
        return self.run(self.python, "-c", "import torch; print(torch.__version__)").split()[-1]

    def install(self, tool, source):
        shutil.rmtree(self.cache, ignore_errors=True)
        self.run("uv", "pip", "uninstall", "--python", self.python, "instep")
        if tool == "pip":
            self.run(self.python, "-m", "pip", "install", "--no-cache-dir", source)
        else:
            self.run("uv", "pip", "install", "--no-cache", "--python", self.python, source)
        expect(self.torch_version() == self.torch, "the installer replaced torch")


class Sources:
    """The committed tree, in each form that users install."""

    def __init__(self, folder, environment):
        clone = folder / "clone"
        run("git", "clone", ROOT, clone)
        run("uv", "build", "--sdist", "--out-dir", folder, clone)
        pip = environment.python, "-m", "pip"
        environment.run(*pip, "wheel", "--no-deps", "--wheel-dir", folder, clone)
        (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
        self.of_kind = {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}"}
        self.wheels_torch = environment.torch
        self.demo = shutil.copy(clone / "examples" / "digits.py", folder)


def check(environment, sources, case):
    """Returns where the module came from."""
    tool, kind = case.split(":")
    environment.install(tool, sources.of_kind[kind])
    programs = environment.folder / "bin"
    # pip lets a build see the installed torch, and uv does not.
    ready = environment.torch == sources.wheels_torch if kind == "wheel" else tool == "pip"
    ahead = not ready and kind == "sdist"
    if ahead:
        environment.run(programs / "instep", "build")
    no_compiler = {"CXX": "none"} if ready or ahead else {}
    launch = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    output = environment.run(programs / "torchrun", *launch, sources.demo, **no_compiler)

    score = re.search(r"accuracy ([\d.]+)%", output)
    expect(score and float(score[1]) >= 97, f"the demo did not learn:\n{output}")
    builds = output.count("Compiling it once")
    expect(builds == (0 if no_compiler else 1), f"the ranks compiled {builds} times:\n{output}")
    expect(environment.cache.exists() != ready, "the module came from the wrong place")
    return "installed" if ready else "instep build" if ahead else "first import"


def parse_arguments():
    def selection(text):
        version, _, cases = text.partition("=")
        if unknown := set(filter(None, cases.split(","))) - set(CASES):
            raise argparse.ArgumentTypeError(f"{min(unknown)} is none of {', '.join(CASES)}")
        return version, cases.split(",") if cases else CASES

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "torches",
        metavar="VERSION[=CASE,...]",
        nargs="+",
        type=selection,
        help=f"a release of torch or `newest`, and which to try of {', '.join(CASES)}",
    )
    if not shutil.which("uv"):
        parser.error("uv is not on PATH")
    return parser.parse_args()


def main():
    torches, sources, failures = parse_arguments().torches, None, 0
    with tempfile.TemporaryDirectory(prefix="instep-installs-") as folder:
        for version, cases in torches:
            environment = Environment(Path(folder, "venv"), version)
            sources = sources or Sources(Path(folder), environment)
            for case in cases:
                start = time.monotonic()
                try:
                    outcome = f"passed (module: {check(environment, sources, case)})"
                except (Failure, subprocess.TimeoutExpired) as failure:
                    outcome, failures = f"FAILED: {failure}", failures + 1
                seconds = time.monotonic() - start
                print(f"{environment.torch:14} {case:10} {seconds:4.0f} s  {outcome}", flush=True)
            shutil.rmtree(environment.folder)
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Failure as failure:
        sys.exit(str(failure))
