"""Lets a loop weight a loss that it never sees, by scaling the backward that begins there."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

# It gets the roots, and gives the context in which their backward runs, which yields the scale.
Scaler = Callable[[Sequence[Any]], contextlib.AbstractContextManager[float]]

_autograd: Any = torch.autograd
_scalers: list[Scaler] = []


def add_scaler(scaler: Scaler) -> None:
    """The newest alone is asked."""
    _scalers.append(scaler)
    if not isinstance(_autograd._engine_run_backward, _Scaling):
        _autograd._engine_run_backward = _Scaling(_autograd._engine_run_backward)


def remove_scaler(scaler: Scaler) -> None:
    _scalers.remove(scaler)
    if not _scalers and isinstance(_autograd._engine_run_backward, _Scaling):
        _autograd._engine_run_backward = _autograd._engine_run_backward.run


class _Scaling:
    def __init__(self, run: Callable[..., Any]) -> None:
        self.run = run

    def __call__(self, roots: Sequence[Any], gradients: Any, *args: Any, **kwargs: Any) -> Any:
        # A backward inside another, such as a checkpoint's, begins with gradients that are scaled.
        is_outermost = torch._C._current_graph_task_id() == -1
        if not (_scalers and is_outermost and kwargs.get("accumulate_grad")):
            return self.run(roots, gradients, *args, **kwargs)
        with _scalers[-1](roots) as scale:
            if scale != 1:
                gradients = tuple(None if own is None else own * scale for own in gradients)
            return self.run(roots, gradients, *args, **kwargs)


def python_nodes(roots: Sequence[Any]) -> Iterator[type]:
    """The ``autograd.Function`` classes in their graph."""
    seen, stack = set(), [getattr(root, "grad_fn", None) for root in roots]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [following for following, _ in node.next_functions]
            if (function := getattr(node, "_forward_cls", None)) is not None:
                yield function
