"""Whether a job's ranks keep the memory of freed tensors, which ``csrc/memory/`` does for them.

glibc maps each large tensor anew and unmaps it when freed, so every step would fault all its
gradients and activations in again, a page at a time.
"""

from __future__ import annotations

import os
from collections.abc import Mapping

from instep import _C

KEEPS = "_INSTEP_KEEP_FREED_MEMORY"
# Whoever sets one of these has decided when memory goes back to the kernel.
_KNOBS = ("mmap_max", "mmap_threshold", "top_pad", "trim_threshold")


def additions_to(environment: Mapping[str, str]) -> dict[str, str]:
    """In the launcher."""
    tunables = {
        entry.partition("=")[0] for entry in environment.get("GLIBC_TUNABLES", "").split(":")
    }
    for knob in _KNOBS:
        if f"MALLOC_{knob.upper()}_" in environment or f"glibc.malloc.{knob}" in tunables:
            return {}
    return {} if "malloc" in environment.get("LD_PRELOAD", "") else {KEEPS: "1"}


def install() -> None:
    """In each process of the job."""
    if os.environ.get(KEEPS):
        _C.keep_freed_memory()
