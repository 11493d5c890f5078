import collections
import contextlib
import dataclasses
import functools
import gc
import inspect
import itertools
import os
import random
import re
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed.autograd as dist_autograd
from torch import nn
from torch.distributed import rpc
from torch.distributed.optim import DistributedOptimizer
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint as torch_checkpoint

import instep
from instep._pipeline import service, worker_set
from instep._pipeline.layout import Placement
from instep._pipeline.worker import schedule
from instep.pipeline import (
    DistributedLoss,
    MultiProcessPipe,
    RemoteModuleParams,
    create_sequence_pipeline,
)
from oracle import batch
from ranks import die, wait_until
from scripts import output_of_example
from workers import World

CHECKPOINTS = ["always", "except_last", "never"]
BODIES = {}


@pytest.fixture(scope="module")
def worlds():
    made = []
    yield made
    for world in made:
        world.close()


@pytest.fixture
def world(worlds):
    """Three workers, replaced only after a failure."""
    if worlds and worlds[0].is_broken:
        worlds.pop().close()
    if not worlds:
        worlds.append(World(3))
    return worlds[0]


def run_body(name, arguments):
    BODIES[name](**arguments)


def on_worker0(body):
    BODIES[body.__name__] = body

    def test(world, **arguments):
        world.run(run_body, name=body.__name__, arguments=arguments)

    names = ["world", *inspect.signature(body).parameters]
    kind = inspect.Parameter.KEYWORD_ONLY
    test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    return test


def on(*workers):
    return [f"worker{index}/cpu" for index in workers]


def layer(build, *args, **kwargs):
    return build, args, kwargs


def named(*layers):
    return [(f"l{index}", *spec) for index, spec in enumerate(layers)]


LINEAR = layer(nn.Linear, 6, 6)
MLP = named(LINEAR, layer(nn.Tanh), LINEAR, layer(nn.ReLU, inplace=True), LINEAR)
MSE = DistributedLoss(nn.MSELoss)


def twin_of(pipe, layers):
    """The same model in one process."""
    built = [(name, build(*args, **kwargs)) for name, build, args, kwargs in layers]
    twin = nn.Sequential(collections.OrderedDict(built))
    twin.load_state_dict(pipe.state_dict())
    return twin


def gradient_here(rref, context):
    param = rref.local_value()
    return param.grad if context is None else dist_autograd.get_gradients(context).get(param)


def gradients(pipe, context):
    return [rpc.rpc_sync(p.owner(), gradient_here, (p, context)) for p in pipe.parameter_rrefs()]


def assert_gradients(pipe, context, twin, **tolerances):
    assert_close(gradients(pipe, context), [p.grad for p in twin.parameters()], **tolerances)


def mse(output, target):
    return nn.functional.mse_loss(output, target)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@on_worker0
def test_outputs_and_gradients_equal_those_of_one_process_in_any_layout():
    choices = random.Random(0)
    for case in range(18):
        cuts = [0, *sorted(choices.sample(range(1, 5), choices.randint(0, 3))), 5]
        balance = [end - start for start, end in itertools.pairwise(cuts)]
        devices = on(*choices.choices(range(3), k=len(balance)))
        chunks, rows = choices.randint(1, 5), choices.randint(1, 11)
        pipe = MultiProcessPipe(MLP, balance, devices, chunks, CHECKPOINTS[case % 3])
        twin = twin_of(pipe, MLP)
        x, target = (batch(i, case, rows).requires_grad_(case % 2 == 0) for i in range(2))
        with dist_autograd.context() as context:
            output = pipe(x)
            loss = MSE(output, rpc.RRef(target))
            loss.backward(context)
            assert x.grad is None and gradients(pipe, None) == [None] * 6
            mse(twin(x), target).backward()
            assert_gradients(pipe, context, twin)
            local = dist_autograd.get_gradients(context)
            assert_close([local.get(x), local.get(target)], [x.grad, target.grad])
        assert isinstance(output, rpc.RRef) and output.owner().name == devices[-1].split("/")[0]
        assert_close([output.to_here(), loss.to_here()], [twin(x), mse(twin(x), target)])


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.NAdam])
@on_worker0
def test_training_equals_that_of_one_process(optimizer):
    layers = [RemoteModuleParams(*spec[1:]) for spec in MLP]
    pipe = create_sequence_pipeline(layers, balance=[2, 2, 1], devices=on(1, 0, 2), chunks=3)
    twin = twin_of(pipe, [(str(i), *spec) for i, spec in enumerate(layers)])
    assert_close([p.to_here() for p in pipe.parameter_rrefs()], list(twin.parameters()))
    remote = DistributedOptimizer(optimizer, pipe.parameter_rrefs(), lr=0.05)
    local = optimizer(twin.parameters(), lr=0.05)
    criterion = DistributedLoss(nn.CrossEntropyLoss, torch.arange(6.0), label_smoothing=0.1)
    for step in range(4):
        x, labels = batch(0, step, 8), torch.randint(6, (8,))
        with dist_autograd.context() as context:
            criterion(pipe(x), labels).backward(context)
            remote.step(context)
        local.zero_grad()
        nn.CrossEntropyLoss(torch.arange(6.0), label_smoothing=0.1)(twin(x), labels).backward()
        local.step()
    assert_close(pipe.state_dict(), twin.state_dict())


def seed(value):
    torch.manual_seed(value)


def draw():
    return torch.rand(())


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
@on_worker0
def test_random_and_stateful_layers_see_each_micro_batch_once(checkpoint):
    spectral = layer(normalised_linear)
    half = [LINEAR, layer(nn.Dropout, 0.3), spectral, layer(nn.BatchNorm1d, 6), layer(nn.Dropout)]
    layers = named(*half, *half)
    pipe = MultiProcessPipe(layers, [2, 3, 5], on(1, 1, 2), 3, checkpoint)
    twin, x, target = twin_of(pipe, layers), batch(0, rows=20), batch(1, rows=20)
    for worker in (1, 2):
        rpc.rpc_sync(worker, seed, (worker,))
    with dist_autograd.context() as context:
        loss = MSE(pipe(x), target)
        pipe.eval()
        loss.backward(context)
        parts = x.chunk(3)
        for worker, stages in ((1, twin[:5]), (2, twin[5:])):
            seed(worker)
            parts = [stages(part) for part in parts]
            assert rpc.rpc_sync(worker, draw) == draw()
        mse(torch.cat(parts), target).backward()
        assert_gradients(pipe, context, twin)
    assert_close(pipe.state_dict(), twin.state_dict())
    assert_close(pipe(x).to_here(), twin.eval()(x))


def normalised_linear():
    return nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))


SEEN = []


class Watched(nn.Module):
    """Notes a weak reference to an activation that only its graph holds."""

    def forward(self, x):
        hidden = x * 2
        SEEN.append(weakref.ref(hidden.untyped_storage()))
        return hidden.sin()


def count_seen():
    gc.collect(1)
    return len(SEEN), sum(reference() is not None for reference in SEEN)


def forget_seen():
    SEEN.clear()


@pytest.mark.parametrize(("checkpoint", "kept"), [("always", 0), ("except_last", 1), ("never", 3)])
@on_worker0
def test_a_checkpoint_trades_activations_for_a_second_forward(checkpoint, kept):
    pipe = MultiProcessPipe(named(LINEAR, layer(Watched)), [2], on(1), 4, checkpoint)
    rpc.rpc_sync(1, forget_seen)
    with dist_autograd.context() as context:
        loss = MSE(pipe(batch(0, rows=6)), batch(1, rows=6))
        assert rpc.rpc_sync(1, count_seen) == (3, kept)
        loss.backward(context)
        assert rpc.rpc_sync(1, count_seen) == (6 - kept, 0)
    with torch.no_grad():
        output = pipe(batch(0, rows=6))
    assert rpc.rpc_sync(1, count_seen) == (9 - kept, 0)
    assert not output.to_here().requires_grad


def count_objects():
    return len(service._objects)


@on_worker0
def test_workers_keep_nothing_that_the_caller_has_dropped():
    def counts():
        return [rpc.rpc_sync(worker, count_objects) for worker in range(3)]

    gc.collect()
    wait_until(lambda: counts() == [0, 0, 0])
    gc.disable()
    pipe = MultiProcessPipe(MLP, [2, 2, 1], on(0, 1, 2), 2)
    for trains in (True, False):
        with dist_autograd.context() as context:
            loss = MSE(pipe(batch(0)), batch(1))
            if trains:
                loss.backward(context)
    assert min(counts()) >= 2
    del loss
    wait_until(lambda: counts() == [1, 1, 1])
    del pipe
    wait_until(lambda: counts() == [0, 0, 0])
    gc.enable()


class Meet(nn.Module):
    """Passes only if the other stage is at work on the neighbouring micro-batch meanwhile."""

    barrier = threading.Barrier(2)

    def __init__(self, chunk):
        super().__init__()
        self.chunk, self.calls = chunk, 0

    def forward(self, x):
        self.calls += 1
        x = x.clone()
        if self.calls == self.chunk:
            rpc.rpc_sync(0, meet)
            x.register_hook(lambda _: rpc.rpc_sync(0, meet))
        return x


MEETINGS = []


def meet():
    MEETINGS.append(Meet.barrier.wait(30))


@on_worker0
def test_stages_work_at_the_same_time_in_both_directions():
    layers = named(LINEAR, layer(Meet, 2), layer(Meet, 1))
    pipe = MultiProcessPipe(layers, [2, 1], on(1, 2), 2, "never")
    with dist_autograd.context() as context:
        MSE(pipe(batch(0)), batch(1)).backward(context)
    assert len(MEETINGS) == 4


def test_no_schedule_can_deadlock():
    choices = random.Random(0)
    for _ in range(200):
        workers = choices.choices("abc", k=choices.randint(1, 6))
        places = [
            Placement(i, ("x",), worker, torch.device("cpu")) for i, worker in enumerate(workers)
        ]
        count = choices.randint(1, 5)
        for step in (1, -1):
            left = [schedule(places, count, worker)[::step] for worker in "abc"]
            done = {(-1 if step == 1 else len(places), chunk) for chunk in range(count)}
            while ready := [t for t in left if t and (t[0][0] - step, t[0][1]) in done]:
                done.add(ready[0].pop(0))
            assert len(done) == (len(places) + 1) * count and not any(left)


@pytest.mark.parametrize("last", [0, 2])
@on_worker0
def test_whatever_is_fetched_or_left_unused_the_gradients_are_right(last):
    pipe = MultiProcessPipe(MLP, [2, 3], on(1, last), 2)
    twin, (a, b, c, target) = twin_of(pipe, MLP), map(batch, range(4))
    with dist_autograd.context() as context:
        first, second, unused = pipe(a), pipe(b), pipe(c)
        losses = [MSE(first, target), MSE(second, first)]
        assert unused.to_here().requires_grad and losses[1].to_here().requires_grad
        losses[0].backward(context, retain_graph=True)
        mse(twin(a), target).backward()
        assert_gradients(pipe, context, twin)
        dist_autograd.backward(context, [3 * losses[1].to_here() + second.to_here().sin().sum()])
        (3 * mse(twin(b), twin(a)) + twin(b).sin().sum()).backward()
        MSE(pipe(c), target).backward(context)
        mse(twin(c), target).backward()
        assert_gradients(pipe, context, twin)
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            dist_autograd.backward(context, [first.to_here().sum()])


@on_worker0
def test_pipes_chain_with_each_other_and_with_local_modules():
    pipes = [MultiProcessPipe(MLP, [3, 2], on(*pair), 2) for pair in ((1, 2), (2, 0))]
    twins, head, x = [twin_of(pipe, MLP) for pipe in pipes], nn.Linear(6, 6), batch(0)
    with dist_autograd.context() as context:
        MSE(pipes[1](pipes[0](pipes[0](head(x)))), x).backward(context)
        mse(twins[1](twins[0](twins[0](head(x)))), x).backward()
        for pipe, twin in zip(pipes, twins, strict=True):
            assert_gradients(pipe, context, twin)
        assert_close(dist_autograd.get_gradients(context)[head.weight], head.weight.grad)


def largest(rref):
    return rref.local_value().max().item()


def doubled(rref):
    return 2 * rref.to_here()


@pytest.mark.parametrize("last", [0, 2])
@on_worker0
def test_the_output_serves_as_any_rref_does(last):
    pipe = MultiProcessPipe(MLP, [2, 3], on(1, last), 2)
    twin, x = twin_of(pipe, MLP), batch(0)
    mse(2 * twin(x), x).backward()
    for double in (lambda y: rpc.remote(1, doubled, (y,)), lambda y: y.remote().mul(2)):
        with dist_autograd.context() as context:
            MSE(double(pipe(x)), rpc.RRef(x)).backward(context)
            assert_gradients(pipe, context, twin)
    with dist_autograd.context() as context:
        output, other = pipe(x), pipe(x)
        assert (output.is_owner(), output.owner_name()) == (last == 0, f"worker{last}")
        assert output.rpc_sync().size() == other.rpc_async().size().wait() == x.shape
        assert_close(output.remote().cpu().to_here(), twin(x))
        for result in (output, other):
            assert rpc.rpc_sync(result.owner(), largest, (result,)) == pytest.approx(
                twin(x).max().item()
            )
        for result in (output, other):
            twice = result.remote().add(result.to_here())
            MSE(twice, rpc.remote(1, batch, (0,))).remote().div(2).backward(context)
        assert_gradients(pipe, context, twin)
        with pytest.raises(ValueError, match=r"needs a scalar, and this is a \[4, 6\]"):
            output.backward(context)


@on_worker0
def test_outside_a_context_gradients_go_to_grad():
    pipe = MultiProcessPipe(MLP, [2, 3], on(0, 1), 2)
    twin, x = twin_of(pipe, MLP), batch(0)
    buffer = x.clone()
    loss = MSE(pipe(buffer), x)
    buffer.zero_()
    loss.backward()
    pipe(x).to_here().sum().backward()
    (mse(twin(x), x) + twin(x).sum()).backward()
    assert_gradients(pipe, None, twin)
    loss = MSE(pipe(x), x)
    with dist_autograd.context() as context, pytest.raises(ValueError, match="outside any context"):
        loss.backward(context)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(pipe(x.requires_grad_()).to_here().sum(), x, create_graph=True)


def train_once(pipe, x):
    with dist_autograd.context() as context:
        MSE(pipe(x), x).backward(context)
        return gradients(pipe, context)


@on_worker0
def test_threads_and_other_workers_can_share_a_pipe():
    pipe = MultiProcessPipe(MLP, [2, 2, 1], on(0, 1, 2), 4)
    twin, xs = twin_of(pipe, MLP), [batch(i) for i in range(8)]
    elsewhere = rpc.rpc_async(1, train_once, (pipe, xs[0]))
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(functools.partial(train_once, pipe), xs[1:]))
    for x, result in zip(xs, [elsewhere.wait(), *results], strict=True):
        assert_close(result, torch.autograd.grad(mse(twin(x), x), list(twin.parameters())))


class Embed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 6, sparse=True)
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.unused = nn.Linear(6, 6)

    def forward(self, ids, extra):
        hidden = self.frozen(self.table(ids)) + extra["shift"] * extra["scale"]
        return hidden, {"mask": ids > 2, "spare": hidden.cos(), "nothing": None}


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6)
        self.linear.bias.register_hook(lambda gradient: gradient.sign())

    def forward(self, pair):
        hidden, notes = pair
        hidden = torch_checkpoint(self.linear, hidden, use_reentrant=True)
        return hidden * notes["mask"][:, None], notes["mask"]


@pytest.mark.parametrize("checkpoint", ["always", "never"])
@on_worker0
def test_nested_values_and_unusual_parameters(checkpoint):
    layers = named(layer(Embed), layer(Masked))
    pipe = MultiProcessPipe(layers, [1, 1], on(1, 2), 3, checkpoint)
    twin, ids, shift = twin_of(pipe, layers), torch.arange(7), batch(0, rows=7).requires_grad_()
    with dist_autograd.context() as context:
        output, mask = pipe(ids, {"shift": shift, "scale": 2}).to_here()
        dist_autograd.backward(context, [output.square().sum()])
        twin[1](twin[0](ids, {"shift": shift, "scale": 2}))[0].square().sum().backward()
        assert_close(
            [None if g is None else g.to_dense() for g in gradients(pipe, context)],
            [None if p.grad is None else p.grad.to_dense() for p in twin.parameters()],
        )
        assert_close(dist_autograd.get_gradients(context)[shift], shift.grad)
    assert torch.equal(mask, ids > 2)


@on_worker0
def test_lazy_layers_autocast_and_odd_batches():
    layers = named(layer(nn.ReLU, inplace=True), layer(nn.LazyLinear, 6), LINEAR)
    pipe, x = MultiProcessPipe(layers, [1, 1, 1], ["worker0", "rank:1/cpu", "worker2"], 4), batch(0)
    with dist_autograd.context() as context:
        with torch.autocast("cpu"):
            output = pipe(x)
            loss = MSE(output, x)
        loss.backward(context)
        twin = twin_of(pipe, layers)
        with torch.autocast("cpu"):
            expected = mse(twin(x.clone()), x)
        expected.backward()
        assert_gradients(pipe, context, twin, atol=0.01, rtol=0.05)
    assert output.to_here().dtype == torch.bfloat16 and torch.equal(x, batch(0))
    assert pipe(x[:0]).to_here().shape == (0, 6)
    with torch.inference_mode():
        assert_close(pipe(x.clone()).to_here(), twin(x.clone()))
    bare = create_sequence_pipeline([RemoteModuleParams(nn.ReLU)], [1], on(1), chunks=4)
    assert bare(torch.tensor([1.0, -1.0, 2.0])).to_here().tolist() == [1, 0, 2]
    assert bare.parameter_rrefs() == []


@on_worker0
def test_the_state_dict_is_that_of_a_sequential():
    pipe, other = (MultiProcessPipe(MLP, balance, on(1, 2)) for balance in ([1, 4], [4, 1]))
    state = twin_of(other, MLP).state_dict()
    nn.ModuleDict({"body": pipe}).load_state_dict({f"body.{k}": v for k, v in state.items()})
    assert_close(pipe(batch(0)).to_here(), other(batch(0)).to_here())
    state["l2.gain"] = state["l9.bias"] = state.pop("l0.bias")
    assert tuple(pipe.load_state_dict(state, strict=False)) == (["l0.bias"], ["l2.gain", "l9.bias"])
    with pytest.raises(instep.Error, match=r"(?s)stage 1 .*size mismatch for l2.bias"):
        pipe.load_state_dict({"l2.bias": torch.ones(1)})


@on_worker0
def test_bad_arguments_name_the_stage():
    good = {"layers": MLP, "balance": [2, 3], "devices": on(0, 1)}
    for change, kind, words in [
        ({"balance": [2, 4]}, ValueError, "adds up to 6.*too few are left for stage 1"),
        ({"balance": [2, 2]}, ValueError, "layer 'l4' would need a stage 2"),
        ({"balance": [5, 0]}, ValueError, "gives stage 1 0 layers"),
        ({"balance": [2.0, 3]}, ValueError, "gives stage 0 2.0 layers"),
        ({"balance": 5}, TypeError, "balance must be a list"),
        ({"devices": on(0)}, ValueError, "stage 1 has no device"),
        ({"devices": on(0, 7)}, ValueError, "stage 1.*no worker 'worker7'.*worker0, worker1"),
        ({"devices": ["worker0/gpu", "worker1"]}, ValueError, "stage 0.*no device 'gpu'"),
        ({"devices": ["worker0", "worker1/cuda:99"]}, ValueError, "stage 1.*cannot use its device"),
        ({"devices": [0, 1]}, ValueError, "device of stage 0 is 0"),
        ({"chunks": 0}, ValueError, "chunks must be a positive integer"),
        ({"checkpoint": "often"}, ValueError, "always, except_last, never"),
        ({"deferred_batch_norm": True}, ValueError, "not supported"),
        ({"layers": []}, ValueError, "at least one layer"),
        ({"layers": [nn.ReLU()] * 5}, TypeError, "layer 0 is ReLU"),
        ({"layers": [MLP[0]] * 5}, ValueError, "layer 1 is called 'l0'"),
        ({"layers": [*MLP[:4], ("z", nn.Linear, (), {})]}, instep.Error, "stage 1.*'z': TypeError"),
        ({"layers": [*MLP[:4], ("z", dict, (), {})]}, instep.Error, "stage 1.*Module, not dict"),
        ({"layers": [*MLP[:4], ("z", lambda: 0, (), {})]}, instep.Error, "stage 1.*pickle"),
    ]:
        with pytest.raises(kind, match=words):
            MultiProcessPipe(**good | change)
    with pytest.raises(TypeError, match="layer 0 must be a RemoteModuleParams"):
        create_sequence_pipeline([nn.ReLU], [1], on(0))
    with pytest.raises(TypeError, match="takes a class"):
        DistributedLoss(nn.MSELoss())
    with pytest.raises(ValueError, match="never be trained"):
        DistributedLoss(nn.AdaptiveLogSoftmaxWithLoss, 8, 4, [2])
    with pytest.raises(TypeError, match="must be an RRef, not Tensor"):
        MSE(batch(0), batch(0))
    with pytest.raises(ValueError, match=r"first dimension.*\[4, 6\], \[3\]"):
        MultiProcessPipe(**good, chunks=2)(batch(0), torch.ones(3))


def test_a_pipe_needs_rpc():
    with pytest.raises(RuntimeError, match="init_rpc"):
        MultiProcessPipe(MLP, [5], on(0))


def fail():
    raise KeyError("the fault")


ARMED = {}


def arm(when, action):
    ARMED[when] = action


def fire(when):
    ARMED.pop(when, lambda: None)()


def trap(x):
    fire("forward")
    x = x.clone()
    if x.requires_grad:
        x.register_hook(lambda _: fire("backward"))
    return x


@dataclasses.dataclass
class Box:
    content: torch.Tensor


TRAPPED = named(*[LINEAR, layer(Apply, trap)] * 3)


@pytest.mark.parametrize("when", ["forward", "backward"])
@on_worker0
def test_an_exception_names_its_stage_and_leaves_the_pipe_usable(when):
    pipe = MultiProcessPipe(TRAPPED, [2, 2, 2], on(0, 1, 2), 4)
    twin, x = twin_of(pipe, TRAPPED), batch(0)
    # The stages before the one that failed may still be at work, and would spring a new trap.
    for stage in (0, 1, 2) if when == "forward" else (2, 1, 0):
        rpc.rpc_sync(stage, arm, (when, fail))
        words = rf"(?s)^stage {stage} \(layers .*worker{stage}/cpu\) failed in the {when} of micro"
        with pytest.raises(instep.Error, match=words + ".*KeyError: 'the fault'.*in fail"):
            train_once(pipe, x)
    assert_close(train_once(pipe, x), torch.autograd.grad(mse(twin(x), x), list(twin.parameters())))
    rpc.rpc_sync(1, arm, (when, fail))
    with dist_autograd.context() as context, pytest.raises(RuntimeError, match="stage 1"):
        dist_autograd.backward(context, [pipe(x).to_here().sum()])


@on_worker0
def test_results_that_cannot_travel_name_their_stage():
    for function, words in [(Box, "inside a Box would lose"), (torch.sum, "this result has none")]:
        pipe = MultiProcessPipe(named(LINEAR, layer(Apply, function)), [1, 1], on(0, 1), 2)
        with pytest.raises(instep.Error, match=f"stage 1.*{words}"):
            pipe(batch(0))
    with pytest.raises(instep.Error, match=r"stage 0 .* failed in the loss"):
        MSE(MultiProcessPipe(MLP, [5], on(1))(batch(0)), "a word")


def doubled_elsewhere(x):
    return rpc.rpc_sync(2, torch.mul, (x, 2))


def gated_from_elsewhere(x):
    return x * doubled_elsewhere(x).detach()


@pytest.mark.parametrize("checkpoint", ["always", "never"])
@on_worker0
def test_a_gradient_through_a_layers_own_rpc_is_refused_and_none_is_lost(checkpoint):
    def pipe_of(layers):
        return MultiProcessPipe(layers, [1, 1], on(0, 1), 2, checkpoint=checkpoint)

    with pytest.raises(instep.Error, match=r"(?s)^stage 1.*a gradient through an RPC of its own"):
        train_once(pipe_of(named(LINEAR, layer(Apply, doubled_elsewhere))), batch(0))
    pipe, x = pipe_of(named(LINEAR, layer(Apply, gated_from_elsewhere))), batch(0)
    twin = twin_of(pipe, named(LINEAR, layer(Apply, lambda x: x * 2 * x.detach())))
    assert_close(train_once(pipe, x), torch.autograd.grad(mse(twin(x), x), list(twin.parameters())))


RELEASED = threading.Event()


def stall():
    RELEASED.wait(60)


def release():
    RELEASED.set()


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def lose_workers():
    x = batch(0)

    def trapped(worker, when, action):
        pipe = MultiProcessPipe(TRAPPED, [2, 2, 2], on(0, worker, 1), 4)
        rpc.rpc_sync(worker, arm, (when, action))
        return pipe

    pipe = trapped(2, "forward", stall)
    rpc._set_rpc_timeout(2)
    with pytest.raises(instep.Error, match=r"timeout of 2 s.\n  stage 1 .* is still in"):
        pipe(x)
    rpc._set_rpc_timeout(60)
    rpc.rpc_sync(2, release)
    assert pipe(x).to_here().shape == x.shape

    with dist_autograd.context() as context, mock.patch.object(service, "patience", lambda: 1):
        loss = MSE(pipe(x), x)
        pipe.parameter_rrefs()[-1].to_here()  # torch will wait for this copy's gradient
        with pytest.raises(instep.Error, match="has not ended after 1 s"):
            loss.backward(context)

    for worker, when in ((2, "forward"), (3, "backward")):
        pipe = trapped(worker, when, die)
        for _ in range(2):
            with pytest.raises(
                instep.PeerLostError, match=rf"^stage 1 \([^)]*worker{worker}/cpu\) did"
            ):
                train_once(pipe, x)

    pipe = trapped(4, "forward", freeze)
    rpc._set_rpc_timeout(1)
    patience, worker_set._ANSWER_SECONDS = worker_set._ANSWER_SECONDS, 1
    with pytest.raises(instep.PeerLostError, match=r"stage 1 \([^)]*worker4/cpu\).* did not"):
        pipe(x)
    rpc._set_rpc_timeout(60)
    worker_set._ANSWER_SECONDS = patience

    pipe = MultiProcessPipe(MLP, [2, 3], on(0, 1))
    with dist_autograd.context() as context:
        loss = MSE(pipe(x), x)
        with pytest.raises(RuntimeError):
            rpc.rpc_sync(1, die)
        for use in (loss.to_here, lambda: loss.backward(context), pipe.parameter_rrefs):
            with pytest.raises(instep.PeerLostError, match=r"^stage 1"):
                use()


def test_a_stuck_stage_and_dead_or_frozen_workers_are_named():
    with contextlib.closing(World(5)) as world:
        world.run(lose_workers)


def test_the_example_learns_the_spirals():
    assert float(re.search(r"accuracy ([\d.]+)%", output_of_example("pipeline.py"))[1]) >= 95
