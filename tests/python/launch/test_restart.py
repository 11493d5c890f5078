"""``torch.distributed.checkpoint``, and torchrun's restarts."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)

from jobs import attempt, run_job
from oracle import assert_same_everywhere, batch, check, mlp, ordinary, wrap
from ranks import EVERY, die, launch, on_ranks

WRAPPERS = {"instep": wrap, "torch": torch.nn.parallel.DistributedDataParallel}


def start(wrapper, seed=0):
    torch.manual_seed(seed)
    model = wrapper(mlp())
    return model, torch.optim.Adam(model.parameters(), lr=0.01)


def train(model, optimizer, steps, rank=0, size=1):
    """Any number of ranks that divides 12 sees the same rows."""
    for step in steps:
        optimizer.zero_grad()
        model(batch(0, step, rows=12)[rank::size]).square().mean().backward()
        optimizer.step()


def uninterrupted(steps):
    model, optimizer = start(lambda module: module)
    train(model, optimizer, range(steps))
    return model.state_dict()


def states(model, optimizer):
    return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))


@pytest.mark.parametrize(
    ("saver", "loader", "size"),
    [("instep", "instep", 3), ("instep", "torch", 2), ("torch", "instep", 1)],
)
def test_a_checkpoint_moves_between_wrappers_and_numbers_of_ranks(saver, loader, size, tmp_path):
    def save(rank):
        model, optimizer = start(WRAPPERS[saver])
        train(model, optimizer, range(3), rank, 2)
        state = states(model, optimizer)
        assert (
            state["model"].keys() == state["optimizer"]["state"].keys() == mlp().state_dict().keys()
        )
        dcp.save(state, checkpoint_id=tmp_path)

    def load(rank):
        model, optimizer = start(WRAPPERS[loader], seed=1)
        dcp.load(state := states(model, optimizer), checkpoint_id=tmp_path)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        train(model, optimizer, range(3, 6), rank, size)
        torch.testing.assert_close(model.module.state_dict(), uninterrupted(6))

    launch(save)
    launch(load, size)


@on_ranks(2, transports=EVERY)
def test_training_goes_on_while_a_checkpoint_is_saved_in_the_background(rank, tmp_path):
    model, optimizer = start(wrap)
    train(model, optimizer, range(2), rank, 2)
    saving = dcp.async_save(states(model, optimizer), checkpoint_id=tmp_path)
    train(model, optimizer, range(2, 20), rank, 2)
    saving.result(60)
    torch.testing.assert_close(model.module.state_dict(), uninterrupted(20))
    dcp.load({"model": (saved := mlp().state_dict())}, checkpoint_id=tmp_path)
    torch.testing.assert_close(saved, uninterrupted(2))


@on_ranks(2, transports=EVERY)
def test_a_state_that_only_rank_0_read_reaches_a_compiled_wrapper(rank):
    model, source = wrap(mlp(norm=True)), mlp(norm=True).state_dict()
    check(model)
    compiled = torch.compile(model, backend="eager")
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(compiled, copy.deepcopy(source) if rank == 0 else {}, options=options)
    torch.testing.assert_close(get_model_state_dict(compiled), source)
    assert_same_everywhere(model.state_dict())
    check(model, ordinary)


def test_a_job_restarts_after_a_rank_is_killed_and_ends_as_if_it_had_not_been(tmp_path):
    def script():
        rank, first = dist.get_rank(), 0
        visits = dist.group.WORLD.get_group_store().add(f"visits by {rank}", 1)
        assert visits == 1, "the store is stale"
        model, optimizer = start(torch.nn.parallel.DistributedDataParallel)
        if attempt():
            first, weights, moments = torch.load(tmp_path / "checkpoint")
            model.load_state_dict(weights)
            optimizer.load_state_dict(moments)
        for step in range(first, 6):
            if (attempt(), rank, step) == (0, 1, 4):  # in mid-backward, with buckets on their way
                model.module[0].weight.register_hook(lambda _: die())
            train(model, optimizer, [step], rank, 2)
            if rank == 0 and step == 2:
                torch.save([3, model.state_dict(), optimizer.state_dict()], tmp_path / "checkpoint")
        return model.stats()["steps"], model.module.state_dict()

    # An explicit port asks for a static rendezvous, which is the harder case.
    job, status = run_job(tmp_path, script, "--master-port=0", "--max-restarts=1", backend="gloo")
    assert (status, job.attempts()) == (0, [2, 2])
    (expected,) = launch(lambda rank: uninterrupted(6), 1)
    steps, weights = zip(*job.results(), strict=True)
    assert steps == (3, 3)
    torch.testing.assert_close(weights, (expected, expected))
