"""Refuses to load a compiled module that was built for another torch.

Such a module may import without complaint and fail much later.
"""

import sys
from pathlib import Path

import torch


def _check() -> None:
    stamp = Path(__file__).with_name("_built_for.txt")
    built_for = stamp.read_text().strip() if stamp.exists() else None
    if built_for == str(torch.__version__):
        return
    state = f"was built for torch {built_for}" if built_for else "has not been built"
    raise ImportError(
        f"instep {state}, but torch {torch.__version__} is installed. Build it for this torch:\n"
        f"  {sys.executable} -m pip install --force-reinstall --no-deps --no-cache-dir SOURCE\n"
        "where SOURCE is the folder or git URL that you installed instep from."
    )


_check()
