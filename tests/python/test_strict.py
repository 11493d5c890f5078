"""With INSTEP_STRICT=1, the signs of wrong training are errors."""

import math
import os

import pytest
import torch

import instep
from oracle import batch, check_steps, events, mlp, ordinary, wrap
from ranks import on_every_device, on_ranks
from sharded import scaler


@on_every_device(3)
def test_drift_is_an_error_on_every_rank_if_one_is_strict(rank):
    os.environ["INSTEP_STRICT"] = str(int(rank == 0))
    ddp = wrap(mlp())
    weight = ddp.module[0].weight
    original = weight.detach().clone()
    weight.data += rank == 2
    with pytest.raises(instep.MismatchError, match=r"0\.weight differs on rank 2"):
        for step in range(90):
            ordinary(ddp, rank, step)
    weight.data.copy_(original)
    check_steps(ddp)


@on_every_device(2, INSTEP_STRICT=1)
def test_each_step_on_a_gradient_that_was_never_averaged_is_an_error(rank):
    ddp = wrap(mlp())
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)
    for step in range(2):
        ordinary(ddp.module, rank, step)
        with pytest.raises(instep.Error, match="never averaged"):
            optimizer.step()
    assert [event.data["cause"] for event in events(ddp, "error")] == ["unaveraged"] * 2


@on_every_device(2, INSTEP_STRICT=1)
def test_a_hook_that_clears_a_gradient_is_an_error_on_every_rank(rank):
    ddp = wrap(mlp())
    if rank == 1:
        ddp.module[2].bias.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    complaint = "cleared the gradient of 2.bias" if rank == 1 else "backward raised on rank 1"
    with pytest.raises(instep.Error, match=complaint):
        ordinary(ddp, rank)


@on_every_device(2, INSTEP_STRICT=1)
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
def test_another_value_is_refused():
    with pytest.raises(instep.Error, match=r"INSTEP_STRICT is 'yes'\. Use 1 or 0"):
        wrap(mlp())
