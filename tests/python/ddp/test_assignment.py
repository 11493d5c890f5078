import random

import pytest
import torch
import torch.distributed as dist

import instep

assign = instep.compute_bucket_assignment_by_size
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64, torch.int8]


def test_buckets_follow_successive_limits_for_each_dtype():
    tensors = [torch.empty(10, dtype=dtype) for dtype in [torch.float32, torch.float64] * 3]
    assert assign(tensors, [40, 200]) == ([[0], [1], [2, 4], [3, 5]], [40, 40, 200, 200])


def test_random_calls_return_exactly_what_torch_returns():
    for seed in range(1500):
        rng = random.Random(seed)
        count = rng.randint(1, 40)
        dtypes = rng.sample(DTYPES, rng.randint(1, len(DTYPES)))
        tensors = [
            torch.empty(
                rng.randint(0, 50), dtype=rng.choice(dtypes), device=rng.choice(["cpu", "meta"])
            )
            for _ in range(count)
        ]
        limits = [rng.randint(0, 600) for _ in range(rng.randint(1, 4))]
        sparse = rng.choice([[], [rng.random() < 0.2 for _ in tensors]])
        indices = rng.choice([[], rng.sample(range(count), count)])
        arguments = tensors, limits, sparse, indices
        assert assign(*arguments) == dist._compute_bucket_assignment_by_size(*arguments), seed


def test_no_tensors_make_no_buckets():
    assert assign([], [1]) == ([], [])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (([torch.ones(2).to_sparse()], [8]), "No support for sparse tensors."),
        (([torch.ones(2)], []), "bucket_size is empty"),
        (([torch.ones(2)], [8, -1]), "negative limit: -1"),
        (([torch.ones(2)], [8], [True, False]), "expect_sparse_gradient has length 2"),
        (([torch.ones(2)], [8], [], [0, 1]), "tensor_indices has length 2"),
        (([torch.ones(2)], [8], [], [-3]), "negative index: -3"),
        (([torch.ones(2)], [8], [True], [5]), "past the end"),
    ],
)
def test_bad_input_is_logged_and_raised(arguments, words):
    logger = instep.Logger()
    with pytest.raises(instep.Error, match=words) as caught:
        assign(*arguments, logger=logger)
    assert [(e.kind, e.message) for e in logger.events] == [("error", str(caught.value))]


@pytest.mark.parametrize("arguments", [([1], [8]), ([torch.ones(2)], 8), ([None], [8])])
def test_wrong_types_get_a_short_error(arguments):
    with pytest.raises(TypeError, match="tensors must be a list of tensors"):
        assign(*arguments)
