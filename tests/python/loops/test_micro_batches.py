"""run.steps(): the same run on any number of ranks, and to the bit where the script asks for it."""

import contextlib
import copy
import hashlib
import os
import random
import signal
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import devices
import instep
from devices import here
from instep._data.shares import Sharing, deal, rebalance
from instep._loops import balance
from instep.functional import all_gather
from loops import Samples
from ranks import die, gathered, launch, on_ranks, warned

pytestmark = pytest.mark.shares_ranks

EVERY_DEVICE = [devices.case(kind, kind=kind) for kind in ("auto", *devices.ACCELERATORS)]
X = torch.randn(23, 4, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
TOKENS = torch.arange(23) % 5  # of each sample


def net(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), *middle, nn.Linear(6, 2)).double().to(here())


def loader_of(batch=10, micro=3, data=None, workers=0, **options):
    data = TensorDataset(X, TOKENS) if data is None else data
    sampler = instep.GlobalBatchSampler(data, batch, micro_batch_size=micro, **options)
    return DataLoader(data, batch_sampler=sampler, num_workers=workers)


def mean_loss(model, x, tokens=None):
    losses = model(x.to(here())).square().sum(1)
    if tokens is None:
        return losses.mean()
    return (losses * tokens.to(here())).sum() / tokens.sum().clamp(min=1).item()


def weights_of(*modules):
    return [param.detach().cpu() for module in modules for param in module.parameters()]


@contextlib.contextmanager
def deterministic(is_on=True):
    torch.use_deterministic_algorithms(is_on)
    yield
    torch.use_deterministic_algorithms(False)


def one_process(by_tokens=False, every=1, clips=False):
    """Two epochs of whole global batches, with nothing of instep's."""
    model, step = net(), 0
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for epoch in range(2):
        for rows in torch.randperm(23, generator=torch.Generator().manual_seed(epoch)).split(10):
            mean_loss(model, X[rows], TOKENS[rows] if by_tokens else None).backward()
            if (step := step + 1) % every == 0:
                if clips:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
    return weights_of(model)


def in_steps(by_tokens=False, every=1, micro=3):
    ddp = instep.DistributedDataParallel(net())
    optimizer, sizes = torch.optim.Adam(ddp.parameters(), 0.02), []
    with instep.Run(ddp, loader_of(micro=micro), optimizer) as run:
        for _ in run.epochs(2):
            for step in run.steps():
                for x, tokens in step:
                    sizes.append(len(x))
                    if by_tokens:
                        ddp.set_batch_weight(tokens.sum())
                    mean_loss(ddp, x, tokens if by_tokens else None).backward()
                if (run.step + 1) % every == 0:
                    optimizer.step()
                    optimizer.zero_grad()
    assert sum(gathered(sum(sizes))) == 2 * 23
    assert max(sizes, default=0) <= (micro or 10)
    assert ddp.stats()["steps"] == 6, "one synchronisation in each step"
    return weights_of(ddp)


@on_ranks(1, 2, 3, 5, accelerators=devices.ACCELERATORS, soak=[2])
def test_the_gradient_is_that_of_one_process():
    for is_ordered in (False, True):
        for by_tokens, every, micro in [(0, 1, 3), (1, 1, 3), (0, 2, 1), (1, 2, 2), (1, 1, None)]:
            with deterministic(is_ordered):
                got = in_steps(by_tokens, every, micro)
            torch.testing.assert_close(got, one_process(by_tokens, every), atol=1e-10, rtol=0)
    assert not warned()


@on_ranks(3, accelerators=devices.ACCELERATORS)
@pytest.mark.parametrize("is_ordered", [False, True])
@pytest.mark.parametrize("kind", ["scaler", "OSS", "sharded", "compiled"])
def test_it_works_with_the_usual_tools(kind, is_ordered):
    module = net()
    scaler = torch.amp.GradScaler("cpu", 8.0, enabled=kind == "scaler" and here().type == "cpu")
    if kind in ("OSS", "sharded"):
        optimizer = instep.OSS(module.parameters(), torch.optim.Adam, lr=0.02)
        clip = optimizer.clip_grad_norm
    else:
        optimizer = torch.optim.Adam(module.parameters(), 0.02)
        clip = lambda most: nn.utils.clip_grad_norm_(module.parameters(), most)  # noqa: E731
    if kind == "sharded":
        ddp = instep.ShardedDataParallel(module, optimizer)
    else:
        ddp = instep.DistributedDataParallel(module)
    model = torch.compile(ddp, backend="eager") if kind == "compiled" else ddp
    with deterministic(is_ordered), instep.Run(model, loader_of(micro=2), optimizer, scaler) as run:
        for step in run.steps(6):
            optimizer.zero_grad()
            for x, tokens in step:
                ddp.set_batch_weight(tokens.sum())
                scaler.scale(mean_loss(model, x, tokens)).backward()
            scaler.unscale_(optimizer)
            clip(0.1)
            scaler.step(optimizer)
            scaler.update()
    torch.testing.assert_close(weights_of(module), one_process(True, clips=True), atol=1e-7, rtol=0)


@on_ranks(3)
def test_two_wrappers_and_two_loops_over_a_step():
    def train(first, second, steps):
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (first, second)]
        for step in steps(*optimizers):
            for optimizer, sign in zip(optimizers, (1, -1), strict=True):
                optimizer.zero_grad()
                for x, _ in step:
                    (sign * (first(x) * second(x).tanh()).mean()).backward()
                optimizer.step()
        return weights_of(first, second)

    def in_a_run(*optimizers):
        with instep.Run(wrappers[0], loader_of(shuffle=False), wrappers[1], *optimizers) as run:
            yield from run.steps()

    expected = train(net(), net(nn.Tanh()), lambda *_: ([(x, 0)] for x in X.split(10)))
    wrappers = [instep.DistributedDataParallel(model) for model in (net(), net(nn.Tanh()))]
    torch.testing.assert_close(train(*wrappers, in_a_run), expected)


def test_a_micro_batch_is_a_rank_of_torchs_wrapper():
    """With its own batch statistics. The first one's buffers are kept."""

    def torchs(rank):
        ddp = nn.parallel.DistributedDataParallel(net(nn.BatchNorm1d(6)))
        optimizer = torch.optim.SGD(ddp.parameters(), 0.1)
        for x in X[:16].split(8):
            optimizer.zero_grad()
            mean_loss(ddp, x.chunk(4)[rank]).backward()
            optimizer.step()
        return ddp.module.state_dict()

    def ours(rank):
        ddp = instep.DistributedDataParallel(net(nn.BatchNorm1d(6)))
        optimizer = torch.optim.SGD(ddp.parameters(), 0.1)
        with instep.Run(ddp, loader_of(8, 2, shuffle=False), optimizer) as run:
            for step in run.steps(2):
                optimizer.zero_grad()
                for x, _ in step:
                    mean_loss(ddp, x).backward()
                optimizer.step()
        return ddp.module.state_dict()

    expected = launch(torchs, 4)[0]
    for size in (1, 3, 5):
        for state in launch(ours, size):
            torch.testing.assert_close(state, expected, atol=1e-12, rtol=0)


def noisy_run(folder=None, workers=0, each=None, is_ordered=True):
    """Dropout, batch statistics, augmentation, token weights, and a draw between the loops."""
    torch.manual_seed(0)
    layers = nn.Unflatten(1, (2, 150)), nn.BatchNorm1d(2), nn.Flatten(), nn.Dropout(0.3)
    module = nn.Sequential(nn.Linear(4, 300), *layers, nn.Linear(300, 301), nn.Linear(301, 1))
    module.unused = nn.Parameter(torch.ones(3))
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(dist.get_rank())
    ddp = instep.DistributedDataParallel(module.to(here()))
    optimizer = torch.optim.AdamW(ddp.parameters(), 1e-3)
    loader = loader_of(11, 2, Samples(augments=True), workers)
    with (
        deterministic(is_ordered),
        instep.Run(ddp, loader, optimizer, checkpoint=folder) as run,
    ):
        for step in run.steps(8):
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] = 1e-3 * random.random()
            for x, y in step:
                ddp.set_batch_weight(random.randint(1, 9))
                (ddp(x.to(here())) - y.to(here())).square().mean().backward()
                if each is not None:
                    each(run)
            nn.utils.clip_grad_norm_(ddp.parameters(), 0.5 + torch.rand(()).item())
            optimizer.step()
    assert module.unused.grad is None
    return {name: value.cpu() for name, value in module.state_dict().items()}


def hash_of(state):
    return hashlib.sha256(b"".join(value.numpy().tobytes() for value in state.values())).hexdigest()


@pytest.mark.parametrize("device", EVERY_DEVICE)
def test_one_hash_on_any_number_of_ranks_through_a_kill_and_a_resize(device, tmp_path):
    hashes = set()
    jobs = [(1, 0, "gloo"), (3, 0, "instep"), (2, 2, "gloo"), (5, 0, "gloo")]
    for size, workers, backend in jobs if device == "auto" else jobs[:2]:
        run = lambda rank, w=workers: hash_of(noisy_run(workers=w))  # noqa: E731
        hashes.update(launch(run, size, device, cpu_backend=backend))
    if device == "auto":
        hashes.update(launch(lambda rank: hash_of(noisy_run()), 3, "hosts"))

    def disturbed(rank, step, action):
        with pytest.raises((RuntimeError, SystemExit)):
            noisy_run(tmp_path, each=lambda run: (run.step, rank) == (step, 0) and action())

    launch(lambda rank: disturbed(rank, 4, die), 3, device, dying=[0])
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-4-epoch-1"]
    launch(lambda rank: disturbed(rank, 5, lambda: os.kill(os.getpid(), signal.SIGTERM)), 1, device)
    hashes.update(launch(lambda rank: hash_of(noisy_run(tmp_path)), 2, device))
    assert len(hashes) == 1


def test_the_plain_sum_gives_the_same_run_to_rounding():
    (alone,), three = (launch(lambda _: noisy_run(is_ordered=False), size) for size in (1, 3))
    # Adam makes noise of a gradient that is zero but for rounding, as before a batch norm.
    torch.testing.assert_close(three, [alone] * 3, atol=2e-4, rtol=0)


@on_ranks(2, accelerators=devices.ACCELERATORS)
def test_a_faster_rank_takes_more_micro_batches(rank):
    clock = [0.0]
    balance.time = type("Clock", (), {"perf_counter": lambda: clock[0]})
    data = TensorDataset(X[:12].repeat(60, 1), TOKENS[:12].repeat(60))
    ddp, plain, counts = instep.DistributedDataParallel(net()), net(), []
    mean_loss(plain, X[:12]).backward()
    with instep.Run(ddp, loader_of(12, 2, data, workers=1, shuffle=False)) as run:
        for step in run.steps():
            ddp.zero_grad()
            counts.append(len(step))
            for x, _ in step:
                clock[0] += (1 + rank * (run.step < 30)) * random.uniform(1, 1.05)
                mean_loss(ddp, x).backward()
            torch.testing.assert_close(ddp.module[0].weight.grad, plain[0].weight.grad)
    changes = [
        count for count, before in zip(counts, [0, *counts], strict=False) if count != before
    ]
    assert changes == [3, [4, 2][rank], 3]


def test_every_sample_is_dealt_once_and_the_cut_ignores_the_ranks():
    rng = random.Random(0)
    for _ in range(500):
        samples, ranks, size = rng.randint(1, 60), rng.randint(1, 7), rng.randint(1, 9)
        counts = rebalance([4] * ranks, [rng.uniform(1, 4) for _ in range(ranks)])
        assert counts is None or (sum(counts) == 4 * ranks and min(counts) > 0)
        for is_tied in (False, True):
            dealt = deal(samples, Sharing(ranks, size, is_tied, None if is_tied else counts))
            cut = sorted(own for mine in dealt for own in mine)
            assert [n for own in cut for n in range(own.start, own.stop)] == [*range(samples)]
            assert max(own.stop - own.start for own in cut) <= size and dealt[0][0] == cut[0]
            assert is_tied or cut == deal(samples, Sharing(1, size))[0]


def contrast(z):
    return nn.functional.cross_entropy(z @ z.T, torch.arange(len(z), device=z.device))


@on_ranks(2, backends=["gloo", "instep"])
def test_a_loss_over_all_ranks_is_right_with_unequal_shares():
    plain, ddp = net(), instep.DistributedDataParallel(net())
    contrast(plain(X[:5])).backward()

    def check(batches):
        ddp.zero_grad()
        for x, _ in batches:
            contrast(torch.cat(all_gather(ddp(x)))).backward()
        torch.testing.assert_close(ddp.module[0].weight.grad, plain[0].weight.grad)

    loader = lambda size=5: loader_of(5, None, TensorDataset(X[:size], TOKENS[:size]))  # noqa: E731
    check(loader())
    with instep.Run(ddp, loader()) as run:
        check(run.batches())
    with instep.Run(ddp, loader()) as run:
        for step in run.steps():
            check(step)
    with pytest.raises(instep.Error, match="drop_last=True"), instep.Run(ddp, loader(1)) as run:
        check(run.batches())


@on_ranks(2)
def test_a_collective_in_a_micro_batch_ties_the_ranks_or_is_refused():
    def counts(batch, is_before):
        ddp, found = instep.DistributedDataParallel(net()), []
        with instep.Run(ddp, loader_of(batch, 2)) as run:
            for step in run.steps():
                found.append(len(step))
                for x, _ in step:
                    loss = mean_loss(ddp, x)
                    for is_now in (is_before, not is_before):
                        dist.all_reduce(torch.ones(1)) if is_now else loss.backward()
        return found

    assert counts(12, True) == counts(12, False) == [3, 3]
    assert counts(20, True) == counts(20, False) == [5, 1]
    assert counts(7, True) == [2, 2, 2, 1]
    with pytest.raises(instep.Error, match=r"unequal numbers of them: \[3, 2\]"):
        counts(10, True)


@on_ranks(2, INSTEP_PATIENCE=1, timeout=10)
@pytest.mark.parametrize("batch", [2, 6])
def test_a_collective_that_some_rank_never_reaches_is_an_error_and_no_hang(batch):
    ddp = instep.DistributedDataParallel(net())
    with pytest.raises(RuntimeError), instep.Run(ddp, loader_of(batch, 2)) as run:
        for step in run.steps():
            for x, _ in step:
                mean_loss(ddp, x).backward()
                dist.all_reduce(torch.ones(1))


@on_ranks(2)
@pytest.mark.parametrize("is_ordered", [False, True])
def test_a_dropped_micro_batch_or_step_leaves_the_others_right(is_ordered):
    ddp, plain = instep.DistributedDataParallel(net()), net()
    with deterministic(is_ordered), instep.Run(ddp, loader_of(8, 2, shuffle=False)) as run:
        for step in run.steps(2):
            for x, _ in step if run.step else ():
                if not any(torch.equal(x, X[first : first + 2]) for first in (8, 14)):
                    mean_loss(ddp, x).backward()
    mean_loss(plain, X[10:14]).backward()
    torch.testing.assert_close(ddp.module[0].weight.grad, plain[0].weight.grad)


@on_ranks(2)
def test_steps_count_across_epochs_and_resume(tmp_path):
    def train(total):
        ddp, seen = instep.DistributedDataParallel(net()), []
        with instep.Run(ddp, loader_of(), checkpoint=tmp_path) as run:
            assert len(run.steps(total)) == max(0, total - run.step)
            for step in run.steps(total):
                seen.append(sum(gathered(sum(len(x) for x, _ in step))))
        return seen, run.step

    assert [train(total) for total in (2, 3, 8, 5)] == [
        ([10, 10], 2),
        ([3], 3),
        ([10, 10, 3, 10, 10], 8),
        ([], 8),
    ]


@on_ranks(2)
def test_a_misused_step_is_refused():
    ddp = instep.DistributedDataParallel(net())
    optimizer = torch.optim.SGD(ddp.parameters())
    with (
        pytest.raises(instep.Error, match="has not run to its end"),
        instep.Run(ddp, loader_of(micro=2), optimizer) as run,
    ):
        for step in run.steps():
            for x, _ in step:
                mean_loss(ddp, x).backward()
                optimizer.step()
    with instep.Run(ddp, loader_of(30, drop_last=True)) as run:
        with pytest.raises(ValueError, match=r"loop over run.steps\(\)"):
            run.batches()
        with pytest.raises(instep.Error, match="the loader has no batch"):
            next(run.steps(1))


@on_ranks(2)
@pytest.mark.parametrize("workers", [0, 2])
def test_the_sampler_weights_unequal_shares_without_a_run(workers):
    ddp = instep.DistributedDataParallel(net())
    plain = copy.deepcopy(ddp.module)
    data = TensorDataset(X[:13], TOKENS[:13])
    for (x, _), whole in zip(
        loader_of(4 + 1, None, data, workers, shuffle=False), X[:13].split(5), strict=True
    ):
        assert len(list(loader_of(3, None, data))) > 3, "an evaluation, with other shares"
        for model, rows in ((ddp, x), (plain, whole)):
            model.zero_grad()
            mean_loss(model, rows).backward()
        torch.testing.assert_close(ddp.module[0].weight.grad, plain[0].weight.grad)
    ddp.zero_grad()  # afterwards, ranks weigh the same again
    mean_loss(ddp, X[dist.get_rank() : dist.get_rank() + 1]).backward()
    plain.zero_grad()
    mean_loss(plain, X[:2]).backward()
    torch.testing.assert_close(ddp.module[0].weight.grad, plain[0].weight.grad)


@on_ranks(3, INSTEP_PATIENCE=0.4)
def test_a_rank_that_keeps_the_others_waiting_is_named_once(rank):
    ddp = instep.DistributedDataParallel(net())
    for _ in range(40):
        time.sleep(0.05 * (rank == 2))
        mean_loss(ddp, X).backward()
    assert warned().count("rank 2 has kept the others waiting") == (rank == 0)


@on_ranks(2, accelerators=devices.ACCELERATORS)
@pytest.mark.parametrize("is_ordered", [False, True])
def test_a_streams_batch_is_its_ranks_one_micro_batch(rank, is_ordered):
    ddp, plain = instep.DistributedDataParallel(net()), net()
    loader = StatefulDataLoader(TensorDataset([X[:2], X[2:6]][rank]), 2)
    with deterministic(is_ordered), instep.Run(ddp, loader) as run:
        for step, rows in zip(run.steps(), (X[:4], X[4:6]), strict=True):
            for model, micro_batches in ((ddp, step), (plain, [[rows]])):
                model.zero_grad()
                for (x,) in micro_batches:
                    mean_loss(model, x).backward()
            torch.testing.assert_close(ddp.module[0].weight.grad, plain[0].weight.grad)


@pytest.mark.sim
def test_sync_batch_norm_gives_every_rank_as_many_micro_batches():
    def run(rank):
        ddp = instep.DistributedDataParallel(net(nn.SyncBatchNorm(6)))
        plain, counts = net(nn.BatchNorm1d(6)), []
        with instep.Run(ddp, loader_of(5, 5, shuffle=False)) as run:
            for step in run.steps(1):
                counts += [len(x) for x, _ in step if not mean_loss(ddp, x).backward()]
        mean_loss(plain, X[:5]).backward()
        torch.testing.assert_close(ddp.module[0].weight.grad, plain[0].weight.grad)
        return counts

    assert launch(run, 2, "sim") == [[3], [2]]
