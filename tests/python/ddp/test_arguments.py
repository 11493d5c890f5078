import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel.distributed import _MixedPrecision

import instep
from oracle import (
    assert_gradients,
    batch,
    check,
    check_steps,
    evaluate,
    events,
    mean_gradients,
    mlp,
    ordinary,
    wrap,
)
from ranks import gathered, on_ranks

pytestmark = pytest.mark.shares_ranks

TorchDDP = nn.parallel.DistributedDataParallel


def test_the_arguments_are_torchs_in_torchs_order():
    theirs = list(inspect.signature(TorchDDP).parameters)
    ours = list(inspect.signature(instep.DistributedDataParallel).parameters)
    assert ours[: len(theirs)] == theirs


@on_ranks(2)
def test_flags_that_torch_needs_are_accepted():
    flags = ["find_unused_parameters", "static_graph", "skip_all_reduce_unused_params"]
    ddp = wrap(mlp(), **dict.fromkeys([*flags, "batched_grad_copy"], True))
    assert isinstance(ddp, TorchDDP)
    check_steps(ddp)


@on_ranks(2, transports=["auto"])
@pytest.mark.parametrize(
    ("module", "options", "words"),
    [
        (mlp, {"device_ids": [0, 1]}, "single element"),
        (mlp, {"device_ids": [0]}, "this one is on cpu"),
        (mlp, {"bucket_cap_mb": -1}, "bucket_cap_mb needs sizes"),
        (mlp, {"bucket_cap_mb_list": [1, "big"]}, "bucket_cap_mb_list needs sizes"),
        (mlp, {"delay_all_reduce_named_params": []}, "set at the same time"),
        (lambda: nn.LazyLinear(3), {}, "uninitialized parameters, weight among them"),
        (lambda: "model", {}, "must be a torch.nn.Module"),
    ],
)
def test_a_bad_argument_on_one_rank_is_explained_on_all(rank, module, options, words):
    with pytest.raises((ValueError, TypeError, instep.Error), match=words):
        wrap(module(), **options) if rank == 1 else wrap(mlp())
    check(wrap(mlp()))


def test_wrapping_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        wrap(mlp())


@on_ranks(4, transports=["auto"])
def test_a_slice_of_a_device_mesh_is_the_group(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    with pytest.raises(instep.Error, match="Only 1D device mesh"):
        wrap(mlp(), device_mesh=mesh)
    ddp = wrap(mlp(), device_mesh=mesh["dp"])
    assert dist.get_process_group_ranks(ddp.process_group) == [rank % 2, rank % 2 + 2]
    check(ddp)


@on_ranks(2)
def test_without_init_sync_nothing_is_sent_until_training(rank):
    if rank == 0:
        wrap(mlp(), init_sync=False)
    torch.manual_seed(rank)
    ddp = wrap(mlp(), init_sync=False)
    assert ddp.stats()["transport"] is None
    ordinary(ddp, rank)
    assert len(set(gathered(ddp.module[0].bias.sum().item()))) == 2
    assert len(set(gathered(ddp.module[0].bias.grad.sum().item()))) == 1


@on_ranks(1, transports=["auto"])
def test_bucket_caps_apply_in_turn():
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(6)))
    ddp = wrap(model, bucket_cap_mb_list=[0.25, 0.5, 1])
    ddp(torch.ones(256)).sum().backward()
    assert [len(names) for names in events(ddp, "plan")[-1].data["buckets"]] == [1, 2, 3]


@on_ranks(2)
def test_bucket_views_share_one_buffer():
    ddp = wrap(mlp(), bucket_cap_mb=1, gradient_as_bucket_view=True)
    check_steps(ddp)
    assert len({param.grad.untyped_storage().data_ptr() for param in ddp.parameters()}) == 1


@on_ranks(2)
@pytest.mark.parametrize(
    ("options", "at_start", "later"),
    [
        ({}, True, True),
        ({"forward_sync_buffers": False}, True, False),
        ({"broadcast_buffers": False}, False, False),
    ],
)
def test_buffer_policies(rank, options, at_start, later):
    model = mlp(norm=True)
    mean = model[1].running_mean.fill_(rank)
    ddp = wrap(model, **options)
    assert (len(set(gathered(mean[0].item()))) == 1) == at_start
    check(ddp)
    evaluate(ddp)
    assert (len(set(gathered(mean[0].item()))) == 1) == later


@on_ranks(2)
def test_ignored_parameters_and_buffers_are_left_alone(rank):
    model = mlp(1)
    model.own = nn.Parameter(torch.full((1 + rank,), float(rank)))
    model.register_buffer("count", torch.tensor(rank))
    instep.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        model, ["own", "count"]
    )
    ddp = wrap(model)
    for _ in range(90):
        ddp.zero_grad()
        (ddp(batch(rank)).sum() + model.own.sum() * rank).backward()
    assert (model.own[0], model.own.grad[0], model.count) == (rank, rank, rank)
    assert events(ddp, "warning") == []
    ddp.verify()


@on_ranks(2)
def test_delayed_parameters_are_averaged_last():
    model = mlp()
    delayed = list(model[4].named_parameters(prefix="4"))
    ddp = wrap(model, delay_all_reduce_named_params=delayed, param_to_hook_all_reduce=model[0].bias)
    check_steps(ddp)
    assert sorted(events(ddp, "plan")[-1].data["buckets"][-2:]) == [["4.bias"], ["4.weight"]]


@on_ranks(2)
def test_mixed_precision_computes_low_and_keeps_full_parameters(rank, size):
    model = mlp()
    model.register_buffer("scale", torch.ones(1))
    expected = mean_gradients(model, ordinary, range(size))
    low = torch.bfloat16
    ddp = wrap(model, mixed_precision=_MixedPrecision(low, low, low))
    for _ in range(2):
        ddp.zero_grad()
        output = ddp(batch(rank))
        output.square().mean().backward()
        assert (output.dtype, model.scale.dtype) == (low, low)
        assert {(p.dtype, p.grad.dtype) for p in model.parameters()} == {(torch.float32,) * 2}
        assert_gradients(model, expected, tolerance=0.01)
    assert ddp.stats()["bytes"] == 2 * sum(2 * p.numel() for p in model.parameters())
