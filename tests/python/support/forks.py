"""Makes forks of this process cheap, by doing once what each of them would do."""

import ctypes
import gc
import importlib
import importlib.util

import torch

import instep
from devices import CARDS
from instep._binary.sources import package_digest


def prepare():
    """Call it after all other imports."""
    importlib.import_module("torch._dynamo")  # or every rank's first optimizer would
    if not CARDS:  # it may start CUDA, which no fork could then use
        importlib.import_module("torch._inductor.compile_fx")  # for torch.compile, with any backend
    importlib.import_module("torch.distributed.tensor")
    for name in ("OSS", "Run", "ShardedDataParallel"):  # which are imported on first use
        getattr(instep, name)
    package_digest()  # which reads the sources
    if spec := importlib.util.find_spec("_simulator"):
        ctypes.CDLL(spec.origin)  # its kernels rewrite torch's table of operators; no device yet
    # For each of these devices, which no test uses, torch.manual_seed formats the whole stack.
    torch.xpu.manual_seed_all = torch.mtia.manual_seed_all = lambda seed: None
    gc.freeze()  # or each collection in a fork would copy every shared page
    _use_huge_pages()


def _use_huge_pages():
    """Much of a short test is the kernel copying and freeing its ranks' page tables."""
    madv_collapse = 25  # which kernels before 6.1 refuse
    with open("/proc/self/maps") as maps:
        regions = [line.split() for line in maps]
    for span, mode, _, _, _, *name in regions:
        if mode == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in span.split("-"))
            size = ctypes.c_size_t(end - start)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, madv_collapse)
