"""Warnings about the numbers: NaN, infinity and drift."""

import math

import pytest
import torch
from torch import nn

import instep
from devices import here, synchronize
from oracle import batch, check_steps, descend, events, mlp, ordinary, wrap
from ranks import EVERY, in_soak, on_every_device

pytestmark = pytest.mark.shares_ranks


@on_every_device(3, transports=EVERY)
@pytest.mark.parametrize(
    ("value", "cap"), [(math.nan, 0), in_soak(math.nan, 1), in_soak(-math.inf, 0), (-math.inf, 1)]
)
def test_the_rank_and_parameter_where_it_began_are_named_once(rank, size, value, cap):
    ddp = wrap(mlp(), bucket_cap_mb=cap)
    ordinary(ddp, rank)
    if rank == size - 1:
        ddp.module[2].bias.register_hook(
            lambda grad: grad.index_fill(0, grad.new_tensor(3).long(), value)
        )
    for _ in range(20):
        ddp.zero_grad()
        ordinary(ddp, rank)
        synchronize()
    (warning,) = events(ddp, "warning")
    assert warning.data == {
        "cause": "non_finite",
        "names": ["2.bias"],
        "ranks": [size - 1],
        "step": 2,
    }
    assert ddp.module[2].bias.grad.isfinite().tolist() == [True, True, True, False, True, True]


@on_every_device(2, transports=EVERY)
def test_loss_scaling_skips_a_step_on_all_ranks_together(rank):
    ddp = wrap(mlp())
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(here().type, init_scale=8)
    for step in range(3):
        optimizer.zero_grad()
        spike = math.inf if (rank, step) == (1, 1) else 1
        scaler.scale(ddp(batch(rank)).sum() * spike).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 4
    ddp.verify()


@on_every_device(3, transports=EVERY)
@pytest.mark.parametrize("name", [in_soak("0.weight"), "4.bias"])
def test_one_flipped_bit_is_noticed_within_a_hundred_steps(rank, name):
    ddp = wrap(mlp())
    check_steps(ddp)
    if rank == 0:
        ddp.module.get_parameter(name).data.view(torch.int32).view(-1)[-1] ^= 1
    for _ in range(100):
        ordinary(ddp, rank)
        synchronize()
    (warning,) = events(ddp, "warning")
    assert warning.data == {"cause": "drift", "names": [name], "ranks": [0]}
    assert f"{name} differs on rank 0" in warning.message


@on_every_device(2, transports=EVERY)
def test_verify_checks_everything_now(rank):
    ddp = wrap(nn.Sequential(mlp(), nn.Linear(6, 6).to(here()).requires_grad_(False)))
    ddp.verify()
    ordinary(ddp.module, rank)
    descend(ddp)
    with pytest.raises(instep.MismatchError, match=r"0\.0\.weight differs on rank 1") as caught:
        ddp.verify()
    assert "training through ddp.module" in str(caught.value)
    ddp.load_state_dict({key: torch.ones_like(value) for key, value in ddp.state_dict().items()})
    ddp.verify()
