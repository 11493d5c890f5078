"""set_batch_weight and skip_backward."""

import copy
import math

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from oracle import (
    Layers,
    assert_gradients,
    assert_same_everywhere,
    batch,
    check,
    check_steps,
    evaluate,
    events,
    gradients,
    mlp,
    ordinary,
    wrap,
)
from ranks import EVERY, on_every_device

pytestmark = pytest.mark.shares_ranks


@on_every_device(1, 3, transports=EVERY)
@pytest.mark.parametrize("hooked", [False, True])
def test_uneven_accumulated_batches_give_the_gradient_of_the_whole(rank, size, hooked):
    def pieces(rank):
        return [batch(rank, k, rows=1 + 3 * rank + k) for k in range(2)]

    ddp = wrap(mlp())
    if hooked:
        ddp.register_comm_hook(None, allreduce_hook)
    alone = copy.deepcopy(ddp.module)
    alone(torch.cat([x for r in range(size) for x in pieces(r)])).sum(1).mean().backward()
    first, last = pieces(rank)
    rows = len(first) + len(last)
    with ddp.no_sync():
        (ddp(first).sum() / rows).backward()
    ddp.set_batch_weight(torch.tensor(rows))
    (ddp(last).sum() / rows).backward()
    assert_gradients(ddp.module, gradients(alone))
    check(ddp)  # the weight lasted for one step


@on_every_device(2, transports=EVERY)
def test_a_bad_weight_is_refused_and_changes_nothing():
    ddp = wrap(mlp())
    for weight in (-1, math.nan, math.inf):
        with pytest.raises(ValueError, match="finite and not negative"):
            ddp.set_batch_weight(weight)
    check(ddp)


@on_every_device(2, transports=EVERY)
def test_a_rank_with_no_tokens_spreads_no_nan():
    def turn(model, rank, step):
        model.set_batch_weight(5 * rank)
        (model(batch(rank, step)).sum() / (5 * rank)).backward()

    ddp = wrap(mlp())
    check_steps(ddp, turn)
    assert events(ddp, "warning") == []


@on_every_device(3, transports=EVERY)
@pytest.mark.parametrize("runs_forward", [True, False])
@pytest.mark.parametrize("hooked", [False, True])
def test_a_rank_that_skips_gets_the_others_mean(runs_forward, hooked):
    def turn(model, rank, step):
        if rank != step % 3:
            return ordinary(model, rank, step)
        if runs_forward:
            model(batch(rank) * math.nan)
        return model.skip_backward()

    ddp = wrap(mlp(norm=True))
    if hooked:
        ddp.register_comm_hook(None, allreduce_hook)
    check_steps(ddp, turn, steps=4)
    assert all(buffer.isfinite().all() for buffer in ddp.buffers())
    evaluate(ddp)
    assert_same_everywhere(ddp.state_dict())


@on_every_device(2, transports=EVERY)
def test_skipping_drops_what_was_accumulated():
    def turn(model, rank, step):
        with model.no_sync():
            model(lambda layers: layers[rank](batch(rank))).sum().backward()
        if rank == 1 or step == 1:
            model.skip_backward()
        else:
            model(lambda layers: layers[2](batch(rank))).sum().backward()

    check_steps(wrap(Layers()), turn)


@on_every_device(1, 2, transports=EVERY)
def test_if_all_skip_gradients_are_none():
    ddp = wrap(mlp())
    check(ddp)
    ddp.skip_backward()
    assert all(param.grad is None for param in ddp.parameters())
    check(ddp)
