"""Parameters and gradients that share memory get what one process would give them."""

import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import instep
from devices import here
from instep._sharded.overlaps import overlapping_sets
from oracle import WIDTH, Layers, assert_same_everywhere, batch, mlp, ordinary, wrap
from ranks import EVERY, on_every_device, on_ranks
from sharded import WRAPPERS, Pair


@pytest.mark.parametrize("mode", ["in place", "views", "hook"])
@on_every_device(2, transports=EVERY)
def test_one_gradient_tensor_for_several_parameters(rank, size, mode):
    def train(model, layers, ranks):
        for step in range(3):
            memory = torch.zeros(WIDTH + 1, WIDTH, device=here())
            layers[0].weight.grad = layers[1].weight.grad = layers[3].weight.grad = memory[1:]
            layers[2].weight.grad = memory[:-1]
            for r in ranks:
                output = model(lambda f, x=batch(r, step): f[2](f[1](f[0](x))))  # noqa: B008
                (output.square().mean() / len(ranks)).backward()
            assert layers[0].weight.grad is layers[1].weight.grad
            yield memory.cpu()

    module = Layers()
    expected = list(train(module, module.layers, range(size)))
    ddp = wrap(module, gradient_as_bucket_view=mode == "views")
    if mode == "hook":
        ddp.register_comm_hook(None, allreduce_hook)
    torch.testing.assert_close(list(train(ddp, module.layers, [rank])), expected)


def tie(module):
    module[2].weight.data = module[0].weight.data
    module[4].bias.data = module[0].weight.data[1]
    return module


@pytest.mark.parametrize("wrapper", WRAPPERS)
@on_ranks(2, 3)
def test_oss_updates_parameters_on_one_storage_as_the_plain_optimizer_does(wrapper):
    pair = Pair(tie(mlp()), optim.SGD, wrapper, lr=0.1, momentum=0.5)
    tie(pair.twin)
    pair.train()
    pair.compare_state(pair.oss.state_dict())


@on_ranks(2)
def test_oss_refuses_memory_that_came_to_be_shared_later(rank):
    module = mlp()
    ddp, oss = wrap(module), instep.OSS(module.parameters(), lr=0.1)
    with pytest.raises(instep.Error, match="shares memory with a parameter of the new group"):
        oss.add_param_group({"params": [nn.Parameter(module[0].weight.data)]})
    assert len(oss.param_groups) == 1
    ordinary(ddp, rank)
    oss.step()
    assert_same_everywhere(dict(module.named_parameters()))
    tie(module)
    with pytest.raises(instep.Error, match="parameter 0 shares memory with parameter 2"):
        oss.step()


def test_neighbours_in_one_buffer_do_not_overlap():
    flat = torch.zeros(10)
    parts = [flat[6:], flat[:2], flat[2:6], flat[3:4], torch.zeros(0), flat[5:6]]
    assert overlapping_sets(parts) == [[0], [1], [2, 3, 5], [4]]
