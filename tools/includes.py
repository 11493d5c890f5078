"""Check that each folder of csrc/ includes only itself and the folders listed before it."""

import pathlib
import re
import sys

SOURCES = pathlib.Path(__file__).resolve().parent.parent / "csrc"
LAYERS = (
    "base",
    "memory",
    "kernels",
    "plan",
    "transport",
    "transport/shm",
    "transport/hierarchical",
    "transport/device",
    "transport/c10d",
    "monitor",
    "autograd",
    "model",
    "comm",
    "reducer",
    "reductions",
    "observers",
    "backend",
    "bindings",
)


def layer_of(name):
    return LAYERS.index(name.rpartition("/")[0])


def main():
    faults = [
        f"csrc/{name} includes {included}, from a later layer"
        for path in sorted(SOURCES.rglob("*.*"))
        for name in [str(path.relative_to(SOURCES))]
        for included in re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE)
        if layer_of(included) > layer_of(name)
    ]
    print("\n".join(faults) or "includes: all point one way")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
