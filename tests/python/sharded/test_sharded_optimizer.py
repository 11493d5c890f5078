"""OSS gives the plain optimizer's results from 1/N of its state."""

import copy
import functools
import math
import pickle
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import instep
from devices import here
from instep._sharded.optimizer_traits import _ELEMENTWISE
from instep._sharded.partition import Partitioner, Size
from oracle import WIDTH, Layers, assert_same_everywhere, batch, evaluate, mlp, ordinary
from ranks import EVERY, die, gathered, meet, on_every_device, on_ranks
from sharded import WRAPPERS, Pair, plain, scaler, sharded, state_elements, torchs

pytestmark = pytest.mark.shares_ranks

SHM = {"transports": ["shm"]}


def matrices(module):
    return [param for param in module.parameters() if param.dim() == 2]


class Normalised(optim.SGD):
    """Looks at each tensor as a whole, though its base class does not."""

    @torch.no_grad()
    def step(self, closure=None, boost=1):
        for group in self.param_groups:
            group["calls"] = group.get("calls", 0) + 1
            for param in group["params"]:
                if param.grad is not None:
                    self.state[param].setdefault("past", []).append(param.grad.clone())
                    param.sub_(param.grad / param.grad.norm(), alpha=boost * group["lr"])


@on_ranks(2, 3, 4, transports=["shm", "c10d"], soak=[2, 4])
def test_twenty_steps_equal_plain_ddp_with_the_plain_optimizer(rank):
    cases = [
        (optim.SGD, nn.Module.parameters, {"momentum": 0.9}, 1e-5),
        (optim.AdamW, nn.Module.parameters, {"eps": 1e-4}, 1e-4),
        (optim.Muon, matrices, {}, 2e-3),  # which iterates in bfloat16
    ]
    for kind, choose, defaults, tolerance in cases:
        module = mlp(norm=True).double()
        twin = copy.deepcopy(module)
        oss = instep.OSS(choose(module), kind, lr=0.01, **defaults)
        sides = [
            (instep.ShardedDataParallel(module, oss), oss),
            (plain(twin, None), kind(choose(twin), lr=0.01, **defaults)),
        ]
        for step in range(20):
            for model, optimizer in sides:
                model.zero_grad()
                model(batch(rank, step).double()).square().mean().backward()
                optimizer.step()
        torch.testing.assert_close(module.state_dict(), twin.state_dict(), atol=tolerance, rtol=0)
        evaluate(sides[0][0])
        assert_same_everywhere(module.state_dict())


@pytest.mark.parametrize("wrap", WRAPPERS)
@on_every_device(1, 3, **SHM)
def test_every_kind_of_optimizer_under_every_wrapper(wrap):
    fused = functools.partial(optim.Adam, fused=True)
    for kind in [*_ELEMENTWISE * (wrap is sharded), fused, optim.Adafactor, Normalised]:
        pair = Pair(optim=kind, wrap=wrap)
        pair.train(tolerance=1e-4)
        whole = kind in (optim.Adafactor, Normalised) or dist.get_world_size() == 1
        assert any(member.is_split for member in pair.oss._shards.params) != whole


@pytest.mark.parametrize("seed", range(4))
def test_pieces_cover_each_tensor_and_no_rank_holds_over_five_percent_too_much(seed):
    chance = random.Random(seed)
    for _ in range(100):
        ranks = chance.choice([1, 2, 3, 4, 7, 64])
        partitioner, loads = Partitioner(ranks), [0] * ranks
        for _ in range(chance.randint(1, 3)):
            counts = [int(10 ** chance.uniform(0, 6)) for _ in range(chance.randint(0, 20))]
            sizes = [Size(count, chance.choice([2, 4]), True) for count in [*counts, 0, 5000]]
            for size, pieces in zip(sizes, partitioner.assign(sizes), strict=True):
                ends = [piece.start + piece.length for piece in pieces]
                assert [piece.start for piece in pieces] + [size.elements] == [0, *ends]
                assert [p.owner for p in pieces] == sorted({p.owner for p in pieces})
                for piece in pieces:
                    loads[piece.owner] += piece.length * size.width
            assert max(loads) <= 1.05 * sum(loads) / ranks


@on_every_device(4, **SHM)
def test_one_huge_tensor_is_shared_evenly_and_frozen_ones_do_not_count(rank, size):
    module = nn.Sequential(nn.Embedding(5000, WIDTH), mlp(), nn.Linear(WIDTH, 9000))
    module[2].requires_grad_(False)
    pair = Pair(module)
    pair.train(
        2,
        lambda model, r, step: model(torch.tensor([r, step]).to(here())).square().mean().backward(),
    )
    held = gathered(state_elements(pair.oss.optim))
    assert sum(held) == state_elements(pair.plain)
    assert max(held) <= 1.05 * sum(held) / size
    assert state_elements(pair.oss) == held[rank]


@pytest.mark.parametrize("kind", [optim.Adam, optim.Adafactor])
@on_every_device(4, **SHM)
def test_more_ranks_than_parameters_or_elements(kind):
    pair = Pair(nn.Linear(1, 2, bias=False), kind)
    pair.train(3, lambda model, r, step: model(batch(r, step)[:, :1]).square().mean().backward())
    pair.compare_state(pair.oss.state_dict())


@on_every_device(2)
def test_a_parameter_with_no_gradient_is_left_alone():
    def turn(model, rank, step):
        used = [0, 1 + rank] if step % 2 else [0]
        model(lambda layers: sum(layers[i](batch(rank)).square().mean() for i in used)).backward()

    pair = Pair(Layers(), weight_decay=0.5)
    untouched = pair.module.layers[3].weight.clone()
    pair.train(6, turn)
    assert pair.module.layers[3].weight.equal(untouched)
    pair.compare_state(pair.oss.state_dict())


@on_every_device(2, **SHM)
def test_groups_schedulers_and_groups_added_later():
    def choose(module):
        return [{"params": module[0].parameters(), "lr": 0.1}, {"params": module[2].parameters()}]

    pair = Pair(choose=choose, betas=(0.8, 0.9))
    both = [(pair.oss, pair.module), (pair.plain, pair.twin)]
    schedulers = [optim.lr_scheduler.OneCycleLR(o, 0.05, total_steps=9) for o, _ in both]
    for _ in range(3):
        pair.train(1)
        for scheduler in schedulers:
            scheduler.step()
    for optimizer, module in both:
        module.zero_grad()
        optimizer.add_param_group({"params": module[4].parameters(), "weight_decay": 0.3})
    pair.train()
    pair.compare_state(pair.oss.state_dict())


@on_every_device(2, **SHM)
def test_step_takes_a_closure_and_passes_on_keywords_and_what_the_optimizer_notes(rank):
    pair = Pair(optim=Normalised)
    pair.steps += 1
    pair.twin_backward(ordinary, pair.ranks)
    pair.plain.step(boost=3)
    with torch.no_grad():
        assert pair.oss.step(lambda: ordinary(pair.model, rank, 1) or "loss", boost=3) == "loss"
    pair.compare()
    pair.compare_state(pair.oss.state_dict())
    assert pair.oss.param_groups[0]["calls"] == 1


@pytest.mark.parametrize("wrap", WRAPPERS)
@on_every_device(3, **SHM)
def test_clipping(wrap):
    pair = Pair(optim=optim.SGD, wrap=wrap, lr=1.0)
    for limit, order in [(0.01, 2), (0.01, 1), (0.01, math.inf), (0.01, 3), (1e6, 2)]:
        pair.backward()
        expected = nn.utils.clip_grad_norm_(pair.twin.parameters(), limit, order)
        torch.testing.assert_close(pair.oss.clip_grad_norm(limit, order), expected)
        pair.step(1e-6)
    pair.backward()
    norm = pair.oss.clip_grad_norm(
        0.01, filter_params_fn=lambda ps: (p for p in ps if p.dim() == 2)
    )
    torch.testing.assert_close(norm, nn.utils.get_total_norm(p.grad for p in matrices(pair.twin)))
    nn.utils.clip_grads_with_norm_(pair.twin.parameters(), 0.01, norm)
    pair.step(1e-6)
    assert pair.oss.clip_grad_norm(1) == 0


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("clips", [False, True])
@on_every_device(3, **SHM)
def test_under_loss_scaling_all_ranks_skip_together(rank, wrap, clips):
    pair, scaling = Pair(optim=optim.SGD, wrap=wrap), scaler(init_scale=1024)
    for pair.steps in range(4):
        overflows = pair.steps == 1
        loss = pair.model(batch(rank, pair.steps)).square().mean()
        # One element, which one rank owns.
        loss = loss + pair.module[0].weight[0, 0] * (math.inf if overflows and rank == 1 else 0)
        scaling.scale(loss).backward()
        if clips:
            scaling.unscale_(pair.oss)
            pair.oss.clip_grad_norm(0.05)
        scaling.step(pair.oss)
        scaling.update()
        pair.oss.zero_grad()
        if not overflows:
            pair.twin_backward(ordinary, pair.ranks)
            nn.utils.clip_grad_norm_(pair.twin.parameters(), 0.05 if clips else math.inf)
        pair.step(1e-6)
    assert scaling.get_scale() == 512


@on_every_device(2)
def test_mixed_dtypes_memory_formats_and_odd_shapes():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.each = nn.ParameterList(
                [
                    torch.randn(5, 7, dtype=torch.float64),
                    torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
                    torch.randn(9, 4).t(),
                    torch.randn(8, 8)[:, ::2],
                    torch.randn(31, dtype=torch.complex64),
                    torch.randn(()),
                    torch.empty(0, 3),
                ]
            )

        def forward(self, seed):
            noise = torch.Generator().manual_seed(seed)
            return sum(
                (p * torch.randn(p.shape, generator=noise).to(here())).abs().sum()
                for p in self.each
            )

    pair = Pair(Mixed())
    pair.train(3, lambda model, rank, step: model(10 * step + rank).backward())
    pair.compare_state(pair.oss.state_dict())

    pair = Pair(mlp().bfloat16(), optim.SGD, momentum=0.5)
    pair.train(3, lambda m, r, s: m(batch(r, s).bfloat16()).sum().backward(), tolerance=0.02)


@on_every_device(2, **SHM)
def test_parameters_may_be_cast_frozen_or_given_new_memory_later():
    def turn(model, rank, step):
        model(batch(rank, step).double()).square().mean().backward()

    pair = Pair(mlp().requires_grad_(False), optim.SGD, momentum=0.9)
    for module in (pair.module, pair.twin):
        module.double()[2].requires_grad_(True)
    pair.train(2, turn)
    for module in (pair.module, pair.twin):
        module.requires_grad_(True)[2].requires_grad_(False)
        module[0].weight.data = module[0].weight.data * 2
    pair.train(2, turn)
    pair.module[0].weight.data = pair.module[0].weight.data.t().contiguous().t()
    with pytest.raises(instep.Error, match=r"0.weight changed its shape or memory format"):
        pair.oss.step()


@on_every_device(4, transports=["shm", "c10d"])
def test_subgroups(rank):
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    pair = Pair(group=groups[rank % 2])
    pair.train()
    pair.oss.consolidate_state_dict(1)
    if rank >= 2:
        pair.compare_state(pair.oss.state_dict())

    # Replicated over all ranks, and sharded within each half.
    pair = Pair(group=groups[rank % 2], wrap=lambda module, oss, **_: sharded(module, oss))
    pair.ranks = range(4)
    pair.train()


@on_every_device(2, **SHM)
def test_parameters_sent_as_float16_stay_equal_and_lose_no_small_updates():
    param = nn.Parameter(torch.ones(100, device=here()))
    oss = instep.OSS([param], lr=1e-5, broadcast_fp16=True)
    for _ in range(200):
        param.grad = torch.ones_like(param)
        oss.step()
        assert param.equal(param.half().float())
    assert_same_everywhere({"param": param})
    torch.testing.assert_close(param.data.cpu(), torch.full([100], 0.998), atol=3e-4, rtol=0)


@on_ranks(2, **SHM)
def test_a_step_invalidates_saved_graphs_on_every_rank(rank):
    pair = Pair(optim=optim.Adafactor, wrap=torchs)
    pair.backward()
    losses = [param.square().sum() for param in pair.module.parameters()]
    pair.oss.step()
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@on_ranks(2, **SHM)
def test_bad_arguments_are_refused_on_every_rank():
    def params():
        return mlp().parameters()

    with pytest.raises(ValueError, match="LBFGS cannot be sharded: its step looks at all"):
        instep.OSS(params(), optim.LBFGS)
    with pytest.raises(ValueError, match="2D"):
        instep.OSS(nn.Linear(3, 3).parameters(), optim.Muon)
    with pytest.raises(TypeError, match=r"optim must be an optimizer class, like .*, not SGD"):
        instep.OSS(params(), optim.SGD(params()))
    with pytest.raises(ValueError, match="empty parameter list"):
        instep.OSS([])
    oss = instep.OSS(params())
    with pytest.raises(ValueError, match="recipient_rank must be -1 or a rank from 0 to 1"):
        oss.consolidate_state_dict(2)
    with pytest.raises(ValueError, match="norm_type cannot be 0"):
        oss.clip_grad_norm(1, 0)
    with pytest.raises(instep.Error, match="Save or copy its state_dict"):
        copy.deepcopy(oss)


class Lamb(optim.Optimizer):
    """It may limit the norm of all gradients together, and add noise."""

    def __init__(self, params, lr, limit=None, noise=0.0):
        super().__init__(params, {"lr": lr, "limit": limit, "noise": noise})

    @torch.no_grad()
    def step(self):
        pairs = [(group, p) for group in self.param_groups for p in group["params"]]
        norm = sum(p.grad.square().sum() for _, p in pairs) ** 0.5
        for group, p in pairs:
            gradient = p.grad * min(1, group["limit"] / norm) if group["limit"] else p.grad
            moment = self.state[p].setdefault("moment", torch.zeros_like(p)).lerp_(gradient, 0.1)
            p -= group["lr"] * p.norm() / moment.norm() * moment
            p += group["noise"] * (torch.randn_like(p) + random.random())


class FussyLamb(Lamb):
    """It steps only after train(), and only tensors that fill a block."""

    def train(self):
        self.is_training = True

    def step(self):
        assert self.is_training
        assert all(p.numel() > 4 for group in self.param_groups for p in group["params"])
        super().step()


@on_every_device(2)
def test_an_optimizer_that_takes_the_norm_of_all_gradients_is_refused_by_name():
    with pytest.raises(ValueError, match="FussyLamb cannot be sharded"):
        instep.OSS(mlp().parameters(), FussyLamb, lr=0.02, limit=1)
    instep.OSS(mlp().parameters(), FussyLamb, lr=0.02)
    for limit in (0.05, 1, 100):
        with pytest.raises(ValueError, match=r"Lamb cannot be sharded.*OSS\.clip_grad_norm"):
            instep.OSS(mlp().parameters(), Lamb, lr=0.02, limit=limit)
    Pair(optim=Lamb).train()
    module, generators = mlp(), (torch.get_rng_state(), random.getstate())
    instep.OSS(module.parameters(), Lamb, lr=0.02, noise=0.1)
    assert torch.equal(torch.get_rng_state(), generators[0])
    assert random.getstate() == generators[1]


@on_ranks(3)
def test_ranks_that_hold_different_parameters_are_told_which(rank):
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3 + (rank == 2)))
    with pytest.raises(instep.MismatchError) as caught:
        instep.OSS(module.named_parameters()).step()
    assert str(caught.value).splitlines()[1] == "  1.weight"
    assert "rank 2:    float32 [4, 4]" in str(caught.value)


@on_ranks(2)
def test_ranks_in_different_calls_are_told_and_can_go_on(rank):
    pair = Pair()
    pair.backward()
    with pytest.raises(instep.DesyncError, match=r"rank 1: OSS.clip_grad_norm\(6 gradients, 2.0\)"):
        pair.oss.clip_grad_norm(1) if rank else pair.oss.step()
    pair.step()


@on_ranks(2, **SHM)
def test_ranks_with_different_learning_rates_are_warned_once(rank, caplog):
    oss = instep.OSS(mlp().parameters(), lr=0.1 + rank)
    oss.step()
    oss.step()
    assert caplog.text.count("ranks have different values of lr,") == 1


@on_every_device(2)
def test_an_error_in_one_ranks_update_reaches_all_and_leaves_the_replicas_equal(rank):
    pair = Pair()
    pair.backward()
    if rank == 1:
        pair.oss.optim.register_step_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError if rank else instep.Error, match="division by zero"):
        pair.oss.step()
    pair.model.verify()


@on_every_device(2, transports=EVERY, dying=[1])
def test_a_rank_that_is_lost_before_the_step_is_named(rank):
    pair = Pair()
    pair.train(1)
    meet()
    if rank == 1:
        die()
    with pytest.raises(instep.PeerLostError, match=r"lost rank 1 in collective 2 \(OSS.step\)"):
        pair.oss.step()
    with pytest.raises(instep.PeerLostError, match="this optimizer cannot go on"):
        pair.oss.step()


@on_ranks(2)
def test_a_training_step_unpickles_nothing_from_a_peer(rank, monkeypatch):
    pair = Pair()
    pair.oss.param_groups[0]["betas"] = (0.9, 0.99 - rank / 100)  # so that the messages differ
    pair.backward()
    monkeypatch.setattr(pickle, "loads", None)
    norm = pair.oss.clip_grad_norm(0.01)
    pair.oss.step()
    torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(pair.twin.parameters(), 0.01))
    assert_same_everywhere(dict(pair.module.named_parameters()))
