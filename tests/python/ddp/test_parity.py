"""Programs that torch's wrapper runs cleanly give the same gradients, buffers and outputs."""

import copy
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import instep
from devices import here
from oracle import WIDTH, Layers, assert_same_everywhere, batch, events, mlp, ordinary, wrap
from ranks import EVERY, gathered, on_every_device, on_ranks, on_simulator

pytestmark = pytest.mark.shares_ranks

TorchDDP = nn.parallel.DistributedDataParallel


class AddsIntoGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        ctx.weight = weight
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        own = x.t() @ grad
        ctx.weight.grad = own if ctx.weight.grad is None else ctx.weight.grad.add_(own)
        return grad @ weight.t(), None


class Network(nn.Module):
    def __init__(self, rng, uses_kernel):
        super().__init__()
        self.first, self.expert, self.last, self.tied = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.adapters = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.fused = nn.Parameter(torch.randn(WIDTH, WIDTH) / 3)
        # An older torch's backward fails if its wrapper has broadcast the statistics since.
        norm = nn.BatchNorm1d(WIDTH, track_running_stats=torch.__version__ >= (2, 13))
        self.norm = norm if rng.random() < 0.6 else nn.Identity()
        self.register_buffer("count", torch.zeros(WIDTH))
        self.register_buffer("state", torch.zeros(WIDTH))
        self.tied.weight = self.last.weight
        self.uses_kernel = uses_kernel
        # One name of a tied weight is not enough to have it ignored.
        ignored = [["expert.weight", "expert.bias"], ["tied.weight"], ["count"]]
        self._ddp_params_and_buffers_to_ignore = [
            n for ns in ignored if rng.random() < 0.4 for n in ns
        ]

    def forward(self, x):
        self.count += (x > 0).sum(0)
        hidden = self.norm(self.first(x) + self.state).tanh()
        self.state = hidden.detach().mean(0)
        hidden = (AddsIntoGrad.apply if self.uses_kernel else torch.matmul)(hidden, self.fused)
        for adapter in self.adapters:
            hidden = hidden + adapter(hidden) if adapter.weight.requires_grad else hidden
        return self.tied(self.last(self.expert(hidden)).tanh())


class Program:
    """``ours`` draws what all ranks must agree on. Everything that it sees goes into ``seen``."""

    def __init__(self, wrapper, seed):
        self.ours, self.rank, self.seen = random.Random(seed), dist.get_rank(), []
        torch.manual_seed(seed)
        # torch's wrapper needs the flag for some parts of a program, and refuses it for others.
        self.finds_unused = self.ours.random() < 0.4
        self.net = Network(self.ours, not self.finds_unused and self.ours.random() < 0.5).to(here())
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)
        self.params = list(self.net.parameters())
        self.has_views = self.ours.random() < 0.2
        self.ddp = wrapper(
            self.net,
            bucket_cap_mb=self.ours.choice([1e-6, 1]),
            find_unused_parameters=self.finds_unused,
            gradient_as_bucket_view=self.has_views,
        )
        refused = ("armed_through_the_module", "armed_before_no_sync", "with_a_teacher")
        self.turns = [t for t in self.TURNS if t.__name__ not in refused * self.finds_unused]
        self.batches = iter(range(1000))

    def see(self, what, tensors):
        self.seen.append((what, [None if t is None else t.detach().cpu().clone() for t in tensors]))

    def loss(self, model=None):
        output = (model or self.ddp)(batch(self.rank, next(self.batches)))
        self.see("output", [output])
        return output.square().mean()

    def backward(self, loss):
        loss.backward()
        self.see("gradients", [param.grad for param in self.params])
        self.see("buffers", self.net.buffers())

    def run(self, steps):
        for _ in range(steps):
            for change in self.ours.sample(self.CHANGES, self.ours.randint(0, 2)):
                self.seen.append((change.__name__, []))
                change(self)
            self.ddp.zero_grad()
            turn = self.ours.choice(self.turns)
            self.seen.append((turn.__name__, []))
            turn(self)
            with torch.no_grad():
                for param in self.params:
                    param -= 0 if param.grad is None else 0.05 * param.grad
        return self.seen

    # What a step may be.

    def plain(self):
        self.backward(self.loss())

    def accumulating(self):
        with self.ddp.no_sync():
            self.backward(self.loss())
        self.plain()

    def armed_through_the_module(self):
        self.loss()
        self.backward(self.loss(self.net))

    def armed_before_no_sync(self):
        self.loss()
        with self.ddp.no_sync():
            self.backward(self.loss())

    def armed_by_hand(self):
        with self.ddp.no_sync():
            loss = self.loss()
        self.ddp.reducer.prepare_for_backward([loss])
        self.backward(loss)

    def again_under_no_sync(self):
        loss = self.loss(self.net)
        self.plain()
        with self.ddp.no_sync():
            self.backward(loss)

    def under_autocast(self):
        with torch.autocast("cpu", enabled=here().type == "cpu" and not self.net.uses_kernel):
            self.plain()
            self.backward(self.loss(self.net))
            with self.ddp.no_sync():
                self.backward(self.loss())
        self.ddp.zero_grad()  # ranks may now round differently

    def with_a_teacher(self):
        loss = self.loss()
        names = [name for name, _ in self.net.first.named_parameters("module.first")]
        swapped = dict(zip(names, self.teacher.first.parameters(), strict=True))
        self.backward(loss + self.loss(lambda x: torch.func.functional_call(self.ddp, swapped, x)))

    def inside_a_hook(self):
        def replay(*_):
            with torch.enable_grad():
                self.accumulating()

        root = torch.ones(1, device=here(), requires_grad=True)
        later = root * 2
        self.ours.choice([root, later, later.grad_fn]).register_hook(replay)
        later.sum().backward()

    def with_hooks_on_earlier_gradients(self):
        def read(*_):
            self.see("in a hook", [self.net.tied.bias.grad])
            self.net.tied.bias.grad.mul_(2 + self.rank)

        def queue(_):
            torch.autograd.Variable._execution_engine.queue_callback(read)

        if self.has_views:  # in which torch itself averages under the hook
            return self.plain()
        first, tied = self.net.first.weight, self.net.tied.bias
        register, hook = self.ours.choice(
            [
                (first.register_hook, read),
                (first.register_post_accumulate_grad_hook, read),
                (tied.register_hook, queue),
            ]
        )
        with register(hook):
            return self.plain()

    TURNS = (
        plain,
        accumulating,
        armed_through_the_module,
        armed_before_no_sync,
        armed_by_hand,
        again_under_no_sync,
        under_autocast,
        with_a_teacher,
        inside_a_hook,
        with_hooks_on_earlier_gradients,
    )

    # What may happen between steps.

    def evaluate(self):
        self.plain()
        if self.ours.random() < 0.5:
            dist.all_reduce(self.net.count)
            self.net.count //= dist.get_world_size()
        self.ddp.train(self.ours.random() < 0.5)
        with torch.no_grad():
            self.loss()
        self.see("buffers", self.net.buffers())
        self.ddp.train()

    def reset_buffers(self):
        self.net.count.zero_()
        self.net.state = torch.zeros_like(self.net.state)

    def choose_adapters(self):
        self.plain()  # torch fails if one was last used under no_sync()
        chosen = self.ours.choices([0, 1], k=dist.get_world_size())[self.rank]
        for index, adapter in enumerate(self.net.adapters):
            adapter.requires_grad_(index == chosen or not self.finds_unused)

    def rename_the_expert(self):
        if isinstance(self.net.expert, nn.Linear):
            self.net.expert = checkpoint_wrapper(self.net.expert)

    def take_a_parameter_out_of_the_list(self):
        if "bias" in self.net.last._parameters:
            vars(self.net.last)["bias"] = self.net.last._parameters.pop("bias")

    CHANGES = (
        evaluate,
        reset_buffers,
        choose_adapters,
        rename_the_expert,
        take_a_parameter_out_of_the_list,
    )


@on_every_device(2, 3, transports=["shm", "c10d"], deadline=600)
def test_random_programs_give_torchs_results(size, transport, request):
    count = 200 if request.config.getoption("--full-soak") else 3
    first = 1000 * size + {"shm": 0, "c10d": 300}.get(transport, 600)
    warnings.simplefilter("ignore")
    for seed in range(first, first + count):
        theirs = Program(TorchDDP, seed).run(6)
        program = Program(instep.DistributedDataParallel, seed)
        history = []
        for (what, ours), (_, expected) in zip(program.run(6), theirs, strict=True):
            history += [] if expected else [what]
            tolerance = 3e-2 if "under_autocast" in history else 1e-4
            torch.testing.assert_close(
                ours,
                expected,
                atol=tolerance,
                rtol=tolerance,
                msg=f"seed {seed}, {what} after {history}: {{}}".format,
            )


@on_every_device(2)
def test_a_forward_that_a_hook_runs_broadcasts_buffers():
    def seen(wrapper):
        program = Program(wrapper, seed=0)
        program.plain()
        program.inside_a_hook()
        return [tensors for _, tensors in program.seen]

    torch.testing.assert_close(seen(instep.DistributedDataParallel), seen(TorchDDP))


@on_ranks(4, transports=["shm", "c10d"])
def test_layers_under_tensor_parallelism_stay_in_step(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = mlp()
    alone = copy.deepcopy(model)
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    ddp = wrap(model, device_mesh=mesh["dp"])
    own = next(model[0].parameters())
    optimizers = [torch.optim.SGD(m.parameters(), 0.1) for m in (ddp, alone)]
    for step in range(3):
        ordinary(ddp, rank // 2, step)
        alone(torch.cat([batch(r, step) for r in range(2)])).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        torch.testing.assert_close(ddp(batch(0)), alone(batch(0)))
    assert events(ddp, "warning") == []
    own.data += rank // 2
    with pytest.raises(instep.MismatchError, match=r"0\.weight differs"):
        ddp.verify()


@on_ranks(4, transports=["auto"])
@pytest.mark.parametrize("kind", ["GPipe", "1F1B", "InterleavedZeroBubble"])
def test_stages_of_torchs_pipelining_are_averaged_as_under_torchs_wrapper(rank, kind):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
    is_zero_bubble = kind == "InterleavedZeroBubble"

    def train(wrapper):
        torch.manual_seed(rank % 2)
        # Without the flag, torch's wrapper fails an internal assertion in GPipe's second step.
        ddp = wrapper(mlp(), device_mesh=mesh["dp"], find_unused_parameters=kind == "GPipe")
        stage = pipelining.PipelineStage(ddp, rank % 2, 2, here(), group=mesh["pp"].get_group())
        schedule = getattr(pipelining, f"Schedule{kind}")(
            [stage] if is_zero_bubble else stage, 4, loss_fn=nn.functional.mse_loss
        )
        optimizer = torch.optim.SGD(ddp.parameters(), 0.1)
        for step in range(4):
            optimizer.zero_grad()
            rows = batch(rank, step).repeat(4, 1).cumsum(0)
            schedule.step(target=rows) if rank % 2 else schedule.step(rows)
            optimizer.step()
        return ddp

    ours = train(instep.DistributedDataParallel)
    torch.testing.assert_close(ours.state_dict(), train(TorchDDP).state_dict())
    warned = [event.data["cause"] for event in events(ours, "warning")]
    replicas = gathered(ours.module[0].bias.tolist(), mesh["dp"].get_group())
    assert warned == ["unaveraged"] * (replicas[0] != replicas[1])
    assert any(gathered(bool(warned))) == is_zero_bubble


class Quantized(torch.Tensor):
    """Like torchao's: reading it gives floats, and writing it rounds them again."""

    def __new__(cls, codes, scale):
        return cls._make_wrapper_subclass(cls, codes.shape, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.detach.default:
            twin = cls(args[0].codes, args[0].scale)
            return return_and_correct_aliasing(op, args, kwargs, twin)
        assert not op._schema.is_mutable, "a write would round the values"
        return op(*tree_map_only(cls, lambda t: t.codes * t.scale, args), **kwargs or {})


@on_every_device(2, transports=EVERY)
def test_a_tensor_subclass_is_copied_and_compared_bit_for_bit(rank, device):
    torch.manual_seed(rank)
    model = mlp()
    codes, scale = torch.randint(-9, 9, (6, 6), dtype=torch.int8), torch.rand(())
    model[0].weight = nn.Parameter(Quantized(codes.to(device), scale.to(device)), False)
    ddp, weight = wrap(model), model[0].weight
    assert_same_everywhere({"codes": weight.codes, "scale": weight.scale})
    ordinary(ddp, rank)
    ddp.verify()
    weight.scale = weight.scale + rank
    with pytest.raises(instep.MismatchError, match=r"0\.weight differs on rank 1"):
        ddp.verify()


@on_simulator(2, fresh=True)
def test_only_while_a_hook_is_there_does_a_step_hold_a_copy_of_the_gradients(device):
    def copies_at_peak():
        ddp.zero_grad()
        torch.sim.reset_peak_memory_stats()
        before, early = torch.sim.memory_allocated(), ddp.stats()["buckets_started_early"]
        ddp(torch.ones(1, 256, device=device)).sum().backward()
        assert ddp.stats()["buckets_started_early"] == early + 8 * (ddp.stats()["steps"] > 1)
        return round((torch.sim.max_memory_allocated() - before) / (8 * 256 * 256 * 4))

    ddp = wrap(nn.Sequential(*[nn.Linear(256, 256, bias=False) for _ in range(8)]))
    assert [copies_at_peak(), copies_at_peak()] == [1, 1]
    with ddp.module[0].weight.register_hook(lambda _: None):
        assert copies_at_peak() == 2
    assert copies_at_peak() == 1


@on_every_device(2)
def test_a_hook_inside_a_reentrant_checkpoint_sees_local_gradients_too(rank):
    def forward(layers):
        return layers[1](checkpoint(layers[0], batch(rank).requires_grad_(), use_reentrant=True))

    def read(_):
        if net is model:
            dist.barrier()  # by which time a bucket could have been averaged
        seen[net] = net.layers[1].weight.grad.clone()

    model, seen = Layers(2), {}
    twin = copy.deepcopy(model)
    for net, caller in ((model, wrap(model)), (twin, twin)):
        net.layers[0].weight.register_hook(read)
        caller(forward).sum().backward()
    torch.testing.assert_close(seen[model], seen[twin])
