"""State that is a rank's own, or the data's, comes through a kill unharmed."""

import contextlib
import random
import signal

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import instep
from devices import here, in_turn
from oracle import batch, mlp, wrap
from ranks import die, in_soak, launch, on_ranks


class Masks:
    def __init__(self, seed, is_spawned):
        # torch cannot pass its own kind to a worker that is spawned.
        self.generator = None if is_spawned else torch.Generator().manual_seed(seed)
        self.legacy = np.random.RandomState(seed)

    def __call__(self, samples):
        rows = default_collate(samples)
        return rows * torch.rand(rows.shape, generator=self.generator) + self.legacy.rand()


class LateMasks:
    """As transformers' collators, it makes its generator at its first call, and edits samples."""

    generator = None

    def __call__(self, samples):
        self.generator = self.generator or np.random.default_rng(0)
        return default_collate([sample.pop("x") for sample in samples]) + self.generator.random()


class Noisy:
    """Its generator is made at the first sample, or by whoever calls ``renew``."""

    def __init__(self, has_generator):
        self.generator = random.Random(0) if has_generator else None

    def renew(self):
        self.generator = random.Random(1)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.generator = self.generator or random.Random(2)
        return {"x": torch.tensor([index + self.generator.random() + random.random()])}


class NoisyStream(IterableDataset):
    done = 0

    def __iter__(self):
        for index in range(self.done, 12):
            self.done += 1
            yield {"x": torch.tensor([index + random.random()])}
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def renew_in_worker(_):
    get_worker_info().dataset.renew()


def loader_of(data, **options):
    return DataLoader(data, batch_sampler=instep.GlobalBatchSampler(data, 2, False), **options)


def batches_of(make_loader, folder=None, stop=None, at_epoch=id):
    torch.manual_seed(0)
    random.seed(0)
    ddp, loader, seen = wrap(mlp()), make_loader(), {}
    with instep.Run(ddp, loader, checkpoint=folder) as run:
        for _ in run.epochs(1):
            at_epoch(loader.dataset)
            for rows in run.batches():
                seen[run.step] = (rows["x"] if isinstance(rows, dict) else rows).tolist()
                ddp(batch(0)).sum().backward()
                if run.step == stop:
                    signal.raise_signal(signal.SIGTERM)
    return seen


def assert_resumes(make_loader, folder, **options):
    """Returns the batches."""
    whole = batches_of(make_loader, **options)
    with pytest.raises(SystemExit):
        batches_of(make_loader, folder, stop=2, **options)
    assert batches_of(make_loader, folder, **options) == dict(list(whole.items())[3:])
    return whole


@pytest.mark.parametrize("method", [None, "fork", in_soak("spawn")])
@on_ranks(1)
def test_a_collators_generators_follow_the_position_and_their_own_seed(method, tmp_path):
    def make_loader(seed=0):
        options = {"num_workers": 2, "multiprocessing_context": method} if method else {}
        masks = Masks(seed, method == "spawn")
        return loader_of(batch(0, rows=12).cpu(), collate_fn=masks, **options)

    assert assert_resumes(make_loader, tmp_path) != batches_of(lambda: make_loader(seed=1))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("maker", ["data set", "collator", "epoch's start", "worker's start"])
@on_ranks(1)
def test_a_generator_that_is_made_later_follows_the_position_too(maker, workers, tmp_path):
    def make_loader():
        return loader_of(
            Noisy(has_generator=maker != "data set"),
            num_workers=workers,
            collate_fn=LateMasks() if maker == "collator" else None,
            worker_init_fn=renew_in_worker if maker == "worker's start" else None,
        )

    at_epoch = Noisy.renew if maker == "epoch's start" else id
    noise = torch.tensor([*assert_resumes(make_loader, tmp_path, at_epoch=at_epoch).values()]) % 1
    assert len(noise.unique()) == 12


@pytest.mark.parametrize("workers", [0, 1])
@on_ranks(1)
def test_the_collator_of_a_stream_goes_on_with_its_random_numbers(workers, tmp_path):
    def make_loader():
        return StatefulDataLoader(NoisyStream(), 2, num_workers=workers, collate_fn=LateMasks())

    assert len(assert_resumes(make_loader, tmp_path)) == 6


class Mirrored(instep.GlobalBatchSampler):
    def __iter__(self):
        return ([11 - index for index in indices] for indices in super().__iter__())


@on_ranks(1)
def test_a_batch_that_is_made_again_has_the_indices_of_the_samplers_subclass():
    def make_loader():
        data = [{"x": torch.tensor([index])} for index in range(12)]
        return DataLoader(data, batch_sampler=Mirrored(data, 2, False), collate_fn=LateMasks())

    rows = torch.tensor([*batches_of(make_loader).values()])
    assert rows.flatten().int().tolist() == list(range(12))[::-1]


class Shuffled(NoisyStream):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        return ({"x": torch.tensor([self.generator.random()])} for _ in range(12))


@on_ranks(1)
def test_a_stream_keeps_its_order_although_its_collator_holds_its_generator():
    def make_loader():
        data, collate = Shuffled(), LateMasks()
        collate.generator = data.generator
        return StatefulDataLoader(data, 2, collate_fn=collate)

    assert [*batches_of(make_loader).values()] == [rows.tolist() for rows in make_loader()]


@pytest.mark.parametrize(
    ("what", "device"), in_turn(["ignored parameter"], ["queue"], ["local step"])
)
def test_no_rank_saves_for_all_a_tensor_that_began_to_differ_late(device, what, tmp_path):
    """Each is written alike in every step but one. The queues then differ in place alone."""

    def train(rank, last):
        module, data = mlp(), batch(0, rows=40).cpu()
        module._ddp_params_and_buffers_to_ignore = ["0.bias"] * (what == "ignored parameter")
        ddp, own = wrap(module), {"queue": torch.zeros(20_000, device=here())}
        optimizer = torch.optim.SGD(ddp.parameters(), 0.01)
        loader = DataLoader(data, batch_sampler=instep.GlobalBatchSampler(data, 2))
        run = instep.Run(ddp, loader, optimizer, own, checkpoint=tmp_path, save_every=8)
        with contextlib.suppress(instep.PeerLostError), run:
            for _ in run.batches():
                if (rank, run.step) == (1, last):
                    die()
                differs = run.step == 10
                with (
                    ddp.no_sync() if differs and what == "local step" else contextlib.nullcontext()
                ):
                    ddp(batch(rank * (differs and what != "queue"))).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                own["queue"][run.step + 100 * rank * (differs and what == "queue")] = 1
        return own["queue"].nonzero().sum().item(), module[0].bias.sum().item()

    launch(lambda rank: train(rank, 13), 2, device, dying=[1])
    assert sorted(path.name for path in tmp_path.glob("step-*")) == ["step-8-epoch-0"]
    first, second = launch(lambda rank: train(rank, None), 2, device)
    assert first != second
