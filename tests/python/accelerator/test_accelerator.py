"""What is particular to accelerators: streams, device threads, and hosts that wait for devices."""

import copy
import functools
import math
import time

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.utils.checkpoint import checkpoint

import devices
import instep
from devices import delay_stream, here, synchronize
from oracle import (
    Layers,
    assert_gradients,
    batch,
    check,
    check_steps,
    events,
    gradients,
    mean_gradients,
    mlp,
    ordinary,
    wrap,
)
from ranks import on_accelerators, on_ranks, on_simulator
from sharded import Pair

NCCL_AND_GLOO = {"backends": ["nccl", "gloo"]}
on_cards = functools.partial(on_ranks, transports=(), accelerators=["cuda"])


class Zoo(nn.Module):
    """More small tensors than one launch packs, and one that is large enough to go in place."""

    def __init__(self, dtype):
        super().__init__()
        large = 2_200_000 // (1 + dtype.is_complex) + 1
        lengths = [0, 1, 3, 1027, *[5] * (1300 if here().type == "cuda" else 3), large]
        self.params = nn.ParameterList(torch.randn(n, dtype=dtype) for n in lengths)

    def forward(self, factor):
        return (torch.cat(list(self.params)) * factor).abs().sum()


@on_accelerators(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
def test_every_size(dtype):
    ddp = wrap(Zoo(dtype), bucket_cap_mb=None, gradient_as_bucket_view=dtype == torch.bfloat16)
    check_steps(ddp, lambda model, rank, step: model(1 + rank + step).backward(), steps=2)


@on_accelerators(1, **NCCL_AND_GLOO)
def test_one_rank_alone():
    check_steps(wrap(mlp(norm=True)), tolerance=1e-5)
    Pair().train()


@on_accelerators(2, **NCCL_AND_GLOO)
def test_buffers_hooks_compression_and_sharding(rank):
    for hook in (None, default_hooks.allreduce_hook, default_hooks.bf16_compress_hook):
        torch.manual_seed(rank)
        ddp = wrap(mlp(norm=True))
        if hook:
            ddp.register_comm_hook(None, hook)
        check_steps(ddp, tolerance=1e-2 if hook else 1e-5)
        ddp.verify()
    torch.manual_seed(0)
    Pair().train()


def split(*places):
    model = mlp(len(places))
    for index, place in enumerate(places):
        model[2 * index].to(place).register_forward_pre_hook(
            lambda layer, inputs: inputs[0].to(layer.weight.device)
        )
    return model


@on_accelerators(2, **NCCL_AND_GLOO)
def test_a_model_split_between_the_cpu_and_a_device(device):
    check_steps(wrap(split("cpu", device, device)), tolerance=1e-5)
    check_steps(wrap(split(device, "cpu", device)), tolerance=1e-5)


@on_accelerators(2)
def test_device_ids_move_the_inputs(rank, device):
    ddp = wrap(mlp(), device_ids=[device.index])
    assert ddp(batch(rank).cpu()).device == device


@on_accelerators(2, **NCCL_AND_GLOO)
def test_forward_and_backward_on_a_slow_side_stream(device):
    def turn(model, rank, step):
        main = torch.accelerator.current_stream()
        side.wait_stream(main)
        with side:
            output = model(batch(rank, step))
            output.register_hook(lambda _: delay_stream(0.02))
            output.square().mean().backward()
        main.wait_stream(side)

    side = torch.Stream(device)
    check_steps(wrap(mlp()), turn, tolerance=1e-5)


@on_accelerators(2)
def test_a_healthy_step_never_waits_for_the_device(rank):
    ddp, x = wrap(mlp(norm=True)), batch(rank)
    for _ in range(2):
        ddp(x).sum().backward()
    with devices.no_host_waits():
        for _ in range(18):
            ddp(x).sum().backward()
    assert ddp.stats()["buckets_started_early"] > 0


@on_cards(2)
def test_a_step_can_be_captured_in_a_graph(rank, size):
    x, side, graph = batch(rank), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    model = mlp()
    expected = mean_gradients(model, lambda m, r: ordinary(m, r, 1), range(size))
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        ddp = wrap(model)
        for _ in range(8):
            ddp(x).square().mean().backward()
            ddp.zero_grad()
    with torch.cuda.graph(graph, stream=side):
        ddp(x).square().mean().backward()
    x.copy_(batch(rank, 1))
    graph.replay()
    assert_gradients(model, expected, 1e-5)


@on_simulator(2)
def test_during_a_capture_nothing_asks_how_far_the_device_is(rank):
    big = nn.Sequential(mlp(1), nn.Linear(6, 100_000), nn.Linear(100_000, 6))
    for model in (wrap(mlp()), Pair(big).model):
        for step in range(9):  # the last is one in which the drift check is due
            torch.sim.set_capturing(step == 8)
            model.zero_grad()
            ordinary(model, rank)
        torch.sim.set_capturing(False)


@on_accelerators(2, **NCCL_AND_GLOO)
def test_sync_batch_norm_beside_unused_parameters(rank, size):
    model = nn.ModuleList([mlp(1, norm=True), *(mlp(1) for _ in range(size))])
    alone = copy.deepcopy(model)
    hidden = alone[0](torch.cat([batch(r) for r in range(size)])).chunk(size)
    (sum(alone[1 + r](hidden[r]).square().mean() for r in range(size)) / size).backward()
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    model.forward = lambda x: model[1 + rank](model[0](x))
    ddp = wrap(model)
    for _ in range(3):
        ddp.zero_grad()
        ordinary(ddp, rank)
        assert_gradients(model, gradients(alone), 1e-4)


@on_accelerators(2, backends=["gloo"], INSTEP_STRICT=0)
def test_drift_and_nan_are_named(rank):
    ddp = wrap(mlp(), bucket_cap_mb=1)
    ddp.module[4].bias.data[-1] += rank
    for step in range(100):
        if (rank, step) == (1, 95):
            ddp.module[2].bias.register_hook(lambda grad: grad * math.nan)
        ddp.zero_grad()
        ordinary(ddp, rank)
        synchronize()
    found = [(e.data["cause"], e.data["names"], e.data["ranks"]) for e in events(ddp, "warning")]
    assert found == [("drift", ["4.bias"], [1]), ("non_finite", ["2.bias"], [1])]


@on_simulator(2, set_device=False)
def test_a_script_that_never_sets_its_device_gets_no_context_on_another(rank, device):
    for model in (wrap(mlp(norm=True), device_ids=[rank]), (pair := Pair()).model):
        for _ in range(18):
            ordinary(model, rank)
            synchronize()
        model.verify()
        instep.verify_params_across_processes(None, model.module)
    pair.oss.step()
    views = wrap(mlp(), gradient_as_bucket_view=True)
    with views.no_sync():
        ordinary(views, rank)
    views._adapter.reducer.reduce_now()  # on this thread, as a Run does
    del model, pair, views
    assert (torch.sim.contexts(), torch.sim.current_device()) == ({rank}, 0)


@on_simulator(2)
@pytest.mark.parametrize("has_kernels", [True, False])
def test_gradients_are_packed_by_the_cuda_kernels_or_else_by_aten(has_kernels, rank):
    torch.sim.set_has_kernels(has_kernels)
    for options in ({}, {"gradient_as_bucket_view": True}):
        check_steps(ddp := wrap(mlp(norm=True), **options), tolerance=1e-5)
    assert ("packing kernels" in torch.sim.take_counts()) == has_kernels
    ddp.module[0].bias.register_hook(lambda grad: grad * (math.nan if rank else 1))
    for _ in range(4):
        ordinary(ddp, rank)
        synchronize()
    assert [e.data["names"] for e in events(ddp, "warning")][:1] == [["0.bias"]]


# A host that waits for its device in backward.


def chain(count):
    def run(layers, x):
        return functools.reduce(lambda hidden, layer: layer(hidden).tanh(), layers[:count], x)

    return lambda model, rank: model(lambda ls: run(ls, batch(rank))).square().mean().backward()


def warmed_up(hooked=False, **options):
    ddp = wrap(Layers(), **options)
    if hooked:
        ddp.register_comm_hook(None, default_hooks.allreduce_hook)
    for _ in range(2):
        check(ddp, chain(4))
    return ddp


def waits_for_its_device(ddp):
    """As a kernel's first launch makes a host do, once it has started the last layer's buckets."""
    ddp.module.layers[2].weight.register_hook(lambda _: time.sleep(0.05))
    ddp.module.layers[0].weight.register_hook(lambda _: synchronize())


def weightless(model, rank):
    model.set_batch_weight(0)
    chain(4)(model, rank)


@on_accelerators(2, deadline=30)
@pytest.mark.parametrize("hooked", [False, True])
def test_a_host_may_wait_for_its_device_whatever_its_peer_leaves_out(rank, hooked):
    ddp = warmed_up(hooked)
    waits_for_its_device(ddp)
    for peer in (chain(3), chain(1), weightless, lambda model, _: model.skip_backward()):
        check(ddp, lambda model, r, peer=peer: (peer if r else chain(4))(model, r))
    with ddp.join():
        for _ in range(0 if rank else 2):
            chain(4)(ddp, rank)
    hook = ddp.module.layers[3].weight.register_hook(lambda _: 1 / (1 - rank) and None)
    with pytest.raises(ZeroDivisionError if rank else instep.DesyncError, match=r"zero|raised on"):
        chain(4)(ddp, rank)
    hook.remove()
    check(ddp, chain(4))


@on_accelerators(3)
@pytest.mark.parametrize("views", [False, True])
def test_a_parameter_that_was_sent_and_that_no_rank_used_keeps_its_gradient(rank, views):
    ddp = warmed_up(gradient_as_bucket_view=views)
    weight, bias = ddp.module.layers[3].parameters()
    weight.grad += rank
    kept, before, bias.grad = weight.grad, weight.grad.clone(), None
    chain(3)(ddp, rank)
    assert weight.grad is kept
    assert kept.equal(before)
    assert bias.grad is None


# Hooks that run on the device's threads.


@on_accelerators(2)
@pytest.mark.parametrize("has_side_stream", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_backward_that_raised_has_ended_its_step_before_the_user_hears(
    rank, device, has_side_stream, set_to_none
):
    if has_side_stream:
        torch.accelerator.set_stream(torch.Stream(device))
    ddp = warmed_up()
    for attempt in range(8):
        fails = rank == 1 or attempt % 2 == 0
        layer = ddp.module.layers[2 * rank]
        hook = layer.weight.register_hook(lambda _, fails=fails: 1 / (not fails) and None)
        with pytest.raises(ZeroDivisionError if fails else instep.DesyncError):
            chain(4)(ddp, rank)
        ddp.zero_grad(set_to_none)
        hook.remove()
        check(ddp, chain(4), clear=False)


@on_simulator(2)
def test_a_backward_that_ran_out_of_memory_needs_no_more_than_a_bucket_to_end(rank):
    model = nn.Sequential(*[nn.Linear(256, 256, bias=False) for _ in range(8)])
    ddp, x = wrap(model), torch.ones(1, 256).to(here())
    for _ in range(2):
        ddp(x).sum().backward()
    ddp.zero_grad()
    model[7].weight.register_hook(lambda _: 1 / 0)
    torch.sim.reset_peak_memory_stats()
    before = torch.sim.memory_allocated()
    with pytest.raises(ZeroDivisionError):
        ddp(x).sum().backward()
    assert torch.sim.max_memory_allocated() - before < 2.5 * model[0].weight.nbytes


@on_simulator(2)
def test_a_split_model_in_reentrant_checkpoints_makes_one_step():
    def turn(model, rank, step):
        def save(function, x):
            return checkpoint(function, x.to(places[step % 2]), use_reentrant=True)

        model.set_batch_weight(1 + 9 * rank)
        nested = functools.partial(save, model)
        save(nested, save(model, batch(rank).requires_grad_())).square().mean().backward()

    places = ["sim:0", "sim:1", "cpu"]
    ddp = wrap(split(*places))
    check_steps(ddp, turn, steps=6)
    assert ddp.stats()["steps"] == 6


@on_simulator(2)
def test_a_penalty_whose_graph_several_threads_made_is_averaged():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(6).to(here()))

        def forward(self, x):
            return x.to(here()) * self.weight

    def turn(model, rank, step):
        x = batch(rank, step).cpu().requires_grad_()
        (slope,) = torch.autograd.grad(model(x), x, batch(rank), create_graph=True)
        slope.square().sum().backward()

    check_steps(wrap(Scale()), turn)
