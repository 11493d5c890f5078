"""The wrapper can be used as the module it wraps, and as torch's wrapper."""

import pytest
import torch
from torch import nn

from oracle import batch, check, check_steps, mlp, ordinary, wrap
from ranks import on_ranks

pytestmark = pytest.mark.shares_ranks


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(norm=True)
        self.config = {"width": 6}
        self._secret = 1

    def forward(self, x):
        return self.body(x)

    def loss(self, x):
        return self(x).square().mean()

    def save_pretrained(self, path):
        torch.save(self.state_dict(), path)


@on_ranks(2)
def test_public_attributes_and_methods_reach_through(rank, tmp_path):
    ddp = wrap(Model())
    assert ddp.config is ddp.module.config
    assert ddp.body is ddp.module.body
    assert not hasattr(ddp, "_secret")
    assert not hasattr(ddp, "absent")

    def turn(model, rank, step):
        (model if model is ddp else model.module).loss(batch(rank, step)).backward()
        if model is ddp and rank == 0:
            ddp.save_pretrained(tmp_path / "weights")

    check_steps(ddp, turn)
    assert torch.load(tmp_path / "weights").keys() == ddp.module.state_dict().keys()


@on_ranks(2)
def test_manual_optimisation_as_lightning_drives_it():
    def turn(model, rank, step):
        loss = model.module(batch(rank, step)).sum()
        if model is ddp:
            assert not ddp.reducer._rebuild_buckets()
            ddp.reducer.prepare_for_backward([])
        loss.backward()

    ddp = wrap(mlp())
    check_steps(ddp, turn)


@on_ranks(2)
def test_syncing_is_read_at_the_end_of_forward(rank):
    ddp = wrap(mlp())
    handle = ddp.module.register_forward_hook(
        lambda *_: setattr(ddp, "require_backward_grad_sync", False)
    )
    if rank == 0:
        ordinary(ddp, rank)
    handle.remove()
    ddp.require_backward_grad_sync = True
    check(ddp)
    assert ddp.stats()["steps"] == 1


@on_ranks(1, transports=["auto"])
def test_torchs_own_machinery_refuses_to_half_work():
    with pytest.raises(NotImplementedError, match="_ddp_init_helper"):
        wrap(mlp())._ddp_init_helper()


@on_ranks(2)
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_trains(rank):
    model = mlp()
    reference = wrap(model)
    scripted = wrap(torch.jit.script(mlp()))
    scripted.load_state_dict(model.state_dict())
    for ddp in (reference, scripted):
        ordinary(ddp, rank)
    torch.testing.assert_close(
        [p.grad for p in scripted.parameters()], [p.grad for p in model.parameters()]
    )
