import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep
from oracle import check, events, mlp, wrap
from ranks import flag, gathered, launch, on_ranks

pytestmark = pytest.mark.shares_ranks

verify = instep.verify_params_across_processes


def classifier(classes=10):
    return nn.ModuleDict({"body": nn.BatchNorm1d(4), "head": nn.Linear(4, classes)})


def transpose(model):
    model.head.weight = nn.Parameter(torch.ones(4, 10).t())


def reorder(model):
    model["body"] = model.pop("body")


CHANGES = {
    "head.weight appears not to match sizes of the same param in process 0": lambda m: m.update(
        classifier(12)
    ),
    "head.weight appears not to match strides of the same param in process 0": transpose,
    "head.weight appears not to match dtype": lambda m: m.head.double(),
    "head.weight appears not to match device type": lambda m: m.head.to("meta"),
    "head.bias appears not to match requires_grad": lambda m: m.head.bias.requires_grad_(False),
    "head.weight is missing on some ranks": lambda m: m.pop("head"),
    "the number of parameters differs": lambda m: m.clear(),
    "in a different order": reorder,
    "body.extra is missing": lambda m: m.body.register_buffer("extra", torch.ones(1)),
}


@on_ranks(2, 4)
@pytest.mark.parametrize("call", [lambda model: verify(None, model), wrap], ids=["direct", "wrap"])
def test_every_rank_raises_the_same_mismatch_and_the_group_lives_on(rank, size, call):
    for words, change in CHANGES.items():
        model = classifier()
        if rank == size - 1:
            change(model)
        with pytest.raises(instep.MismatchError, match=words) as caught:
            call(model)
        assert f"rank {size - 1}:" in str(caught.value)
        assert len(set(gathered(str(caught.value)))) == 1
    check(wrap(mlp()))


@on_ranks(3, transports=["auto"])
def test_the_message_shows_both_values(rank):
    with pytest.raises(instep.MismatchError) as caught:
        verify(None, classifier(12 if rank == 2 else 10))
    assert "    ranks 0-1: [10, 4]\n    rank 2:    [12, 4]\n" in str(caught.value)


@on_ranks(1, 2, transports=["auto"])
def test_agreement_costs_one_collective_in_every_form(rank):
    tensors = [torch.empty(3) for _ in range(3000)]
    tensors.append(torch.empty_strided((1, 4), (4 + rank, 1)))  # a stride that addresses nothing
    named = {f"p{i}": tensor for i, tensor in enumerate(tensors)}
    count = dist.group.WORLD._get_sequence_number_for_group
    before = count()
    for params in (tensors, iter(tensors), named, named.items(), classifier(), []):
        instep._verify_params_across_processes(dist.group.WORLD, params)
    instep.verify_model_across_ranks(None, [tensors])
    assert count() - before == 7


@on_ranks(2, transports=["auto"])
def test_replicas_and_unnamed_tensors_are_named_by_position(rank):
    with pytest.raises(instep.MismatchError, match="parameter 1 appears not to match sizes"):
        instep._verify_model_across_ranks(None, [[torch.ones(1), torch.ones(2 + rank)]])
    with pytest.raises(instep.MismatchError, match="replica 1, parameter 0 appears"):
        instep.verify_model_across_ranks(None, [[torch.ones(1)], [torch.ones(2 + rank)]])


@on_ranks(2, transports=["auto"])
def test_a_long_list_of_differences_is_cut(rank):
    with pytest.raises(instep.MismatchError, match="and 992 more differences") as caught:
        verify(None, [torch.ones(1 + rank)] * 1000)
    assert len(str(caught.value).splitlines()) < 40


@on_ranks(2)
def test_different_names_warn_once_and_train(rank):
    model = nn.Sequential()
    model.add_module(f"name{rank}", mlp())
    ddp = wrap(model)
    for _ in range(3):
        ddp(torch.full((1, 6), float(rank))).sum().backward()
    assert len(set(gathered(model[0][0].bias.grad.sum().item()))) == 1
    assert [event.data["cause"] for event in events(ddp, "warning")] == ["names"]


@on_ranks(2)
def test_buffers_that_are_not_broadcast_may_differ(rank):
    model = mlp()
    model.register_buffer("own", torch.ones(1 + rank))
    check(wrap(model, forward_sync_buffers=None, broadcast_buffers=False))


@on_ranks(2)
def test_different_settings_are_a_mismatch(rank):
    with pytest.raises(instep.MismatchError, match="the setting bucket_cap_mb differs"):
        wrap(mlp(), bucket_cap_mb=1 + rank)


@on_ranks(1, transports=["auto"])
def test_what_is_not_a_list_of_tensors_is_refused():
    with pytest.raises(TypeError, match="not Tensor"):
        verify(None, torch.ones(2))
    with pytest.raises(TypeError, match="item 1 is a int"):
        verify(None, [torch.ones(2), 3])
    with pytest.raises(TypeError, match="must be a ProcessGroup"):
        verify("world", [])


@pytest.mark.parametrize("call", [lambda model: verify(None, model), wrap], ids=["direct", "wrap"])
def test_a_rank_that_never_comes_is_named(call):
    done = flag()

    def run(rank):
        if rank == 1:
            done.wait()
            return time.sleep(1)
        with pytest.raises(instep.PeerLostError, match="rank 1 did not take part"):
            call(mlp())
        return done.set()

    launch(run, 3, timeout=3)


@on_ranks(2, INSTEP_HOST="n\udcffde")
def test_names_that_are_not_valid_unicode_are_escaped(rank):
    def named(length):
        module = nn.ParameterDict({"caf\udce9": torch.ones(length)})
        module.register_buffer("\udcff", torch.ones(1))
        return module

    for call in (wrap, lambda module: verify(None, module.named_parameters())):
        with pytest.raises(instep.MismatchError, match=r"caf\\udce9"):
            call(named(1 + rank))
