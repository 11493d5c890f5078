"""The frameworks under the real commands, in fresh interpreters, and the docs' recipes."""

import contextlib
import functools
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import instep
import jobs
from in_frameworks import needs_frameworks, with_frameworks
from ranks import die, in_soak, instep_command, wait_until

pytestmark = needs_frameworks
PAGE = Path(__file__).parents[3] / "docs" / "frameworks.md"

SETUP = """
import os, pathlib, sys, time
import torch
assert not {"transformers", "lightning", "accelerate"} & set(sys.modules)
torch.manual_seed(0)
data, net = torch.randn(32, 4), torch.nn.Linear(4, 4)

def loss_of(model, batch, step):
    with open(f"steps {torch.distributed.get_rank()}", "a") as file:
        print(step, file=file)
    time.sleep(step >= 3 and pathlib.Path("slow").exists())
    return model(torch.nn.functional.dropout(batch)).square().mean()
"""
LOOP = """
for step in range(10**9):
    optimizer.zero_grad()
    loss_of(model, data, step).backward()
    optimizer.step()
"""
SCRIPTS = {
    "lightning": """
import lightning

class Module(lightning.LightningModule):
    def training_step(self, batch):
        return loss_of(self.net, batch, self.global_step)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

module = Module()
module.net = net
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2)
trainer.fit(module, torch.utils.data.DataLoader(data, 2, shuffle=True))
""",
    "trainer": """
import transformers

class Trainer(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return loss_of(model, inputs["input"], self.state.global_step)

arguments = transformers.TrainingArguments(
    "out", use_cpu=True, num_train_epochs=2, per_device_train_batch_size=2
)
Trainer(net, arguments, train_dataset=[{"input": row} for row in data]).train()
""",
    "accelerate": """
import accelerate
model, optimizer = accelerate.Accelerator(cpu=True).prepare(net, torch.optim.Adam(net.parameters()))
"""
    + LOOP,
    "fabric": """
import lightning
fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters()))
"""
    + LOOP,
}
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        is_full = metafunc.config.getoption("--full-soak")
        metafunc.parametrize("name", SCRIPTS if is_full else ["lightning"])


def test_sigterm_to_exec_ends_in_143_and_the_same_command_goes_on(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(SETUP + SCRIPTS[name])
    Path("slow").touch()
    launcher = TORCHRUN * (name in ("trainer", "accelerate"))
    command = ["-m", "instep", "exec", "--resume", sys.executable, *launcher, "train.py"]

    def steps(rank):
        with contextlib.suppress(FileNotFoundError):
            return list(map(int, Path(f"steps {rank}").read_text().split()))
        return []

    with subprocess.Popen([sys.executable, *command], stderr=subprocess.PIPE, text=True) as job:
        try:
            wait_until(lambda: 3 in steps(0) and 3 in steps(1), 240)
            ranks = jobs.family(job.pid)[1:]
        finally:
            job.terminate()
        output = job.communicate(timeout=120)[1]
    assert job.returncode == 128 + signal.SIGTERM and "join()" not in output, output
    assert not any(map(instep._C.process_start, ranks))
    if name in ("lightning", "trainer"):
        assert "on SIGTERM, and saved" in output
        Path("slow").unlink()
        done = instep_command(*command[2:])
        assert done.returncode == 0, done.stderr
        assert steps(0) == steps(1) == list(range(16))


def import_frameworks():
    global accelerate
    import accelerate
    import lightning  # noqa: F401


def recipe(number, folder, dying_step):
    setup, *recipes = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.M | re.S)
    code = recipes[number].replace("optimizer.zero_grad()", "at(run.step); optimizer.zero_grad()")

    def at(step):
        jobs.note("step", step=step, rank=dist.get_rank())
        if step == dying_step and dist.get_rank() == 0 and jobs.is_first("kill"):
            die()

    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    exec(setup + code, names := {"at": at})
    return [param.detach() for param in names["model"].parameters()]


@pytest.mark.parametrize("number", [0, in_soak(1)], ids=["accelerate", "fabric"])
@with_frameworks
def test_a_recipe_ends_with_the_same_bits_after_a_kill(number, tmp_path):
    (whole, _), (killed, status) = (
        jobs.run_job(
            tmp_path,
            functools.partial(recipe, number, tmp_path / f"{step}", step),
            "--elastic",
            backend="gloo",
        )
        for step in (None, 11)
    )
    assert (status, killed.attempts()) == (0, [2, 2])
    steps = [note["step"] for note in killed.notes("step") if note["rank"] == 0]
    assert steps == [*range(12), *range(11, 20)]
    torch.testing.assert_close(killed.results(), whole.results(), rtol=0, atol=0)


@with_frameworks
def test_run_refuses_a_loader_that_accelerate_has_prepared(tmp_path):
    def script():
        data = torch.randn(8, 2)
        loaders = (
            DataLoader(data, 2),
            DataLoader(data, batch_sampler=instep.GlobalBatchSampler(data, 2)),
        )
        model, *loaders = accelerate.Accelerator(cpu=True).prepare(torch.nn.Linear(2, 2), *loaders)
        for loader in loaders:
            with pytest.raises(TypeError, match="that accelerate has not prepared"):
                instep.Run(model, loader)

    assert jobs.run_job(tmp_path, script, backend="gloo")[1] == 0
