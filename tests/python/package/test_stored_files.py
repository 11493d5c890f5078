"""What users stored with an earlier release opens whole. ``stored/write.py`` made most of it."""

import pathlib

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as dsd

import instep
from instep._ddp import storage
from oracle import assert_gradients, batch, check_steps, mean_gradients, mlp, ordinary, wrap
from ranks import on_ranks
from sharded import Pair
from stored import write

STORED = pathlib.Path(write.__file__).parent
WRAPPERS = ["wrapper-1", "wrapper-1-patched", "wrapper-1-sharded", "wrapper-1-mixed-precision"]


def load(name):
    return torch.load(STORED / f"{name}.pt", weights_only=False)


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_opens_without_a_process_group(name):
    ddp = load(name)
    assert isinstance(ddp, instep.DistributedDataParallel)
    assert isinstance(ddp, instep.ShardedDataParallel) == name.endswith("sharded")
    assert ddp.module[0].bias.tolist() == [0, 1, 2, 3, 4, 5]
    with torch.no_grad():
        assert ddp.eval()(torch.ones(1, 6)).shape == (1, 6)


@on_ranks(2, transports=["auto"])
@pytest.mark.parametrize("name", WRAPPERS[:3])
def test_a_wrapper_trains(name):
    ddp = load(name)
    check_steps(ddp)
    if name.endswith("patched"):
        assert ddp.bucket_bytes_cap == 2 << 20


@on_ranks(2, transports=["auto"])
def test_a_wrapper_keeps_its_mixed_precision(rank, size):
    ddp = load("wrapper-1-mixed-precision")
    output = ddp(batch(rank))
    output.square().mean().backward()
    assert (output.dtype, ddp.module[0].weight.grad.dtype) == (torch.bfloat16, torch.float32)
    expected = mean_gradients(write.model(), ordinary, range(size))
    assert_gradients(ddp.module, expected, tolerance=0.01)


@on_ranks(1, transports=["auto"])
def test_every_attribute_of_a_wrapper_is_listed_as_stored_or_not():
    ddp = wrap(mlp())
    ours = vars(ddp).keys() - vars(nn.Module()).keys()
    assert ours - storage.NOT_STORED == storage.STORED
    ddp.note = "a user's own attribute"
    assert ddp.__getstate__()["attributes"].keys() >= {"note", *storage.STORED}


def trained_in_one_process():
    """A pair whose plain side is where the stored job was, and whose sharded side has no state."""
    pair = Pair(write.model())
    write.train(pair.twin, pair.plain, range(2))
    pair.module.load_state_dict(load("oss-1")["module"])
    pair.compare()
    return pair


@on_ranks(3, transports=["auto"])
def test_the_state_dict_of_an_oss_resumes_on_other_ranks():
    pair = trained_in_one_process()
    pair.oss.load_state_dict(load("oss-1")["optimizer"])
    pair.compare_state(pair.oss.state_dict())
    pair.train()


@on_ranks(2, transports=["auto"])
def test_each_ranks_own_file_of_sharded_state_resumes(rank):
    pair = trained_in_one_process()
    dsd.set_optimizer_state_dict(pair.model, pair.oss, load(f"oss-1-rank-{rank}"))
    pair.compare_state(pair.oss.state_dict())
    pair.train()


@on_ranks(3, transports=["auto"])
def test_a_distributed_checkpoint_resumes_on_other_ranks():
    pair = trained_in_one_process()
    state = {"optim": dsd.get_optimizer_state_dict(pair.model, pair.oss)}
    dcp.load(state, checkpoint_id=STORED / "checkpoint-1")
    dsd.set_optimizer_state_dict(pair.model, pair.oss, state["optim"])
    pair.compare_state(pair.oss.state_dict())
    pair.train()
