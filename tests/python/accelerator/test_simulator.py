"""The simulator finds what it should: in small programs, and in instep without an ordering."""

import contextlib
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint

import instep
from devices import here, synchronize
from oracle import Layers, batch, check_steps, evaluate, mlp, ordinary, wrap
from ranks import gathered, on_simulator
from sharded import sharded

SOURCES = [path.read_text() for path in (Path(__file__).parents[3] / "csrc").rglob("*.cpp")]
NAMES = {s for text in SOURCES for s in re.findall(r'"(instep::(?:wait|free)_\w+)"', text)}
# These order nothing on the device: one is for headers, and one goes before torch's own wait.
SCOPES = sorted(NAMES - {"instep::wait_for_ranks", "instep::wait_for_device"})


def kinds_of_findings():
    synchronize()
    findings = torch.sim.take_findings()
    print(*findings, sep="\n")  # shown if the test fails
    return {finding.partition(":")[0] for finding in findings}


@on_simulator(1)
@pytest.mark.parametrize("is_right", [False, True])
def test_a_missing_wait_and_a_missing_record_stream_are_found(device, is_right):
    side, x = torch.Stream(device), torch.ones(4, device=device)
    if is_right:
        side.wait_stream(torch.accelerator.current_stream())
    with side:
        x.sum()
    if is_right:
        x.record_stream(side)
    del x
    torch.empty(4, device=device)
    assert kinds_of_findings() == (set() if is_right else {"race", "reuse"})


@on_simulator(2)
def test_a_collective_that_is_not_waited_for_or_does_not_match_is_found(rank, device):
    work = dist.all_reduce(x := torch.ones(4, device=device), async_op=True)
    x.sum()
    work.wait()
    assert kinds_of_findings() == {"race"}
    dist.all_reduce(torch.ones(1 + rank, device=device))
    assert kinds_of_findings() == {"mismatch"}


@on_simulator(1)
def test_work_is_deferred_and_fresh_memory_holds_nan(device):
    torch.sim.hold_stream()
    x = torch.empty(2, device=device)
    x[0].fill_(1)
    assert not torch.accelerator.current_stream().query()
    torch.sim.release_streams()
    assert x.isnan().tolist() == [False, True]


@on_simulator(2)
def test_torchs_own_wrapper_trains_rightly_on_it():
    check_steps(nn.parallel.DistributedDataParallel(mlp()))


def test_instep_orders_streams_only_in_named_scopes():
    calls = [c for text in SOURCES for c in re.findall(r"\b(?:wait|poll|record)_stream\((.)", text)]
    # Their three definitions, and the one call of torch's own method.
    assert len([first for first in calls if first != '"']) == 4
    assert not [t for t in SOURCES if "c10::Event " in t and "void wait_stream" not in t]


def train_on_three_streams(ddp, rank, forward=None, fails=False):
    """The wrapper was made on the default stream. Forward and backward get one each."""
    made_on = torch.accelerator.current_stream()
    forward_on, backward_on = torch.Stream(here()), torch.Stream(here())
    for step in range(3):
        forward_on.wait_stream(made_on)
        with forward_on:
            ddp.zero_grad()
            loss = (forward or ddp)(batch(rank, step).requires_grad_()).square().mean()
        backward_on.wait_stream(forward_on)
        with backward_on, contextlib.suppress(ZeroDivisionError):
            if fails and step == 2:
                ddp.module[2].weight.register_hook(lambda _: 1 / 0)
            loss.backward()
        for stream in (made_on, forward_on):  # as a data loader would, unaware of the step
            with stream:
                torch.empty(1, device=here())
        with backward_on:
            for param in ddp.parameters():
                if param.grad is not None:
                    param.grad.mul_(0.5)
        synchronize()


def plain(rank):
    train_on_three_streams(wrap(mlp(), bucket_cap_mb=1), rank)


def failing(rank):
    train_on_three_streams(wrap(mlp(), bucket_cap_mb=1), rank, fails=True)


def hooked(rank):
    ddp = wrap(mlp())
    ddp.register_comm_hook(None, allreduce_hook)
    train_on_three_streams(ddp, rank)


def replanned(rank):
    ddp, side = wrap(mlp(), gradient_as_bucket_view=True), torch.Stream(here())
    side.wait_stream(torch.accelerator.current_stream())
    for step in range(3):
        ddp.module[0].requires_grad_(step != 1)
        ddp.zero_grad()
        with side:
            loss = ddp(batch(rank)).sum()
        torch.empty(1, device=here())
        with side:
            loss.backward()


def copied_into_views(rank):
    def forward(x):
        with ddp.no_sync():
            ddp(lambda layers: layers[0](x)).sum().backward()
        return ddp(lambda layers: layers[1](x))

    ddp = wrap(Layers(2), gradient_as_bucket_view=True)
    train_on_three_streams(ddp, rank, forward)


def packed_into_views(rank):
    train_on_three_streams(wrap(mlp(), gradient_as_bucket_view=True), rank)


def with_transposed_gradients():
    def transpose(param):
        param.grad = param.grad.t().contiguous().t()

    model = mlp()
    model[2].weight.register_post_accumulate_grad_hook(transpose)
    return model


def with_temporaries(rank):
    def forward(x):
        ddp.module[2].weight.grad = torch.zeros(6, 6, device=here()).t()
        return ddp(x)

    ddp = wrap(mlp())
    train_on_three_streams(ddp, rank, forward)


def with_snapshots(rank):
    train_on_three_streams(wrap(with_transposed_gradients()), rank)


def evaluating(rank):
    ddp, side = wrap(mlp(norm=True)), torch.Stream(here())
    ordinary(ddp, rank)
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        evaluate(ddp)
    torch.empty(1, device=here())


def with_late_parts(rank):
    def forward(x):
        for _ in range(next(repeats)):
            x = checkpoint(ddp, x, use_reentrant=True)
        return x

    ddp, repeats = wrap(mlp()), iter([1, 1, 2])
    train_on_three_streams(ddp, rank, forward)


def to_owners(rank, module=None):
    module = module or nn.Sequential(mlp(1), nn.Linear(6, 100_000), nn.Linear(100_000, 6))
    train_on_three_streams(sharded(module.to(here()), instep.OSS(module.parameters())), rank)


def small_to_owners(rank):
    to_owners(rank, mlp())


def temporaries_to_owners(rank):
    to_owners(rank, with_transposed_gradients())


PROGRAMS = {
    "instep::wait_for_inputs": plain,
    "instep::wait_for_collective": plain,
    "instep::wait_for_results": plain,
    "instep::wait_for_producers": failing,
    "instep::wait_for_hook": hooked,
    "instep::wait_on_host": to_owners,
    "instep::free_bucket": replanned,
    "instep::free_copied": copied_into_views,
    "instep::free_flags": packed_into_views,
    "instep::free_temporary": with_temporaries,
    "instep::free_snapshot": with_snapshots,
    "instep::free_buffers": evaluating,
    "instep::free_late_part": with_late_parts,
    "instep::free_delivered": small_to_owners,
    "instep::free_gradient": temporaries_to_owners,
}


@on_simulator(2)
@pytest.mark.parametrize("scope", SCOPES)
def test_without_any_one_of_insteps_orderings_there_is_a_finding(rank, scope):
    PROGRAMS[scope](rank)
    assert kinds_of_findings() == set()
    torch.sim.ignore_ordering_in(scope)
    PROGRAMS[scope](rank)
    assert set().union(*gathered(kinds_of_findings())) & {"race", "reuse"}
