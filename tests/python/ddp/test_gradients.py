"""The mean itself, on every transport and number of ranks."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep
from devices import here
from oracle import (
    Layers,
    assert_gradients,
    assert_same_everywhere,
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
from ranks import ALL_SIZES, EVERY, gathered, on_every_device, on_ranks

pytestmark = pytest.mark.shares_ranks


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        dtypes = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
        dtypes += [torch.complex64, torch.complex128]
        self.plain = nn.ParameterList(torch.randn(n, dtype=d) for n in (1, 37) for d in dtypes)
        self.odd = nn.ParameterList(
            [
                torch.randn(()),
                torch.randn(0, 3),
                torch.randn(5, 3).t(),
                torch.randn(4, 6).to(here())[:, ::2],
                torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
                torch.randn(600_001),  # wraps around the ring, and travels in place over c10d
            ]
        )
        self.to(here())

    def forward(self, seed):
        noise = torch.Generator().manual_seed(seed)
        terms = (p * torch.randn(p.shape, generator=noise).to(p) for p in self.parameters())
        return sum(term.conj().abs().square().sum().double() for term in terms)


@on_every_device(*ALL_SIZES, transports=EVERY, soak=(4, 7))
@pytest.mark.parametrize("options", [{"bucket_cap_mb": None}, {"gradient_as_bucket_view": True}])
def test_every_dtype_and_layout_gets_the_mean_with_the_same_bits(transport, device, options):
    ddp = wrap(Zoo(), **options)
    check_steps(ddp, lambda model, rank, step: model(10 * step + rank).backward(), steps=2)
    if device.type == "cpu":
        assert ddp.stats()["transport"] == transport.replace("hosts", "shm+c10d")
    assert ddp.module.odd[4].grad.is_contiguous(memory_format=torch.channels_last)


@on_every_device(*ALL_SIZES, transports=EVERY)
def test_parameters_and_buffers_start_from_rank_zero(rank, device):
    def make(seed):
        torch.manual_seed(seed)
        model = Zoo()
        model.plain[0].requires_grad_(False)
        model.register_buffer("count", torch.randint(1000, (3,)))
        model.register_buffer("mask", torch.rand(5) > 0.5)
        model.to(device).register_buffer("expanded", torch.randn(1).to(device).expand(4))
        return model

    torch.testing.assert_close(
        wrap(make(rank)).module.state_dict(), make(0).state_dict(), atol=0, rtol=0
    )


@on_every_device(*ALL_SIZES, transports=EVERY)
def test_each_rank_may_use_different_parameters(size):
    def turn(model, rank, step):
        model(lambda layers: layers[(rank + step) % 3](batch(rank))).sum().backward()

    ddp = wrap(Layers(4))
    check_steps(ddp, turn, steps=5)
    assert ddp.module.layers[3].weight.grad is None


@on_every_device(2, 3, transports=EVERY)
def test_no_sync_stays_local_and_the_next_step_averages_it_all(rank):
    ddp = wrap(Layers())

    def accumulate(model, rank):
        with model.no_sync():
            model(lambda layers: layers[rank](batch(rank))).sum().backward()

    def turn(model, rank, step):
        accumulate(model, rank)
        model(lambda layers: layers[0](batch(rank, step))).sum().backward()

    check_steps(ddp, turn)
    ddp.zero_grad()
    accumulate(ddp, rank)
    assert_gradients(ddp.module, mean_gradients(ddp.module, accumulate, [rank]))


@on_every_device(3, transports=EVERY)
@pytest.mark.parametrize("views", [False, True])
def test_gradients_that_are_kept_or_zeroed_in_place_accumulate(views):
    def turn(model, rank, step):
        model(lambda layers: layers[(rank * step) % 4](batch(rank))).sum().backward()

    ddp = wrap(Layers(), gradient_as_bucket_view=views)
    check_steps(ddp, turn, steps=4, clear=False)
    ddp.zero_grad(set_to_none=False)
    check_steps(ddp, turn, clear=False)


@on_every_device(4, transports=EVERY)
def test_subgroups_train_apart(rank):
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    torch.manual_seed(rank)
    check_steps(wrap(mlp(), process_group=groups[rank % 2]))
    with pytest.raises(instep.Error, match="not a member"):
        wrap(mlp(), process_group=groups[1 - rank % 2])


@on_every_device(2, transports=EVERY)
def test_training_matches_torchs_ddp_with_batch_norm(rank):
    results = []
    for wrapper in (wrap, nn.parallel.DistributedDataParallel):
        torch.manual_seed(rank)
        ddp = wrapper(mlp(norm=True))
        optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1, momentum=0.9)
        for step in range(10):
            optimizer.zero_grad()
            ordinary(ddp, rank, step)
            optimizer.step()
        with torch.no_grad():
            results.append((ddp.eval()(batch(0)), ddp.state_dict()))
    torch.testing.assert_close(*results)


@on_every_device(2, transports=EVERY)
def test_the_plan_follows_arrivals_with_unused_parameters_last(rank):
    ddp = wrap(Layers())
    for _ in range(2):
        ddp(lambda layers: layers[0](layers[2](layers[1](batch(rank))))).sum().backward()
    order = [names[0].split(".")[1] for names in events(ddp, "plan")[-1].data["buckets"]]
    assert order == list("00221133")
    assert ddp.stats()["unused_parameters"] == ["layers.3.weight", "layers.3.bias"]


@on_ranks(2, transports=["shm"])
def test_buckets_start_while_backward_runs(rank):
    ddp = wrap(mlp())
    output = ddp(batch(rank))
    output.register_hook(lambda _: dist.barrier())  # so that both have begun the step
    output.sum().backward()
    assert ddp.stats()["buckets_started_early"] == 6


@on_every_device(2, transports=EVERY)
def test_a_gradient_that_shares_its_storage_is_not_averaged_under_others():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.position = mlp(), nn.Parameter(torch.randn(4, 6).to(here()))

        def forward(self, x):
            return self.body(x) + self.position.unsqueeze(0)

    def turn(model, rank, step):
        output = model(batch(rank, step)[None])
        output.register_hook(lambda _: dist.barrier() if model is ddp else None)
        output.square().sum().backward()

    ddp = wrap(Positions())
    check_steps(ddp, turn)


@on_every_device(2, 3, transports=EVERY)
def test_the_users_collectives_inside_backward_never_pair_with_ours(rank, size, device):
    def tally(_):
        total = torch.ones(6, device=device)
        dist.all_reduce(total)
        assert total.tolist() == [size] * 6

    def turn(model, rank, step):
        def forward(layers):
            hidden = layers[0](batch(rank, step))
            if model is ddp:
                hidden.register_hook(tally)
            return layers[1 + rank](hidden)

        model(forward).sum().backward()

    ddp = wrap(Layers())
    check_steps(ddp, turn)


@on_every_device(3, transports=EVERY)
def test_half_precision_does_not_overflow_in_the_sum(device):
    ddp = wrap(nn.Linear(1, 1, bias=False).half())
    ddp(torch.full((1, 1), 49152.0, device=device).half()).sum().backward()
    assert ddp.module.weight.grad.item() == pytest.approx(49152, rel=1e-3)


@on_ranks(2, 3, transports=EVERY)
def test_float16_keeps_its_largest_and_smallest_numbers(rank):
    limits = torch.tensor([65504, -65504, 2**-24]).half()
    ddp = wrap(nn.Linear(3, 1, bias=False).half())
    for weight in (1, 1 + rank, 0.1 + 7 * rank, rank == 1):
        ddp.zero_grad()
        ddp.set_batch_weight(weight)
        ddp(limits).backward()
        assert ddp.module.weight.grad[0].tolist() == limits.tolist()


def test_ranks_move_data_on_no_more_threads_than_they_have_cores_for():
    threads_for = instep._comm.topology.threads_for
    assert threads_for([(16, 16, 0)] * 4) == threads_for([(4, 64, 0), (6, 64, 0)]) == 4
    assert threads_for([(4, 4, 0), (4, 4, 4)]) == 4
    assert (threads_for([(2, 2, 0)] * 3), threads_for([(32, 64, 0)] * 2)) == (1, 8)


@on_ranks(2, 3, transports=["shm"])
def test_several_threads_give_the_same_bits_and_find_what_is_not_finite(rank, size, monkeypatch):
    monkeypatch.setattr(instep._comm.topology, "has_spare_cores", lambda _: False)
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(instep._comm.bootstrap, "threads_for", lambda _, t=threads: t)
        torch.manual_seed(0)
        ddp = wrap(nn.Sequential(nn.Linear(1, 1000), nn.Linear(1000, 1001)), bucket_cap_mb=25)
        torch.set_num_threads(threads)
        ddp.module[1].weight.register_hook(lambda g: g.index_fill(0, torch.tensor(300), math.inf))
        ddp(torch.full((1, 1), rank + 0.1)).sum().backward()
        results.append(ddp.module[1].weight.grad)
        assert events(ddp, "warning")[0].data["names"] == ["1.weight"] * size
    assert torch.equal(*results)


@on_ranks(2, 3, transports=["shm"])
def test_a_worker_thread_gives_the_same_bits(rank, monkeypatch):
    results = []
    for spare in (False, True, rank == 0):
        monkeypatch.setattr(instep._comm.topology, "has_spare_cores", lambda _, spare=spare: spare)
        torch.manual_seed(0)
        ddp = wrap(Zoo())
        for step in range(4):
            ddp(10 * step + rank).backward()
        results.append(gradients(ddp))
    torch.testing.assert_close(results[1:], results[:1] * 2, atol=0, rtol=0)
    assert_same_everywhere(results[-1])


@on_every_device(2, transports=EVERY)
def test_gradients_are_averaged_where_they_lie(rank):
    ddp = wrap(mlp())
    addresses = {}
    for param in ddp.parameters():
        param.register_post_accumulate_grad_hook(lambda p: addresses.update({p: p.grad.data_ptr()}))
    check(ddp)
    assert all(param.grad.data_ptr() == addresses[param] for param in ddp.parameters())
    assert len(set(gathered(ddp.module[0].bias.grad.sum().item()))) == 1
