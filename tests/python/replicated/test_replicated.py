import copy
import io
import operator
import pathlib
import pickle
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed._shard import _shard_tensor
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.testing import assert_close

import instep
from devices import here
from instep import ReplicatedTensor
from oracle import Layers, batch, check_steps, mlp, wrap
from ranks import gathered, launch, on_every_device, on_ranks, python
from scripts import output_of_example

STORED = pathlib.Path(__file__).parent.with_name("stored")


def ranks(size, on=on_ranks):
    return on(size, transports=["auto"])


def plain(tensor):
    return tensor.as_subclass(torch.Tensor)


def square(seed=0):
    return torch.rand(4, 4, generator=torch.Generator().manual_seed(seed)).to(here()) + 1


STAY_REPLICATED = {
    "arithmetic": lambda a, b: (a + b) * a / b - a**b % b,
    "comparison": lambda a, b: torch.where(a > b, a, b),
    "matmul": lambda a, b: a @ b.T,
    "unsqueeze": lambda a, b: torch.unsqueeze(a.unsqueeze(0), dim=1),
    "index": lambda a, b: a[0],
    "slices": lambda a, b: a[1:, None, [0, 2]],
    "mask": lambda a, b: a[a > b],
    "view": lambda a, b: a.view(2, -1).transpose(0, 1).flatten(0).narrow(0, 1, 3),
    "lists": lambda a, b: torch.cat(torch.stack([a, b], 1).split(2, 0), dim=1),
    "dimensions": lambda a, b: a.max(0).values.softmax(0).roll(1).sum(0),
    "repeats": lambda a, b: a.repeat_interleave(2, 0).tensor_split(2)[0].var(0, True),
    "iteration": lambda a, b: next(iter(a)),
    "conversion": lambda a, b: a.double().detach().clone().data,
    "settings": lambda a, b: F.leaky_relu(F.layer_norm(a, [4], b[0], b[1], 1e-3), 0.2),
    "convolution": lambda a, b: F.conv2d(a[None, None], b[None, None], None, 2, 1),
    "idle dropout": lambda a, b: F.dropout(a + b, 0.5, training=False),
    "attention": lambda a, b: F.scaled_dot_product_attention(a[None], b[None], b[None]),
    "in place": lambda a, b: a.mul_(b).relu_(),
    "operator": lambda a, b: torch.ops.aten.add.Tensor(a, b),
}
BECOME_PLAIN = {
    "tensor": lambda a, b: a + square(),
    "tensor first": lambda a, b: square() * a,
    "tensor by name": lambda a, b: torch.add(a, other=square()),
    "tensor in a list": lambda a, b: torch.cat([a, square()]),
    "tensor index": lambda a, b: a[torch.tensor([1])],
    "tensor in a slice": lambda a, b: a[torch.tensor(1) :],
    "parameter": lambda a, b: a @ nn.Parameter(square()),
    "scalar": lambda a, b: a + 2,
    "scalar first": lambda a, b: 2.0 / a,
    "scalar exponent": lambda a, b: a**2,
    "scalar base": lambda a, b: torch.pow(2, a),
    "scalar by name": lambda a, b: a.mul(other=2),
    "scalar factor": lambda a, b: a.add(b, alpha=2),
    "scalar comparison": lambda a, b: a > 1,
    "scalar bound": lambda a, b: a.clamp(max=1.5),
    "scalar filling": lambda a, b: a.masked_fill(a > b, 3),
    "scalar everywhere": lambda a, b: torch.full_like(a, 3),
    "scalar in place": lambda a, b: operator.iadd(a, 1),
    "tensor in place": lambda a, b: a.sub_(square()),
    "tensor into out": lambda a, b: torch.add(a, square(), out=b),
    "dropout": lambda a, b: F.dropout(a),
    "dropout in place": lambda a, b: F.dropout(a, inplace=True),
    "channel dropout": lambda a, b: F.dropout2d(a[None, None]),
    "attention dropout": lambda a, b: F.scaled_dot_product_attention(a, b, b, dropout_p=0.5),
    "noise": lambda a, b: torch.randn_like(a),
    "sampling": lambda a, b: a.multinomial(2),
    "own generator": lambda a, b: torch.normal(a, b, generator=torch.Generator().manual_seed(1)),
    "gumbel": lambda a, b: F.gumbel_softmax(a),
    "noise in place": lambda a, b: a.uniform_(),
    "initialiser": lambda a, b: nn.init.normal_(a),
    "pooling": lambda a, b: F.fractional_max_pool2d(a[None], 2, 2),
}


@pytest.mark.parametrize("name", STAY_REPLICATED | BECOME_PLAIN)
def test_a_result_is_replicated_only_if_all_that_went_into_it_is(name):
    function = (STAY_REPLICATED | BECOME_PLAIN)[name]
    torch.manual_seed(0)
    result = function(ReplicatedTensor(square(1)), ReplicatedTensor(square(2)))
    torch.manual_seed(0)
    assert_close(plain(result), function(square(1), square(2)))
    assert type(result) is (ReplicatedTensor if name in STAY_REPLICATED else torch.Tensor)


def test_uninitialized_memory_is_not_replicated():
    x = ReplicatedTensor(square())
    assert type(torch.empty_like(x)) is type(x.new_empty(2)) is torch.Tensor
    assert type(torch.zeros_like(x)) is ReplicatedTensor


@ranks(2, on_every_device)
def test_in_random_programs_whatever_is_replicated_validates(rank):
    torch.manual_seed(rank)
    choices, kinds = random.Random(0), []
    steps = [
        lambda a, b: (a @ b).tanh(),
        lambda a, b: torch.maximum(a, b.T),
        lambda a, b: a.softmax(1)[[3, 2, 1, 0]],
        lambda a, b: a.clone().mul_(b),
        lambda a, b: a.clone().add_(rank),
        lambda a, b: F.dropout(a, training=choices.random() < 0.5),
        lambda a, b: a * rank,
    ]
    for _ in range(20):
        pool = [ReplicatedTensor(square(seed)) for seed in range(4)] + [square(4 + rank)]
        for _ in range(8):
            pool.append(choices.choice(steps)(*choices.choices(pool, k=2)))
        kinds.append(type(pool[-1]))
        assert kinds[-1] is torch.Tensor or pool[-1].validate()
    assert set(kinds) == {torch.Tensor, ReplicatedTensor}


def test_storage_is_shared_and_the_original_stays_plain():
    data = square()
    x = ReplicatedTensor(data)
    data.add_(1)
    x[0] = 7
    assert torch.equal(x, data) and x.data_ptr() == data.data_ptr()
    assert type(data) is type(data.add_(x)) is torch.Tensor
    assert repr(x).startswith("ReplicatedTensor([[")
    assert ReplicatedTensor().shape == (0,)


@ranks(2)
def test_what_a_collective_makes_of_it_is_plain(rank):
    x = ReplicatedTensor(square())
    mine = instep.functional.scatter(list(x[:2]))
    assert type(mine) is torch.Tensor and torch.equal(mine, x[rank])
    dist.all_reduce(x)
    assert torch.equal(x, 2 * square()) and x.validate()


def test_compiled_code_follows_the_same_rules():
    def body(rank):
        compiled = torch.compile(lambda a, b: ((a @ a).sin(), a + b), backend="eager")
        results = compiled(ReplicatedTensor(square()), square(1))
        assert [type(result) for result in results] == [ReplicatedTensor, torch.Tensor]
        assert_close(plain(results[0]), (square() @ square()).sin())

    launch(body, 1)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="data must be an ordinary tensor, not list"):
        ReplicatedTensor([1.0])
    with pytest.raises(TypeError, match="process_group must be a ProcessGroup, not list"):
        ReplicatedTensor(square(), [0, 1])
    with pytest.raises(TypeError, match="True or False"), instep.replicated_parameters("off"):
        pass


def test_another_subclass_keeps_its_own_rules():
    class Other(torch.Tensor):
        pass

    x, other = ReplicatedTensor(square()), square().as_subclass(Other)
    assert type(x + other) is type(other + x) is type(torch.cat([x, other])) is Other


@ranks(3, on_every_device)
def test_validation_names_the_ranks_that_differ(rank):
    data = torch.tensor([[torch.nan, 0.0], [1.0, 2.0]]) * torch.tensor([1, (-1) ** rank])
    data[1, 1] = 2
    data = data.to(here())
    x = ReplicatedTensor(data.t().contiguous().t() if rank else data)
    for same in (x, x.bfloat16(), x.cfloat().conj(), x[1].bool(), x[:0], x[1, 1], x.to_sparse()):
        assert same.validate() is True
    if rank == 1:
        x[1].add_(1e-6)
    with pytest.raises(ValueError, match="have different values: rank 1 differs from ranks 0, 2"):
        x.validate()
    with pytest.raises(
        ValueError, match=r"ranks 0-1: float32 \[2\].*\n  rank 2: +float32 \[1, 2\]"
    ):
        ReplicatedTensor(torch.ones(1, 2) if rank == 2 else torch.ones(2)).validate()


@ranks(3)
def test_groups_do_not_mix(rank):
    group = dist.new_group([1, 2])
    everywhere, some = ReplicatedTensor(square()), ReplicatedTensor(square(min(rank, 1)), group)
    assert (everywhere + ReplicatedTensor(square(), dist.group.WORLD)).validate()
    for mix in (operator.mul, lambda a, b: torch.stack([a, square(), b])):
        with pytest.raises(RuntimeError, match="must be in the same process group"):
            mix(some, everywhere)
    if rank == 0:
        with pytest.raises(instep.Error, match="not a member"):
            some.validate()
    else:
        assert (some @ some)[0].process_group is group
        assert (some @ some).validate()
        with pytest.raises(ValueError, match="rank 2 differs from rank 1"):
            ReplicatedTensor(square(rank), group).validate()
        ddp = wrap(mlp(), process_group=group)
        assert ddp(ReplicatedTensor(batch(0), group)).validate()
        with pytest.raises(RuntimeError, match=r"must be in the same.*parameter's wrapper"):
            ddp(ReplicatedTensor(batch(0)))
    dist.barrier()


@ranks(1)
def test_gradients_flow_through_the_conversion():
    leaf = square().requires_grad_()
    x = ReplicatedTensor(leaf)
    (x * x).sum().backward()
    assert type(leaf.grad) is type(x.grad) is torch.Tensor
    assert_close([leaf.grad, x.grad], [2 * square()] * 2)
    assert type(torch.autograd.grad((x * x).sum(), x)[0]) is torch.Tensor
    start = square().double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda t: ReplicatedTensor(t.sin()).cos(), start)


@ranks(1)
def test_a_gradient_of_none_stays_none():
    class Block(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: None)

    leaf = square().requires_grad_()
    x = ReplicatedTensor(leaf)
    Block.apply(x).sum().backward()
    assert leaf.grad is None and x.grad is None


@ranks(1)
def test_it_can_be_a_parameter():
    params = [nn.Parameter(ReplicatedTensor(square())), nn.Parameter(square())]
    optimizer = torch.optim.Adam(params)
    for _ in range(2):
        optimizer.zero_grad()
        sum(p.sin().sum() for p in params).backward()
        optimizer.step()
    assert_close(plain(params[0]), params[1])
    for twin in (copy.deepcopy(params[0]), saved_and_loaded(params[0])):
        assert isinstance(twin, nn.Parameter) and type(twin) is ReplicatedTensor


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


@ranks(2)
def test_copies_keep_their_value_group_and_need_for_a_gradient():
    dist.new_group([0, 1])
    for group in (dist.group.WORLD, dist.new_group([0, 1])):
        x = ReplicatedTensor(square().requires_grad_(), group)
        for twin in (copy.deepcopy(x), pickle.loads(pickle.dumps(x)), saved_and_loaded(x)):
            assert type(twin) is ReplicatedTensor and twin.process_group is group
            assert twin.is_leaf and twin.requires_grad and twin.data_ptr() != x.data_ptr()
            assert torch.equal(twin, x) and twin.validate()
    assert b"cinstep\nReplicatedTensor\n" in pickle.dumps(x, 2)


@ranks(3)
def test_tensors_stored_in_format_1_open(rank):
    stored = torch.load(STORED / "replicated-1.pt")
    assert stored["everywhere"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert stored["everywhere"].requires_grad and stored["everywhere"].validate()
    with pytest.raises(instep.Error, match=r"saved for group '1' \(ranks 1-2\)"):
        stored["some"].validate()
    group = dist.new_group([1, 2])
    assert rank == 0 or (stored["some"] + ReplicatedTensor(torch.ones(2), group)).validate()
    dist.barrier()


def test_a_later_format_is_refused():
    with pytest.raises(instep.Error, match="stored in format 99"):
        ReplicatedTensor().__setstate__({"instep_version": 99})


def test_a_program_loads_the_class_only_when_it_needs_it():
    program = f"""
import sys, torch, instep
assert not [name for name in sys.modules if name.startswith("instep._replicated")]
print(torch.load({str(STORED / "replicated-1.pt")!r}, weights_only=False)["some"])
"""
    result = python("-c", program)
    assert result.stdout == "ReplicatedTensor([7., 8.])\n", result.stderr


@ranks(2, on_every_device)
def test_a_wrapper_turns_a_replicated_input_into_a_replicated_output(rank):
    torch.manual_seed(rank)
    model = mlp(norm=True)
    x = ReplicatedTensor(batch(0))
    assert type(model(x)) is torch.Tensor
    ddp = wrap(model)
    assert ddp(x).validate() and type(ddp(batch(0))) is torch.Tensor
    check_steps(ddp, lambda model, rank, step: (model(x) * batch(rank, step)).sum().backward())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    ddp(x).square().sum().backward()
    optimizer.step()
    assert {(type(p), type(p.grad)) for p in ddp.parameters()} == {(nn.Parameter, torch.Tensor)}
    assert {type(t) for t in saved_and_loaded(ddp.state_dict()).values()} == {torch.Tensor}
    with torch.no_grad():
        assert ddp.eval()(x).validate()
        if here().type == "cpu":  # the simulator's tensors cannot be pickled
            assert pickle.loads(pickle.dumps(ddp))(x).validate()


@ranks(1)
def test_only_what_a_live_wrapper_keeps_in_step_counts():
    def is_replicated(function):
        return type(ddp(function)) is ReplicatedTensor

    model, x = Layers(2), ReplicatedTensor(batch(0))
    model.register_buffer("shift", torch.ones(6))
    model._ddp_params_and_buffers_to_ignore = ["layers.1.bias"]
    ddp = wrap(model, forward_sync_buffers=False)
    assert is_replicated(lambda layers: x @ layers[0].weight.t()[:, :2])
    assert not is_replicated(lambda layers: layers[1](x))
    assert not is_replicated(lambda layers: x + model.shift)
    assert not is_replicated(lambda layers: x @ (layers[0].weight * torch.rand(6)))
    model.layers.append(nn.Linear(6, 6))
    assert is_replicated(lambda layers: layers[2](x))
    with instep.replicated_parameters(False):
        assert not is_replicated(lambda layers: layers[0](x))
        with instep.replicated_parameters(True):
            assert is_replicated(lambda layers: layers[0](x))
        assert not is_replicated(lambda layers: layers[0](x))
    assert is_replicated(lambda layers: layers[0](x))
    with torch.no_grad():
        assert model.layers[0].bias.copy_(x[0]) is model.layers[0].bias
    assert type(model.layers[0].bias) is nn.Parameter
    ddp = None
    assert type(model.layers[0](x)) is torch.Tensor


ARITHMETIC = [
    *(torch.add, torch.sub, torch.mul, torch.div),
    *(operator.add, operator.sub, operator.mul, operator.truediv),
    lambda a, b: a.sub(b, alpha=3),
    lambda a, b: torch.div(input=a, other=b, rounding_mode="floor"),
]
SHAPES = [((5, 3), shape) for shape in [(5, 3), (3,), (5, 1), (1, 3), (), (2, 5, 3)]]
SHAPES += [((5, 1), (4,)), ((1, 3), (4, 3))]


def collectives_so_far():
    return dist.group.WORLD._get_backend(torch.device("cpu"))._get_sequence_number_for_group()


def check_arithmetic(shard, assemble, kind):
    choices = random.Random(0)
    for shape, other in SHAPES:
        for dim in (0, 1):
            whole, x = torch.rand(shape) + 1, torch.rand(other, dtype=torch.float64) + 1
            sharded, replica = shard(whole, dim), ReplicatedTensor(x)
            for function in ARITHMETIC if other == (3,) else choices.sample(ARITHMETIC, 1):
                before = collectives_so_far()
                results = function(sharded, replica), function(replica, sharded)
                assert collectives_so_far() == before
                assert [type(result) for result in results] == [kind] * 2
                assert_close(list(map(assemble, results)), [function(whole, x), function(x, whole)])
    for refused in (operator.mod, operator.pow, torch.maximum, torch.Tensor.add_):
        for pair in ((sharded, replica), (replica, sharded)):
            with pytest.raises(RuntimeError, match="not supported for ShardedTensor"):
                refused(*pair)
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    with pytest.raises(RuntimeError, match="must be in the same"):
        sharded + ReplicatedTensor(x, alone)


@ranks(2)
def test_arithmetic_with_a_sharded_tensor_is_local():
    def shard(whole, dim):
        return _shard_tensor(whole, ChunkShardingSpec(dim, ["rank:1/cpu", "rank:0/cpu"]))

    def assemble(sharded):
        whole = torch.full(sharded.size(), torch.nan, dtype=sharded.dtype)
        mine = [(s.metadata.shard_offsets, s.tensor) for s in sharded.local_shards()]
        for offsets, part in (shard for theirs in gathered(mine) for shard in theirs):
            whole[tuple(slice(o, o + n) for o, n in zip(offsets, part.shape, strict=True))] = part
        return whole

    check_arithmetic(shard, assemble, ShardedTensor)
    sharded, x = shard(square(), 0), square(1).requires_grad_()
    with pytest.raises(RuntimeError, match="not supported for ShardedTensor"):
        sharded + square()
    (sharded * ReplicatedTensor(x)).local_tensor().sum().backward()
    assert_close(sum(gathered(x.grad)), square())


@ranks(2)
def test_arithmetic_with_a_dtensor_is_local():
    mesh = init_device_mesh("cpu", (2,))

    def shard(whole, dim):
        return distribute_tensor(whole, mesh, [Shard(dim if whole.shape[dim] > 1 else 1 - dim)])

    def assemble(sharded):
        assert sharded.placements[0].is_shard()
        return sharded.full_tensor()

    check_arithmetic(shard, assemble, DTensor)
    x = square(1).requires_grad_()
    (shard(square(), 0) * ReplicatedTensor(x)).full_tensor().sum().backward()
    assert_close(x.grad, square())


def test_the_example_runs():
    output = output_of_example("replicated.py")
    assert "DTensor, deviation 0.99\nwith dropout: Tensor\n" in output
    assert "ReplicatedTensor, validates: True" in output
    assert "rank 1 differs from rank 0" in output
