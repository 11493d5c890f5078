"""Trainer and Lightning scripts as people write them, with everything that makes a resume hard.

None mentions instep. Each calls ``at(place, step)`` wherever a test may want a fault, and returns
what an undisturbed run would have to give too.
"""

import multiprocessing
import os
import random
import time
import uuid

import lightning
import numpy as np
import pyarrow
import torch
import torchmetrics
import transformers
import trl
from datasets import Dataset
from lightning.pytorch import callbacks, loggers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import devices
from frameworks import WORDS, language_model, sentences, with_lora
from oracle import WIDTH, batch


def nothing(*_, **__):
    pass


class Augmented(torch.utils.data.Dataset):
    """Draws from all three generators and from its own, in a worker or not."""

    def __init__(self, samples, change, is_lazy=False):
        self.samples, self.change = samples, change
        self.own = None if is_lazy else np.random.default_rng(5)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        self.own = self.own or np.random.default_rng(5)
        noise = torch.rand(()).item() + random.random() + np.random.rand() + self.own.random()
        return self.change(self.samples[index], noise)


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def _swap_a_word(sample, noise):
    words = sample["input_ids"].clone()
    words[0] = int(noise * 1000) % WORDS
    return {**sample, "input_ids": words}


class _Probe(transformers.TrainerCallback):
    def __init__(self, at):
        self.at = at

    def on_step_begin(self, args, state, control, **_):
        self.at("step", state.global_step + 1)

    def on_optimizer_step(self, args, state, control, **_):
        self.at("update", state.global_step + 1)

    def on_prediction_step(self, args, state, control, **_):
        self.at("evaluation", state.global_step)

    def on_evaluate(self, args, state, control, **_):
        if state.is_world_process_zero:
            torch.rand(3)  # as a callback that samples from the model does

    def on_train_end(self, args, state, control, **_):
        self.at("end", state.global_step)


def _arguments(folder, kind=transformers.TrainingArguments, **options):
    """5 steps in an epoch on 2 ranks, the last of one batch."""
    defaults = {
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "warmup_steps": 2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "save_strategy": "no",
        "eval_strategy": "steps",
        "eval_steps": 3,
        "logging_steps": 2,
    }
    fixed = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "bf16": False}
    return kind(str(folder), **fixed, **defaults | options)


def _outcome(trainer):
    log = trainer.state.log_history
    return {
        "weights": trainer.model.state_dict(),
        "step": trainer.state.global_step,
        "evaluations": [(line["step"], line["eval_loss"]) for line in log if "eval_loss" in line],
        "best": os.path.basename(trainer.state.best_model_checkpoint or ""),
        "random": torch.rand(()).item(),
    }


def _tokenizer():
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(WORDS)}, "w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="w0", pad_token="w0", mask_token="w2"
    )


def trainer(
    folder,
    at=nothing,
    lora=False,
    data="augmented",
    named=None,
    patience=0,
    calls=1,
    masks=False,
    **options,
):
    # It makes its generator at its first batch, and takes any child process for a loader's worker.
    multiprocessing.current_process().name = "MainProcess"
    masking = transformers.DataCollatorForLanguageModeling(_tokenizer(), True, False, 0.5, seed=3)
    model = language_model(0.1 * (data != "plain"))
    model = with_lora(model) if lora else model
    samples = {
        "augmented": lambda: Augmented(sentences(36), _swap_a_word, is_lazy=masks),
        "plain": lambda: sentences(40),
        "stream": lambda: Stream(sentences(36)),
    }[data]()
    stopping = [transformers.EarlyStoppingCallback(patience, 10.0)] if patience else []
    for _ in range(calls):
        found = transformers.Trainer(
            model,
            _arguments(folder, **options),
            train_dataset=samples,
            eval_dataset=sentences(5),
            data_collator=masking if masks else None,
            callbacks=[_Probe(at), *stopping],
        )
        found.train(named)
        between = sum(param.sum().item() for param in model.parameters())
        at("returned", between)
    return _outcome(found)


def sft(folder, at=nothing, **options):
    rows = [
        {"input_ids": s["input_ids"].tolist()[: 4 + n % 4]} for n, s in enumerate(sentences(41))
    ]
    found = trl.SFTTrainer(
        language_model(),
        _arguments(folder, trl.SFTConfig, max_length=16, **options),
        train_dataset=Dataset(pyarrow.Table.from_pylist(rows[:36]), fingerprint="train"),
        eval_dataset=Dataset(pyarrow.Table.from_pylist(rows[36:]), fingerprint="eval"),
        processing_class=_tokenizer(),
        callbacks=[_Probe(at)],
    )
    found.train()
    return _outcome(found)


class Automatic(lightning.LightningModule):
    def __init__(self, at, is_plain):
        super().__init__()
        self.at, self.is_plain, self.weight = at, is_plain, 1
        middle = [] if is_plain else [nn.BatchNorm1d(WIDTH), nn.Dropout(0.2)]
        self.net = nn.Sequential(nn.Linear(WIDTH, WIDTH), *middle, nn.Linear(WIDTH, WIDTH))

    def on_train_epoch_start(self):
        self.weight = 1 + self.current_epoch / 4

    def loss(self, inputs):
        self.at("step", self.global_step + 1)
        loss = self.weight * (self.net(inputs) - inputs).square().mean()
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return loss

    def training_step(self, inputs):
        return self.loss(inputs)

    def validation_step(self, inputs):
        if not self.trainer.sanity_checking:
            self.at("evaluation", self.global_step)
        self.log("held_out", (self.net(inputs) - inputs).square().mean(), sync_dist=True)

    def on_validation_epoch_end(self):
        if self.global_rank == 0:
            torch.rand(3)

    def on_train_end(self):
        self.at("end", self.global_step)

    def optimizer(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        optimizer.register_step_post_hook(lambda *_: self.at("update", self.global_step + 1))
        return optimizer

    def configure_optimizers(self):
        schedules, optimizer = torch.optim.lr_scheduler, self.optimizer()
        steps = self.trainer.estimated_stepping_batches
        decay = schedules.LambdaLR(optimizer, lambda step: 1 - step / (steps + 1))
        if self.is_plain:
            return [optimizer], [{"scheduler": decay, "interval": "step"}]
        plateau = schedules.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)
        return [optimizer], [
            {"scheduler": schedules.ExponentialLR(optimizer, 0.95), "interval": "step"},
            {"scheduler": plateau, "monitor": "loss_epoch"},
        ]


class Hooked(Automatic):
    """Its hooks write to the model, and one goes by a metric of the whole epoch."""

    def __init__(self, at, is_plain):
        super().__init__(at, is_plain)
        self.register_buffer("average", torch.zeros(WIDTH))
        self.mean = torchmetrics.MeanMetric(sync_on_compute=False)
        self.total = torchmetrics.SumMetric(sync_on_compute=False)  # which Lightning resets

    def training_step(self, inputs):
        self.mean.update((loss := self.loss(inputs)).detach())
        self.total.update(loss.detach())
        self.log("total", self.total, on_step=False, on_epoch=True)
        return loss

    @torch.no_grad()
    def on_train_epoch_start(self):
        self.net[0].weight.mul_(0.9)

    @torch.no_grad()
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.average.lerp_(self.net[0].bias, 1 / (2 + batch_idx))

    @torch.no_grad()
    def on_train_epoch_end(self):
        self.average += self.mean.compute() + self.total.compute()
        self.mean.reset()


class Manual(Automatic):
    """It accumulates over two batches, and steps its scheduler itself."""

    def __init__(self, at, is_plain):
        super().__init__(at, is_plain)
        self.automatic_optimization = False

    def training_step(self, inputs, index):
        self.manual_backward(self.loss(inputs))
        if index % 2 == 1 or self.trainer.is_last_batch:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def configure_optimizers(self):
        return [optimizer := self.optimizer()], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class _Simulated(lightning.pytorch.accelerators.CPUAccelerator):
    def setup_device(self, device):
        pass

    @staticmethod
    def get_parallel_devices(count):
        return [torch.device(devices.here().type, index) for index in range(count)]


class _OnSimulated(lightning.pytorch.strategies.DDPStrategy):
    def _setup_model(self, model):
        """Lightning's own takes every accelerator for CUDA."""
        return nn.parallel.DistributedDataParallel(model, self.determine_ddp_device_ids())


def _add_noise(row, noise):
    return row + noise / 10


def fit(
    folder,
    at=nothing,
    kind="Automatic",
    data="augmented",
    loader=None,
    saving=None,
    named=None,
    patience=0,
    calls=1,
    **options,
):
    """5 steps in an epoch on 2 ranks, the last of one batch."""
    lightning.seed_everything(0, workers=True, verbose=False)
    module = globals()[kind](at, data == "plain")
    samples = {
        "augmented": lambda: Augmented(batch(0, rows=72).cpu(), _add_noise),
        "plain": lambda: batch(0, rows=80).cpu(),
        "stream": lambda: Stream(batch(0, rows=36).cpu()),
    }[data]()
    options = {"accumulate_grad_batches": 1 if kind == "Manual" else 2} | options
    if devices.here().type == "sim":
        options |= {"accelerator": _Simulated(), "strategy": _OnSimulated()}
    for _ in range(calls):
        listed = [] if saving is None else [callbacks.ModelCheckpoint(**saving)]
        listed += [callbacks.EarlyStopping("held_out", 10.0, patience)] if patience else []
        found = lightning.Trainer(
            **{"max_epochs": 2, "strategy": "ddp", "accelerator": "cpu"} | options,
            devices=int(os.environ["WORLD_SIZE"]),
            logger=loggers.CSVLogger(folder),
            default_root_dir=folder,
            callbacks=listed,
            enable_checkpointing=saving is not None,
            enable_model_summary=False,
        )
        training = DataLoader(samples, 4, shuffle=data != "stream", **loader or {})
        held_out = DataLoader(batch(1, rows=8).cpu(), 4, **loader or {})
        found.fit(module, training, held_out, ckpt_path=named)
        at("returned", sum(param.sum().item() for param in module.parameters()))
    best = found.checkpoint_callback and found.checkpoint_callback.best_model_path
    return {
        "weights": module.state_dict(),
        "step": found.global_step,
        "rate": found.optimizers[0].param_groups[0]["lr"],
        "best loss": [getattr(c.scheduler, "best", 0) for c in found.lr_scheduler_configs],
        "best": os.path.basename(best or ""),
        "random": torch.rand(()).item(),
    }


def trainer_in_a_new_folder(folder, at=nothing):
    """As a script does that names its folder after the time. Rank 1 comes first."""
    time.sleep(0.3 * (os.environ["RANK"] == "0"))
    return trainer(folder / uuid.uuid4().hex, at)


def load_all(folder):
    """Loads every checkpoint as the frameworks would. Returns their names."""
    found = sorted(folder.rglob("*checkpoint-*")) + sorted(folder.rglob("*.ckpt"))
    found = [path for path in found if not any(part.endswith(".part") for part in path.parts)]
    for path in found:
        if path.is_file():
            assert torch.load(path, weights_only=True)["optimizer_states"]
            continue
        (weights,) = path.glob("*.safetensors")
        assert transformers.modeling_utils.load_state_dict(str(weights))
        transformers.TrainerState.load_from_json(path / "trainer_state.json")
        for name in ("optimizer.pt", "scheduler.pt", "rng_state_0.pth", "rng_state_1.pth"):
            assert torch.load(path / name, weights_only=False)
    return [path.name for path in found if "_instep" not in path.parts]
