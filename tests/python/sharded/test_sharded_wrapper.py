"""ShardedDataParallel leaves each rank its own part of the gradients, and is as right as DDP."""

import copy
import ctypes
import io
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import instep
from devices import here, synchronize
from oracle import WIDTH, Layers, assert_same_everywhere, batch, check, mlp, ordinary
from ranks import EVERY, die, meet, on_every_device, on_ranks
from sharded import Pair, sharded

pytestmark = pytest.mark.shares_ranks

SHM = {"transports": ["shm"]}


def linear(module=None, **options):
    """Under plain SGD a wrong gradient cannot hide."""
    return Pair(module, optim.SGD, **{"lr": 0.5, **options})


def chain(indices, rank, step, call=lambda layer, x: layer(x)):
    def run(layers):
        x = batch(rank, step).requires_grad_()
        for index in indices:
            x = call(layers[index], x).tanh()
        return x.square().mean()

    return run


def rank_dependent(model, rank, step):
    model(chain([0, 1 + (rank + step) % 2], rank, step)).backward()


def called_twice(model, rank, step):
    (model(chain([0, 1, 0], rank, step)) + model(chain([2], rank, step))).backward()


def reentrant(model, rank, step):
    def call(layer, x):
        return checkpoint(layer, x, use_reentrant=True)

    model(chain([3, 2, 3, 1][: 2 + (rank + step) % 3], rank, step, call)).backward()


def accumulating(model, rank, step):
    with model.no_sync():
        model(chain([3, 0], rank, step + 100)).backward()
    rank_dependent(model, rank, step)


def synchronising_twice(model, rank, step):
    rank_dependent(model, rank, step + 200)
    accumulating(model, rank, step)


def using_nothing(model, rank, step):
    model(chain([0, 1] if rank else [], rank, step)).backward()


def weighted(model, rank, step):
    model.set_batch_weight(1 + rank * step)
    accumulating(model, rank, step)


def skipping(model, rank, step):
    if rank == step % 2 or step % 3 == 0:
        model.skip_backward()
    else:
        rank_dependent(model, rank, step)


def differentiating_the_gradient(model, rank, step):
    loss = model(chain([0, 1], rank, step))
    (slope,) = torch.autograd.grad(loss, model.module.layers[0].weight, create_graph=True)
    (loss + slope.square().sum()).backward()


TURNS = [
    rank_dependent,
    called_twice,
    reentrant,
    accumulating,
    synchronising_twice,
    using_nothing,
    weighted,
    skipping,
    differentiating_the_gradient,
]


@pytest.mark.parametrize("buffer", [0, 50])
@on_every_device(3, transports=EVERY)
def test_any_ordinary_loop_is_right_with_no_flags(buffer):
    def wrap(module, oss, **options):
        return sharded(module, oss, reduce_buffer_size=buffer, **options)

    pair = linear(Layers(), wrap=wrap, weight_decay=0.1)
    for turn in TURNS:
        pair.train(3, turn, tolerance=2e-6)


@on_every_device(2, transports=EVERY)
def test_a_list_of_optimizers_one_closure_and_parameters_that_none_owns(rank):
    module = mlp(4)
    twin = copy.deepcopy(module)
    kinds = {0: optim.AdamW, 2: optim.SGD, 4: optim.Adagrad}
    ours = [instep.OSS(module[i].parameters(), kind, lr=0.1) for i, kind in kinds.items()]
    theirs = [kind(twin[i].parameters(), lr=0.1) for i, kind in kinds.items()]
    sides = [(sharded(module, ours[:2]), ours), (instep.DistributedDataParallel(twin), theirs)]
    for step in range(3):
        for model, optimizers in sides:

            def closure(model=model, step=step):
                model.zero_grad()
                ordinary(model, rank, step)

            for optimizer in optimizers:
                optimizer.step(closure)
        torch.testing.assert_close(module.state_dict(), twin.state_dict())
        for i in (4, 6):
            torch.testing.assert_close(module[i].weight.grad, twin[i].weight.grad)


@pytest.mark.parametrize(
    ("kind", "sparse"), [(optim.Adam, False), (optim.SGD, True), (optim.SparseAdam, True)]
)
@on_every_device(2, transports=EVERY)
def test_embeddings(rank, kind, sparse):
    module = nn.Embedding(50, WIDTH, sparse=sparse).to(here())
    twin = copy.deepcopy(module)
    oss = instep.OSS(module.parameters(), kind, lr=0.1)
    sides = [
        (sharded(module, oss), oss),
        (instep.DistributedDataParallel(twin), kind(twin.parameters(), lr=0.1)),
    ]
    for step in range(4):
        for model, optimizer in sides:
            optimizer.zero_grad()
            model(torch.tensor([step, 30 + rank, 49]).to(here())).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(module.weight, twin.weight)
    oss.load_state_dict(sides[1][1].state_dict())


@on_every_device(2, **SHM)
def test_every_way_to_clear_a_gradient_clears_it():
    def by_hand(model):
        for param in model.parameters():
            param.grad.data.zero_()

    pair = linear()
    for clear in [
        pair.model.zero_grad,
        pair.module.zero_grad,
        lambda: pair.module.zero_grad(set_to_none=False),
        lambda: pair.oss.zero_grad(set_to_none=False),
        lambda: by_hand(pair.module),
        lambda: torch._foreach_zero_([param.grad for param in pair.module.parameters()]),
    ]:
        pair.backward()
        with pair.model.no_sync():
            pair.backward()
        clear()
        pair.twin.zero_grad()
        pair.train(1, tolerance=1e-6)


@on_every_device(2, **SHM)
def test_gradients_can_be_changed_in_place():
    pair = linear()
    pair.backward()
    for module in (pair.module, pair.twin):
        for param in module.parameters():
            param.grad /= 3
            param.grad.add_(param.data, alpha=0.1)
            param.grad = param.grad.detach().mul_(torch.tensor(2.0))
        nn.utils.clip_grad_value_(module.parameters(), 0.05)
        nn.utils.clip_grads_with_norm_(module.parameters(), 1.0, torch.tensor(2.0))
    pair.backward()
    pair.step(1e-6)


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adafactor])
@on_every_device(2, **SHM)
def test_gradients_follow_a_cast_of_the_model(kind):
    def in_float64(model, rank, step):
        model(batch(rank, step).double()).square().mean().backward()

    for adds_more in (False, True):
        pair = Pair(optim=kind, lr=0.5)
        pair.backward()
        for module in (pair.module, pair.twin):
            module.double()
        if adds_more:
            pair.backward(in_float64)
        pair.step(1e-6)
        pair.train(2, in_float64, tolerance=1e-6)


@on_ranks(2, **SHM, fresh=True)
def test_under_torch_compile():
    pair = linear()
    compiled = torch.compile(pair.model, backend="aot_eager")
    pair.train(3, lambda m, r, s: ordinary(compiled if m is pair.model else m, r, s))


@on_every_device(2, **SHM)
def test_a_part_is_never_read_as_the_whole(rank):
    pair = linear()
    pair.backward()
    gradient = pair.module[0].weight.grad
    assert gradient.shape == (WIDTH, WIDTH)
    assert gradient.untyped_storage().nbytes() == 0
    assert "18 elements here" in repr(gradient)
    for read in [
        lambda: nn.utils.clip_grad_norm_(pair.module.parameters(), 1),
        lambda: nn.utils.clip_grad_norm_(pair.module.parameters(), 1, foreach=True),
        gradient.norm,
        gradient.clone,
        lambda: gradient[0],
        lambda: gradient.mul_(torch.ones(WIDTH)),
        lambda: torch.zeros(WIDTH, WIDTH).copy_(gradient),
        lambda: dist.all_reduce(gradient),
        optim.SGD(pair.module.parameters(), foreach=True).step,
        optim.SGD(pair.module.parameters()).step,
    ]:
        with pytest.raises(instep.Error, match=r"OSS\.clip_grad_norm"):
            read()
    for read in [gradient.numpy, gradient.tolist]:
        with pytest.raises(RuntimeError):
            read()
    pair.step(1e-6)


@on_every_device(2, **SHM)
def test_an_owner_can_read_a_gradient_that_it_holds_whole():
    pair = Pair(optim=optim.Adafactor)
    pair.backward()
    owned = set(pair.oss.optim.param_groups[0]["params"])
    assert owned
    for param, twin in zip(pair.module.parameters(), pair.twin.parameters(), strict=True):
        if param in owned:
            torch.testing.assert_close(param.grad.clone(), twin.grad)


class Mallinfo(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_size_t * 10),)


def allocated_bytes():
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Mallinfo
    fields = mallinfo2().fields
    return fields[4] + fields[7]  # mapped, and in the heap


@on_ranks(2, 3, transports=["shm", "c10d"])
def test_gradients_are_freed_as_backward_goes_even_if_another_rank_is_late(rank, transport):
    module = nn.Sequential(*[nn.Linear(768, 768, bias=False) for _ in range(12)])
    model = sharded(module, instep.OSS(module.parameters()))
    used = []
    for param in module.parameters():
        param.register_post_accumulate_grad_hook(lambda _: used.append(allocated_bytes()))
    for _ in range(3):
        loss = model(torch.ones(1, 768)).sum()
        time.sleep(0.2 * (rank == 1))
        used[:] = [allocated_bytes()]
        loss.backward()
    # One gradient on its way, and one being computed. c10d also has a pool of four buffers.
    most = 3 if transport == "shm" else 7
    assert 1 <= (max(used) - used[0]) / module[0].weight.nbytes < most


@on_every_device(2, **SHM)
def test_waiting_for_room_never_deadlocks_with_the_users_collectives(rank):
    module = Layers()
    module.layers = nn.ModuleList(nn.Linear(768, 768, bias=False) for _ in range(4))
    pair = linear(module)

    def turn(model, r, step):
        x = torch.ones(1, 768, requires_grad=True, device=here()) * step
        if model is pair.model:
            x.register_hook(lambda _: dist.barrier())
        model(lambda layers: sum(f(x).square().mean() for f in layers[: 4 - r])).backward()

    pair.train(2, turn)


@on_every_device(2, transports=EVERY)
def test_reduce_and_sync_buffers_on_request(rank):
    pair = linear()
    with pair.model.no_sync():
        pair.backward()
        pair.backward()
    pair.model.reduce()
    pair.step(1e-6)

    module = mlp(norm=True)
    model = sharded(module, instep.OSS(module.parameters()), broadcast_buffers=False)
    ordinary(model, rank)
    own = module[1].running_mean.clone()
    model.sync_buffers()
    assert_same_everywhere(module.state_dict())
    assert module[1].running_mean.equal(own) == (rank == 0)


@on_every_device(2, transports=EVERY)
def test_gradients_sent_as_float16():
    pair = linear(wrap=lambda module, oss, **_: sharded(module, oss, reduce_fp16=True))
    pair.train(tolerance=2e-4)
    with pytest.raises(AssertionError):
        pair.compare(1e-7)


@on_every_device(2, **SHM)
def test_under_create_graph_gradients_are_whole_and_differentiable(rank):
    module = mlp()
    twin = copy.deepcopy(module)
    oss = instep.OSS(module.parameters(), lr=0.5)
    sides = [
        (sharded(module, oss), oss),
        (instep.DistributedDataParallel(twin), optim.SGD(twin.parameters(), lr=0.5)),
    ]
    for model, optimizer in sides:
        model(batch(rank)).square().mean().backward(create_graph=True)
        penalty = sum(param.grad.square().sum() for param in model.parameters())
        model.zero_grad()
        penalty.backward()
        optimizer.step()
    torch.testing.assert_close(module.state_dict(), twin.state_dict())


@on_every_device(2, transports=EVERY)
def test_two_wrappers_that_share_a_parameter():
    class Both(nn.Module):
        def __init__(self, first, second):
            super().__init__()
            self.first, self.second = first, second

        def forward(self, x):
            return self.second(self.first(x))

    module = Both(mlp(), mlp())
    module.second[0].weight = module.first[0].weight
    pair = linear(
        module, wrap=lambda m, oss, **_: Both(sharded(m.first, oss), sharded(m.second, oss))
    )
    pair.train(tolerance=1e-6)


@on_every_device(2, transports=EVERY)
def test_after_a_failed_backward_training_goes_on(rank):
    pair = linear()
    pair.train(2)
    hook = pair.module[2].weight.register_hook(lambda _: 1 / (1 - rank) and None)
    with pytest.raises(ZeroDivisionError if rank else instep.DesyncError):
        ordinary(pair.model, rank)
    hook.remove()
    pair.model.zero_grad()
    pair.train(2, tolerance=1e-6)


@on_every_device(2, transports=EVERY, dying=[1])
def test_a_rank_that_is_lost_while_another_waits_for_room_is_named(rank):
    module = nn.Sequential(*[nn.Linear(768, 768) for _ in range(3)]).to(here())
    model = sharded(module, instep.OSS(module.parameters()))
    synchronize()
    meet()
    if rank == 1:
        die()
    with pytest.raises(instep.PeerLostError, match="rank 1"):
        model(torch.ones(1, 768, device=here())).sum().backward()
    assert all(param.cpu().isfinite().all() for param in module.parameters())


@on_ranks(2, **SHM)
def test_ranks_that_shard_differently_are_told(rank):
    module = mlp()
    model = sharded(module, instep.OSS(list(module.parameters())[rank:]))
    with pytest.raises(instep.MismatchError, match="sharded_optimizer"):
        ordinary(model, rank)


@on_ranks(2, **SHM)
def test_bad_arguments_are_refused_on_every_rank(rank):
    module = mlp()
    oss = instep.OSS(module.parameters())
    with pytest.raises(TypeError if rank else instep.Error, match=r"must be an instep\.OSS"):
        sharded(module, optim.SGD(module.parameters()) if rank else oss)
    with pytest.raises(ValueError, match=r"2\.weight belongs to optimizers 0 and 1"):
        sharded(module, [oss, instep.OSS(module[2].parameters())])
    with pytest.raises(ValueError, match="reduce_buffer_size"):
        sharded(module, oss, reduce_buffer_size=-1)
    with pytest.raises(instep.Error, match="reduce_fp16"):
        sharded(module, oss).register_comm_hook(None, print)


@on_every_device(2, **SHM)
def test_a_copy_has_no_optimizer_and_gets_whole_gradients():
    pair = linear()
    pair.backward()
    file = io.BytesIO()
    torch.save(pair.model, file)
    for twin in (
        copy.deepcopy(pair.model),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert type(twin) is instep.ShardedDataParallel
        check(twin)
    pair.step(1e-6)


@on_every_device(2, **SHM)
def test_dropping_the_wrapper_and_the_optimizer_frees_them():
    pair = linear()
    pair.backward()
    module, references = pair.module, [weakref.ref(pair.model), weakref.ref(pair.oss)]
    del pair
    assert [reference() for reference in references] == [None, None]
    with pytest.raises(instep.Error, match="Call zero_grad"):
        module[0].weight.grad.sum()


@on_every_device(2)
def test_manual_finalization_gives_the_same_training():
    def finalizing(model, rank, step):
        ordinary(model, rank, step)
        if model is pair.model:
            model.finalize_backward()

    pair = Pair()
    pair.model.require_manual_backward_finalization = True
    pair.train(turn=finalizing)
