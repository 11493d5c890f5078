"""Makes ``instep._C`` the compiled module that suits the running torch.

One that was built for another torch may import without complaint and fail much later, so it is
never opened.
"""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from instep._binary import BuildError, describe_torch
from instep._binary.build import MODULE, STAMP, supports
from instep._binary.cache import Entry
from instep._binary.sources import PACKAGE, Sources

_NAME = "instep._C"


def load(again: bool = False) -> ModuleType:
    """The module that was installed, or else the cache's. ``again`` rebuilds the cache's."""
    if _NAME in sys.modules:
        return sys.modules[_NAME]
    identity = describe_torch.identity()
    if not supports(identity[0]):
        raise BuildError(f"instep needs torch 2.11 or later, and this is {identity[0]}.")
    if not (reason := _objection(identity)):
        try:
            return _open(PACKAGE / MODULE)
        except ImportError as error:
            reason = f"the installed module does not load on this system ({error})"
    try:
        entry = Entry(Sources.of(PACKAGE), identity)
        entry.require_trusted()
        if again or not entry.is_built():
            entry.fill(describe_torch.for_cmake(), reason, again)
            entry.require_trusted()
    except BuildError as error:
        raise BuildError(f"instep must be compiled for torch {identity[0]}, but {error}") from None
    try:
        return _open(entry.module)
    except ImportError as error:
        raise BuildError(
            f"instep's compiled module does not load: {error}.\n"
            "Run `instep build --force` to compile it again on this machine."
        ) from None


def is_installed(module: ModuleType) -> bool:
    return module.__file__ == str(PACKAGE / MODULE)


def _objection(identity: list[str]) -> str:
    """Why the module that was installed does not suit this torch, if it does not."""
    stamp = PACKAGE / STAMP
    built_for = stamp.read_text().strip().splitlines() if stamp.is_file() else []
    if not built_for or not (PACKAGE / MODULE).is_file():
        return f"there is no compiled module for torch {identity[0]} yet"
    if built_for[0] != identity[0]:
        return f"the installed module is for torch {built_for[0]}, and this is {identity[0]}"
    if built_for != identity:
        return f"the installed module is for another build of torch {identity[0]}"
    return ""


def _open(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_NAME, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[_NAME] = module
    return module
