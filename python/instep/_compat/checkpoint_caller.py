"""Tells whether ``torch.distributed.checkpoint`` is calling ``state_dict()``."""

import sys
from types import FrameType
from typing import Literal

_PACKAGE = "torch.distributed.checkpoint."


def checkpoint_caller() -> Literal["save", "load"] | None:
    """Whether that package is asking for the state dict, and can take it in shards.

    It calls the same method as everybody else does, with no arguments, so only the stack can tell.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(_PACKAGE):
            if getattr(frame.f_locals.get("info"), "full_state_dict", False):
                return None
            return "load" if module.endswith("loader") else "save"
        frame = frame.f_back
    return None
