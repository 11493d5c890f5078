import collections
import ctypes
import gc
import os

# Ranks are forked from this process, which is safe as long as it starts no threads.
os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1", GLOO_SOCKET_IFNAME="lo")
for name in [name for name in os.environ if name.startswith("INSTEP_")]:
    if name != "INSTEP_CACHE":
        del os.environ[name]

import pytest  # noqa: E402
import torch._dynamo  # noqa: E402  # or every rank's first optimizer would import it

pytest.register_assert_rewrite("devices", "oracle", "ranks", "sharded")

import devices  # noqa: E402
import network  # noqa: E402
from instep._binary.sources import package_digest  # noqa: E402


def pytest_collection_finish():
    package_digest()  # or each rank would read the sources
    gc.freeze()  # or each collection in a rank would copy every shared page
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


def pytest_terminal_summary(terminalreporter):
    """Adds up what the tests have counted with ``record_property``."""
    counts = collections.Counter()
    for report in terminalreporter.stats.get("passed", ()):
        counts.update({name: n for name, n in report.user_properties if isinstance(n, int)})
    for name, count in sorted(counts.items()):
        terminalreporter.line(f"{name}: {count}")


def pytest_addoption(parser):
    parser.addoption("--full-soak", action="store_true", help="500 faults and 100,000 steps")


@pytest.fixture(params=["shm", "c10d", "hosts"])
def transport(request):
    return request.param


@pytest.fixture(
    params=[devices.case(k, kind=k) for k in ("shm", "c10d", "hosts", *devices.ACCELERATORS)]
)
def transport_or_accelerator(request):
    return request.param


@pytest.fixture
def hosts():
    with network.two_hosts() as made:
        if made is None:
            pytest.skip("needs iproute2, and the right to make network namespaces")
        yield made


def _refuse_backward(*_, **__):
    pytest.fail("run backward on a rank: after one here, no rank could add the simulated device")


_run_backward = torch.autograd._engine_run_backward
torch.autograd._engine_run_backward = _refuse_backward
os.register_at_fork(
    after_in_child=lambda: setattr(torch.autograd, "_engine_run_backward", _run_backward)
)
