"""The ``instep`` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from instep import Error, __version__
from instep._doctor import doctor
from instep._report import MERGED, report


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="instep", description="Data-parallel training tools.")
    parser.add_argument("--version", action="version", version=f"instep {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = f"name the straggler in a job's traces, and merge them into DIR/{MERGED}"
    command = commands.add_parser("report", help=summary, description=summary)
    command.add_argument("folder", metavar="DIR", type=Path, help="what INSTEP_TRACE was set to")
    summary = "show what this installation has, and test it on two ranks"
    commands.add_parser("doctor", help=summary, description=summary)
    options = parser.parse_args(arguments)
    if options.command == "doctor":
        return 0 if doctor() else 1
    try:
        print(report(options.folder))
    except Error as error:
        print(f"instep: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
