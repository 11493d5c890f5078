"""The settings that make glibc keep freed memory.

By default it maps each large tensor anew and unmaps it when freed, so every step faults all its
gradients and activations in again, a page at a time.
"""

from __future__ import annotations

from collections.abc import Mapping

KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
# Whoever sets one of these has decided when memory goes back to the kernel.
_KNOBS = ("mmap_max", "mmap_threshold", "top_pad", "trim_threshold")


def additions_to(environment: Mapping[str, str]) -> dict[str, str]:
    tunables = {
        entry.partition("=")[0] for entry in environment.get("GLIBC_TUNABLES", "").split(":")
    }
    for knob in _KNOBS:
        if f"MALLOC_{knob.upper()}_" in environment or f"glibc.malloc.{knob}" in tunables:
            return {}
    return dict(KEEP_FREED_MEMORY)
