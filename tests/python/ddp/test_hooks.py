"""Communication hooks, buffer hooks and optimizers that run in backward."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import (
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
)
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.parallel.distributed import _BufferCommHookLocation
from torch.utils.checkpoint import checkpoint

import instep
from oracle import (
    Layers,
    batch,
    check,
    check_steps,
    descend,
    events,
    gradients,
    mlp,
    ordinary,
    wrap,
)
from ranks import gathered, on_every_device, on_ranks

pytestmark = pytest.mark.shares_ranks

TorchDDP = torch.nn.parallel.DistributedDataParallel


def ready(value):
    future = torch.futures.Future()
    future.set_result(value)
    return future


@on_every_device(2)
@pytest.mark.parametrize("views", [False, True])
@pytest.mark.parametrize(
    ("hook", "tolerance"),
    [
        (default_hooks.allreduce_hook, None),
        (default_hooks.fp16_compress_hook, 1e-3),
        (default_hooks.bf16_compress_wrapper(default_hooks.allreduce_hook), 1e-2),
    ],
)
def test_torchs_averaging_hooks(hook, tolerance, views):
    ddp = wrap(mlp(), gradient_as_bucket_view=views)
    ddp.register_comm_hook(None, hook)
    check_steps(ddp, tolerance=tolerance)


@on_ranks(8, transports=["shm", "c10d"])
def test_bfloat16_on_the_wire_is_accumulated_in_float32(rank):
    ddp = wrap(torch.nn.Linear(100, 1, bias=False))
    ddp.register_comm_hook(None, default_hooks.bf16_compress_hook)
    # Added one at a time in bfloat16, the ones would vanish beside 256.
    ddp(torch.full((100,), {0: 256.0, 7: 0.0}.get(rank, 1.0))).backward()
    assert ddp.module.weight.grad.tolist() == [[262 / 8] * 100]
    assert ddp.stats()["bytes"] == 200


@on_every_device(2)
@pytest.mark.parametrize(
    ("make_state", "hook"),
    [
        (
            lambda: powerSGD_hook.PowerSGDState(
                None, start_powerSGD_iter=2, min_compression_rate=1
            ),
            powerSGD_hook.powerSGD_hook,
        ),
        (
            lambda: post_localSGD_hook.PostLocalSGDState(None, None, 2, False),
            post_localSGD_hook.post_localSGD_hook,
        ),
    ],
)
def test_stateful_hooks_train_as_under_torch(rank, make_state, hook):
    results = []
    for wrapper in (instep.DistributedDataParallel, TorchDDP):
        torch.manual_seed(0)
        ddp = wrapper(mlp())
        ddp.register_comm_hook(make_state(), hook)
        for step in range(6):
            ddp.zero_grad()
            ordinary(ddp, rank, step)
            descend(ddp)
        results.append(ddp.state_dict())
    torch.testing.assert_close(*results)


@on_every_device(2)
def test_a_hook_sees_each_real_bucket_once_a_step_even_under_checkpoints():
    seen = []

    def hook(state, bucket):
        assert type(bucket) is dist.GradBucket
        assert [g.shape for g in bucket.gradients()] == [p.shape for p in bucket.parameters()]
        seen.append((bucket.index(), bucket.is_last()))
        return default_hooks.allreduce_hook(state, bucket)

    def turn(model, rank, step):
        def forward(layers):
            hidden = checkpoint(layers[0], batch(rank).requires_grad_(), use_reentrant=True)
            return checkpoint(layers[rank], hidden, use_reentrant=True)

        model(forward).sum().backward()

    ddp = wrap(Layers(3))
    ddp.register_comm_hook(None, hook)
    check_steps(ddp, turn)
    assert seen == [(index, index == 5) for index in range(6)] * 3


@on_every_device(2)
@pytest.mark.parametrize(("kind", "width"), [("ALLREDUCE", 4), ("FP16_COMPRESS", 2)])
def test_built_in_hooks(kind, width):
    ddp = wrap(mlp(1))
    ddp._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, kind))
    check(ddp, tolerance=1e-3)
    assert ddp.stats()["bytes"] == 42 * width
    with pytest.raises(instep.Error, match="only be called once"):
        ddp.register_comm_hook(None, default_hooks.allreduce_hook)


@on_ranks(2)
@pytest.mark.parametrize(
    ("hook", "words"),
    [
        (None, "must be callable"),
        (lambda bucket: None, "two arguments"),
        (lambda state, bucket: bucket.buffer(), "must return a torch.futures.Future"),
        (lambda state, bucket: ready("done"), "must hold a tensor"),
        (lambda state, bucket: ready(torch.ones(1000)), "returned 1000 values"),
    ],
)
def test_a_bad_hook_is_explained(rank, hook, words):
    ddp = wrap(mlp())
    with pytest.raises((TypeError, instep.Error), match=words):
        ddp.register_comm_hook(None, hook)
        ordinary(ddp, rank)


@on_every_device(2)
def test_a_hook_on_one_rank_only_is_a_mismatch(rank):
    ddp = wrap(mlp())
    if rank == 1:
        ddp.register_comm_hook(None, default_hooks.allreduce_hook)
    with pytest.raises(instep.MismatchError, match="communication hook"):
        ordinary(ddp, rank)


@on_every_device(2)
def test_drift_is_not_reported_under_local_sgd(rank):
    ddp = wrap(mlp())
    state = post_localSGD_hook.PostLocalSGDState(None, None, 0, False)
    ddp.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    for step in range(90):
        ordinary(ddp, rank, step)
        descend(ddp)
    assert len(set(gathered(ddp.module[0].bias.sum().item()))) == 2
    assert events(ddp, "warning") == []


@on_every_device(2)
@pytest.mark.parametrize("location", list(_BufferCommHookLocation))
def test_a_buffer_hook_replaces_the_broadcast(rank, device, location):
    def add_up(state, buffers):
        return [dist.all_reduce(b, async_op=True).get_future() for b in buffers.values()]

    model = mlp()
    model.register_buffer("count", torch.zeros(1, device=device))
    ddp = wrap(model)
    ddp._register_buffer_comm_hook(None, add_up, location)
    model.count += 1 + rank
    ordinary(ddp, rank)
    assert model.count.item() == 3


@on_every_device(2)
@pytest.mark.parametrize("fused", [False, True])
def test_optimizers_in_backward_step_with_the_mean(rank, size, fused):
    model = mlp()
    alone = copy.deepcopy(model)
    optimizer = torch.optim.SGD(alone.parameters(), lr=0.1, momentum=0.9)
    if not fused:
        _apply_optimizer_in_backward(
            torch.optim.SGD, model.parameters(), {"lr": 0.1, "momentum": 0.9}
        )
    ddp = wrap(model)
    if fused:
        ddp._register_fused_optim(torch.optim.SGD, 0.1, momentum=0.9)
    for step in range(4):
        ddp.zero_grad()
        ordinary(ddp, rank, step)
        optimizer.zero_grad()
        alone(torch.cat([batch(r, step) for r in range(size)])).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    assert {gradient is None for gradient in gradients(model).values()} == {not fused}
