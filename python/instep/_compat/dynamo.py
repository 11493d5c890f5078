"""Keeps torch.compile out of the wrapper's own code, as it stays out of torch's wrapper.

``torch.compiler.disable`` would import dynamo, which takes seconds, and add to every call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

_F = TypeVar("_F", bound=Callable[..., Any])


def _mark(function: _F, callees: eval_frame._FrameAction) -> _F:
    strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, callees)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]  # nor inline it in a caller
    return function


def not_compiled(function: _F) -> _F:
    """Neither the function nor anything that it calls is compiled."""
    return _mark(function, eval_frame._FrameAction.SKIP)


def only_callees_compiled(function: _F) -> _F:
    return _mark(function, eval_frame._FrameAction.DEFAULT)
