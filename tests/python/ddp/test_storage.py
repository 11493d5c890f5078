import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

import instep
from oracle import check, check_steps, mlp, wrap
from ranks import on_ranks

pytestmark = pytest.mark.shares_ranks


def saved_and_loaded(ddp):
    file = io.BytesIO()
    torch.save(ddp, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@on_ranks(2)
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda ddp: pickle.loads(pickle.dumps(ddp)), saved_and_loaded]
)
def test_a_copy_trains_beside_the_original(duplicate):
    ddp = wrap(mlp(norm=True), gradient_as_bucket_view=True)
    check(ddp)
    twin = duplicate(ddp)
    torch.testing.assert_close(twin.state_dict(), ddp.state_dict())
    assert twin.gradient_as_bucket_view
    check_steps(twin)
    check(ddp)
    assert (twin.stats()["steps"], ddp.stats()["steps"]) == (3, 2)


def test_a_later_format_is_refused():
    blank = object.__new__(instep.DistributedDataParallel)
    with pytest.raises(instep.Error, match="stored in format 99"):
        blank.__setstate__({"instep_version": 99})


@on_ranks(2, transports=["auto"])
def test_a_wrapper_on_a_subgroup_can_be_copied_but_not_pickled():
    ddp = wrap(mlp(), process_group=dist.new_group([0, 1]))
    assert copy.deepcopy(ddp).process_group is ddp.process_group
    with pytest.raises(instep.Error, match="default process group"):
        pickle.dumps(ddp)


@on_ranks(1, transports=["auto"])
@pytest.mark.parametrize("name", ["body", "module"])
def test_keys_load_with_or_without_the_prefix(name):
    def make():
        return nn.ModuleDict({name: mlp(norm=True)})

    ddp = wrap(make())
    for source in (make(), wrap(make())):
        ddp.load_state_dict(source.state_dict())
        torch.testing.assert_close(list(ddp.parameters()), list(source.parameters()))
    assert list(ddp.state_dict()) == [f"module.{key}" for key in make().state_dict()]
    with pytest.raises(RuntimeError, match="Unexpected key"):
        ddp.load_state_dict({**make().state_dict(), "stray": torch.ones(1)})
