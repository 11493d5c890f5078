"""What torch's class offers, and what other libraries do to it, works on instep's."""

import inspect
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel.distributed import _MixedPrecision

import instep
from oracle import (
    assert_gradients,
    assert_same_everywhere,
    batch,
    check,
    check_steps,
    mean_gradients,
    mlp,
    ordinary,
    wrap,
)
from ranks import flag, launch, meet, on_every_device, on_ranks, on_simulator
from sharded import Pair

pytestmark = pytest.mark.shares_ranks

TorchDDP = nn.parallel.DistributedDataParallel
# They use nothing of torch's reducer.
SAFE_TO_INHERIT = {
    "gather",
    "join_device",
    "join_process_group",
    "no_sync",
    "scatter",
    "to_kwargs",
    "train",
}


def test_each_public_name_and_argument_of_torchs_class_is_implemented_or_known_to_be_safe():
    ours = instep.DistributedDataParallel
    above = ours.__mro__[: ours.__mro__.index(TorchDDP)]
    implemented = {name for kind in above for name in vars(kind)}
    public = {name for name in vars(TorchDDP) if not name.startswith("_")}
    assert public - implemented == SAFE_TO_INHERIT & public
    for name in ["__init__", *(public & implemented)]:
        if inspect.isfunction(theirs := vars(TorchDDP)[name]):
            arguments = list(inspect.signature(theirs).parameters)
            own = list(inspect.signature(getattr(ours, name)).parameters)
            assert own[: len(arguments)] == arguments, name


@on_ranks(1, transports=["auto"])
def test_each_public_attribute_of_torchs_wrapper_is_there():
    ddp = wrap(mlp())
    public = [name for name in vars(TorchDDP(mlp())) if not name.startswith("_")]
    assert [name for name in public if not hasattr(ddp, name)] == []


class Model(nn.Linear):
    temperature = 1.0

    def __init__(self):
        super().__init__(6, 6)
        self.logger = "the module's"

    @property
    def width(self):
        return 6

    def forward(self, x):
        self.aux_loss = self.weight.square().sum()
        return super().forward(x) / self.temperature

    def describe(self):
        return "the module"


@on_ranks(1, transports=["auto"])
def test_a_write_goes_where_a_read_would_come_from():
    ddp = wrap(Model())
    ddp.temperature, ddp.note, ddp.width, ddp.bias = 2.0, "own", 7, None
    ddp.describe = lambda: f"the wrapper of {ddp.module.describe()}"
    assert (ddp.module.temperature, ddp.module.bias, ddp.module.width) == (2.0, None, 6)
    assert (ddp.note, ddp.width, ddp.describe()) == ("own", 7, "the wrapper of the module")
    assert not hasattr(ddp.module, "note")
    assert ddp.module.logger == "the module's"
    del ddp.temperature
    assert ddp.temperature == 1.0


@on_ranks(1, transports=["auto"], fresh=True)
def test_a_search_of_the_modules_finds_what_it_does_under_torchs_wrapper():
    def search(model):
        model(batch(0))
        stored, applied = list(model.modules()), []
        model.apply(lambda part: applied.append(hasattr(part, "temperature")))
        return (
            [hasattr(part, "aux_loss") for part in stored],
            [getattr(part, "weight", None) is None for part in model.modules()],
            [hasattr(part, "describe") for _, part in nn.Sequential(model).named_modules()],
            applied,
        )

    ddp = wrap(Model())
    assert search(ddp) == search(nn.parallel.DistributedDataParallel(Model()))
    for _ in ddp.modules():
        assert ddp.aux_loss is ddp.module.aux_loss
    next(ddp.modules())
    assert hasattr(ddp, "describe")
    assert torch.compile(ddp, backend="eager").aux_loss is ddp.module.aux_loss


def subclass_of(base):
    class Stepping(base):
        def _run_ddp_forward(self, x):
            return super()._run_ddp_forward(x / 2)

        def train_step(self, x):
            """As mmcv's."""
            self.logger.set_runtime_stats_and_log()
            self.reducer.prepare_for_forward()
            self.reducer._rebuild_buckets()
            if self._check_sync_bufs_pre_fwd():
                self._sync_buffers()
            loss = self.module(x).square().mean()
            if self._check_sync_bufs_post_fwd():
                self._sync_buffers()
            self.reducer.prepare_for_backward([])
            return loss

        def other_step(self, x):
            (x,), _ = self._pre_forward(x)
            return self._post_forward(self.module(x).sum())

    return Stepping


@on_every_device(2, fresh=True)
def test_a_subclass_may_override_and_drive_the_parts_of_a_forward(rank):
    def train(kind):
        torch.manual_seed(0)
        ddp = kind(mlp(norm=True))
        for step, call in enumerate([ddp, ddp.train_step, ddp.other_step] * 2):
            call(batch(rank, step)).square().sum().backward()
        return [*ddp.buffers(), *(param.grad for param in ddp.parameters())]

    expected = train(subclass_of(TorchDDP))
    close = {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(
        train(subclass_of(instep.DistributedDataParallel)), expected, **close
    )
    with instep.patch():
        torch.testing.assert_close(train(subclass_of(TorchDDP)), expected, **close)


@on_every_device(2)
def test_a_change_of_group_keeps_hooks_and_sharding():
    calls = []
    hooked, pair = wrap(mlp()), Pair()
    hooked.register_comm_hook(None, lambda *args: calls.append(1) or allreduce_hook(*args))
    pair.train(1)
    for ddp in (hooked, pair.model):
        ddp._update_process_group(dist.new_group())
    check(hooked)
    assert len(calls) == 6
    pair.backward()
    assert "elements here" in repr(pair.module[0].weight.grad)
    pair.step()


class Doubling(dist.ProcessGroup):
    """A group written in Python, with no store, whose sums are twice those of another."""

    def __init__(self, inner):
        super().__init__(inner.rank(), inner.size())
        self.inner = inner

    def getBackendName(self):
        return "doubling"

    def allreduce(self, tensors, options=None):
        return self.inner.allreduce([tensors[0].mul_(2)])

    def broadcast(self, tensors, options):
        return self.inner.broadcast(tensors, options)

    def allgather(self, outputs, inputs, options=None):
        return self.inner.allgather(outputs, inputs)


@on_ranks(1, 2, transports=["auto"])
def test_a_group_written_in_python_carries_the_gradients(rank, size):
    torch.manual_seed(rank)
    ddp = wrap(mlp(), process_group=Doubling(dist.group.WORLD))
    assert_same_everywhere(ddp.state_dict())
    means = mean_gradients(ddp.module, ordinary, range(size))
    for _ in range(3):
        ddp.zero_grad()
        ordinary(ddp, rank)
        assert_gradients(ddp.module, {name: 2 * mean for name, mean in means.items()})


@on_ranks(1, transports=["auto"])
def test_ctrl_c_in_a_mixed_precision_forward_leaves_the_real_parameters(rank):
    def interrupt(*_):
        raise KeyboardInterrupt

    ddp = wrap(mlp(), mixed_precision=_MixedPrecision(torch.bfloat16, torch.float32))
    params = list(map(id, ddp.parameters()))
    with ddp.module[2].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        ddp(batch(rank))
    assert list(map(id, ddp.parameters())) == params
    assert ddp(batch(rank)).dtype == torch.bfloat16


@on_simulator(2, fresh=True)
@pytest.mark.parametrize("views", [False, True])
def test_lazy_buckets_are_freed_after_each_step(views):
    def held_by_a_wrapper(is_lazy):
        ddp = wrap(model, lazy_bucket_allocation=is_lazy, gradient_as_bucket_view=views)
        ddp.register_comm_hook(None, allreduce_hook)
        check_steps(ddp)
        ddp.zero_grad()
        torch.accelerator.synchronize()
        before = torch.sim.memory_allocated()
        del ddp
        return before - torch.sim.memory_allocated()

    model = mlp()
    assert held_by_a_wrapper(False) == sum(param.nbytes for param in model.parameters())
    assert held_by_a_wrapper(True) == 0


# Manual finalization.


def manual(**options):
    ddp = wrap(mlp(), **options)
    assert not ddp.should_finalize_after_backward
    ddp.require_manual_backward_finalization = True
    return ddp


@pytest.mark.parametrize("transport", ["shm", "c10d"])
def test_backward_returns_before_the_other_rank_has_begun(transport):
    has_returned = flag()

    def run(rank):
        ddp = manual()
        if rank == 1:
            has_returned.wait()
        ordinary(ddp, rank)
        has_returned.set()
        ddp.finalize_backward()
        assert_gradients(ddp.module, mean_gradients(ddp.module, ordinary, range(2)))

    launch(run, 2, transport, deadline=30)


@on_simulator(2, fresh=True)
def test_on_an_accelerator_the_stream_does_not_wait_until_then(rank):
    ddp = manual()
    for _ in range(2):
        if rank == 1:
            torch.sim.hold_stream()
        ordinary(ddp, rank)
        if rank == 0:
            torch.accelerator.current_stream().synchronize()
        meet()
        torch.sim.release_streams()
        ddp.finalize_backward()
        assert_same_everywhere({"gradient": ddp.module[0].bias.grad})


@on_every_device(2)
@pytest.mark.parametrize("hooked", [False, True])
def test_gradients_are_local_until_then_and_a_late_hook_may_finalize(rank, device, hooked):
    def turn(model, r, step):
        x = batch(r, step).requires_grad_()
        loss = model(x * 1).square().mean()
        is_early = model is ddp and not ddp.should_finalize_after_backward and step % 2
        if is_early:
            x.register_hook(lambda _: ddp.finalize_backward())
        loss.backward()
        if model is ddp and not is_early:
            time.sleep(0.01)
            dist.all_reduce(torch.ones(1, device=device))
            assert_gradients(
                ddp.module, mean_gradients(ddp.module, lambda m, _: turn(m, r, step), [r])
            )
            ddp.finalize_backward()

    ddp = manual()
    if hooked:
        ddp.register_comm_hook(None, allreduce_hook)
    assert ddp.should_finalize_after_backward
    check_steps(ddp, turn, steps=4)
    assert not ddp.should_finalize_after_backward


@on_every_device(2)
def test_a_wrong_use_of_it_is_explained_and_loses_nothing(rank):
    def refused(words):
        return pytest.raises(instep.Error, match=words)

    def too_early(_):
        with refused("before all gradients"):
            ddp.finalize_backward()

    with refused("needs require_manual"):
        wrap(mlp()).finalize_backward()
    ddp = manual()
    with refused("nothing to finalize"):
        ddp.finalize_backward()
    with ddp.module[2].weight.register_hook(too_early):
        ordinary(ddp, rank)
    with refused("has not been finalized"):
        ddp(batch(rank))
    with refused("only before a forward"):
        ddp.require_manual_backward_finalization = False
    ddp.finalize_backward()
    assert_gradients(ddp.module, mean_gradients(ddp.module, ordinary, range(2)))

    def turn(model, r):
        model.skip_backward() if r else ordinary(model, r)
        if model is ddp:
            ddp.finalize_backward()

    check(ddp, turn)
