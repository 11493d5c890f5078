"""An optimizer that keeps stepping on gradients that nothing averages stops the job."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

import instep
from devices import synchronize
from instep._ddp import divergence_probe
from oracle import batch, events, mlp, ordinary, wrap
from ranks import on_every_device, on_ranks

SHM = {"transports": ["shm"]}


def train(ddp, turn, steps=divergence_probe.STEPS + 4, set_to_none=True):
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


def split_under_no_sync(ddp, step):
    with ddp.no_sync():
        with_split_backward(ddp, step)


def split_from_the_third_step(ddp, step):
    with_split_backward(ddp, step) if step >= 2 else ordinary(ddp, dist.get_rank(), step)


@on_every_device(3, **SHM)
def test_every_rank_is_told_the_parameter_and_the_likely_cause():
    for turn, cause in [
        (through_the_module, "calls the module itself"),
        (with_split_backward, "zero-bubble"),
        (split_from_the_third_step, "zero-bubble"),
        (split_under_no_sync, "zero-bubble"),
    ]:
        with pytest.raises(instep.MismatchError, match=rf"(?s)0\.weight, 0\.bias.*{cause}"):
            train(wrap(mlp()), turn)
    with pytest.raises(instep.MismatchError, match="weight"):  # as drift, if that is found first
        train(wrap(mlp()), with_a_local_backward_last)


@on_every_device(2, **SHM)
def test_a_short_job_gets_a_warning():
    (warning,) = train(wrap(mlp()), through_the_module, 4)
    assert warning.data["names"][:2] == ["0.weight", "0.bias"]


@on_ranks(2, INSTEP_STRICT=0, **SHM)
def test_a_job_that_is_not_strict_gets_one_warning():
    (warning,) = train(wrap(mlp()), with_a_local_backward_last, 60)
    assert warning.data["names"][:2] == ["0.weight", "0.bias"]
    assert "under no_sync()" in warning.message


@on_ranks(2, **SHM)
def test_it_does_not_trust_the_reducers_list(rank):
    def turn(ddp, step):
        ordinary(ddp, rank, step)
        ddp.module.late.grad = torch.full([1], 1.0 + rank)

    ddp = wrap(mlp())
    ddp.module.late = nn.Parameter(torch.zeros(1), requires_grad=False)
    with pytest.raises(instep.MismatchError, match="keeps stepping late on"):
        train(ddp, turn)


@on_ranks(2, **SHM)
def test_it_sees_into_closures_and_can_be_silenced():
    ddp = wrap(mlp())
    optimizer = torch.optim.SGD(ddp.parameters())
    with pytest.raises(instep.MismatchError, match="never averaged"):
        for step in range(30):
            optimizer.step(lambda step=step: through_the_module(ddp, step))
    os.environ["INSTEP_WARN_UNAVERAGED"] = "0"
    assert train(wrap(mlp()), through_the_module) == []


@on_ranks(2, **SHM)
def test_one_rank_may_train_on_alone(rank, monkeypatch):
    monkeypatch.setattr(divergence_probe, "_WAIT_SECONDS", 0.1)
    ddp = wrap(mlp())
    if rank == 0:
        assert train(ddp, through_the_module) == []
    dist.barrier()


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor.data)
        tensor.data /= dist.get_world_size()


@on_every_device(2, **SHM)
def test_averaging_by_hand_and_local_sgd_are_not_stopped():
    def gradients_by_hand(ddp, step):
        through_the_module(ddp, step)
        average(param.grad for param in ddp.parameters())

    def weights_by_hand(ddp, step):
        through_the_module(ddp, step)
        if step % 8 == 7:
            last.append(ddp)

    def local_sgd(ddp, step):
        never_syncing(ddp, step)
        if step % 25 == 24:
            last.append(ddp)

    def average_after_step(*_):
        while last:
            average(last.pop().parameters())

    last = []
    register_optimizer_step_post_hook(average_after_step)
    for turn in (gradients_by_hand, local_sgd, never_syncing):
        ddp = wrap(mlp())
        assert train(ddp, turn, 50) + events(ddp, "warning") == []
    (warning,) = train(wrap(mlp()), weights_by_hand, 50)
    assert "apart for 3 steps" in warning.message
    synchronize()  # a rank that exits takes its queued collectives with it


@on_ranks(2, **SHM)
def test_local_sgd_is_not_stopped_after_its_group_is_replaced(rank):
    ddp = wrap(mlp())
    train(ddp, never_syncing, 3)
    ddp.process_group = dist.new_group()
    train(ddp, lambda ddp, step: ordinary(ddp, rank, step), 60)
    assert [event.data["cause"] for event in events(ddp, "warning")] == ["drift"]


@on_ranks(2, **SHM)
def test_comparisons_leave_no_key_in_the_store():
    with pytest.raises(instep.MismatchError, match="never averaged"):
        train(wrap(mlp()), through_the_module)
    dist.barrier()
    keys = dist.group.WORLD.get_group_store().list_keys()
    assert [key for key in keys if "divergence" in key] == []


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
        assert train(ddp, turn, set_to_none=set_to_none) == []
    assert train(wrap(model), accumulating) + events(ddp, "warning") == []

    alone = [dist.new_group([r]) for r in range(2)][rank]
    assert train(wrap(mlp(), process_group=alone), through_the_module) == []
    local = wrap(mlp())
    state = post_localSGD_hook.PostLocalSGDState(None, alone, 1)
    local.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    assert train(local, accumulating) == []
