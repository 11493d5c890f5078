import pytest
import torch
import torch.distributed as dist
from torch import nn

from oracle import assert_gradients, check_steps, mean_gradients, mlp, ordinary, wrap
from ranks import on_ranks


@on_ranks(2)
def test_compiling_the_wrapper_with_buffers():
    ddp = wrap(mlp(norm=True))
    check_steps(ddp, through=torch.compile(ddp, backend="aot_eager"), tolerance=1e-5)


@on_ranks(2)
def test_compiling_a_whole_training_step(rank, size):
    ddp = wrap(mlp())
    expected = mean_gradients(ddp.module, ordinary, range(size))
    step = torch.compile(ordinary, backend="aot_eager")
    for _ in range(2):
        ddp.zero_grad()
        step(ddp, rank)
        assert_gradients(ddp.module, expected)


@on_ranks(2, transports=["shm"])
@pytest.mark.parametrize("inside", [False, True])
def test_the_graph_is_split_so_that_buckets_overlap_backward(rank, size, inside):
    def turn(model, rank):
        output = model(torch.full((1, 512), float(rank)))
        if model is compiled:
            output.register_hook(lambda _: dist.barrier())
        output.sum().backward()

    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))
    ddp = wrap(torch.compile(model, backend=backend) if inside else model, bucket_cap_mb=1)
    compiled = ddp if inside else torch.compile(ddp, backend=backend)
    expected = mean_gradients(model, turn, range(size))
    for _ in range(3):
        ddp.zero_grad()
        turn(compiled, rank)
        assert_gradients(model, expected)
    assert len(graphs) == 4
    assert ddp.stats()["buckets_started_early"] >= 9
