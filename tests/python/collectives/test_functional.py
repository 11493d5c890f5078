import datetime
import random
import re
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ReduceOp
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import devices
import instep
from instep import functional
from oracle import assert_gradients, assert_same_everywhere, batch, gradients, mlp, wrap
from ranks import die, flag, launch, meet, on_ranks
from scripts import output_of_example

pytestmark = pytest.mark.shares_ranks

COMBINE = {
    ReduceOp.SUM: torch.sum,
    ReduceOp.AVG: torch.mean,
    ReduceOp.MAX: torch.amax,
    ReduceOp.MIN: torch.amin,
    ReduceOp.PRODUCT: torch.prod,
}
NAMES = [name for name in functional.__all__ if "reduce" not in name]
KINDS = [(name, None) for name in NAMES]
KINDS += [(name, op) for name in functional.__all__ if name not in NAMES for op in COMBINE]


def on_backends(*sizes, accelerators=()):
    cases = [("auto", "gloo"), ("auto", "instep")]
    cases += [devices.case(kind, "nccl", kind=kind) for kind in accelerators]

    def decorate(body):
        @pytest.mark.parametrize(("transport", "backend"), cases)
        @pytest.mark.parametrize("size", sizes)
        def test(size, transport, backend):
            launch(lambda rank: body(rank, size), size, transport, backend=backend)

        return test

    return decorate


two_ranks = on_ranks(2, transports=["auto"])


class Case:
    """One call with seeded arguments, the same on all ranks, and what one process makes of it."""

    def __init__(self, name, op, seed, group=None, dtype=torch.float64, least=0):
        self.name, self.op, self.group, self.dtype = name, op, group, dtype
        self.ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
        self.rank, self.size = dist.get_rank(group), len(self.ranks)
        self.numbers = torch.Generator().manual_seed(seed)
        choices, everyone = random.Random(seed), range(self.size)
        self.root = choices.choice(everyone)
        tail = choices.choice([(), (3,), (2, 3)])
        # From each rank, to each rank.
        self.rows = [[choices.randint(least, 4) for _ in everyone] for _ in everyone]
        common = choices.choice([(), (least,), (5,), (3, 2)])
        shapes = {
            "all_gather": lambda i: [(self.rows[i][0], *tail)],
            "gather": lambda i: [(self.rows[i][0], *tail)],
            "scatter": lambda i: [(n, *tail) for n in self.rows[0]],
            "reduce_scatter": lambda i: [(n, *tail) for n in self.rows[0]],
            "all_to_all": lambda i: [(n, *tail) for n in self.rows[i]],
            "all_to_all_single": lambda i: [(sum(self.rows[i]), *tail)],
        }.get(name, lambda i: [common])
        self.inputs = [[self.draw(shape) for shape in shapes(i)] for i in everyone]
        self.results = [self.alone(i) for i in everyone]
        self.weights = [[self.draw(t.shape).detach() for t in row] for row in self.results]

    def draw(self, shape):
        """Transposed, and from few values, so that there are ties and zeros."""

        def reals():
            return torch.randint(-2, 3, tuple(reversed(shape)), generator=self.numbers) / 2

        values = torch.complex(reals(), reals()) if self.dtype.is_complex else reals()
        values = values.to(devices.here(), self.dtype)
        return values.permute(list(reversed(range(len(shape))))).requires_grad_()

    def alone(self, rank):
        xs, root = self.inputs, self.root
        column = [row[rank if len(row) > 1 else 0] for row in xs]
        if self.name in ("broadcast", "scatter"):
            return [column[root]]
        if self.name == "all_to_all_single":
            parts = [x.split(rows)[rank] for x, rows in zip(column, self.rows, strict=True)]
            return [torch.cat(parts)]
        results = [COMBINE[self.op](torch.stack(column), 0)] if self.op is not None else column
        if self.name in ("reduce", "gather") and rank != root:
            return [torch.zeros_like(result) for result in results]
        return results

    def caller(self):
        function, group, root = getattr(functional, self.name), self.group, self.ranks[self.root]
        op, shapes = self.op, [tuple(t.shape) for t in self.results[self.rank]]
        sent, received = self.rows[self.rank], [row[self.rank] for row in self.rows]

        def room(xs):
            return [xs[0].new_zeros(shape) for shape in shapes]

        return {
            "broadcast": lambda xs: [function(xs[0], root, group)],
            "reduce": lambda xs: [function(xs[0], root, op, group)],
            "all_reduce": lambda xs: [function(xs[0], op, group)],
            "all_gather": lambda xs: function(xs[0], group),
            "gather": lambda xs: function(xs[0], root, group),
            "scatter": lambda xs: [function(xs, root, group)],
            "reduce_scatter": lambda xs: [function(room(xs)[0], xs, op, group)],
            "all_to_all": lambda xs: function(room(xs), xs, group),
            "all_to_all_single": lambda xs: [function(room(xs)[0], xs[0], received, sent, group)],
        }[self.name]

    def loss(self, rank, results):
        """Linear on some ranks, so that the ranks' second derivatives have different graphs."""
        total = 0
        for result, weight in zip(results, self.weights[rank], strict=True):
            total = total + ((result if rank % 2 else result.sin()) * weight).sum()
        return total.real

    def check(self, through=lambda call: call, order=2):
        mine = [x.detach().clone().requires_grad_() for x in self.inputs[self.rank]]
        results = through(self.caller())(mine)
        note = f"{self.name} {self.op}: {{}}".format
        assert_close(list(results), self.results[self.rank], msg=note)
        assert_close(mine, self.inputs[self.rank], msg=note)
        loss = self.loss(self.rank, results)
        total = sum(self.loss(rank, theirs) for rank, theirs in enumerate(self.results))
        flat = [x for row in self.inputs for x in row]
        for _ in range(order):
            total = total + 0 * sum(x.sum().real for x in flat)
            expected = torch.autograd.grad(total, flat, create_graph=True)
            actual = torch.autograd.grad(loss, mine, create_graph=order > 1, materialize_grads=True)
            assert_close(actual, expected[self.rank * len(mine) :][: len(mine)], msg=note)
            total, loss = (sum((g * g.conj()).real.sum() for g in gs) for gs in (expected, actual))


@on_backends(1, 2, 3, accelerators=devices.ACCELERATORS)
def test_values_and_two_derivatives_equal_those_of_one_process(rank, size):
    for seed, (name, op) in enumerate(KINDS):
        Case(name, op, 100 * size + seed).check()


@two_ranks
def test_three_derivatives_of_a_chain_of_rooted_calls(rank):
    x = torch.tensor(1.0 + rank, dtype=torch.float64, requires_grad=True)
    both = torch.tensor([1.0, 2.0], dtype=torch.float64, requires_grad=True)
    actual = functional.broadcast(functional.reduce(x, 1, ReduceOp.PRODUCT).sin(), 1)
    actual = sum(functional.gather(actual, 0)).square()
    expected = (2 * both.prod().sin()).square()
    for _ in range(3):
        (actual,) = torch.autograd.grad(actual, x, create_graph=True)
        (expected,) = torch.autograd.grad(expected.sum(), both, create_graph=True)
        assert_close(actual, expected[rank])


@on_backends(3, accelerators=devices.ACCELERATORS)
def test_a_subgroup_need_not_start_at_rank_0(rank, size):
    group = dist.new_group([1, 2])
    if rank == 0:
        with pytest.raises(instep.Error, match="not a member"):
            functional.all_reduce(torch.ones(1), group=group)
    else:
        for seed, (name, op) in enumerate(KINDS):
            Case(name, op, seed, group).check()
        with pytest.raises(ValueError, match=r"src is 0.*global rank.*ranks 1"):
            functional.broadcast(torch.ones(1), 0, group)
    dist.barrier()


@on_backends(2)
def test_complex_tensors_have_gradients(rank, size):
    for seed, (name, op) in enumerate(KINDS):
        if op not in (ReduceOp.MIN, ReduceOp.MAX):
            Case(name, op, seed, dtype=torch.complex128).check(order=1)
    assert functional.all_reduce(torch.tensor([1j]).conj()).item() == -2j


@on_backends(2)
def test_tensors_without_gradients_keep_their_dtype(rank, size):
    terms = torch.tensor([[6, 0, 5, 100], [3, 0, 2, 101]])
    expected = {
        ReduceOp.AVG: [4, 0, 3, 100],
        ReduceOp.MIN: [3, 0, 2, 100],
        ReduceOp.BAND: [2, 0, 0, 100],
        ReduceOp.BOR: [7, 0, 7, 101],
        ReduceOp.BXOR: [5, 0, 7, 1],
    }
    for dtype in (torch.int8, torch.int16, torch.int32, torch.int64):
        for op, values in expected.items():
            result = functional.all_reduce(terms[rank].to(dtype), ReduceOp(op))
            assert_close(result, torch.tensor(values, dtype=dtype))
    flags = torch.tensor([[True, False, False], [True, True, False]])
    assert_close(functional.all_reduce(flags[rank]), flags.any(0))
    assert_close(functional.all_reduce(flags[rank], ReduceOp.PRODUCT), flags.all(0))
    assert_close(functional.all_gather(flags[rank]), flags.unbind())
    assert not functional.all_reduce(torch.ones(2)).requires_grad
    with torch.inference_mode():
        assert functional.all_gather(torch.ones(rank))[1].tolist() == [1]


@on_backends(2)
def test_extreme_values(rank, size):
    large = torch.full((2,), 60000, dtype=torch.float16)
    assert_close(functional.all_reduce(large, ReduceOp.AVG), large)
    with torch.autocast("cpu"):
        assert functional.all_reduce(large.bfloat16(), ReduceOp.PRODUCT).dtype == torch.bfloat16
    one_nan = torch.tensor([1.0, 1.0])
    one_nan[rank] = torch.nan
    assert functional.all_reduce(one_nan, ReduceOp.MAX).isnan().all()
    tiny = torch.tensor(1e-30, requires_grad=True)
    functional.all_reduce(tiny, ReduceOp.PRODUCT).backward()
    assert_close(tiny.grad, torch.tensor(2e-30), atol=0, rtol=1e-6)


@on_backends(2)
def test_ranks_whose_input_needs_no_gradient_still_send_theirs(rank, size):
    x = torch.ones(3, requires_grad=rank == 1)
    results = [
        functional.broadcast(x, 1),
        functional.scatter([x, 2 * x] if rank == 1 else None, 1),
        functional.all_reduce(x),
        torch.cat(functional.all_gather(x if rank == 1 else torch.empty(0))),
    ]
    assert [result.tolist() for result in results] == [[n] * 3 for n in (1, 1 + rank, 2, 1)]
    sum(result.sum() for result in results).backward()
    assert x.grad is None if rank == 0 else x.grad.tolist() == [2 + 3 + 2 + 2] * 3


@two_ranks
def test_what_is_sent_to_a_placeholder_goes_nowhere(rank):
    x = torch.ones(2, requires_grad=True)
    scale = 3 if rank == 1 else torch.nan
    results = (
        functional.reduce(x, 1),
        *functional.gather(x, 1),
        functional.reduce(x, 1, ReduceOp.MAX),
    )
    (scale * sum(results)).sum().backward()
    assert x.grad.tolist() == [3 + 3 + 1.5] * 2


@two_ranks
def test_results_can_be_changed_in_place_and_gradients_are_left_alone(rank):
    x = torch.ones(2, requires_grad=True)
    parts = list(functional.all_gather(x))
    parts[0].mul_(3)
    gradient = torch.ones(2)
    torch.autograd.backward([*parts, functional.all_reduce(x).mul_(5)], [gradient] * 3)
    assert x.grad.tolist() == [(6, 2)[rank] + 10] * 2
    assert gradient.tolist() == [1, 1]


@two_ranks
def test_outputs_are_filled_and_can_be_used_again(rank):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    strided, pair, one = torch.zeros(4)[::2], [torch.zeros(1), torch.zeros(1)], torch.zeros(())
    whole = torch.zeros(2, 2)
    for step in (1, 2):
        x.grad = None
        y = x * x * step
        losses = [
            functional.all_to_all_single(strided, y, [], torch.tensor([1, 1])).sum(),
            functional.reduce_scatter(one, y),
            functional._all_gather_base(whole, y).sum(),
        ]
        functional.all_to_all(pair, y.split(1))
        (sum(losses) + sum(pair)).backward()
        mine = y[rank].item()
        assert (strided.tolist(), one.item()) == ([mine, mine], 2 * mine)
        assert (torch.cat(pair).tolist(), whole.tolist()) == ([mine, mine], [y.tolist()] * 2)
        assert_close(x.grad, (1 + 1 + 2 + 1) * 2 * step * x.detach())


@two_ranks
def test_gathered_shapes_may_differ_in_any_way(rank):
    tensors = [torch.ones(()), torch.full((1,) * 60 + (2, 3), 2.0)]
    assert_close(functional.all_gather(tensors[rank]), tensors)
    many = [torch.ones((1,) * 60), tensors[1]]  # too long for the first round of claims
    assert_close(functional.scatter(many if rank == 0 else None), many[rank])


@two_ranks
def test_a_gradient_that_no_rank_has_stays_none(rank):
    class Block(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: None)

    x = torch.ones(2, requires_grad=True)
    Block.apply(functional.all_reduce(x)).sum().backward()
    assert x.grad is None
    result = functional.all_reduce(x)
    (Block.apply(result) if rank else result).sum().backward()
    assert x.grad.tolist() == [1, 1]


@on_backends(2, accelerators=devices.ACCELERATORS)
def test_they_work_inside_a_wrapper_and_a_checkpoint(rank, size):
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = mlp(1), mlp(1)

        def middle(self, h):
            return self.second(h - functional.all_reduce(h.amax(0), ReduceOp.MAX))

        def forward(self, x, reentrant):
            return checkpoint(self.middle, self.first(x), use_reentrant=reentrant)

    model = Centred()
    h = model.first(torch.cat([batch(0), batch(1)]))
    (model.second(h - h.amax(0)).square().sum() / size).backward()
    expected = gradients(model)
    ddp = wrap(model)
    for reentrant in (False, True):
        ddp.zero_grad()
        ddp(batch(rank), reentrant).square().sum().backward()
        assert_gradients(model, expected, 1e-5)
        assert_same_everywhere(gradients(model))


def compiled(**options):
    def through(call):
        torch._dynamo.reset()
        return torch.compile(lambda xs: call([x * 1 for x in xs]), backend="aot_eager", **options)

    return through


def every_call_compiles_whole_beside_an_eager_rank(rank):
    kinds = [kind for kind in KINDS if kind[1] in (None, ReduceOp.AVG)]
    kinds += [("all_reduce", ReduceOp.MAX), ("reduce", ReduceOp.PRODUCT)]
    for seed, (name, op) in enumerate(kinds):
        case = Case(name, op, seed, least=1)
        case.check(compiled(fullgraph=True) if (seed + rank) % 2 else lambda call: call, 1)


def a_compiled_graph_follows_the_batch_sizes_of_the_other_ranks(rank):
    def loss(x):
        return (x @ torch.cat(functional.all_gather(x)).t()).logsumexp(1).sum()

    whole = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for rows in [(2, 2), (2, 5), (3, 0)]:
        xs = [batch(r, rows=n).requires_grad_() for r, n in enumerate(rows)]
        everything = torch.cat(xs)
        (expected,) = torch.autograd.grad(
            (everything @ everything.t()).logsumexp(1).sum(), xs[rank]
        )
        whole(xs[rank]).backward()
        assert_close(xs[rank].grad, expected)
    with pytest.raises(instep.DesyncError, match="requires grad on all ranks or on none"):
        whole(batch(rank).requires_grad_(rank == 0))


def ordinary_compilation_keeps_all_that_eager_calls_can_do(rank):
    def loss(x):
        piece = functional.scatter([x.sin(), x.cos()] if rank == 0 else None)
        return (piece * functional.broadcast(x, 0)).sum()

    x = torch.tensor([0.5, 1.0], requires_grad=rank == 0)
    torch.compile(loss, backend="aot_eager")(x).backward()
    if rank == 0:
        assert_close(x.grad, torch.autograd.grad(((x.sin() + x.cos()) * x).sum(), x)[0])
    with pytest.raises(ValueError, match="src is 7"):
        torch.compile(lambda x: functional.broadcast(x + 1, 7), backend="aot_eager")(x)


@two_ranks
def test_under_the_compiler(rank):
    """In one launch, since the compiler takes seconds to start."""
    every_call_compiles_whole_beside_an_eager_rank(rank)
    a_compiled_graph_follows_the_batch_sizes_of_the_other_ranks(rank)
    ordinary_compilation_keeps_all_that_eager_calls_can_do(rank)


@on_backends(2)
def test_bad_arguments_on_one_rank_are_raised_on_all(rank, size):
    x = torch.ones(4)
    single, every = functional.all_to_all_single, functional.all_reduce
    good_and_bad = [
        (every, [x], [None], TypeError, "not NoneType"),
        (every, [x], [x.to_sparse()], TypeError, "dense tensors"),
        (every, [x], [x, ReduceOp.BOR], ValueError, "op is BOR"),
        (every, [x], [x, "sum"], ValueError, "op is 'sum'"),
        (functional.gather, [x], [x, 2], ValueError, "dst is 2"),
        (functional.scatter, [None, 1], [None, 1], TypeError, "list of tensors"),
        (functional.scatter, [None, 1], [[x], 1], ValueError, "takes 2 inputs"),
        (functional.reduce_scatter, [x, [x, x]], [x[:3], [x, x]], ValueError, "have 4 elements"),
        (functional.all_to_all, [[x, x]] * 2, [[x, x], [x, x.int()]], ValueError, "alike"),
        (single, [x, x], [x, x[:3]], ValueError, "input's 3 rows among 2 ranks"),
        (single, [x, x], [x, x, [5, -1]], ValueError, r"output_split_sizes is \[5, -1\]"),
    ]
    for function, good, bad, kind, words in good_and_bad:
        with pytest.raises(kind, match=f"rank 1: {function.__name__}: .*{words}"):
            function(*(bad if rank == 1 else good))
    assert every(x).tolist() == [2] * 4


@on_backends(2)
def test_calls_that_do_not_match_are_shown(rank, size):
    x = torch.ones(4)
    with pytest.raises(instep.DesyncError, match=r"0: all_reduce\(SUM\) of float32 \[4\]\n.*\[3\]"):
        functional.all_reduce(x[rank:])
    with pytest.raises(instep.DesyncError, match=r"rank 0: .*src=0.*\n  rank 1: .*src=1"):
        functional.broadcast(x, rank)
    with pytest.raises(instep.DesyncError, match="rank 1: all_gather of float64"):
        functional.all_gather(x.double() if rank else x)
    with pytest.raises(instep.DesyncError, match="0 sends 3 elements to rank 1, which expects 2"):
        functional.all_to_all_single(x.clone(), x, None, None if rank else [1, 3])
    assert functional.all_reduce(x).tolist() == [2] * 4


@on_backends(2)
def test_a_backward_that_one_rank_leaves_out_is_reported(rank, size):
    x = torch.ones(2, requires_grad=True)
    results = [functional.all_reduce(x), functional.all_reduce(x)]
    with pytest.raises(instep.DesyncError, match="Every rank must run backward"):
        results[rank].sum().backward()
    result = functional.reduce(x, 0)
    with pytest.raises(instep.DesyncError, match=r"0: the backward of reduce.*\n.*1: all_gather"):
        result.sum().backward() if rank == 0 else functional.all_gather(x)
    assert x.grad is None


@pytest.mark.parametrize("backend", ["gloo", "instep"])
@pytest.mark.parametrize("calls_before", [0, 1])
def test_a_dead_rank_is_named(backend, calls_before):
    def body(rank):
        for _ in range(calls_before):
            functional.all_reduce(torch.ones(1))
        meet()
        if rank == 1:
            die()
        with pytest.raises(instep.PeerLostError, match="rank 1"):
            functional.all_reduce(torch.ones(1))

    launch(body, backend=backend, dying=[1])


def test_a_late_rank_is_waited_for_and_an_absent_one_is_named():
    done = flag()

    def body(rank):
        time.sleep(0.4 * rank)
        assert functional.all_reduce(torch.ones(1)).item() == 2
        if rank == 1:
            done.wait()
            return
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1))
        with pytest.raises(instep.PeerLostError, match=r"all_gather.* s for rank 1"):
            functional.all_gather(torch.ones(1))
        done.set()

    launch(body)


def test_the_example_learns_to_match_pairs():
    assert float(re.search(r"([\d.]+)%", output_of_example("contrastive.py"))[1]) >= 90
