"""The model may change after it was wrapped."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import instep
from devices import here
from oracle import (
    assert_same_everywhere,
    batch,
    check,
    check_steps,
    evaluate,
    events,
    mlp,
    ordinary,
    wrap,
)
from ranks import on_every_device, on_ranks, on_simulator

pytestmark = pytest.mark.shares_ranks

CHANGES = {
    "cast": lambda m: m.double(),
    "add a layer": lambda m: m.append(nn.Linear(6, 2).to(here())),
    "resize": lambda m: m.__setitem__(4, nn.Linear(6, 3).to(here())),
    "restride": lambda m: setattr(m[0].weight, "data", m[0].weight.data.t()),
    "parametrize": lambda m: nn.utils.parametrizations.weight_norm(m[0]),
}


def turn(model, rank, step=0):
    model(batch(rank, step).to(next(model.parameters()).dtype)).square().mean().backward()


@on_every_device(2)
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_a_mismatch_until_every_rank_has_made_it(rank, change):
    for views in (False, True):
        ddp = wrap(mlp(), gradient_as_bucket_view=views)
        check_steps(ddp, turn)
        ddp.zero_grad()
        if rank == 1:
            change(ddp.module)
        with pytest.raises(instep.MismatchError, match="rank 1"):
            turn(ddp, rank)
        if rank == 0:
            change(ddp.module)
        check_steps(ddp, turn)


@on_every_device(3)
@pytest.mark.parametrize("hooked", [False, True])
def test_what_some_ranks_have_frozen_or_removed_counts_as_unused_there(rank, hooked):
    def turn(model, rank, step):
        layers = list(model.module)
        for index in (0, 2, 4):
            layers[index].requires_grad_(index == 4 or (rank + step + index // 2) % 3 == 0)
        if (rank, step) == (1, 3):
            del model.module[2]
        ordinary(model, rank, step)
        model.module._modules = {str(index): layer for index, layer in enumerate(layers)}

    ddp = wrap(mlp(), gradient_as_bucket_view=hooked)
    if hooked:
        ddp.register_comm_hook(None, allreduce_hook)
    check_steps(ddp, turn, steps=6)
    assert events(ddp, "warning") == []


@on_every_device(2, fresh=True)
def test_what_all_ranks_have_frozen_may_differ_and_be_swapped(rank):
    model = mlp()
    model.table = nn.Parameter(torch.full([1 + rank], float(rank)).to(here()), False)
    ddp = wrap(model, init_sync=False)
    if rank == 0:
        model.teacher = mlp().requires_grad_(False).get_parameter("0.weight")
    torch.__future__.set_swap_module_params_on_conversion(True)
    for step in range(90):
        if step < 3:
            ddp.zero_grad()
            ddp.load_state_dict(ddp.state_dict())
            ddp.double().float()
        ordinary(ddp, rank)
    assert_same_everywhere({"gradient": model[0].weight.grad})
    ddp.verify()
    assert events(ddp, "warning") == []


@on_every_device(2)
def test_a_parameter_that_joins_later_is_averaged_and_named_once(rank):
    ddp = wrap(mlp())
    check(ddp)
    ddp.module.append(nn.Linear(6, 6).to(here()))
    check_steps(ddp)
    (warning,) = events(ddp, "warning")
    assert warning.data == {"cause": "added", "names": ["6.weight", "6.bias"]}

    ddp.parameters_to_ignore |= {"7.weight", "7.bias"}
    ddp.module.append(nn.Linear(6, 1 + rank).to(here()))
    ordinary(ddp, rank)
    assert len(events(ddp, "warning")) == 1


@on_every_device(2)
def test_a_replaced_parameter_is_let_go_after_a_step():
    ddp = wrap(mlp())
    check(ddp)
    old = weakref.ref(ddp.module[0].weight)
    ddp.load_state_dict(mlp().state_dict(), assign=True)
    check(ddp)
    assert old() is None
    assert events(ddp, "warning") == []


@on_ranks(2)
def test_ranks_whose_buckets_would_differ_are_told(rank):
    model = mlp()
    delayed = list(model[2 * rank].named_parameters(str(2 * rank)))
    ddp = wrap(model, delay_all_reduce_named_params=delayed, param_to_hook_all_reduce=model[4].bias)
    with pytest.raises(
        instep.MismatchError, match=r"(?s)0\.weight is in.*rank 0: .*after backward"
    ):
        ordinary(ddp, rank)


@on_simulator(2)
@pytest.mark.parametrize("moved", ["before wrapping", "after wrapping", "a buffer"])
def test_also_if_that_comes_from_how_they_split_the_model(rank, moved):
    def split():
        for index in (0, 2, 4):
            model[index].to(f"sim:{int(index > 2 * rank)}")

    model = mlp()
    for name in ("first", "second"):
        model.register_buffer(name, torch.zeros(1, device=here()))
    if moved == "before wrapping":
        split()
        with pytest.raises(instep.MismatchError, match=r"split the model .*\n.* is in"):
            wrap(model)
    elif moved == "after wrapping":
        ddp = wrap(model, bucket_cap_mb=1)
        split()
        with pytest.raises(instep.MismatchError, match="different gradients in a bucket"):
            ddp.verify()
    else:
        ddp = wrap(model)
        model.second = model.second.to("sim:0")
        with pytest.raises(instep.MismatchError, match=r"split the model .*\n  second is in"):
            ordinary(ddp, rank)


@on_every_device(2)
def test_replaced_parameters_are_followed():
    ddp = wrap(mlp())
    check(ddp)
    ddp.module[0].weight = nn.Parameter(torch.randn(6, 6).to(here()))
    check(ddp)
    ddp.load_state_dict(mlp().state_dict(), assign=True)
    check(ddp)
    ddp.double().float()
    check(ddp)


@on_every_device(2)
def test_a_module_that_is_frozen_at_first_thaws_layer_by_layer():
    ddp = wrap(mlp().requires_grad_(False))
    for index in (4, 2, 0):
        ddp.module[index].requires_grad_(True)
        check_steps(ddp, steps=2)


@on_every_device(2)
def test_wrapping_again_works_with_the_old_wrapper_alive_or_gone():
    first = wrap(mlp())
    check(first)
    second = wrap(first.module)
    check_steps(second)
    check_steps(first)
    assert (first.stats()["steps"], second.stats()["steps"]) == (4, 3)
    del first
    check(second)
    outer = wrap(second)
    expected = copy.deepcopy(second.module)
    check(wrap(expected))
    outer.zero_grad()
    ordinary(outer, torch.distributed.get_rank())
    torch.testing.assert_close(second.module[0].weight.grad, expected[0].weight.grad)


@on_every_device(2)
def test_functional_call_averages_into_the_real_parameters():
    def scaled(model, rank, step):
        params = {name: 2 * param for name, param in model.named_parameters()}
        torch.func.functional_call(model, params, batch(rank, step)).sum().backward()

    check_steps(wrap(mlp()), scaled)


@on_every_device(2, 3)
def test_all_ranks_evaluate_with_the_same_buffers(rank):
    ddp = wrap(mlp(norm=True))
    check_steps(ddp)
    assert_same_everywhere({"output": evaluate(ddp)})


@on_ranks(3)
@pytest.mark.parametrize("editor", [None, 0, 1])
def test_buffers_travel_once_a_step_unless_rank_0_edits_them(rank, editor):
    ours, theirs = (
        wrap(mlp(1, norm=True)),
        nn.parallel.DistributedDataParallel(mlp(1, norm=True)),
    )
    theirs.load_state_dict(ours.state_dict())
    for step in range(3):
        for ddp in (theirs, ours):
            if rank == editor:
                ddp.module[1].running_mean.data += 1  # which no version counter shows
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as seen:
                ordinary(ddp, rank, step)
        is_sent_again = any(e.name == "instep::broadcast_buffers" for e in seen.events())
        assert is_sent_again == (step == 0 or editor == 0)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@on_every_device(2)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_one_rank_may_evaluate_and_copy_alone(rank, mode):
    ddp = wrap(mlp(norm=True))
    for _ in range(2):
        if rank == 1:
            with mode():
                output = ddp.eval()(batch(0))
            average = copy.deepcopy(ddp)
            with mode():
                torch.testing.assert_close(output, average(batch(0)))
            del average
        check(ddp.train())


@on_every_device(2)
def test_two_forwards_with_batch_norm_keep_their_graphs_valid():
    check_steps(
        wrap(mlp(norm=True)), lambda m, r, s: (m(batch(r)) * m(batch(r, 1))).sum().backward()
    )


@on_every_device(2)
def test_a_buffer_that_forward_replaces_is_followed(rank):
    class Queue(nn.Linear):
        def forward(self, x):
            self.seen = torch.cat([self.seen, x[0, :1]])
            return super().forward(x)

    model = Queue(6, 6)
    model.register_buffer("seen", torch.empty(0))
    check_steps(wrap(model))
    assert model.seen.tolist() == [batch(r, s)[0, 0].item() for s, r in enumerate([0, 0, rank])]


class Positions(nn.Sequential):
    """Its table follows the length of the batch, or only grows."""

    def __init__(self, only_grows):
        super().__init__(*mlp(norm=True))
        self.only_grows = only_grows
        self.register_buffer("table", torch.ones(1, 1, device=here()))

    def forward(self, x):
        if len(self.table) < len(x) or not self.only_grows:
            self.table = torch.arange(len(x), device=x.device)[:, None].cos()
        return super().forward(x * self.table[: len(x)])


@on_every_device(2)
@pytest.mark.parametrize("only_grows", [False, True])
@pytest.mark.parametrize("is_alone", [False, True])
def test_a_cache_that_evaluation_resizes_differently_stops_nothing(rank, only_grows, is_alone):
    ddp = wrap(Positions(only_grows))
    for epoch in range(3):
        check_steps(ddp)
        assert_same_everywhere({"output": evaluate(ddp)})
        if rank == 0 or not is_alone:
            with torch.no_grad():
                ddp.eval()(batch(0, rows=5 + rank + epoch))
        ddp.train()
        if is_alone:
            ddp.require_forward_param_sync = True
    with ddp.join():
        for step in range(1 + rank):
            ddp(batch(rank, step, rows=9 + step)).sum().backward()
    assert_same_everywhere({"output": evaluate(ddp)})
    assert events(ddp, "warning") == []


@on_every_device(2)
def test_bucket_views_survive_an_assignment_to_their_data():
    ddp = wrap(mlp(), gradient_as_bucket_view=True)
    ddp.register_comm_hook(None, allreduce_hook)
    for _ in range(3):
        check(ddp)
        for param in ddp.parameters():
            param.grad.data = param.grad.data.clamp(-1, 1)
