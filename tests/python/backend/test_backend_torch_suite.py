"""The CPU collective tests that ship with torch, run on instep's backend."""

import os
import re
import unittest
from unittest import mock

import pytest
import torch.distributed as dist

from ranks import launch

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


@pytest.mark.parametrize("name", NAMES)
def test_torchs_own(name):
    size = 8 if "_group" in name and "full_group" not in name else 3

    def run(rank):
        os.environ.update(BACKEND="gloo", WORLD_SIZE=str(size))
        case = Case(name)
        case.rank = rank
        try:
            getattr(case, name)()
        except unittest.SkipTest as skip:
            return str(skip)
        except SystemExit as ending:
            return SKIP_REASONS[ending.code]
        return dist.barrier()

    if skipped := launch(run, size, backend="instep")[0]:
        pytest.skip(skipped)
