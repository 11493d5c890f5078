"""``instep doctor``: what this installation has, and whether two ranks can train with it."""

from __future__ import annotations

import datetime
import logging
import os
import platform
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

import instep
from instep import _C

_DEADLINE_SECONDS = 120


def doctor() -> bool:
    """Prints its findings as it goes. Returns whether the self-test passed."""
    cards = torch.accelerator.device_count()
    python = platform.python_version()
    print(f"instep {instep.__version__}, torch {torch.__version__}, Python {python}")
    print(f"Compiled module: {_C.__file__}")
    print(f"Vector level: {_C.vector_level}")
    print(f"CUDA kernels: {_C.cuda_kernels}")
    trials = [("c10d", "gloo", "cpu")]
    try:
        _C.Segment.create(1 << 20)
        trials += [("shm", "gloo", "cpu"), ("shm", "instep", "cpu")]
        print("Transports: shm, c10d")
    except instep.Error as error:
        print(f"Transports: c10d only, because this process {error}")
    if cards > 0 and (accelerator := torch.accelerator.current_accelerator()):
        backend = dist.get_default_backend_for_device(accelerator)
        print(f"Accelerator: {cards} {accelerator.type} device(s), with the backend {backend}")
        if cards > 1 and dist.is_backend_available(backend):
            trials.append(("auto", backend, accelerator.type))
        elif accelerator.type in dist.Backend.backend_capability["gloo"]:  # which can share a card
            trials.append(("auto", "gloo", accelerator.type))
    else:
        print("Accelerator: none")
    print("Self-test on two ranks:", flush=True)
    return _self_test(trials)


def _self_test(trials: list[tuple[str, str, str]]) -> bool:
    deadline = time.monotonic() + _DEADLINE_SECONDS
    with tempfile.TemporaryDirectory() as folder:
        ranks = spawn(_run_trials, (folder, trials), nprocs=2, join=False)
        try:
            while not ranks.join(timeout=1):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it did not end within {_DEADLINE_SECONDS} s")
        except Exception as error:
            print(f"  failed: {str(error).strip()}")
            return False
        finally:
            for process in ranks.processes:
                process.kill()
    return True


def _run_trials(rank: int, folder: str, trials: list[tuple[str, str, str]]) -> None:
    logging.getLogger("instep").addHandler(logging.NullHandler())
    for number, (transport, backend, device) in enumerate(trials):
        os.environ["INSTEP_TRANSPORT"] = transport
        if device != "cpu":
            torch.accelerator.set_device_index(rank % torch.accelerator.device_count())
        store = Path(folder, str(number)).as_uri()
        dist.init_process_group(backend, store, datetime.timedelta(seconds=60), 2, rank)
        layer = torch.nn.Linear(1001, 1, device=device)
        ddp = instep.DistributedDataParallel(layer)
        for _ in range(3):
            ddp.zero_grad()
            ddp(torch.arange(1001.0, device=device) * (1 + 2 * rank)).sum().backward()
        torch.testing.assert_close(layer.weight.grad, torch.arange(1001.0, device=device)[None] * 2)
        ddp.verify()
        if rank == 0:
            print(
                f"  {device}, {backend} group, transport {ddp.stats()['transport']}: passed",
                flush=True,
            )
        dist.destroy_process_group()
