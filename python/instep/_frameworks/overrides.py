"""Changes what a framework's objects do, for the length of one call."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock


class Overrides(contextlib.ExitStack):
    def add(
        self, item: object, name: str, replacement: Callable[..., Any], owner: type | None = None
    ) -> None:
        """``replacement`` gets the original method, or property getter, and its arguments.

        The change is made in the class ``owner``, since a script may copy or pickle ``item``.
        """
        owner = owner or type(item)
        found = getattr(owner, name)
        original: Any = found.fget if isinstance(found, property) else found

        def method(own: object, /, *args: Any, **kwargs: Any) -> Any:
            if own is not item:
                return original(own, *args, **kwargs)
            return replacement(original.__get__(own), *args, **kwargs)

        new = found.getter(method) if isinstance(found, property) else method
        self.enter_context(mock.patch.object(owner, name, new))

    def set(self, item: object, name: str, value: object) -> None:
        self.callback(setattr, item, name, getattr(item, name))
        setattr(item, name, value)


def has_all(item: object, needed: Mapping[str, tuple[str, ...]]) -> bool:
    """Whether ``item`` has each dotted name, and each method has those parameters."""
    for path, parameters in needed.items():
        found = item
        for name in path.split("."):
            if inspect.getattr_static(found, name, needed) is needed:
                return False
            if parameters or not path.endswith(name):
                found = getattr(found, name)
        if parameters and not (
            callable(found) and set(parameters) <= set(inspect.signature(found).parameters)
        ):
            return False
    return True
