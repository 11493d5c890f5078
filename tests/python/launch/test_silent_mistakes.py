"""What ``instep run`` and ``exec`` warn of. The ranks are forks that enter as a worker would."""

import logging
import random
import time

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from devices import delay_stream, here, no_host_waits, synchronize
from instep._launch import input_check, worker
from oracle import WIDTH, batch, descend, mlp, wrap
from ranks import gathered, on_accelerators, on_every_device, on_ranks


def enter():
    """Returns the list that the causes of this rank's warnings go into."""
    causes = []

    def note(record):
        if record.levelno == logging.WARNING:
            causes.append(record.event.data["cause"])

    logging.getLogger("instep").addFilter(note)
    worker.enter(lambda *_: None)
    return causes


def everybodys(causes):
    return [cause for theirs in gathered(causes) for cause in theirs]


def train(ddp, loader):
    for x in loader:
        ddp(x).sum().backward()
        descend(ddp)


def forgets(ddp, loader, epoch):
    train(ddp, loader)


def breaks_early(ddp, loader, epoch):
    train(ddp, [next(iter(loader))])


def sets_the_same(ddp, loader, epoch):
    loader.sampler.set_epoch(0)
    train(ddp, loader)


def only_reads(ddp, loader, epoch):
    list(loader)


def remembers(ddp, loader, epoch):
    loader.sampler.set_epoch(epoch)
    train(ddp, loader)


def looks_first(ddp, loader, epoch):
    if epoch == 0:
        next(iter(loader))
        list(loader)
    remembers(ddp, loader, epoch)


def changes_the_seed(ddp, loader, epoch):
    loader.sampler.seed = epoch
    train(ddp, loader)


def evaluates_too(ddp, loader, epoch):
    remembers(ddp.train(), loader, epoch)
    with torch.no_grad():
        list(loader)
    ddp.eval()
    list(loader)


def does_not_shuffle(ddp, loader, epoch):
    loader.sampler.shuffle = False
    train(ddp, loader)


class Reshuffling(DistributedSampler):
    def __iter__(self):
        indices = list(super().__iter__())
        return iter(random.sample(indices, len(indices)))


def shuffles_in_a_subclass(ddp, loader, epoch):
    loader.sampler.__class__ = Reshuffling
    train(ddp, loader)


def shuffles_batches(ddp, loader, epoch):
    batches = list(loader.batch_sampler)
    train(ddp, DataLoader(loader.dataset, batch_sampler=random.sample(batches, len(batches))))


SOUND = [remembers, looks_first, changes_the_seed, evaluates_too, does_not_shuffle]
SOUND += [shuffles_in_a_subclass, shuffles_batches]
MISTAKES = [forgets, breaks_early, sets_the_same, only_reads]


@pytest.mark.parametrize("loop", MISTAKES + SOUND)
@on_ranks(2)
def test_a_second_epoch_in_the_same_order_gets_one_warning(loop, tmp_path, monkeypatch):
    data = torch.randn(16, WIDTH)
    order = list(DistributedSampler(data))
    monkeypatch.setenv("_INSTEP_JOB", str(tmp_path))
    causes, ddp = enter(), wrap(mlp())
    assert list(DistributedSampler(data)) == order
    loader = DataLoader(data, 2, sampler=DistributedSampler(data))
    for epoch in range(3):
        loop(ddp, loader, epoch)
    assert everybodys(causes) == ["set_epoch"] * (loop in MISTAKES)


def same(rank, step):
    return batch(0, step)


def one_rank_differs(rank, step):
    return batch(rank == 2, step)


def one_element_differs(rank, step):
    x = torch.full([1000, WIDTH], float(step))
    x[617, 3] = rank * (step == 3)
    return x.to(here())


def one_dummy_batch(rank, step):
    return batch(0)


@pytest.mark.parametrize(
    "feed", [same, batch, one_dummy_batch, one_rank_differs, one_element_differs]
)
@on_every_device(3)
def test_ranks_that_all_feed_the_same_inputs_get_one_warning(rank, feed):
    causes, ddp = enter(), wrap(mlp())
    for step in range(input_check.FORWARDS + 2):
        train(ddp, [feed(rank, step)])
        synchronize()
    assert ddp._adapter.on_inputs is None, "later forwards must pay nothing"
    assert everybodys(causes) == ["same_inputs"] * (feed is same)


@pytest.mark.parametrize(
    ("extra", "is_known"), [("text", True), ({"a": 1}, True), (range(3), False)]
)
@on_ranks(2)
def test_an_input_that_cannot_be_read_may_be_what_differs(extra, is_known):
    causes, ddp = enter(), wrap(mlp())
    ddp.module.register_forward_pre_hook(lambda _, inputs: inputs[:1])
    for step in range(input_check.FORWARDS + 1):
        ddp(batch(0, step), extra, torch.ones(1).expand(1 << 20, 1 << 20)).sum().backward()
        descend(ddp)
    assert everybodys(causes) == ["same_inputs"] * is_known


@on_ranks(2)
@pytest.mark.parametrize("feed", [same, batch])
def test_a_warm_up_with_no_updates_is_passed_over(rank, feed):
    causes, ddp = enter(), wrap(mlp())
    optimizer = torch.optim.AdamW(ddp.parameters(), fused=True)
    for step in range(12):
        ddp(same(rank, step)).sum().backward()
    for step in range(input_check.FORWARDS + 1):
        ddp(feed(rank, step)).sum().backward()
        optimizer.step()
    assert everybodys(causes) == ["same_inputs"] * (feed is same)


@on_accelerators(2)
def test_the_host_never_waits_for_its_device_to_compare_inputs():
    causes, ddp = enter(), wrap(mlp())
    train(ddp, [batch(0)])
    synchronize()
    with no_host_waits():
        delay_stream(0.5)
        for step in range(input_check.FORWARDS):
            ddp(batch(0, step))
            descend(ddp)
        deadline = time.monotonic() + 60
        while ddp._adapter.on_inputs is not None and time.monotonic() < deadline:
            ddp(batch(0))
            time.sleep(0.05)
    assert everybodys(causes) == ["same_inputs"]


@on_ranks(2)
def test_the_library_alone_checks_and_prints_nothing(rank, capfd):
    ddp, data = wrap(mlp()), torch.ones(16, WIDTH)
    loader = DataLoader(data, 2, sampler=DistributedSampler(data))
    for epoch in range(3):
        forgets(ddp, loader, epoch)
    assert [event for event in ddp.logger.events if event.kind == "warning"] == []
    assert "instep" not in capfd.readouterr().err
