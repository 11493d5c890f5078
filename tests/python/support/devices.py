"""The device that a rank trains on: the CPU, the simulated accelerator, or a CUDA card."""

import contextlib
import os
from pathlib import Path

import pytest
import torch

_SIMULATOR = Path(__file__).parents[2] / "simulator"
CARDS = torch.cuda.device_count()  # which leaves CUDA uninitialised, so ranks can still be forked
KINDS = ("sim", "cuda")
ACCELERATORS = KINDS if CARDS else ("sim",)
_BACKENDS = {
    "sim": {"nccl": "simnccl", "gloo": "simgloo", "cpu:gloo,nccl": "cpu:gloo,sim:simnccl"},
    "cuda": {"cpu:gloo,nccl": "cpu:gloo,cuda:nccl"},
}
_RESTING = ("sim", "auto")
_CYCLES_PER_SECOND = 1.5e9
_device = torch.device("cpu")


def here():
    return _device


def case(*values, kind):
    """A test's parameters, marked so that ``-m sim`` and ``-m cuda`` select it."""
    marks = [getattr(pytest.mark, kind)] if kind in KINDS else []
    if kind == "cuda" and not CARDS:
        marks.append(pytest.mark.skip(reason="needs a CUDA device"))
    return pytest.param(*values, marks=marks)


def in_turn(*cases):
    """Each case's parameters, with the CPU and with each accelerator as the last.

    Outside the soak the CPU and the simulator take turns. A card gets them all.
    """
    found = []
    for number, values in enumerate(cases):
        for kind in ("auto", *ACCELERATORS):
            marks = [*case(kind=kind).marks, *[pytest.mark.soak] * (kind == _RESTING[number % 2])]
            found.append(pytest.param(*values, kind, marks=marks))
    return found


def register_simulator():
    import simulator  # only here, so that scripts can use the oracle without it

    simulator.register()


def enter(kind, rank, size, backend, *, set_device=True):
    """Makes an accelerator this rank's device. Returns what it calls ``backend``."""
    global _device
    if kind == "sim":
        register_simulator()
    elif size > CARDS:
        # NCCL refuses two ranks on one card, unless it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    _device = torch.device(kind, rank % torch.get_device_module(kind).device_count())
    if set_device:
        torch.accelerator.set_device_index(_device.index)
    return _BACKENDS[kind].get(backend, backend)


def assert_no_findings():
    if _device.type == "sim":
        assert (findings := torch.sim.take_findings()) == [], findings


def delay_stream(seconds):
    """Keeps the current stream busy, so that the host runs ahead of it."""
    if _device.type == "sim":
        torch.sim.delay_stream(seconds)
    elif _device.type == "cuda":
        torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))


def synchronize():
    if _device.type != "cpu":
        torch.accelerator.synchronize(_device)


@contextlib.contextmanager
def no_host_waits():
    if _device.type == "sim":
        torch.sim.take_counts()
        yield
        assert "host waits" not in torch.sim.take_counts()
    else:
        torch.cuda.set_sync_debug_mode("error")
        yield
        torch.cuda.set_sync_debug_mode("default")


def simulated_environment():
    """For a fresh interpreter, in which importing torch then adds the simulated accelerator."""
    folders = [os.environ.get("PYTHONPATH"), _SIMULATOR, _SIMULATOR / "autoload"]
    return {"PYTHONPATH": os.pathsep.join(map(str, filter(None, folders)))}
