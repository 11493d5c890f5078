"""Tells the user, on stderr, why an import is taking minutes."""

from __future__ import annotations

import contextlib
import sys

_LINES_IN_A_LOG = 5


def say(text: str, end: str = "\n") -> None:
    # One write, so that ranks' lines do not mix. Nobody listening is no reason to fail.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stderr.write(f"instep: {text}{end}")
        sys.stderr.flush()


def show_steps(done: int, total: int) -> None:
    """One line that changes on a terminal, and a few lines elsewhere."""
    text = f"compiled {done} of {total}"
    if sys.stderr is not None and sys.stderr.isatty():
        say(text, end="\n" if done == total else "\r")
    elif done * _LINES_IN_A_LOG // total > (done - 1) * _LINES_IN_A_LOG // total:
        say(text)
