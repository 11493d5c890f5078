"""The CPU collective tests that ship with torch, run on instep's backend."""

import os
import re
import unittest
from unittest import mock

import pytest
import torch.distributed as dist

from ranks import on_ranks

pytestmark = pytest.mark.shares_ranks

with mock.patch.dict(os.environ, BACKEND="gloo", WORLD_SIZE="3"):
    from torch.testing._internal.common_distributed import TEST_SKIPS
    from torch.testing._internal.distributed import distributed_test

SKIP_REASONS = {skip.exit_code: skip.message for skip in TEST_SKIPS.values()}
SUITE = distributed_test.DistributedTest._DistTestBase
COLLECTIVES = "all_gather|all_reduce|all_to_all|barrier|batch_isend|broadcast|gather|i?recv|isend"
WANTED = re.compile(f"test_({COLLECTIVES}|reduce|scatter|send|sparse_all_reduce|coalescing)")
# These need a GPU, or assert something about Gloo itself: its name in profiles, its own timeout's
# words, or that it refuses what instep accepts.
UNSUITED = re.compile("cuda|nccl|profiler|timeout|unsupported|_err$")
NAMES = [
    name
    for name in dir(SUITE)
    if WANTED.match(name)
    and not UNSUITED.search(name)
    and not getattr(getattr(SUITE, name), "__unittest_skip__", False)
]
IN_SUBGROUPS = [name for name in NAMES if "_group" in name and "full_group" not in name]


class Case(distributed_test.TestDistBackend, SUITE):
    __test__ = False

    def _barrier(self, *_, **__):
        """torch's own polls files, ten times a second."""

    def call_dist_op(self, postfix, is_async, op, *args, secondary_op_call=None, **kwargs):
        """torch's own looks for Gloo's name in a profile."""
        kwargs = {
            k: v
            for k, v in kwargs.items()
            if k not in ("expect_event", "profile_cuda", "tensor_shapes")
        }
        works = [op(*args, **kwargs), *([secondary_op_call()] if secondary_op_call else [])]
        for work in works if is_async else ():
            work.wait()


def test_torch_still_has_its_tests_under_these_names():
    assert len(NAMES) >= 60


def run_torchs(name):
    case = Case(name)
    case.rank = dist.get_rank()
    with mock.patch.dict(os.environ, BACKEND="gloo", WORLD_SIZE=str(dist.get_world_size())):
        try:
            getattr(case, name)()
        except unittest.SkipTest as skip:
            pytest.skip(str(skip))
        except SystemExit as ending:
            pytest.skip(SKIP_REASONS[ending.code])
    dist.barrier()


@on_ranks(3, transports=["auto"], backend="instep")
@pytest.mark.parametrize("name", [name for name in NAMES if name not in IN_SUBGROUPS])
def test_torchs_own(name):
    run_torchs(name)


@on_ranks(8, transports=["auto"], backend="instep")
@pytest.mark.parametrize("name", IN_SUBGROUPS)
def test_torchs_own_in_subgroups(name):
    run_torchs(name)
