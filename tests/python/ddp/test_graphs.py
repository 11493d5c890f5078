"""Any shape of graph, and any order of forwards and backwards, with no flag."""

import copy
import dataclasses
import functools
import types

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from oracle import (
    Layers,
    assert_gradients,
    batch,
    check,
    check_steps,
    gradients,
    mean_gradients,
    mlp,
    ordinary,
    wrap,
)
from ranks import EVERY, on_every_device

pytestmark = pytest.mark.shares_ranks


class NoGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: None)


def chain(model, x, *indices):
    return model(lambda layers: functools.reduce(lambda h, i: layers[i](h).tanh(), indices, x))


def output_left_out_of_the_loss(model, rank, x):
    model(lambda layers: (layers[0](x), layers[1](x)))[rank % 2].sum().backward()


def rank_that_uses_no_parameter(model, rank, x):
    chain(model, x.requires_grad_() * 2, *range(rank)).sum().backward()


def rank_that_returns_its_input(model, rank, x):
    chain(model, x.requires_grad_(), *range(rank)).sum().backward()


def parameter_used_only_in_the_loss(model, rank, x):
    (chain(model, x, 0) * model.module.layers[3].bias).sum().backward()


def undefined_gradients(model, rank, x):
    def forward(layers):
        hidden = layers[0](x)
        return layers[1](NoGradient.apply(hidden) if rank else hidden) + NoGradient.apply(
            layers[2](x)
        )

    model(forward).sum().backward()


def two_forwards_one_backward(model, rank, x):
    (chain(model, x, 0, 1) * chain(model, -x, 1, rank)).sum().backward()


def backwards_in_the_opposite_order(model, rank, x):
    first, second = chain(model, x, 0, 1), chain(model, x, 2, rank)
    second.sum().backward()
    first.sum().backward()


def retained_graph(model, rank, x):
    output = chain(model, x, 0, 1, rank)
    output.sum().backward(retain_graph=True)
    output.square().sum().backward()


def forward_without_a_backward(model, rank, x):
    for _ in range(rank):
        chain(model, x, 3)
    chain(model, x, 0, 1).sum().backward()


def gradient_penalty(model, rank, x):
    output = chain(model, x.requires_grad_(), 0, 1).sum()
    (slope,) = torch.autograd.grad(output, x, create_graph=True)
    (output + slope.square().sum()).backward()


def penalty_alone(model, rank, x):
    (slope,) = torch.autograd.grad(
        chain(model, x.requires_grad_(), 0, 1).sum(), x, create_graph=True
    )
    slope.square().sum().backward()


def backward_into_chosen_inputs(model, rank, x):
    chain(model, x, 0, 1).sum().backward(inputs=[model.module.layers[0].weight])


def output_changed_in_place(model, rank, x):
    model(lambda layers: layers[0](x)).mul_(2).relu_().sum().backward()


def loss_kept_aside(model, rank, x):
    kept = []
    model(lambda layers: kept.append(layers[rank](x).sum()))
    kept[0].backward()


def checkpointed(reentrant, shape):
    def turn(model, rank, x):
        def save(function, hidden):
            return checkpoint(function, hidden, use_reentrant=reentrant)

        x.requires_grad_()
        if shape == "whole":
            output = save(lambda h: chain(model, h, 0, 1, rank), x)
        else:
            forwards = {
                "shared": lambda ls: save(ls[0], ls[1](save(ls[0], ls[0](x)))),
                "nested": lambda ls: save(lambda h: ls[0](save(ls[1], save(ls[0], h))), ls[2](x)),
                "dropped": lambda ls: functools.reduce(lambda h, f: save(f, h), ls[rank::2], x),
            }
            output = model(forwards[shape])
        output.square().sum().backward()

    turn.__name__ = f"{'reentrant' if reentrant else 'plain'}_checkpoint_{shape}"
    return turn


TURNS = [
    output_left_out_of_the_loss,
    rank_that_uses_no_parameter,
    rank_that_returns_its_input,
    parameter_used_only_in_the_loss,
    undefined_gradients,
    two_forwards_one_backward,
    backwards_in_the_opposite_order,
    retained_graph,
    forward_without_a_backward,
    gradient_penalty,
    penalty_alone,
    backward_into_chosen_inputs,
    output_changed_in_place,
    loss_kept_aside,
    *(checkpointed(r, s) for r in (True, False) for s in ("shared", "nested", "dropped", "whole")),
]


@on_every_device(3)
@pytest.mark.parametrize("turn", TURNS)
def test_the_gradients_are_one_processes(turn):
    views = {"bucket_cap_mb": 1, "gradient_as_bucket_view": True, "static_graph": True}
    for options, steps in [({}, 3), (views, 2)]:
        ddp = wrap(Layers(), **options)
        check_steps(ddp, lambda m, rank, step: turn(m, rank, batch(rank, step)), steps)


@on_every_device(2)
def test_checkpoints_nested_deeper_than_the_engine_stays_on_one_thread():
    def nest(layers, depth, x):
        inner = functools.partial(nest, layers, depth - 1)
        return (
            layers[depth % 2](checkpoint(inner, x, use_reentrant=True)).tanh() if depth else x * 1
        )

    def turn(model, rank, step):
        model(lambda layers: nest(layers, 70, batch(rank).requires_grad_())).sum().backward()

    check_steps(wrap(Layers()), turn, steps=1)


@dataclasses.dataclass(slots=True)
class Result:
    value: torch.Tensor


@on_every_device(2)
def test_outputs_come_back_as_they_are_in_any_container():
    containers = [
        (lambda t: {"a": [(t,)]}, lambda c: c["a"][0][0]),
        (Result, lambda c: c.value),
        (lambda t: types.SimpleNamespace(t=t), lambda c: c.t),
        (lambda t: lambda: t, lambda c: c()),
        (lambda t: torch.distributions.Normal(t, 1), lambda c: c.log_prob(torch.zeros(()))),
    ]
    ddp = wrap(Layers())
    for box, unbox in containers:

        def turn(model, rank, box=box, unbox=unbox):
            made = []
            output = model(lambda ls: made.append(box(ls[rank](batch(rank)))) or made[0])
            assert output is made[0]
            unbox(output).sum().backward()

        check(ddp, turn)


@on_every_device(2)
def test_autograd_grad_and_the_bare_module_stay_local(rank):
    ddp = wrap(mlp())
    check(ddp)
    ddp.zero_grad()
    if rank == 0:
        local = mean_gradients(ddp.module, ordinary, [0])
        ordinary(ddp.module, 0)
        assert_gradients(ddp.module, local)
        (slope,) = torch.autograd.grad(ddp(batch(0)).square().mean(), ddp.module[0].weight)
        torch.testing.assert_close(slope, local["0.weight"].float())
    check(ddp)


@on_every_device(3)
def test_a_forward_that_some_ranks_drop_leaves_their_no_sync_local():
    def turn(model, rank, step):
        if rank <= step % 2:
            model(batch(rank))
        for part in range(2):
            with model.no_sync():
                ordinary(model, rank, part)
        ordinary(model, rank, step)

    ddp = wrap(mlp())
    check_steps(ddp, turn, steps=4)
    assert ddp.stats()["steps"] == 4


@on_every_device(2)
def test_nor_does_one_that_all_drop_disturb_their_weights():
    def turn(model, rank, step):
        model.set_batch_weight(1 + 9 * rank)
        model(batch(rank))
        with model.no_sync():
            ordinary(model, rank, 9)
        ordinary(model, rank, step)

    check_steps(wrap(mlp()), turn)


@on_every_device(2, 3)
def test_the_mean_is_differentiable_under_create_graph(rank, size):
    def penalise(model, loss):
        loss.backward(create_graph=True)
        penalty = sum(param.grad.square().sum() for param in model.parameters())
        model.zero_grad()
        penalty.backward()

    ddp = wrap(mlp().double())
    alone = copy.deepcopy(ddp.module)
    for step in range(2):
        ddp.zero_grad()
        alone.zero_grad()
        everything = torch.cat([batch(r, step) for r in range(size)]).double()
        penalise(alone, alone(everything).square().mean())
        penalise(ddp, ddp(batch(rank, step).double()).square().mean())
        assert_gradients(ddp.module, gradients(alone))


@on_every_device(2)
def test_a_gans_turns_match_one_process(rank, size):
    def train(generator, critic, ranks):
        optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (generator, critic)]
        for step in range(3):
            real, noise = (torch.cat([batch(r, step + k) for r in ranks]) for k in (0, 50))
            fake = generator(noise)
            critic.zero_grad()
            critic(real).mean().backward()
            (-critic(fake.detach()).mean()).backward()
            optimizers[1].step()
            generator.zero_grad()
            critic.requires_grad_(step == 1)
            critic(fake).mean().backward()
            critic.requires_grad_(True)
            optimizers[0].step()
        return [*generator.parameters(), *critic.parameters()]

    pair = mlp(), mlp()
    expected = train(*copy.deepcopy(pair), range(size))
    torch.testing.assert_close(train(*map(wrap, pair), [rank]), expected)


@on_every_device(2)
def test_tied_weights_and_a_layer_shared_by_two_wrappers(rank, size):
    model = mlp()
    model[4].weight = model[0].weight
    check_steps(wrap(model))

    whole = mlp()
    whole[4] = whole[0]
    expected = mean_gradients(whole, ordinary, range(size))
    halves = nn.Sequential(wrap(whole[:3]), wrap(whole[3:]))
    for _ in range(3):
        whole.zero_grad()
        ordinary(halves, rank)
        assert_gradients(whole, expected)


@on_every_device(2, 3, transports=EVERY)
@pytest.mark.parametrize("reentrant", [None, True])
def test_after_a_backward_that_raises_everywhere_the_next_step_is_right(rank, reentrant):
    def fail(_):
        raise torch.OutOfMemoryError("pretend")

    def forward(layers):
        hidden = batch(rank).requires_grad_()
        for depth, layer in enumerate(layers):
            hidden = checkpoint(layer, hidden, use_reentrant=True) if reentrant else layer(hidden)
            if depth == rank:  # so each rank gets a different distance
                hidden.register_hook(fail)
        return hidden

    ddp = wrap(Layers())
    for _ in range(3):
        with pytest.raises(torch.OutOfMemoryError):
            ddp(forward).sum().backward()
        check(ddp, lambda model, r: chain(model, batch(r), 0, 1, 2, 3).sum().backward())
