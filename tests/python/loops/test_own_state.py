"""State that is a rank's own, or the data's, comes through a kill unharmed."""

import contextlib

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import instep
from devices import ACCELERATORS, case, here
from oracle import batch, mlp, wrap
from ranks import die, launch


class Masks:
    def __init__(self, seed, is_spawned):
        # torch cannot pass its own kind to a worker that is spawned.
        self.generator = None if is_spawned else torch.Generator().manual_seed(seed)
        self.legacy = np.random.RandomState(seed)

    def __call__(self, samples):
        rows = default_collate(samples)
        return rows * torch.rand(rows.shape, generator=self.generator) + self.legacy.rand()


def batches_of(folder, stop=None, seed=0, **options):
    torch.manual_seed(0)
    data = batch(0, rows=12).cpu()
    sampler = instep.GlobalBatchSampler(data, 2, shuffle=False)
    masks = Masks(seed, "spawn" in options.values())
    loader = DataLoader(data, batch_sampler=sampler, collate_fn=masks, **options)
    seen = {}
    with instep.Run(wrap(mlp()), loader, checkpoint=folder) as run:
        for _ in run.epochs(1):
            for rows in run.batches():
                seen[run.step] = rows.tolist()
                if run.step == stop:
                    return seen
    return seen


@pytest.mark.parametrize("method", [None, "fork", pytest.param("spawn", marks=pytest.mark.soak)])
def test_a_collators_generators_follow_the_position_and_their_own_seed(method, tmp_path):
    options = {"num_workers": 2, "multiprocessing_context": method} if method else {}

    def run(_):
        whole = batches_of(None, **options)
        assert batches_of(None, seed=1, **options) != whole
        first = batches_of(tmp_path, stop=2, **options)
        rest = batches_of(tmp_path, **options)
        assert (min(rest), first | rest) == (2, whole)

    launch(run, 1)


@pytest.mark.parametrize("device", [case(kind, kind=kind) for kind in ("auto", *ACCELERATORS)])
def test_no_rank_saves_for_all_a_large_tensor_that_began_to_differ_late(device, tmp_path):
    def train(rank, last):
        ddp, data = wrap(mlp()), batch(0, rows=60).cpu()
        own = {"queue": torch.zeros(20_000, device=here())}
        loader = DataLoader(data, batch_sampler=instep.GlobalBatchSampler(data, 2))
        run = instep.Run(ddp, loader, own, checkpoint=tmp_path, save_every=8)
        with contextlib.suppress(instep.PeerLostError), run:
            for _ in run.epochs(1):
                for rows in run.batches():
                    if (rank, run.step) == (1, last):
                        die()
                    ddp(rows.to(here())).sum().backward()
                    ddp.zero_grad()
                    if run.step >= 10:
                        own["queue"][run.step] = 1 + rank
        return own["queue"].sum().item()

    launch(lambda rank: train(rank, 13), 2, device, dying=[1])
    assert launch(lambda rank: train(rank, None), 2, device) == [20, 40]
