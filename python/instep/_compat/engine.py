"""Lets the reducer see each call of the autograd engine begin and end, on the calling thread.

On an accelerator, hooks run on the engine's device threads. torch tells them neither that their
backward is nested in another, nor that it has raised before the user's ``except`` block runs, and
Ctrl-C does not reach them. It has no hook for any of that, so a process that wraps a model on an
accelerator gets a subclass of the engine object.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from instep import _C


@functools.cache
def watch_backward_calls() -> None:
    variable: Any = torch.autograd.Variable
    original = variable._execution_engine
    run_backward = staticmethod(_C.around_backward(original.run_backward))
    subclass = type("Engine", (torch._C._ImperativeEngine,), {"run_backward": run_backward})
    variable._execution_engine = subclass()
