"""Python runs this first in each process of a job. It patches torch once that is imported.

Waiting for the import lets a script set the variables that torch reads then, and costs processes
that never use torch nothing. Those may run on another Python, with or without instep.
"""

from __future__ import annotations

import atexit
import importlib
import importlib.util
import os
import sys

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class _BeforeImport:
    """Finds nothing. Notes for ``warm.py`` whether a script prepares anything for an import."""

    # What torch reads from the environment between its own import and its compiler's.
    _PREFIXES = ("TORCH", "PYTORCH", "TRITON", "OMP_", "MKL_", "INSTEP")

    def __init__(self) -> None:
        self._first = self._look()

    @staticmethod
    def _look() -> dict[str, object]:
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        return {**os.environ, "the cores": cores}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name not in ("torch", "instep", "torch._dynamo") or name in sys.modules:
            return
        first, now = self._first, self._look()
        changed = [key for key in {*first, *now} if first.get(key) != now.get(key)]
        if "torch" in sys.modules:
            changed = [key for key in changed if key.startswith(self._PREFIXES)]
        if changed and "RANK" in first and "_INSTEP_JOB" in first:
            try:  # noqa: SIM105
                os.symlink(changed[0], f"{first['_INSTEP_JOB']}/the script prepares for torch")
            except OSError:
                pass


class _AfterImport:
    """Finds nothing itself. It acts when the outermost import of any of ``names`` has ended."""

    def __init__(self, names: tuple[str, ...], action: Callable[[ModuleType], None]) -> None:
        self._names = names
        self._action = action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    self._follow(spec.loader)
                return spec
        return None

    def _follow(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: Any) -> None:
            if self not in sys.meta_path:
                execute(module)
                return
            sys.meta_path.remove(self)
            try:
                execute(module)
            except BaseException:  # the program may try again
                sys.meta_path.insert(0, self)
                raise
            self._action(module)

        loader.exec_module = exec_module


def _after_import(name: str, action: Callable[[ModuleType], None], *others: str) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport((name, *others), action))


def _record_early_crash() -> None:
    """Once torch has been imported, the worker module does this."""
    if (error := getattr(sys, "last_value", None)) is not None and sys.version_info >= (3, 10):
        path = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "job.py")
        importlib.import_module("runpy").run_path(path, {"error": error}, "crashed")


def _enter(_: ModuleType) -> None:
    if importlib.util.find_spec("instep") is None:
        message = f"instep: {sys.executable} has no instep, so torch's wrapper stays in place."
        print(message, file=sys.stderr)
        return
    try:
        importlib.import_module("instep")._start()  # which the instep command would put off
    except Exception as error:
        if type(error).__name__ != "BuildError":  # whose module did not survive the failed import
            raise
        # The launcher has loaded instep, so this is a helper process with another torch.
        print(f"instep: torch's wrapper stays in place, because {error}", file=sys.stderr)
    else:
        importlib.import_module("instep._launch.worker").enter(_after_import)
        atexit.unregister(_record_early_crash)


def _run_the_next_sitecustomize() -> None:
    """Python runs only the first that it finds, and the installation may have its own."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    try:
        _run_the_next_sitecustomize()
    finally:
        atexit.register(_record_early_crash)
        sys.meta_path.insert(0, _BeforeImport())
        _after_import("torch", _enter, "instep")
