import pytest
import torch
import torch.distributed as dist
from torch import nn

from oracle import assert_gradients, check_steps, mean_gradients, mlp, ordinary, wrap
from ranks import on_every_device, on_ranks

pytestmark = pytest.mark.shares_ranks


class Model(nn.Module):
    """dynamo does not start compiling at one of torch's own modules."""

    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return self.body(x)


@on_every_device(2)
def test_compiling_the_wrapper_with_buffers():
    ddp = wrap(Model(mlp(norm=True)), bucket_cap_mb=1)
    check_steps(ddp, through=torch.compile(ddp, backend="aot_eager"), tolerance=1e-5)


@on_every_device(2)
def test_compiling_a_whole_training_step(rank, size):
    ddp = wrap(Model(mlp()), bucket_cap_mb=1)
    expected = mean_gradients(ddp.module, ordinary, range(size))
    step = torch.compile(ordinary, backend="aot_eager")
    for _ in range(2):
        ddp.zero_grad()
        step(ddp, rank)
        assert_gradients(ddp.module, expected)


@on_every_device(2, transports=["shm"])
@pytest.mark.parametrize("inside", [False, True])
def test_the_graph_is_split_so_that_buckets_overlap_backward(rank, size, device, inside):
    def turn(model, rank):
        output = model(torch.full((1, 512), float(rank), device=device))
        if model is compiled and device.type == "cpu":
            output.register_hook(lambda _: dist.barrier())
        output.sum().backward()

    torch._dynamo.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model = Model(nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))).to(device)
    ddp = wrap(torch.compile(model, backend=backend) if inside else model, bucket_cap_mb=1)
    compiled = ddp if inside else torch.compile(ddp, backend=backend)
    expected = mean_gradients(model, turn, range(size))
    for _ in range(3):
        ddp.zero_grad()
        turn(compiled, rank)
        assert_gradients(model, expected)
    assert len(graphs) == 4
    assert ddp.stats()["buckets_started_early"] >= (9 if device.type == "cpu" else 6)


@on_ranks(2, transports=["auto"], fresh=True)
def test_compiled_autograd_needs_the_python_reducer_as_under_torch(rank, size):
    torch._dynamo.config.compiled_autograd = True
    with pytest.raises(RuntimeError, match="python_reducer"):
        torch.compile(ordinary, backend="aot_eager")(wrap(Model(mlp()), bucket_cap_mb=1), rank)
    torch._dynamo.reset()
    torch._dynamo.config.optimize_ddp = "python_reducer"
    ddp = wrap(Model(mlp()), bucket_cap_mb=1)
    expected = mean_gradients(ddp.module, ordinary, range(size))
    torch.compile(ordinary, backend="aot_eager")(ddp, rank)
    assert_gradients(ddp.module, expected)
