"""One training script for the tests of Run, and the same training in one plain process."""

import contextlib
import functools
import inspect
import types

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import instep
from devices import here
from ranks import launch

SAMPLES, BATCH, EPOCHS = 50, 8, 3  # the last batch has 2 samples
STEPS = 7 * EPOCHS


class Average:
    """A moving average of a tensor that is too large to be copied at each step."""

    def __init__(self):
        self.values, self.count = torch.zeros(5000, dtype=torch.float64, device=here()), 0

    def update(self, module):
        self.values.lerp_(next(module.parameters()).detach().sum().expand(5000), 0.1)
        self.count += 1

    def state_dict(self):
        return {"values": self.values, "count": self.count}

    def load_state_dict(self, state):
        self.values, self.count = state["values"], state["count"]


def make(is_plain=False, sharded=False, workers=0, width=8, batch=BATCH, samples=SAMPLES):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(samples, 4, generator=generator, dtype=torch.float64)
    data = TensorDataset(x, x.sum(1, keepdim=True).sin())
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1)).double()
    module.register_buffer("forwards", torch.zeros((), dtype=torch.int64))
    module.register_forward_pre_hook(lambda m, _: (m.forwards.add_(m.training), None)[1])
    job = types.SimpleNamespace(module=module.to(here()), data=data, average=Average())
    if sharded:
        job.optimizer = instep.OSS(module.parameters(), torch.optim.Adam, lr=0.02)
    else:
        job.optimizer = torch.optim.Adam(module.parameters(), lr=0.02)
    job.scheduler = torch.optim.lr_scheduler.ExponentialLR(job.optimizer, 0.97)
    job.stateful = [job.optimizer, job.scheduler, job.average]
    if is_plain:
        job.ddp = module
        return job
    if sharded == "gradients":
        job.ddp = instep.ShardedDataParallel(module, job.optimizer)
    else:
        job.ddp = instep.DistributedDataParallel(module)
    sampler = instep.GlobalBatchSampler(data, batch, seed=5)
    job.loader = DataLoader(data, batch_sampler=sampler, num_workers=workers)
    return job


def loss_of(job, x, y):
    return (job.ddp(x.to(here())) - y.to(here())).square().mean()


def update(job):
    if isinstance(job.optimizer, instep.OSS):
        job.optimizer.clip_grad_norm(0.5)
    else:
        nn.utils.clip_grad_norm_(job.module.parameters(), 0.5)
    job.optimizer.step()
    job.scheduler.step()
    job.average.update(job.module)


def ordinary(job, x, y, step):
    job.optimizer.zero_grad()
    loss_of(job, x, y).backward()
    update(job)


def accumulating(job, x, y, step):
    """Over three batches, which an epoch's end does not respect."""
    is_last = step % 3 == 2
    with contextlib.nullcontext() if is_last else getattr(job.ddp, "no_sync", _nothing)():
        loss_of(job, x, y).backward()
    if is_last:
        update(job)
        job.optimizer.zero_grad()


def scaled(job, x, y, step):
    job.optimizer.zero_grad()
    job.scaler.scale(loss_of(job, x, y)).backward()
    job.scaler.unscale_(job.optimizer)
    job.scaler.step(job.optimizer)
    job.scaler.update()
    job.scheduler.step()


def adversarial(job, x, y, step, between=bool):
    """A GAN. The generator trains in every other step, against the critic's new weights."""
    job.critic_optimizer.zero_grad()
    fake = job.ddp(x.to(here()))
    scores = job.critic(torch.cat([fake.detach(), y.to(here())], 1).unsqueeze(2))
    (scores[:, 0] - scores[:, 1]).mean().backward()
    job.critic_optimizer.step()
    between()
    if step % 2:
        job.optimizer.zero_grad()
        job.critic(fake).mean().neg().backward()
        update(job)


def twice(job, x, y, step, between=bool):
    """One optimizer makes two updates from each batch."""
    ordinary(job, x, y, step)
    between()
    ordinary(job, -x, -y, step)


_nothing = contextlib.nullcontext


def add_parts(job, body):
    """What the body needs, or the one that it wraps."""
    body = inspect.unwrap(body)
    if body is scaled:
        job.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=5)
        job.stateful.append(job.scaler)
    if body is adversarial:
        job.critic = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1, bias=False))
        job.critic_optimizer = torch.optim.Adam(job.critic.double().to(here()).parameters(), 0.02)
        if job.ddp is not job.module:
            job.critic = instep.DistributedDataParallel(job.critic)
        job.stateful += [job.critic, job.critic_optimizer]


def between_epochs(job):
    """It changes the state at both ends of an epoch, so that a repeat of either shows."""
    job.optimizer.param_groups[0]["lr"] *= 0.9


def result_of(job):
    state = {name: value.cpu().clone() for name, value in job.module.state_dict().items()}
    state |= {"average": job.average.values[0].item(), "lr": job.optimizer.param_groups[0]["lr"]}
    return state | {"scale": job.scaler.get_scale() if hasattr(job, "scaler") else 1}


def train(body=ordinary, on_step=None, epochs=EPOCHS, checkpoint=None, save_every=None, **options):
    """``on_step(run, job)`` is called at the start of each pass."""
    job = make(**options)
    add_parts(job, body)
    saving = {"checkpoint": checkpoint, "save_every": save_every}
    with instep.Run(job.ddp, job.loader, *job.stateful, **saving) as run:
        for _ in run.epochs(epochs):
            between_epochs(job)
            for x, y in run.batches():
                if on_step is not None:
                    on_step(run, job)
                body(job, x, y, run.step)
            between_epochs(job)
    assert run.step == 7 * epochs
    return result_of(job)


@functools.cache
def undisturbed(body=ordinary, epochs=EPOCHS):
    """It uses nothing of instep's."""

    def alone(rank):
        job, step = make(is_plain=True), 0
        add_parts(job, body)
        for epoch in range(epochs):
            between_epochs(job)
            order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(5 + epoch))
            for indices in order.split(BATCH):
                body(job, *job.data[indices], step)
                step += 1
            between_epochs(job)
        return result_of(job)

    return launch(alone, 1)[0]


def assert_undisturbed(results, body=ordinary, epochs=EPOCHS):
    assert results
    for result in results:
        torch.testing.assert_close(result, undisturbed(body, epochs), atol=1e-9, rtol=0)
