"""The memory of freed tensors, which ranks on a CPU keep for the next step."""

import os
import resource

import pytest
import torch

from instep import _C
from instep._launch import allocator
from oracle import check_steps, mlp, wrap
from ranks import on_ranks, wait_until

MIB = 1 << 20
alone = on_ranks(1, transports=["auto"])


def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()


def filled(mib):
    return torch.ones(mib * MIB, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("environment", "is_tuned"),
    [
        ({}, True),
        ({"MALLOC_ARENA_MAX": "2", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}, True),
        ({"MALLOC_MMAP_MAX_": "65536"}, False),
        ({"MALLOC_MMAP_THRESHOLD_": "131072"}, False),
        ({"MALLOC_TRIM_THRESHOLD_": "0"}, False),
        ({"GLIBC_TUNABLES": "glibc.malloc.check=0:glibc.malloc.top_pad=4096"}, False),
        ({"LD_PRELOAD": "libiomp5.so:libtcmalloc.so.4"}, False),
    ],
)
def test_the_users_own_allocator_settings_win(environment, is_tuned):
    assert bool(allocator.additions_to(environment)) == is_tuned


@alone
def test_a_freed_tensor_is_used_again_without_page_faults():
    def faults():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        filled(256)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    _C.keep_freed_memory()
    first, *later = (faults() for _ in range(3))
    assert min(later) < 10 < first


@alone
def test_an_evaluation_that_keeps_its_predictions_does_not_grow():
    _C.keep_freed_memory()
    model, before, kept = torch.nn.Linear(4, 50_000).requires_grad_(False), resident(), []
    for rows in range(150, 200):
        kept.append(model(torch.ones(rows, 4)).amax(1))
        assert resident() - before < 100 * MIB


@alone
def test_it_gives_way_to_other_memory_and_a_fork_keeps_none():
    _C.keep_freed_memory()
    filled(400)
    assert _C.kept_bytes() == 400 * MIB
    if (child := os.fork()) == 0:
        os._exit(_C.kept_bytes() > 0 or filled(4).sum().item() != 4 * MIB)
    assert os.waitpid(child, 0)[1] == 0
    other = b"x" * (300 * MIB)
    wait_until(lambda: _C.kept_bytes() < 200 * MIB)
    assert len(other) > _C.kept_bytes() > 0  # which would be 0 if it had only been idle


@alone
def test_what_lies_idle_goes_back_to_the_kernel():
    _C.keep_freed_memory()
    before = resident()
    filled(100)
    wait_until(lambda: _C.kept_bytes() == 0)
    assert resident() - before < 20 * MIB


@on_ranks(2, transports=["auto"])
def test_torch_works_as_before():
    convolution, images = torch.nn.Conv2d(16, 16, 3), torch.randn(4, 16, 64, 64)
    expected, earlier = convolution(images), images.to_mkldnn()
    _C.keep_freed_memory()
    assert torch.equal(convolution(images), expected)
    del earlier
    assert torch.equal(images.to_mkldnn().to_dense(), images)
    assert filled(1).resize_(2 * MIB)[:MIB]._lazy_clone().add_(1).sum() == 2 * MIB
    with torch.profiler.profile(profile_memory=True) as profile:
        filled(3)
    assert max(event.cpu_memory_usage for event in profile.events()) == 3 * MIB
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        torch.empty(1 << 58)
    check_steps(wrap(mlp()))
