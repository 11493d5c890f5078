import abc
import copy
import inspect
import io
import pickle
import random

import pytest
import torch
from torch import nn
from torch.distributed._composable import replicate
from torch.nn.parallel import DistributedDataParallel as Early

import instep
from oracle import (
    Layers,
    assert_gradients,
    batch,
    check,
    check_steps,
    mean_gradients,
    mlp,
    ordinary,
)
from ranks import launch, on_ranks

on_two = on_ranks(2, transports=["auto"])


def is_ours(wrapper):
    return isinstance(wrapper, instep.DistributedDataParallel)


def one_layer_each(model, rank, step=0):
    """What torch's reducer cannot do without a flag."""
    model(lambda layers: layers[rank](batch(rank, step))).square().mean().backward()


class Counting(Early):
    def __init__(self, module, start):
        super().__init__(module)
        self.calls = start

    def forward(self, *inputs):
        self.calls += 1
        return super().forward(*inputs)


class NamesItsBase(Early):
    def __init__(self, module):
        Early.__init__(self, module)

    def forward(self, *inputs):
        return Early.forward(self, *inputs)


class Registering(abc.ABCMeta):
    pass


class HasAMetaclass(Early, metaclass=Registering):
    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.module, name)


@on_two
def test_every_way_to_reach_torchs_class_gives_insteps_wrapper():
    def from_a_default(module, kind=Early):
        return kind(module)

    instep.patch()
    from torch.nn.parallel import DistributedDataParallel as Late

    ways = [nn.parallel.distributed.DistributedDataParallel, Early, Late, from_a_default]
    for way in ways:
        ddp = way(Layers())
        assert is_ours(ddp) and isinstance(ddp, Early) and isinstance(ddp, Late)
        assert type(ddp) is nn.parallel.DistributedDataParallel
        check_steps(ddp, one_layer_each)


@on_two
def test_subclasses_keep_their_own_behaviour_on_insteps_reducer():
    instep.patch()

    class Late(nn.parallel.DistributedDataParallel):
        pass

    for kind in NamesItsBase, HasAMetaclass, Late:
        ddp = kind(Layers())
        assert is_ours(ddp) and isinstance(ddp, kind) and type(ddp).__name__ == kind.__name__
        check_steps(ddp, one_layer_each)
    counting = Counting(Layers(), start=10)
    check_steps(counting, one_layer_each, steps=3)
    assert counting.calls == 13
    assert not isinstance(counting, Late)


@on_two
def test_undoing_restores_torchs_class_and_leaves_wrappers_as_they_are():
    members = dict(vars(Early))
    before = Early(mlp())
    with instep.patch():
        from torch.nn.parallel import DistributedDataParallel as Late

        during = Late(Layers())
        assert isinstance(before, Late) and not is_ours(before)
        check(before)
        assert inspect.signature(Early.__init__) == inspect.signature(members["__init__"])
    assert nn.parallel.DistributedDataParallel is Early
    assert dict(vars(Early)) == members
    for after in Early(mlp()), Late(mlp()), Counting(mlp(), 0):
        assert isinstance(after.reducer, torch.distributed.Reducer) and isinstance(after, Late)
        check(after)
    check_steps(during, one_layer_each)


def test_the_patch_lasts_until_every_handle_is_undone_in_any_order():
    def body(rank):
        chance, handles, live = random.Random(0), [], set()
        for _ in range(40):
            if not handles or chance.random() < 0.3:
                handles.append(instep.patch())
                live.add(handles[-1])
            else:
                handle = chance.choice(handles[-3:])  # which may have been undone already
                handle.undo()
                live.discard(handle)
            assert is_ours(Early(mlp(1))) == bool(live)
            yield bool(live)

    assert launch(lambda rank: set(body(rank)), 1) == [{False, True}]


def test_an_exception_ends_the_with_statements_patch():
    with pytest.raises(KeyError), instep.patch():
        raise KeyError
    assert nn.parallel.DistributedDataParallel is Early


@on_two
def test_copies_and_pickles_work_with_the_patch_on_or_off():
    torchs = pickle.dumps(Early(mlp()))
    with instep.patch():
        loaded = pickle.loads(torchs)
        assert not is_ours(loaded)
        check(loaded)
        plain, counting = Early(Layers()), Counting(Layers(), start=5)
        check(copy.deepcopy(counting), one_layer_each)
        torch.save([plain, counting], file := io.BytesIO())
    plain, counting = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert type(plain) is instep.DistributedDataParallel
    assert isinstance(counting, Counting) and counting.calls == 5
    check(plain, one_layer_each)
    check(counting, one_layer_each)


@on_two
def test_torchs_composable_replicate_runs_on_insteps_reducer(rank):
    instep.patch()
    model = Layers()
    expected = mean_gradients(model, one_layer_each, range(2))
    one_layer_each(replicate(model), rank)
    assert_gradients(model, expected)


@on_two
def test_dynamo_sees_the_active_wrapper_whichever_name_it_is_set_through():
    instep.patch()
    ddp = Early(mlp())
    nn.parallel.DistributedDataParallel._active_ddp_module = ddp
    assert Early._get_active_ddp_module() is ddp
    nn.parallel.DistributedDataParallel._active_ddp_module = None
    check_steps(ddp, ordinary, through=torch.compile(ddp, backend="eager"))
