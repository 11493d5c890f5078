"""Replicas that stay apart stop the job, unless the script has asked for that."""

import math
import os

import pytest
import torch
import torch.distributed as dist

import instep
from devices import synchronize
from oracle import batch, check_steps, events, mlp, ordinary, wrap
from ranks import on_every_device, on_ranks
from sharded import scaler

pytestmark = pytest.mark.shares_ranks


def train(ddp, steps, before=None, after=None, lr=0.05):
    optimizer = torch.optim.SGD(ddp.parameters(), lr=lr)
    for step in range(steps):
        optimizer.zero_grad()
        if before:
            before(step)
        ordinary(ddp, dist.get_rank(), step)
        if after:
            after(step)
        optimizer.step()
        synchronize()


def causes(ddp):
    return {event.data["cause"] for event in events(ddp, "warning")}


@on_every_device(3)
def test_every_rank_is_told_and_may_mend_the_replicas(rank):
    ddp = wrap(mlp())
    weight = ddp.module[0].weight
    original = weight.detach().clone()
    weight.data += rank == 2
    with pytest.raises(instep.MismatchError, match=r"(?s)0\.weight differs on rank 2.*STRICT=0"):
        train(ddp, 130, lr=0)
    weight.data.copy_(original)
    check_steps(ddp)


@on_every_device(2)
def test_a_learning_rate_that_differs_by_one_percent_stops_the_job(rank):
    with pytest.raises(instep.MismatchError, match="its learning rate"):
        train(wrap(mlp()), 100, lr=0.05 * (1 + rank / 100))


@on_ranks(2)
def test_an_optimizer_in_a_hook_stops_the_job():
    def step(param):
        param.data -= 0.05 * param.grad
        param.grad = None

    ddp = wrap(mlp())
    ddp.module[2].bias.register_post_accumulate_grad_hook(step)
    with pytest.raises(instep.MismatchError, match=r"(?s)2\.bias differs.*a hook that steps"):
        train(ddp, 300)


@on_ranks(2, fresh=True)
def test_one_rank_that_is_not_strict_lets_the_job_go_on(rank):
    os.environ["INSTEP_STRICT"] = str(rank)
    ddp = wrap(mlp())
    train(ddp, 100, lr=0.05 * (1 + rank))
    assert causes(ddp) == {"drift"}


@on_ranks(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_that_differs_in_every_step_is_no_error(rank, dtype):
    def round_at_random(step):
        for param in ddp.parameters():
            toward = torch.full_like(param, math.inf).copysign(torch.randn_like(param))
            is_moved = torch.rand(param.shape) < 0.1  # which in bfloat16 ends about 5% apart
            param.data.copy_(torch.where(is_moved, param.nextafter(toward), param))

    ddp = wrap(mlp().to(dtype))
    ddp.module.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
    torch.manual_seed(rank)
    train(ddp, 200, round_at_random)
    assert causes(ddp) == {"drift"}


@on_ranks(2)
def test_noise_that_each_rank_adds_for_one_step_is_no_error(rank):
    def add_noise(step):
        clean[:] = [param.detach().clone() for param in ddp.parameters()]
        for param in ddp.parameters():
            param.data += torch.randn_like(param) / 50

    def take_it_back(step):
        for param, value in zip(ddp.parameters(), clean, strict=True):
            param.data.copy_(value)

    ddp, clean = wrap(mlp()), []
    torch.manual_seed(rank)
    train(ddp, 300, add_noise, take_it_back)
    ddp.verify()


@on_ranks(2)
def test_steps_under_no_sync_ask_for_replicas_that_differ(rank):
    ddp = wrap(mlp())
    with ddp.no_sync():
        train(ddp, 50)
    assert causes(ddp) == set()
    train(ddp, 100)
    assert causes(ddp) == {"drift"}


@on_every_device(2)
def test_overflow_under_loss_scaling_is_no_error(rank):
    ddp, scaling = wrap(mlp()), scaler(init_scale=4.0)
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)
    for step in range(4):
        optimizer.zero_grad()
        loss = ddp(batch(rank, step)).square().mean()
        scaling.scale(loss * (math.inf if step == rank == 1 else 1)).backward()
        scaling.step(optimizer)
        scaling.update()
    assert scaling.get_scale() == 2
    ddp.verify()


@on_ranks(2, INSTEP_STRICT="yes")
def test_another_value_of_the_switch_is_refused():
    with pytest.raises(instep.Error, match=r"INSTEP_STRICT is 'yes'\. Use 1 or 0"):
        wrap(mlp())
