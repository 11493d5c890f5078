import collections
import contextlib
import gc
import os

# Ranks are forked from this process, which is safe as long as it starts no threads.
os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1", GLOO_SOCKET_IFNAME="lo")
for name in [name for name in os.environ if name.startswith("INSTEP_")]:
    if name != "INSTEP_CACHE":
        del os.environ[name]
gc.disable()  # until the tests are collected: imports make many objects, and little garbage

import pytest  # noqa: E402
import torch  # noqa: E402

pytest.register_assert_rewrite("devices", "oracle", "ranks", "sharded")

import devices  # noqa: E402
import forks  # noqa: E402
import in_frameworks  # noqa: E402
import network  # noqa: E402
import repeats  # noqa: E402
from ranks import SharedRanks  # noqa: E402


def pytest_configure(config):
    # With more ranks than cores, Gloo's thread pre-empts the one whose lock it needs, and spins.
    # The soak keeps those pre-emptions, since they find races.
    if not config.getoption("--full-soak"):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_finish():
    forks.prepare()
    gc.enable()


def pytest_sessionfinish():
    in_frameworks.shut_down()


def pytest_terminal_summary(terminalreporter):
    """Adds up what the tests have counted with ``record_property``."""
    counts = collections.Counter()
    for report in terminalreporter.stats.get("passed", ()):
        counts.update({name: n for name, n in report.user_properties if isinstance(n, int)})
    for name, count in sorted(counts.items()):
        terminalreporter.line(f"{name}: {count}")


def pytest_addoption(parser):
    parser.addoption(
        "--full-soak",
        action="store_true",
        help="also run the cases marked soak, and run seeded and long tests at their full size",
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full-soak"):
        left_out = repeats.of(items)
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
    # Idle workers steal from the end of a queue, so only one has to import the frameworks.
    items.sort(key=lambda item: item.path.parent.name != "frameworks")


@pytest.fixture(scope="module")
def shared_ranks(request):
    with contextlib.closing(SharedRanks(request.session.items)) as ranks:
        yield ranks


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
