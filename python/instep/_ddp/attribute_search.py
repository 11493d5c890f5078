"""Keeps code that searches ``ddp.modules()`` from finding the module's attributes twice.

The wrapper passes the module's attributes on, and torch's does not. Code such as
``sum(m.aux_loss for m in ddp.modules() if hasattr(m, "aux_loss"))`` must get torch's answer.
"""

from __future__ import annotations

import contextlib
import dis
from collections.abc import Iterator
from types import FrameType

import torch

from instep._compat.dynamo import not_compiled

_visited: list[int] = []  # the ids of wrappers that a walk over modules has stopped at


@contextlib.contextmanager
def visiting(wrapper: object) -> Iterator[None]:
    _visited.append(id(wrapper))
    try:
        yield
    finally:
        _visited.remove(id(wrapper))


def may_find_twice(wrapper: object, value: object) -> bool:
    """A walk over a stored list cannot be seen, so a tensor of a graph counts at any time."""
    is_of_graph = isinstance(value, torch.Tensor) and value.grad_fn is not None
    return is_of_graph or id(wrapper) in _visited


@not_compiled
def refuse_search(name: str, reader: FrameType) -> None:
    """Raises if ``reader`` is in ``hasattr`` or ``getattr``, and not at ``ddp.name``."""
    code = reader.f_code
    is_in_call = "CALL" in dis.opname[code.co_code[reader.f_lasti]]
    is_search = is_in_call and not {"hasattr", "getattr"}.isdisjoint(code.co_names)
    # Another wrapper passes a read on, and torch.compile makes its own.
    is_passed_on = code.co_name == "__getattr__" or "_dynamo" in reader.f_globals.get(
        "__name__", ""
    )
    if is_search and not is_passed_on:
        raise AttributeError(
            f"{name} belongs to ddp.module. Here getattr and hasattr do not find it on the "
            "wrapper, so that a search of ddp.modules() finds it once."
        )
