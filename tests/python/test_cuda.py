"""On a GPU. ``make gpu`` runs these alone; without one they are skipped."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import instep
from oracle import (
    assert_gradients,
    batch,
    check_steps,
    events,
    gradients,
    mean_gradients,
    mlp,
    wrap,
)
from ranks import die, launch, meet
from sharded import Pair

CARDS = torch.cuda.device_count()  # which leaves CUDA uninitialised, so ranks can still be forked


def needs(cards, *values, name):
    skip = pytest.mark.skipif(cards > CARDS, reason=f"needs {cards} CUDA device(s)")
    return pytest.param(*values, id=name, marks=skip)


NCCL_ALONE = needs(1, ("nccl", 1), name="nccl-on-one-rank")
GLOO_PAIR = needs(1, ("gloo", 2), name="two-ranks-share-a-card")
NCCL_PAIR = needs(2, ("nccl", 2), name="nccl-on-two-cards")
# Keeps the tests that name no stream honest where there is no GPU.
REHEARSAL = pytest.param(("cpu:gloo", 2), id="rehearsal-on-the-cpu")


def on_gpus(*setups, **options):
    def decorate(body):
        @pytest.mark.parametrize("setup", setups)
        def test(setup):
            backend, size = setup

            def choose_card(rank):
                if not backend.startswith("cpu"):
                    torch.cuda.set_device(rank % CARDS)

            device = "cpu" if backend.startswith("cpu") else "cuda"
            launch(
                lambda rank: body(rank, size, device),
                size,
                backend=backend,
                before=choose_card,
                **options,
            )

        return test

    return decorate


def turn_on(device):
    return lambda model, rank, step=0: (
        model(batch(rank, step).to(device)).square().mean().backward()
    )


class Zoo(nn.Module):
    def __init__(self, device, dtypes):
        super().__init__()
        lengths = [0, 1, 3, 1027, *[5] * 1300, 2_200_001]
        self.params = nn.ParameterList(
            torch.randn(n, dtype=dtype, device=device) for dtype in dtypes for n in lengths
        )

    def forward(self, factor):
        return sum((p * factor).abs().double().sum() for p in self.params)


@on_gpus(NCCL_ALONE, GLOO_PAIR, NCCL_PAIR)
def test_every_dtype_and_size(rank, size, device):
    for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64):
        for options in ({}, {"gradient_as_bucket_view": True}):
            ddp = wrap(Zoo(device, [dtype]), bucket_cap_mb=None, **options)
            check_steps(ddp, lambda model, r, step: model(1 + r + step).backward(), steps=2)


@on_gpus(REHEARSAL, NCCL_ALONE, GLOO_PAIR, NCCL_PAIR)
def test_buffers_hooks_and_compression(rank, size, device):
    for hook in (None, default_hooks.allreduce_hook, default_hooks.bf16_compress_hook):
        torch.manual_seed(rank)
        ddp = wrap(mlp(norm=True).to(device))
        if hook:
            ddp.register_comm_hook(None, hook)
        check_steps(ddp, turn_on(device), tolerance=1e-2 if hook else 1e-5)
        ddp.verify()


@on_gpus(REHEARSAL, GLOO_PAIR, NCCL_PAIR)
def test_a_model_split_between_the_cpu_and_a_card(rank, size, device):
    model = mlp()
    model[2:].to(device)
    model[2].register_forward_pre_hook(lambda _, inputs: inputs[0].to(device))
    check_steps(wrap(model), turn_on("cpu"), tolerance=1e-5)


@on_gpus(NCCL_ALONE, GLOO_PAIR, NCCL_PAIR)
def test_device_ids_move_the_inputs(rank, size, device):
    ddp = wrap(mlp().to(device), device_ids=[torch.cuda.current_device()])
    assert ddp(batch(rank)).is_cuda


@on_gpus(NCCL_ALONE, GLOO_PAIR, NCCL_PAIR)
def test_forward_and_backward_on_a_slow_side_stream(rank, size, device):
    def turn(model, rank, step):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            output = model(batch(rank, step).to(device))
            output.register_hook(lambda _: torch.cuda._sleep(50_000_000))
            output.square().mean().backward()
        torch.cuda.current_stream().wait_stream(side)

    side = torch.cuda.Stream()
    check_steps(wrap(mlp().to(device)), turn, tolerance=1e-5)


@on_gpus(NCCL_ALONE, NCCL_PAIR)
def test_a_healthy_step_never_waits_for_the_device(rank, size, device):
    ddp, x = wrap(mlp(norm=True).to(device)), batch(rank).to(device)
    for step in range(20):
        torch.cuda.set_sync_debug_mode("error" if step > 1 else "default")
        ddp(x).sum().backward()
    assert ddp.stats()["buckets_started_early"] > 0


@on_gpus(NCCL_ALONE, NCCL_PAIR)
def test_a_step_can_be_captured_in_a_graph(rank, size, device):
    x, side, graph = batch(rank).to(device), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    model = mlp().to(device)
    expected = mean_gradients(model, lambda m, r: turn_on(device)(m, r, 1), range(size))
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


@on_gpus(GLOO_PAIR, NCCL_PAIR)
def test_sync_batch_norm_beside_unused_parameters(rank, size, device):
    model = nn.ModuleList([mlp(1, norm=True), *(mlp(1) for _ in range(size))]).to(device)
    alone = copy.deepcopy(model)
    hidden = alone[0](torch.cat([batch(r) for r in range(size)]).to(device)).chunk(size)
    (sum(alone[1 + r](hidden[r]).square().mean() for r in range(size)) / size).backward()
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    model.forward = lambda x: model[1 + rank](model[0](x))
    ddp = wrap(model)
    for _ in range(3):
        ddp.zero_grad()
        turn_on(device)(ddp, rank)
        assert_gradients(model, gradients(alone), 1e-4)


@on_gpus(REHEARSAL, GLOO_PAIR, NCCL_PAIR)
def test_drift_and_nan_are_named(rank, size, device):
    ddp = wrap(mlp().to(device))
    ddp.module[4].bias.data[-1] += rank
    for step in range(100):
        if (rank, step) == (1, 95):
            ddp.module[2].bias.register_hook(lambda grad: grad * math.nan)
        ddp.zero_grad()
        turn_on(device)(ddp, rank)
        ddp.module[0].bias.grad.sum().item()
    found = [(e.data["cause"], e.data["names"], e.data["ranks"]) for e in events(ddp, "warning")]
    looks = device == "cpu" or instep._C.cuda_kernels == "built"
    assert found == [("drift", ["4.bias"], [1]), ("non_finite", ["2.bias"], [1])][: 1 + looks]


@on_gpus(REHEARSAL, GLOO_PAIR, NCCL_PAIR, dying=[1])
def test_after_a_mismatch_and_a_loss_the_model_can_be_saved(rank, size, device):
    with pytest.raises(instep.MismatchError):
        wrap(mlp(1 + rank).to(device))
    ddp = wrap(mlp().to(device))
    check_steps(ddp, turn_on(device), tolerance=1e-5)
    meet()
    if rank == 1:
        die()
    with pytest.raises(instep.PeerLostError, match="lost rank 1"):
        turn_on(device)(ddp, rank)
    assert all(value.cpu().isfinite().all() for value in ddp.state_dict().values())
    if dist.get_backend() == "nccl":
        dist.group.WORLD.abort()


@on_gpus(REHEARSAL, NCCL_ALONE, GLOO_PAIR, NCCL_PAIR)
def test_sharded_training_clips_and_checkpoints(rank, size, device):
    pair = Pair(mlp().to(device))
    pair.train(3, turn_on(device))
    pair.backward(turn_on(device))
    expected = nn.utils.clip_grad_norm_(pair.twin.parameters(), 0.01)
    torch.testing.assert_close(pair.oss.clip_grad_norm(0.01), expected)
    pair.step()
    pair.oss.load_state_dict(pair.oss.state_dict())
    pair.train(2, turn_on(device))
