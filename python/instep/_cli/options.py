"""The options that ``instep run`` and ``instep exec`` share."""

from __future__ import annotations

import argparse
import contextlib
import math

from instep._recovery.progress import DEFAULT_GRACE_SECONDS


def add_shared(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--resume",
        action="store_true",
        help="Trainer and Lightning go on from an earlier launch's newest checkpoint, if any",
    )
    parser.add_argument(
        "--grace-period",
        type=_seconds,
        default=DEFAULT_GRACE_SECONDS,
        metavar="SECONDS",
        help="how long ranks have to save and exit, after a failure or SIGTERM (30)",
    )


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (seconds := float(text)) < math.inf:
            return seconds
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, 0 or more")
