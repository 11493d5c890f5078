"""A sharded optimizer's state is stored in torch's ordinary format."""

import copy
import itertools
import math
import random
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint import state_dict as dsd
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils._pytree import tree_map_only

import instep
from devices import in_turn, synchronize
from instep._sharded.scattered import boxes
from oracle import WIDTH, mlp, ordinary
from ranks import gathered, launch, on_every_device, on_ranks
from scripts import output_of_example
from sharded import Pair, plain

pytestmark = pytest.mark.shares_ranks

SHM = {"transports": ["shm"]}


def transposed():
    module = mlp()
    module[2].weight.data = module[2].weight.data.t().contiguous().t()
    return module


@pytest.mark.parametrize("kind", [optim.AdamW, optim.Adafactor])
@on_every_device(3)
def test_state_moves_between_plain_and_sharded(kind):
    pair = Pair(transposed(), kind)
    pair.train()
    saved = pair.oss.state_dict()
    pair.compare_state(saved)

    resumed = Pair(copy.deepcopy(pair.module), kind, lr=7.0)
    theirs = pair.plain.state_dict()
    before = copy.deepcopy(theirs)
    resumed.oss.load_state_dict(theirs)
    resumed.plain.load_state_dict(saved)
    resumed.train()
    torch.testing.assert_close(theirs["state"], before["state"], rtol=0, atol=0)
    assert theirs["param_groups"] == before["param_groups"]


@on_every_device(2, **SHM)
def test_state_comes_in_from_torchs_zero_redundancy_optimizer(rank):
    pair = Pair()
    zero = ZeroRedundancyOptimizer(pair.module.parameters(), optim.AdamW, lr=0.02)
    pair.model, oss, pair.oss = plain(pair.module, None), pair.oss, zero
    pair.train()
    zero.consolidate_state_dict(0)
    synchronize()  # it does not wait for its copies to the CPU
    oss.load_state_dict(gathered(zero.state_dict() if rank == 0 else None)[0])
    pair.oss = oss
    pair.train()


@on_ranks(3, **SHM)
def test_state_comes_in_from_fairscale():
    """The file is fairscale's OSS and the module, after these same three steps on two ranks."""
    saved = torch.load(Path(__file__).parent.with_name("stored") / "fairscale-0.4.13.pt")
    pair = Pair()
    for pair.steps in (1, 2, 3):
        pair.twin_backward(ordinary, range(2))
        pair.plain.step()
        pair.plain.zero_grad()
    pair.module.load_state_dict(saved["module"])
    pair.oss.load_state_dict(saved["optimizer"])
    pair.train()


@on_every_device(3, **SHM)
def test_after_consolidation_only_the_recipient_is_involved_until_the_state_changes(rank):
    pair = Pair()
    pair.train()
    pair.oss.consolidate_state_dict(recipient_rank=1)
    for turn in range(3):  # one rank at a time
        if rank == turn == 1:
            pair.oss.state_dict()["state"][0].clear()
            pair.compare_state(pair.oss.state_dict())
        elif rank == turn:
            with pytest.raises(RuntimeError, match="consolidated on rank 1"):
                pair.oss.state_dict()
        dist.barrier()
    pair.compare_state(pair.oss.state_dict(all_ranks=True))

    old = copy.deepcopy(pair.plain.state_dict())
    for change in [
        lambda: pair.train(1),
        lambda: [o.load_state_dict(old) for o in (pair.oss, pair.plain)],
        lambda: [o.add_param_group({"params": torch.ones(3)}) for o in (pair.oss, pair.plain)],
    ]:
        pair.oss.consolidate_state_dict(-1)
        change()
        pair.compare_state(pair.oss.state_dict())


@pytest.mark.parametrize("others", ["train", "step", "exit"])
@on_ranks(2, **SHM, fresh=True)
def test_a_rank_that_alone_asks_for_the_state_is_told_to_consolidate(rank, others):
    pair = Pair()
    pair.train(1)
    if rank == 0:
        with pytest.raises(instep.DesyncError, match=r"call consolidate_state_dict\(\) on all"):
            pair.oss.state_dict()
    elif others != "exit":
        with pytest.raises(instep.DesyncError):
            ordinary(pair.model, rank) if others == "train" else pair.oss.step()


@on_ranks(2, **SHM)
def test_a_state_that_does_not_fit_is_refused_by_name_before_anything_changes():
    def state_of(module, kind=optim.AdamW, **defaults):
        optimizer = kind(module.parameters(), lr=9.0, **defaults)
        ordinary(module, 0)
        optimizer.step()
        return optimizer.state_dict()

    def spoilt(key, value):
        state = state_of(mlp())
        state["state"][1][key] = value
        return state

    pair = Pair()
    pair.train(1)
    wider = mlp()
    wider[4] = nn.Linear(WIDTH, WIDTH + 1)
    for state, complaint in [
        (state_of(wider), r"'exp_avg' of 4.weight has shape \[7, 6\] .* must have \[6, 6\]"),
        (state_of(mlp(2)), "group 0 has 4 parameters in the state dict, and 6"),
        (state_of(mlp(), optim.SGD, momentum=0.9), "the state of 0.weight has no 'step'"),
        (spoilt("step", None), "'step' of 0.bias must be a number, not None"),
        (spoilt("step", torch.ones(2)), "'step' of 0.bias must be a number"),
        (spoilt("exp_avg", None), r"'exp_avg' of 0.bias has shape \[\]"),
        ({"state": {0: None}, "param_groups": []}, "a dict for each parameter"),
        ({"state": {}, "param_groups": [None]}, "a list of dicts"),
        ({"state": {}, "param_groups": []}, "has 0 parameter groups"),
        (pair.module.state_dict(), 'has the keys "state" and "param_groups"'),
    ]:
        with pytest.raises(ValueError, match=complaint):
            pair.oss.load_state_dict(state)
    pair.train(1)


@pytest.mark.parametrize("seed", range(3))
def test_boxes_hold_exactly_the_run_in_order(seed):
    chance = random.Random(seed)
    for _ in range(200):
        shape = [chance.randint(1, 4) for _ in range(chance.randint(1, 4))]
        start, end = sorted(chance.randint(0, math.prod(shape)) for _ in range(2))
        numbers = torch.arange(math.prod(shape)).view(shape)
        cut = list(boxes(shape, start, end))
        parts = [numbers[tuple(slice(o, o + s) for o, s in zip(*box, strict=True))] for box in cut]
        assert list(itertools.chain(*(p.flatten().tolist() for p in parts))) == [*range(start, end)]
        assert len(cut) < 2 * len(shape)


def by_name(pair):
    return {"optim": dsd.get_optimizer_state_dict(pair.model, pair.oss)}


@pytest.mark.parametrize(
    ("kind", "style", "where"),
    in_turn(
        (optim.AdamW, "by name"),
        (optim.AdamW, "stateful"),
        (optim.Adafactor, "async"),
        (optim.Adafactor, "by name"),
    ),
)
def test_torchs_distributed_checkpoint_reshards_without_gathering(tmp_path, kind, style, where):
    def save(rank):
        pair = Pair(transposed(), kind)
        pair.train()
        pytest.MonkeyPatch().setattr(pair.oss._shards.comm, "all_gather", None)
        state = by_name(pair) if style == "by name" else {"optim": pair.oss}
        if style == "async":
            dcp.async_save(state, checkpoint_id=tmp_path).result()
        else:
            dcp.save(state, checkpoint_id=tmp_path)
        saved = pair.module.state_dict(), pair.plain.state_dict()
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, saved)

    def resume(rank):
        pair = Pair(transposed(), kind, lr=5.0)
        pair.module.load_state_dict(weights)
        pair.twin.load_state_dict(weights)
        pair.plain.load_state_dict(expected)
        state = by_name(pair) if style == "by name" else {"optim": pair.oss}
        dcp.load(state, checkpoint_id=tmp_path)
        if style == "by name":
            dsd.set_optimizer_state_dict(pair.model, pair.oss, state["optim"])
        pair.compare_state(pair.oss.state_dict())
        pair.train()

    options = {"transport": where, "backend": None if where == "auto" else "cpu:gloo,nccl"}
    weights, expected = launch(save, 2, **options)[0]
    launch(resume, 3, **options)
    launch(resume, 1, **options)


@on_every_device(2, **SHM)
def test_torchs_distributed_checkpoint_gets_whole_tensors_when_it_asks_for_them():
    pair = Pair()
    pair.train()
    whole = dsd.StateDictOptions(full_state_dict=True)
    saved = dsd.get_optimizer_state_dict(pair.model, pair.oss, options=whole)
    expected = dsd.get_optimizer_state_dict(pair.twin, pair.plain)
    torch.testing.assert_close(saved["state"], expected["state"], check_device=False)
    dsd.set_optimizer_state_dict(pair.model, pair.oss, saved, options=whole)
    pair.train()


def test_the_example_trains_and_resumes(tmp_path):
    for epochs in (1, 2):
        arguments = "--epochs", epochs, "--checkpoint", tmp_path / "digits.pt"
        output = output_of_example("sharded.py", *arguments)
        ((epoch, score),) = re.findall(r"epoch (\d): accuracy ([\d.]+)%", output)
        assert int(epoch) == epochs
    assert float(score) > 90
