"""Stopped or killed anywhere, and resumed on as many ranks, a run ends with the same bits."""

import contextlib
import copy
import itertools
import os
import random
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import devices
import instep
import loops
from devices import here
from instep import _logger
from loops import Kinds, assert_same_bits
from ranks import die, launch, on_ranks, warned

EVERY_DEVICE = [devices.case(kind, kind=kind) for kind in ("auto", *devices.ACCELERATORS)]


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        # Between them, these few draw every option of the loop.
        few = (0, 1, 6) if "device" in metafunc.fixturenames else (2, 4, 7)
        is_full = metafunc.config.getoption("--full-soak")
        metafunc.parametrize("seed", range(300) if is_full else few)


def sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


def end_soon_after_an_error(_, event):
    """As a launcher would. With nothing to save, a rank may be left waiting for its device."""
    if event.kind == "error":
        (timer := threading.Timer(5, os._exit, [0])).daemon = True
        timer.start()


def disturb_and_compare(seed, device, folder, **fixed):
    rng, kinds = random.Random(seed), Kinds.draw(seed, **fixed)
    size = rng.choice([2, 2, 3])
    expected = launch(lambda rank: loops.train(kinds, None), size, device)
    save_every = rng.choice([None, 2, 4])
    for _ in range(2):
        victim, action, moment = (
            rng.randrange(size),
            rng.choice([die, sigterm]),
            rng.randrange(2, 45),
        )

        def disturbed(rank, victim=victim, action=action, moment=moment):
            ticks = itertools.count()

            def tick(place):
                # After the loop, a new launch rightly trains on. A restart does not.
                if rank == victim and next(ticks) == moment and place != "export":
                    action()

            os.environ["_INSTEP_JOB_ID"] = "one job"
            if device != "auto":
                _logger.listeners.append(end_soon_after_an_error)
            with contextlib.suppress(RuntimeError, SystemExit):
                loops.train(kinds, folder, tick, save_every)

        launch(disturbed, size, device, dying=[victim])
    results = launch(
        lambda rank: loops.train(kinds, folder), size, device, _INSTEP_JOB_ID="one job"
    )
    print(kinds)
    assert_same_bits(results, expected)


def test_any_loop_disturbed_anywhere(seed, tmp_path):
    disturb_and_compare(seed, "auto", tmp_path)


@pytest.mark.parametrize("device", EVERY_DEVICE[1:])
def test_any_loop_disturbed_anywhere_on_an_accelerator(seed, device, tmp_path):
    disturb_and_compare(1000 + seed, device, tmp_path, scaler=False, workers=0)


@pytest.mark.parametrize(("lost", "device"), devices.in_turn([1], [0]))
def test_a_survivor_saves_rank_0s_buffers_and_the_step_before_the_loss(lost, device, tmp_path):
    kinds = Kinds(dropout=True, batch_norm=True, augments=True, average=True, evaluates=True)
    expected = launch(lambda rank: loops.train(kinds, None), 2, device)

    def disturbed(rank):
        passes = itertools.count()
        with pytest.raises(instep.PeerLostError):
            loops.train(
                kinds,
                tmp_path,
                lambda place: (
                    (place, rank) == ("before backward", lost) and next(passes) == 7 and die()
                ),
            )

    launch(disturbed, 2, device, dying=[lost])
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-7-epoch-1"]
    assert_same_bits(launch(lambda rank: loops.train(kinds, tmp_path), 2, device), expected)


@on_ranks(2)
def test_ranks_that_were_seeded_alike_stay_alike_and_no_step_repeats_its_numbers(rank):
    torch.manual_seed(0)
    random.seed(rank)
    drawn = []
    ddp, loader, optimizer = parts()
    with instep.Run(ddp, loader, optimizer) as run:
        for _ in run.epochs(2):
            for batch in run.batches():
                drawn.append((torch.rand(()).item(), random.random()))
                update(ddp, optimizer, batch)
    both = [None, None]
    dist.all_gather_object(both, drawn)
    assert [a for a, _ in both[0]] == [a for a, _ in both[1]]
    assert len({number for pair in both[0] + both[1] for number in pair}) == 3 * len(drawn)


# State of all kinds.


def parts(module=None, make=lambda params: torch.optim.Adam(params, 0.02), batch=4, data=None):
    torch.manual_seed(0)
    module = (module or nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))).to(here())
    if data is None:
        data = TensorDataset(torch.randn(16, 4, generator=torch.Generator().manual_seed(1)))
    loader = DataLoader(data, batch_sampler=instep.GlobalBatchSampler(data, batch))
    return instep.DistributedDataParallel(module), loader, make(list(module.parameters()))


def update(ddp, optimizer, batch):
    optimizer.zero_grad()
    ddp(batch[0].to(here())).square().mean().backward()
    optimizer.step()


def fit(folder, ddp, loader, optimizer, *stateful, stop=None, each=None, entered=None, epochs=3):
    """Returns the weights, or None if it was stopped after step ``stop``."""
    with (
        contextlib.suppress(SystemExit),
        instep.Run(ddp, loader, optimizer, *stateful, checkpoint=folder) as run,
    ):
        if entered:
            entered(run)
        for _ in run.epochs(epochs):
            for batch in run.batches():
                update(ddp, optimizer, batch)
                if each:
                    each(run, batch)
                if run.step + 1 == stop:
                    sigterm()
        return [param.detach().cpu().clone() for param in ddp.parameters()]
    return None


def test_each_rank_gets_its_own_state_back_and_another_number_is_refused(tmp_path):
    def run(rank, stop=None):
        meter = {"sum": torch.zeros(20_000)}
        fit(tmp_path, *parts(), meter, stop=stop, each=lambda *_: meter["sum"].add_(rank + 1))
        return meter["sum"][0].item()

    launch(lambda rank: run(rank, stop=5))

    def resized(rank):
        with pytest.raises(instep.Error, match=r"2 ranks has its own state of the dict.*has 3"):
            run(rank)

    launch(resized, 3)
    assert launch(run) == [12, 24]


def test_a_survivor_never_passes_its_own_state_off_as_a_lost_ranks(tmp_path):
    def run(rank):
        bank = {"large": torch.zeros(20_000)}

        def each(run, batch):
            bank["large"][7] += rank
            if (run.step, rank) == (5, 1):
                die()

        with pytest.raises(instep.PeerLostError):
            fit(tmp_path, *parts(), bank, each=each)
        assert "nothing more was saved, since the ranks' states differ" in warned()

    launch(run, dying=[1])
    assert not list(tmp_path.glob("step-*"))


def test_groups_that_name_one_folder_resume_from_a_step_that_all_have(tmp_path):
    def run(rank, folder, stop=None):
        group = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
        torch.manual_seed(rank // 2)
        ddp = instep.DistributedDataParallel(nn.Linear(4, 1), process_group=group)
        data = TensorDataset(torch.randn(16, 4))
        sampler = instep.GlobalBatchSampler(data, 4, process_group=group)
        optimizer = torch.optim.Adam(ddp.parameters())
        with (
            contextlib.suppress(SystemExit),
            instep.Run(
                ddp,
                DataLoader(data, batch_sampler=sampler),
                optimizer,
                checkpoint=folder,
                save_every=2,
            ) as run,
        ):
            first = run.step
            for _ in run.epochs(3):
                for batch in run.batches():
                    update(ddp, optimizer, batch)
                    if stop and run.step + 1 == stop + rank // 2:
                        sigterm()
            return first, ddp.module.weight.detach()
        return None

    expected = launch(lambda rank: run(rank, tmp_path / "whole")[1], 4)
    launch(lambda rank: run(rank, tmp_path / "run", stop=6), 4)
    firsts, weights = zip(*launch(lambda rank: run(rank, tmp_path / "run"), 4), strict=True)
    assert firsts == (6, 6, 6, 6)
    assert_same_bits(list(weights), expected)

    def alone(rank):
        with pytest.raises(instep.Error, match="a job with other process groups"):
            fit(tmp_path / "run", *parts())

    launch(alone, 2)


@on_ranks(2)
def test_a_buffer_that_sized_itself_and_gradients_that_were_never_zeroed_come_back(tmp_path):
    class Growing(nn.Linear):
        def __init__(self):
            super().__init__(4, 1)
            self.register_buffer("seen", torch.zeros(0))

        def forward(self, x):
            self.seen = torch.cat([self.seen, torch.ones(1)])
            return super().forward(x) * len(self.seen)

    def run(folder, stop=None):
        torch.manual_seed(0)
        ddp, loader, optimizer = parts(Growing())
        optimizer.zero_grad = lambda: None
        return fit(folder, ddp, loader, optimizer, stop=stop)

    run(tmp_path / "run", stop=6)
    assert_same_bits(run(tmp_path / "run"), run(None))


@on_ranks(2)
def test_a_parameter_that_no_wrapper_averages_is_named(rank):
    ddp, loader, optimizer = parts()
    loss = nn.Linear(1, 1, bias=False)
    optimizer.add_param_group({"params": loss.parameters()})
    with instep.Run(ddp, loader, optimizer, loss):
        pass
    assert ("averages the gradient of stateful.1.weight" in warned()) == (rank == 0)


# The position.


@on_ranks(2)
def test_a_loop_that_reads_ahead_is_refused_and_one_that_skips_is_not(tmp_path):
    def ahead(batches):
        waiting = [part.clone() for part in next(batches)]
        for batch in batches:
            yield waiting
            waiting = [part.clone() for part in batch]

    ddp, loader, optimizer = parts()
    with (
        pytest.raises(instep.Error, match="ahead of the backward"),
        instep.Run(ddp, loader, optimizer, checkpoint=tmp_path, save_every=1) as run,
    ):
        for batch in ahead(run.batches()):
            update(ddp, optimizer, batch)
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-0-epoch-0"]

    ddp, loader, optimizer = parts()
    with instep.Run(ddp, loader, optimizer) as run:
        for number, batch in enumerate(run.batches()):
            if number >= 2:
                update(ddp, optimizer, batch)
    assert run.step == 4


@on_ranks(2)
def test_batches_and_epochs_tell_a_progress_bar_what_is_left(tmp_path):
    from tqdm import tqdm

    fit(tmp_path, *parts(), stop=5)
    ddp, loader, optimizer = parts()
    totals = []
    with instep.Run(ddp, loader, optimizer, checkpoint=tmp_path) as run:
        assert len(run.epochs(3)) == 2
        for _ in run.epochs(3):
            for batch in (bar := tqdm(run.batches())):
                update(ddp, optimizer, batch)
            totals.append((bar.total, bar.n))
    assert totals == [(3, 3), (4, 4)]


@on_ranks(2)
def test_a_break_counts_at_once_although_a_progress_bar_outlives_the_loop():
    from tqdm import tqdm

    (ddp, loader, optimizer), updates = parts(), 0
    with instep.Run(ddp, loader, optimizer) as run:
        while run.step < 6:
            for batch in (bar := tqdm(run.batches())):
                update(ddp, optimizer, batch)
                updates += 1
                if run.step + 1 >= 6:
                    break
            bar.close()
    assert updates == run.step == 6


@on_ranks(2)
def test_the_end_of_an_epoch_runs_once_when_a_loop_is_left_and_later_extended(tmp_path):
    def run(folder, last_epoch, limit=None):
        (ddp, loader, optimizer), counts = parts(), {"ends": 0}
        with instep.Run(ddp, loader, optimizer, counts, checkpoint=folder) as run:
            for epoch in run.epochs(9):
                for batch in run.batches():
                    update(ddp, optimizer, batch)
                    if run.step + 1 == limit:
                        break
                counts["ends"] += 1
                if epoch == last_epoch or run.step == limit:
                    break
        return counts["ends"], run.step, ddp.module[0].weight.detach()

    assert run(tmp_path, 0)[:2] == (1, 4)
    assert run(tmp_path, 2, limit=6)[:2] == (2, 6)
    assert_same_bits(run(tmp_path, 2), run(None, 2))


@on_ranks(2)
def test_ranks_that_leave_the_loop_at_different_steps_are_told_so(rank):
    ddp, loader, optimizer = parts()
    with (
        pytest.raises(instep.DesyncError, match=r"rank 0: leaving the Run, after step 2"),
        instep.Run(ddp, loader, optimizer) as run,
    ):
        for batch in run.batches():
            update(ddp, optimizer, batch)
            if (rank, run.step) == (0, 1):
                break


# A changed script.


def scheduled(lr=0.02, length=12):
    ddp, loader, optimizer = parts(make=lambda params: torch.optim.AdamW(params, lr))
    return ddp, loader, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length)


@on_ranks(2)
def test_a_setting_that_training_left_alone_takes_effect_and_stays(rank, tmp_path):
    fit(tmp_path, *scheduled(), stop=3)
    for stop in (6, None):
        job = scheduled(length=24)
        fit(tmp_path, *job, stop=stop)
        assert job[3].T_max == 24
    assert warned().count("T_max was 12 and is now 24") == (rank == 0)


@on_ranks(2)
def test_a_setting_that_a_schedule_has_changed_is_refused_with_a_way_that_works(tmp_path):
    job = scheduled()
    fit(tmp_path, *job, stop=3, each=lambda *_: job[3].step())
    with pytest.raises(
        instep.Error, match=r"(?s)AdamW's lr .* was 0.02 and is now 0.01.*inside `with"
    ):
        fit(tmp_path, *scheduled(lr=0.01))
    job, rates = scheduled(), []
    group = lambda: job[2].param_groups[0]  # noqa: E731
    fit(
        tmp_path,
        *job,
        entered=lambda _: group().update(lr=0.001),
        each=lambda *_: rates.append(group()["lr"]),
    )
    assert set(rates) == {0.001}


@on_ranks(2)
def test_counters_keep_their_values_and_a_new_one_its_own(rank, tmp_path):
    fit(tmp_path, *parts(), {"id": "first", "count": 1}, stop=3)
    fit(tmp_path, *parts(), counters := {"id": "second", "count": 1, "new": 2})
    assert counters == {"id": "first", "count": 1, "new": 2}
    assert ("The checkpoint's 'first' holds" in warned()) == (rank == 0)


@on_ranks(2)
def test_optimizer_state_follows_names_whatever_the_order_or_the_compiler(tmp_path):
    fit(tmp_path, *parts(), stop=5)
    module = copy.deepcopy(parts()[0].module)
    module[0] = torch.compile(module[0], backend="eager")
    job = parts(module, lambda params: torch.optim.Adam(params[::-1], 0.02))
    assert_same_bits(fit(tmp_path, *job), fit(None, *parts()))


@on_ranks(2)
def test_another_batch_size_goes_on_from_the_same_sample(tmp_path):
    seen = []
    data = TensorDataset(torch.arange(16.0).unsqueeze(1).expand(16, 4))
    for batch, stop in [(6, 1), (4, None)]:
        job = parts(batch=batch, data=data)
        fit(tmp_path, *job, stop=stop, epochs=1, each=lambda _, b: seen.extend(b[0][:, 0].tolist()))
    both = [None, None]
    dist.all_gather_object(both, seen)
    assert sorted(both[0] + both[1]) == list(range(16))


@on_ranks(2)
def test_another_split_of_the_data_is_refused(tmp_path):
    def split(seed):
        generator = torch.Generator().manual_seed(seed)
        return torch.utils.data.random_split(TensorDataset(torch.ones(20, 4)), [16, 4], generator)[
            0
        ]

    fit(tmp_path, *parts(data=split(0)), stop=3)
    with pytest.raises(instep.Error, match="Subset with other indices"):
        fit(tmp_path, *parts(data=split(1)))
    assert fit(tmp_path, *parts(data=split(0)))


# Streams.


class Stream(IterableDataset):
    """Rank 0's is longer. Each sample has its number, and noise."""

    def __init__(self, rank):
        self.numbers = range(14) if rank == 0 else range(100, 106)
        self.done = 0

    def __iter__(self):
        worker = get_worker_info()
        mine = self.numbers[worker.id :: worker.num_workers] if worker else self.numbers
        for number in mine[self.done :]:
            self.done += 1
            yield torch.full([4], number / 100) + torch.rand(4) * random.random(), number
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def stream(rank, folder, workers, stop=None):
    ddp, _, optimizer = parts()
    random.seed(rank)
    loader, seen = StatefulDataLoader(Stream(rank), batch_size=2, num_workers=workers), []
    note = lambda run, batch: seen.extend(batch[1].tolist())  # noqa: E731
    return fit(folder, ddp, loader, optimizer, stop=stop, each=note, epochs=2), seen


@pytest.mark.parametrize(
    ("device", "workers"),
    [
        ("auto", 0),
        ("auto", 2),
        *(devices.case(kind, 0, kind=kind) for kind in devices.ACCELERATORS),
    ],
)
def test_streams_of_unequal_length_lose_nothing_and_resume_exactly(device, workers, tmp_path):
    expected = launch(lambda rank: stream(rank, None, workers), 2, device)
    assert sorted(expected[0][1]) == sorted([*range(14)] * 2)
    assert sorted(n for n in expected[1][1] if n >= 100) == sorted([*range(100, 106)] * 2)
    seen = []
    for stop in (2, 6, 9, None):
        results = launch(lambda rank, stop=stop: stream(rank, tmp_path, workers, stop), 2, device)
        seen += results[0][1]
    assert seen == expected[0][1]
    assert_same_bits([weights for weights, _ in results], [weights for weights, _ in expected])


def test_a_rank_whose_stream_has_ended_adds_nothing_to_the_gradient():
    def run(rank):
        ddp, _, optimizer = parts()
        x = torch.randn(6, 4, generator=torch.Generator().manual_seed(1))
        plain = copy.deepcopy(ddp.module)
        fit(
            None,
            ddp,
            StatefulDataLoader(TensorDataset([x[:4], x[4:]][rank]), 2),
            optimizer,
            epochs=1,
        )
        optimizer = torch.optim.Adam(plain.parameters(), 0.02)
        for rows in ([0, 1, 4, 5], [2, 3]):
            update(plain, optimizer, [x[rows]])
        torch.testing.assert_close(list(ddp.parameters()), list(plain.parameters()))

    launch(run)


def test_a_stream_does_not_move_to_other_ranks_in_the_middle_of_an_epoch(tmp_path):
    launch(lambda rank: stream(rank, tmp_path, 0, stop=2))

    def resized(rank):
        with pytest.raises(instep.Error, match="its own state of the loader"):
            stream(rank, tmp_path, 0)

    launch(resized, 1)
