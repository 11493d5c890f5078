"""Mixed precision as GPU scripts have it, against torch's wrapper."""

import copy

import pytest
import torch
from torch import nn

import instep
from oracle import assert_same_everywhere, batch, mlp, wrap
from ranks import on_every_device

pytestmark = pytest.mark.shares_ranks


def train(model, optimizer, rank, device, dtype):
    """Rank 1 overflows in step 2. Returns the scale after each step."""
    scaler, scales = torch.amp.GradScaler(device.type, 256.0, growth_interval=2), []
    for step in range(5):
        optimizer.zero_grad()
        with torch.autocast(device.type, dtype):
            output = model(batch(rank, step))
            loss = nn.functional.cross_entropy(output, batch(rank, step + 1).softmax(1))
            loss = loss + model(batch(rank, step + 2)).float().square().mean()
        assert (output.dtype, loss.dtype) == (dtype, torch.float32)
        scaler.scale(loss * (1e38 if (rank, step) == (1, 2) else 1)).backward()
        scaler.unscale_(optimizer)
        if isinstance(optimizer, instep.OSS):
            optimizer.clip_grad_norm(0.5)
        else:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return scales


@on_every_device(2)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["plain", "views", "sharded"])
def test_autocast_with_a_scaler_gives_torchs_weights(kind, dtype, rank, device):
    ours = wrap(module := mlp(), gradient_as_bucket_view=kind == "views")
    theirs = nn.parallel.DistributedDataParallel(twin := copy.deepcopy(module))
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    if kind == "sharded":
        optimizer = instep.OSS(
            (module := copy.deepcopy(twin)).parameters(), torch.optim.SGD, lr=0.1
        )
        ours = instep.ShardedDataParallel(module, optimizer)
    scales = train(ours, optimizer, rank, device, dtype)
    expected = train(theirs, torch.optim.SGD(twin.parameters(), 0.1), rank, device, dtype)
    assert scales == expected == [256, 512, 256, 256, 512]
    torch.testing.assert_close(module.state_dict(), twin.state_dict(), rtol=0, atol=1e-4)
    assert_same_everywhere(module.state_dict())
