"""Inside a distributed autograd context, the mean lands in the context, and .grad is untouched."""

import copy
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn, optim
from torch.distributed import autograd, rpc
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.nn import RemoteModule
from torch.distributed.optim import DistributedOptimizer

import instep
from oracle import WIDTH, Layers, batch, check, gradients, mean_gradients, mlp, wrap
from ranks import TRANSPORTS, launch
from scripts import output_of_example

TRAINERS = (1, 2)  # rank 0 only serves


def in_rpc_world(cases, transport, folder):
    """Runs each ``case(rank, group)`` on the trainers."""

    def run(rank):
        group = dist.new_group(list(TRAINERS))
        options = rpc.TensorPipeRpcBackendOptions(
            init_method=f"file://{folder}/rpc", _transports=["uv"], _channels=["basic"]
        )
        rpc.init_rpc(f"worker{rank}", rank=rank, world_size=3, rpc_backend_options=options)
        for case in cases if rank in TRAINERS else ():
            torch.manual_seed(0)
            case(rank, group)
        rpc.shutdown()

    launch(run, 3, transport, TP_SOCKET_IFNAME="lo")


def seeded_linear():
    layer = nn.Linear(WIDTH, WIDTH)
    for param in layer.parameters():
        param.data = torch.linspace(-0.5, 0.4, param.numel()).view_as(param)
    return layer


class Far(nn.Module):
    """A layer on the server. A copy of it, which the oracle makes, is local."""

    def __init__(self):
        super().__init__()
        vars(self)["remote"] = RemoteModule("worker0/cpu", seeded_linear)

    def forward(self, x):
        return self.remote(x)

    def __deepcopy__(self, memo):
        return seeded_linear().requires_grad_(False)


def compare(module, model, loss_of, rank, steps=3, run=None):
    """``loss_of(model, rank, step)``; the oracle is a local backward on a copy of ``module``."""
    for param in module.parameters():
        param.grad = torch.full_like(param, 7)
    for step in range(steps):

        def turn(twin, r, step=step):
            loss_of(twin, r, step).backward()

        expected = mean_gradients(module, turn, TRAINERS)
        with autograd.context() as context:
            (run or plain_run)(context, lambda step=step: loss_of(model, rank, step))
            found = autograd.get_gradients(context)
        for name, param in module.named_parameters():
            assert (param in found) == (expected[name] is not None), name
            if param in found:
                torch.testing.assert_close(found[param].to_dense(), expected[name].float())
    assert all(param.grad.eq(7).all() for param in module.parameters())
    return found


def plain_run(context, loss):
    autograd.backward(context, [loss()])


def squares(model, rank, step):
    return model(batch(rank, step)).square().mean()


def remote_before_between_inside_and_after_two_wrappers(rank, group):
    for has_ends in (True, False):
        first, second = mlp(), nn.Sequential(mlp(1), Far(), mlp(1, norm=True), Far())
        parts = [Far(), first, Far(), second, Far()][slice(None) if has_ends else slice(1, 4)]
        model = nn.Sequential(
            *[p if type(p) is Far else wrap(p, process_group=group) for p in parts]
        )
        compare(nn.Sequential(*parts), model, squares, rank)


def parameters_that_some_ranks_or_none_use(rank, group):
    def loss_of(model, r, step):
        used = [0, r] if step != 1 else [0] * (r == 1)
        x = batch(r, step).requires_grad_()
        return model(lambda layers: sum((layers[i](x) for i in used), x.tanh())).square().mean()

    for options in ({}, {"gradient_as_bucket_view": True}, {"bucket_cap_mb": None}):
        ddp = wrap(Layers(), process_group=group, **options)
        compare(ddp.module, ddp, loss_of, rank)
    hooked = wrap(Layers(), process_group=group)
    hooked.register_comm_hook(group, allreduce_hook)
    compare(hooked.module, hooked, loss_of, rank)


def sparse_bags(rank, group):
    ddp = wrap(nn.Sequential(nn.EmbeddingBag(9, WIDTH, sparse=True), Far()), process_group=group)
    found = compare(ddp.module, ddp, lambda m, r, s: m(torch.tensor([[r, s, 8]])).sum(), rank)
    assert found[ddp.module[0].weight].is_sparse


def local_and_distributed_backwards_take_turns(rank, group):
    for as_views in (False, True):
        ddp = wrap(mlp(), process_group=group, gradient_as_bucket_view=as_views)
        for _ in range(2):
            check(ddp)
            before = gradients(ddp)
            with autograd.context() as context:
                autograd.backward(context, [squares(ddp, rank, 5)])
                torch.testing.assert_close(gradients(ddp), before, rtol=0, atol=0)
                found = autograd.get_gradients(context)
                kept = {param: gradient.clone() for param, gradient in found.items()}
                check(ddp)
                assert all(found[param].equal(kept[param]) for param in kept)
            compare(ddp.module, ddp, squares, rank, steps=1)


def accumulation_weights_and_skipping(rank, group):
    ddp = wrap(Layers(), process_group=group)

    def turn(model, r, backward, skips):
        with model.no_sync():
            backward(model(lambda layers: layers[r](batch(r))).sum())
        model.set_batch_weight(r)
        if skips and r == 2:
            model.skip_backward()
        else:
            backward(model(lambda layers: layers[0](batch(r, 1))).sum())

    for skips in (False, True):
        expected = mean_gradients(
            ddp.module, lambda m, r, s=skips: turn(m, r, Tensor.backward, s), TRAINERS
        )
        with autograd.context() as context:
            turn(ddp, rank, lambda loss, c=context: autograd.backward(c, [loss]), skips)
            found = autograd.get_gradients(context)
        named = {name: found.get(param) for name, param in ddp.module.named_parameters()}
        torch.testing.assert_close(named, expected, check_dtype=False)
        assert all(param.grad is None for param in ddp.parameters())


# From torch 2.16 on there is no TorchScript, and these run as they are.
script = getattr(torch.jit, "script", lambda function: function)


@script
def bent(x: Tensor) -> Tensor:
    return x.tanh() * 2


@script
def forked(x: Tensor, weight: Tensor) -> Tensor:
    if not torch.jit.is_scripting():
        return x @ weight
    return torch.jit.wait(torch.jit.fork(torch.mm, x, weight))


@script
def sent(x: Tensor) -> Tensor:
    return rpc.rpc_async("worker0", bent, (x,)).wait()


def bent_from(reference):
    return bent(reference.to_here())


def rrefs_futures_and_torchscript_in_the_forward(rank, group):
    ddp = wrap(Layers(2), process_group=group)
    ways = [
        (sent, lambda output: output),
        (lambda x: rpc.remote("worker0", bent, (x,)), lambda output: output.to_here()),
        (lambda x: rpc.rpc_async("worker0", bent_from, (rpc.RRef(x),)), lambda out: out.wait()),
    ]
    for send, fetch in ways:

        def loss_of(model, r, step, send=send, fetch=fetch):
            def forward(layers):
                x = forked(layers[0](batch(r, step)), layers[1].weight)
                return send(x) if model is ddp else bent(x)

            output = model(forward)
            return (fetch(output) if model is ddp else output).square().mean()

        compare(ddp.module, ddp, loss_of, rank)


class Ordinary(optim.SGD):
    """Has no functional twin for DistributedOptimizer to use."""


def optimizers_and_uneven_inputs(rank, group):
    counts = {1: 2, 2: 4}
    for kind in (Ordinary, optim.SGD):
        ddp = wrap(nn.Sequential(mlp(), Far()), process_group=group)
        twin = copy.deepcopy(ddp.module)
        optimizer = DistributedOptimizer(kind, list(map(rpc.RRef, ddp.parameters())), lr=0.5)
        with ddp.join():
            for step in range(counts[rank]):
                with autograd.context() as context:
                    autograd.backward(context, [squares(ddp, rank, step)])
                    optimizer.step(context)
        for step in range(4):
            twin.zero_grad()
            sum(squares(twin, r, step) / 2 for r in TRAINERS if step < counts[r]).backward()
            optim.SGD(twin.parameters(), lr=0.5).step()
        torch.testing.assert_close(ddp.module[0].state_dict(), twin[0].state_dict())


class Faulty(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda *_: 1 / 0)


def faulty(x):
    return Faulty.apply(x)


def an_error_on_the_server_reaches_every_trainer(rank, group):
    ddp = wrap(Layers(2), process_group=group)

    def forward(layers):
        x = layers[0](batch(rank))
        return layers[1](rpc.rpc_sync("worker0", faulty if rank == 1 else bent, (x,)))

    complaint = "division by zero" if rank == 1 else "backward raised on rank 0"
    with autograd.context() as context, pytest.raises(RuntimeError, match=complaint):
        autograd.backward(context, [ddp(forward).sum()])
    compare(ddp.module, ddp, lambda m, r, s: m(lambda ls: ls[1](batch(r, s))).sum(), rank)


def a_backward_from_outside_the_context_cannot_enter_its_step(rank, group):
    ddp = wrap(Layers(3), process_group=group)
    stray = ddp.module.layers[2](batch(rank)).sum()

    def intrude(_):
        with ThreadPoolExecutor() as pool:
            errors.append(pool.submit(stray.backward).exception())

    def forward(layers):
        hidden = layers[0](batch(rank))
        hidden.register_hook(intrude)
        return layers[1](hidden)

    errors = []
    with autograd.context() as context:
        autograd.backward(context, [ddp(forward).sum()])
    assert "contexts overlap in one wrapper" in str(errors[0])
    compare(ddp.module, ddp, lambda m, r, s: m(lambda ls: ls[1](batch(r, s))).sum(), rank)


def a_sharded_wrapper_gives_whole_gradients(rank, group):
    module = mlp()
    oss = instep.OSS(module.parameters(), group=group)
    compare(module, instep.ShardedDataParallel(module, oss, group), squares, rank)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    "cases",
    [
        [remote_before_between_inside_and_after_two_wrappers, sparse_bags],
        [parameters_that_some_ranks_or_none_use, accumulation_weights_and_skipping],
        [local_and_distributed_backwards_take_turns, a_sharded_wrapper_gives_whole_gradients],
        [rrefs_futures_and_torchscript_in_the_forward, optimizers_and_uneven_inputs],
        [
            an_error_on_the_server_reaches_every_trainer,
            a_backward_from_outside_the_context_cannot_enter_its_step,
        ],
    ],
    ids=lambda cases: "+".join(case.__name__ for case in cases),
)
def test_trainers_beside_a_server(cases, transport, tmp_path):
    in_rpc_world(cases, transport, tmp_path)


def test_the_example_learns():
    output = output_of_example("parameter_server.py", size=3, printer=2)
    assert float(re.search(r"accuracy ([\d.]+)%", output)[1]) > 90
