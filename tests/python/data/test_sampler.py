"""GlobalBatchSampler gives every sample to one rank, in batches that any number of ranks share."""

import copy
import itertools
import random

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

import instep
from instep import GlobalBatchSampler
from oracle import mlp
from ranks import on_ranks


def samplers(size, *arguments, **options):
    groups = [dist.ProcessGroup(dist.HashStore(), rank, size) for rank in range(size)]
    return [GlobalBatchSampler(*arguments, process_group=group, **options) for group in groups]


def global_batches(by_rank):
    return [
        [index for share in shares for index in share]
        for shares in itertools.zip_longest(*by_rank, fillvalue=[])
    ]


@pytest.mark.parametrize("seed", range(4))
def test_the_shares_make_up_the_batches_of_one_process_from_any_position(seed):
    rng = random.Random(seed)
    for _ in range(50):
        data, width = range(rng.randrange(40)), rng.randint(1, 12)
        options = {"shuffle": rng.random() < 0.7, "seed": seed, "drop_last": rng.random() < 0.3}
        alone = GlobalBatchSampler(data, width, **options)
        alone.set_epoch(epoch := rng.randrange(3))
        whole = list(alone)
        kept = len(data) - len(data) % width * options["drop_last"]
        assert len(set(itertools.chain(*whole))) == sum(map(len, whole)) == kept
        assert {len(batch) for batch in whole[:-1]} <= {width}

        (first, *_), cut = samplers(rng.randint(1, 7), data, width, **options), rng.randint(1, 5)
        first.set_epoch(epoch)
        assert len(list(itertools.islice(first, cut))) == min(cut, len(whole))
        resumed = samplers(rng.randint(1, 7), data, width, **options)
        for sampler in resumed:
            sampler.load_state_dict(first.state_dict())
            sampler.set_epoch(epoch)
            assert len(sampler) == len(whole)
        assert global_batches(resumed) == whole[cut:]
        assert global_batches(resumed) == whole, "the next pass starts at the beginning"
        assert {sampler.state_dict()["seen"] for sampler in resumed} == {kept}


def test_each_epoch_has_its_own_order_and_leaves_the_global_generator_alone():
    sampler, state = GlobalBatchSampler(range(30), 30), torch.get_rng_state()
    orders = {(sampler.set_epoch(epoch), tuple(*sampler))[1] for epoch in (0, 1, 2, 1)}
    assert len(orders) == 3
    assert torch.equal(torch.get_rng_state(), state)


@on_ranks(1)
@pytest.mark.parametrize("persistent", [False, True])
def test_the_position_counts_what_the_loop_got_and_not_what_workers_read_ahead(persistent):
    sampler = GlobalBatchSampler(range(40), 4, shuffle=False)
    loader = DataLoader(
        range(40), batch_sampler=sampler, num_workers=2, persistent_workers=persistent
    )
    for count, _ in enumerate(loader, 1):
        assert sampler.state_dict()["seen"] == 4 * count
        if count == 8:
            break
    assert copy.deepcopy(sampler).state_dict()["seen"] == 32
    sampler.load_state_dict(sampler.state_dict())
    assert torch.cat(list(loader)).tolist() == list(range(32, 40))


@on_ranks(3)
def test_evaluation_is_exact_when_the_data_does_not_divide():
    data, module = torch.randn(13, 6), mlp()
    ddp = instep.DistributedDataParallel(module)
    total = torch.zeros(2)
    with torch.no_grad():
        for x in DataLoader(data, batch_sampler=GlobalBatchSampler(data, 6, shuffle=False)):
            total += torch.tensor([ddp(x).sum(), len(x)])
        dist.all_reduce(total)
        torch.testing.assert_close(total, torch.tensor([module(data).sum(), 13]))


def test_bad_arguments_and_states_are_refused_by_name():
    class Stream(IterableDataset):
        def __len__(self):
            return 3

        def __iter__(self):
            return iter(range(3))

    for arguments, message in [
        ((Stream(), 2), "read by index"),
        ((iter([]), 2), "have a length"),
        (([1], 0), "batch_size must be at least 1"),
        (([1], 2.0), "batch_size must be an integer"),
        (([1], 2, True, "a"), "seed must be an integer"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            GlobalBatchSampler(*arguments)
    state = GlobalBatchSampler(range(9), 2).state_dict()
    with pytest.raises(ValueError, match=r"has samples=8, but .* samples=9"):
        GlobalBatchSampler(range(8), 2).load_state_dict(state)
    with pytest.raises(ValueError, match="lacks batch_size"):
        GlobalBatchSampler(range(9), 2).load_state_dict({})


def test_ten_billion_samples_need_no_table():
    sampler = instep.GlobalBatchSampler(range(10**10), 1000)
    sampler.load_state_dict({**sampler.state_dict(), "seen": 10**10 - 1500})
    first, last = sampler
    assert (len(first), len(last), len({*first, *last})) == (1000, 500, 1500)
    assert min(first) < 10**8 and 10**10 - 10**8 < max(first) < 10**10


@pytest.mark.parametrize("length", [65_537, 131_072, 200_001])
def test_the_keyed_order_is_a_permutation_that_mixes_well(length):
    def order(seed, epoch):
        sampler = instep.GlobalBatchSampler(range(length), 10_000, seed=seed)
        sampler.set_epoch(epoch)
        return torch.tensor([index for batch in sampler for index in batch])

    places, own = torch.arange(length), order(0, 0)
    assert torch.equal(own.sort().values, places)
    # Against the place, the next sample, another epoch and another seed. 1,023 degrees of freedom.
    for other in (places, own.roll(1), order(0, 1), order(1, 0)):
        for cell in (lambda index: index * 32 // length, lambda index: index % 32):
            counts = torch.bincount(cell(own) * 32 + cell(other), minlength=1024)
            assert 750 < ((counts - length / 1024) ** 2).sum() / (length / 1024) < 1200


def test_a_position_that_has_no_order_keeps_that_of_its_release_in_later_epochs():
    sampler = instep.GlobalBatchSampler(range(100_000), 4, seed=3)
    stored = {key: value for key, value in sampler.state_dict().items() if key != "order"}
    sampler.load_state_dict(stored)
    later = instep.GlobalBatchSampler(range(100_000), 4, seed=3)
    later.load_state_dict(sampler.state_dict())
    later.set_epoch(2)
    expected = torch.randperm(100_000, generator=torch.Generator().manual_seed(5))
    assert next(iter(later)) == expected[:4].tolist()


def test_weights_draw_with_replacement_from_any_position():
    weights = torch.tensor([0.0, 1, 3, 0]).repeat(10_000)
    sampler = instep.GlobalBatchSampler(weights, 100, weights=weights)
    batches = list(sampler)
    counts = torch.bincount(torch.tensor(batches).flatten() % 4, minlength=4) / 40_000
    torch.testing.assert_close(counts, weights[:4] / 4, atol=0.01, rtol=0)
    assert counts[0] == counts[3] == 0
    sampler.load_state_dict({**sampler.state_dict(), "seen": 20_000})
    assert list(sampler) == batches[200:]
    with pytest.raises(ValueError, match="has weights=None"):
        instep.GlobalBatchSampler(weights, 100).load_state_dict(sampler.state_dict())
    for bad in ([1, 2], [0, 0, 0], [1, -1, 1], [1, float("nan"), 1]):
        with pytest.raises(ValueError, match="weights"):
            instep.GlobalBatchSampler(range(3), 1, weights=bad)
