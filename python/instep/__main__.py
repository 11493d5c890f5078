"""The ``instep`` command. Nothing imports torch until a subcommand needs it."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import instep
from instep._binary import BuildError
from instep._cli.options import add_shared

_EXAMPLES = """\
examples:
  instep run --standalone --nproc-per-node 2 train.py
  instep exec python train.py
  instep doctor

`instep COMMAND --help` says more about each."""

_EXEC = """\
Run any command, with instep's DistributedDataParallel in place of torch's in each of its
Python processes. Use it where something other than torchrun starts the ranks."""

_EXEC_EXAMPLES = """\
examples:
  instep exec python train.py     (it spawns its own ranks, or uses Lightning)
  instep exec accelerate launch train.py
  instep exec srun python train.py"""

_BUILD = """\
Compile instep for the torch that is installed, unless that has been done.
The first `import instep` would do the same; run this when you make a container
image, or before a job whose nodes have no compiler."""

_BUILD_VARIABLES = """\
environment:
  INSTEP_CACHE          where modules are kept (default: ~/.cache/instep)
  CXX                   the C++20 compiler
  MAX_JOBS              how many files to compile at once
  TORCH_CUDA_ARCH_LIST  the GPUs to compile kernels for (default: torch's)"""


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if os.getpid() == 1:  # a container's first process gets only the signals that it handles
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        # What follows `run` is torchrun's and the script's, so argparse must not see it.
        if arguments[:1] == ["run"]:
            return _run(arguments[1:])
        parser = _parser()
        if not arguments:
            parser.print_help(sys.stderr)
            return 2
        options = parser.parse_args(arguments)
        if options.command == "exec":
            # argparse keeps a "--" that comes first.
            words = options.words[options.words[:1] == ["--"] :]
            if not words:
                parser.error("exec needs a command, as in: instep exec python train.py")
            return _exec(words, options.grace_period, options.resume)
        if options.command == "build":
            return _build(options.force)
        if options.command == "checkpoints":
            return _checkpoints(options.folder, options.export)
        return _doctor() if options.command == "doctor" else _report(options.folder)
    except BuildError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _parser() -> argparse.ArgumentParser:
    verbatim = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        prog="instep",
        description="Data-parallel training for PyTorch.",
        epilog=_EXAMPLES,
        formatter_class=verbatim,
    )
    parser.add_argument("--version", action="version", version=f"instep {instep.__version__}")
    commands = parser.add_subparsers(
        title="commands", metavar="COMMAND", dest="command", required=True
    )
    commands.add_parser("run", help="like torchrun, with instep in place of torch's DDP")

    command = commands.add_parser(
        "exec",
        help="the same for any other command that starts ranks",
        usage="instep exec [--resume] [--grace-period SECONDS] COMMAND [its arguments]",
        description=_EXEC,
        epilog=_EXEC_EXAMPLES,
        formatter_class=verbatim,
    )
    add_shared(command)
    command.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    summary = "show what this installation has, and test it on two ranks"
    commands.add_parser("doctor", help=summary, description=summary)

    summary = "name the straggler in a job's traces, and merge them"
    command = commands.add_parser("report", help=summary, description=f"{summary} into one file")
    command.add_argument("folder", metavar="DIR", type=Path, help="what INSTEP_TRACE was set to")

    summary = "list and check the checkpoints of a Run"
    command = commands.add_parser("checkpoints", help=summary, description=summary)
    command.add_argument("folder", metavar="FOLDER", type=Path, help="a Run's, or one checkpoint")
    command.add_argument(
        "--export", metavar="FILE", type=Path, help="write the newest sound weights as safetensors"
    )

    command = commands.add_parser(
        "build",
        help="compile for the installed torch now, not at the first import",
        description=_BUILD,
        epilog=_BUILD_VARIABLES,
        formatter_class=verbatim,
    )
    command.add_argument("--force", action="store_true", help="replace the module in the cache")
    return parser


def _run(arguments: list[str]) -> int:
    if arguments and arguments[0] not in ("-h", "--help"):
        # If there is a build to do, it is better done before any rank waits for another.
        instep._start()
    from instep._cli.run import main as run

    return run(arguments)


def _exec(command: list[str], grace_period: float, resumes: bool) -> int:
    instep._start()
    from instep._launch.execute import execute

    return execute(command, grace_period, resumes)


def _build(force: bool) -> int:
    from instep._binary import describe_torch, load

    module = load.load(again=force)
    if force and load.is_installed(module):
        raise BuildError(
            f"instep does not use its cache here, since {module.__file__} suits this torch.\n"
            "To compile that again, reinstall instep with `pip install --force-reinstall "
            "--no-deps --no-cache-dir`."
        )
    print(f"instep is built for torch {describe_torch.identity()[0]}: {module.__file__}")
    return 0


def _doctor() -> int:
    instep._start()
    from instep._cli.doctor import doctor

    return 0 if doctor() else 1


def _checkpoints(folder: Path, export: Path | None) -> int:
    instep._start()
    from instep._cli.checkpoints import main as checkpoints

    return checkpoints(folder, export)


def _report(folder: Path) -> int:
    instep._start()
    from instep._cli.report import report

    try:
        print(report(folder))
    except instep.Error as error:
        print(f"instep: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
