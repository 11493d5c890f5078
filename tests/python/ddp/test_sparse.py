import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from devices import here
from oracle import assert_gradients, batch, check_steps, wrap
from ranks import EVERY, on_every_device, on_ranks

pytestmark = pytest.mark.shares_ranks


class Lookup(nn.Module):
    def __init__(self, kind=nn.Embedding):
        super().__init__()
        self.table, self.head = kind(20, 6, sparse=True), nn.Linear(6, 6)

    def forward(self, rank, looks_up=True, tied=False):
        hidden = batch(rank, rows=1)
        if looks_up:
            hidden = (
                hidden
                * self.table(torch.tensor([[rank, 7, 7, 10 + rank][: rank + 2]]).to(here())).sum()
            )
        hidden = self.head(hidden)
        return (hidden @ self.table.weight.t() if tied else hidden).square().mean()


@on_every_device(1, 3, transports=EVERY)
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_sparse_gradients_stay_sparse(kind):
    ddp = wrap(Lookup(kind))
    check_steps(ddp, lambda model, rank, _: model(rank).backward())
    check_steps(ddp, lambda model, rank, _: model(rank).backward(), clear=False)
    assert ddp.module.table.weight.grad.is_sparse


def unused_or_dense(model, rank, step):
    model(rank, looks_up=rank < step % 4, tied=step - 4 == rank).backward()


@on_every_device(3, transports=EVERY)
def test_a_sparse_gradient_may_be_unused_or_dense_on_any_ranks():
    check_steps(wrap(Lookup()), unused_or_dense, steps=8)


@on_ranks(3, transports=EVERY)
def test_so_it_may_under_a_hook_on_a_backend_that_takes_sparse_tensors():
    ddp = wrap(Lookup())
    ddp.register_comm_hook(None, allreduce_hook)
    check_steps(ddp, unused_or_dense, steps=8)


@on_every_device(2, transports=EVERY)
def test_a_sparse_gradient_that_nothing_announced():
    def turn(model, rank, step):
        rows = nn.functional.embedding(
            torch.tensor([rank, step]).to(here()), model.module.weight, sparse=True
        )
        (rows.sum() * model(batch(rank)).sum()).backward()

    class Table(nn.Linear):
        def forward(self, x):
            return x * self.bias

    ddp = wrap(Table(6, 6))
    check_steps(ddp, turn)
    assert ddp.module.weight.grad.is_sparse


@on_ranks(2, transports=EVERY)
def test_a_parameter_with_a_sparse_layout(rank, size):
    class Graph(nn.Module):
        def __init__(self):
            super().__init__()
            self.edges = nn.Parameter((torch.randn(4, 4).relu() + torch.eye(4)).to_sparse())

        def forward(self, x):
            return torch.sparse.mm(self.edges, x)

    def turn(model, rank):
        model(batch(rank)).square().sum().backward()

    alone = Graph()
    for r in range(size):
        turn(alone, r)
    expected = {"edges": alone.edges.grad.to_dense() / size}
    torch.manual_seed(rank)
    ddp = wrap(Graph())
    turn(ddp, rank)
    assert_gradients(ddp.module, expected)
    ddp.verify()
