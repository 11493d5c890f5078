"""Extends each framework when the script imports it, and no sooner."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from instep._frameworks import job
from instep._frameworks.catalog import Catalog

# By the name of the module that has the framework's Trainer.
EXTENSIONS = {
    "transformers.trainer": "trainer",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
}


def after_imports(
    after_import: Callable[[str, Callable[[ModuleType], None]], None],
    remember: Callable[[str, str], str],
) -> None:
    own = job.Job(remember)

    def extend(extension: str, module: ModuleType) -> None:
        importlib.import_module(f"{__package__}.{extension}").extend(module, own)

    for name, extension in EXTENSIONS.items():
        after_import(name, functools.partial(extend, extension))


def after_success(job_folder: Path) -> None:
    """For the launcher. The ends of the script's calls were saved only for a restart."""
    own = job.Job(lambda name, _: os.readlink(job_folder / name))
    with contextlib.suppress(OSError):
        for link in () if own.resumes else job_folder.glob(f"{job.CATALOG} *"):
            Catalog(link.readlink()).remove_own(own.id)
