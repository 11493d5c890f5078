"""An optimizer that steps on a gradient that was never averaged gets one warning."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook

from oracle import batch, events, mlp, ordinary, wrap
from ranks import on_every_device, on_ranks

SHM = {"transports": ["shm"]}


def train(ddp, turn, steps=4, set_to_none=True):
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad(set_to_none)
        turn(ddp, step)
        optimizer.step()
    return [event for event in events(ddp, "warning") if event.data["cause"] != "drift"]


def through_the_module(ddp, step):
    ordinary(ddp.module, dist.get_rank(), step)


def never_syncing(ddp, step):
    with ddp.no_sync():
        ordinary(ddp, dist.get_rank(), step)


def with_a_local_backward_last(ddp, step):
    ordinary(ddp, dist.get_rank(), step)
    never_syncing(ddp, step)


def with_split_backward(ddp, step):
    """As a zero-bubble schedule computes the weights' gradients."""
    params = list(ddp.parameters())
    loss = ddp(batch(dist.get_rank(), step)).sum()
    for param, gradient in zip(params, torch.autograd.grad(loss, params), strict=True):
        param.grad = gradient


def split_from_the_third_step(ddp, step):
    with_split_backward(ddp, step) if step >= 2 else ordinary(ddp, dist.get_rank(), step)


@on_every_device(2, **SHM)
def test_the_parameter_and_the_likely_cause_are_named_once():
    for turn, cause in [
        (through_the_module, "calls the module itself"),
        (never_syncing, "under no_sync"),
        (with_a_local_backward_last, "under no_sync"),
        (with_split_backward, "zero-bubble"),
        (split_from_the_third_step, "zero-bubble"),
    ]:
        (warning,) = train(wrap(mlp()), turn)
        assert warning.data["names"][:2] == ["0.weight", "0.bias"]
        assert cause in warning.message
        assert "INSTEP_WARN_UNAVERAGED=0" in warning.message


@on_ranks(2, **SHM)
def test_it_does_not_trust_the_reducers_list(rank):
    def turn(ddp, step):
        ordinary(ddp, rank, step)
        ddp.module.late.grad = torch.full([1], 1.0 + rank)

    ddp = wrap(mlp())
    ddp.module.late = nn.Parameter(torch.zeros(1), requires_grad=False)
    assert [warning.data["names"] for warning in train(ddp, turn)] == [["late"]]


@on_ranks(2, **SHM)
def test_it_communicates_nothing_sees_into_closures_and_can_be_silenced(rank):
    ddp, quiet = wrap(mlp()), wrap(mlp())
    if rank == 0:
        torch.optim.SGD(ddp.parameters()).step(lambda: through_the_module(ddp, 0))
        assert len(events(ddp, "warning")) == 1
        os.environ["INSTEP_WARN_UNAVERAGED"] = "0"
        assert train(quiet, through_the_module) == []
    dist.barrier()


@on_every_device(2, **SHM)
def test_a_hook_that_steps_and_clears_a_gradient_is_named(rank):
    ddp = wrap(mlp())
    ddp.module[2].bias.register_post_accumulate_grad_hook(
        lambda param: setattr(param, "grad", None)
    )
    (warning,) = train(ddp, lambda ddp, step: ordinary(ddp, rank, step))
    assert warning.data == {"cause": "unaveraged", "names": ["2.bias"]}


@on_every_device(2, **SHM)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_programs_that_are_right_hear_nothing(rank, set_to_none):
    def accumulating(ddp, step):
        never_syncing(ddp, step)
        ordinary(ddp, rank, step)

    def idle_in_most_steps(ddp, step):
        if step % 4 == 0:
            accumulating(ddp, step)

    def stepping_twice(ddp, step):
        accumulating(ddp, step)
        for _ in range(3):
            twice.step()

    def beside_a_probe(ddp, step):
        accumulating(ddp, step)
        ordinary(probe, rank)
        torch.optim.SGD(probe.parameters()).step()

    model, probe = mlp(), mlp()
    model._ddp_params_and_buffers_to_ignore = ["0.weight"]
    ddp, twice = wrap(model), torch.optim.SGD(model.parameters(), lr=0.0)
    for turn in (accumulating, idle_in_most_steps, stepping_twice, beside_a_probe):
        assert train(ddp, turn, 8, set_to_none) == []
    assert train(wrap(model), accumulating) + events(ddp, "warning") == []

    alone = [dist.new_group([r]) for r in range(2)][rank]
    assert train(wrap(mlp(), process_group=alone), through_the_module) == []
    local = wrap(mlp())
    state = post_localSGD_hook.PostLocalSGDState(None, alone, 1)
    local.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    assert train(local, accumulating) == []
