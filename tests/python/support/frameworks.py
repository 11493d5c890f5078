"""Training jobs written for torch's wrapper with the real frameworks. None mentions instep.

Each runs on every rank, and returns the module that it trained.
"""

import lightning
import peft
import torch
from accelerate import Accelerator
from lightning.pytorch.strategies import DDPStrategy
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.utils.data import DataLoader
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)

from oracle import WIDTH, batch, mlp

WORDS = 32
# Enough for a framework to believe that it was launched, and that it found the group made.
LAUNCHED = {
    "WORLD_SIZE": 2,
    "LOCAL_WORLD_SIZE": 2,
    "GROUP_RANK": 0,
    "MASTER_ADDR": "127.0.0.1",
    "TORCHELASTIC_RUN_ID": "test",
}


def language_model(dropout=0.1):
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=WORDS, n_positions=16, n_embd=16, n_layer=2, n_head=2, use_cache=False
    )
    config.attn_pdrop = config.embd_pdrop = config.resid_pdrop = dropout
    config.bos_token_id = config.eos_token_id = 0
    return GPT2LMHeadModel(config)


def with_lora(model):
    config = peft.LoraConfig(
        r=2, target_modules=["c_attn"], modules_to_save=["ln_f"], fan_in_fan_out=True
    )
    return peft.get_peft_model(model, config)


def sentences(count=48):
    """They have unequal numbers of targets."""
    rows = torch.randint(WORDS, (count, 8), generator=torch.Generator().manual_seed(0))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(8) > 2 + index % 6, -100)}
        for index, row in enumerate(rows)
    ]


def trainer(folder, lora=False, reentrant=None, resume=False, **options):
    def train(checkpoint=None):
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            max_steps=4,
            learning_rate=0.01,
            per_device_train_batch_size=2,
            gradient_checkpointing=reentrant is not None,
            gradient_checkpointing_kwargs={"use_reentrant": reentrant},
            save_steps=2,
            eval_strategy="steps",
            eval_steps=2,
            report_to="none",
            disable_tqdm=True,
            **options,
        )
        model = with_lora(language_model()) if lora else language_model()
        data = {"train_dataset": sentences(), "eval_dataset": sentences(5)}
        Trainer(model, arguments, **data).train(checkpoint)
        return model

    whole = train()
    if not resume:
        return whole
    torch.distributed.barrier()
    return nn.ModuleDict({"whole": whole, "resumed": train(f"{folder}/checkpoint-2")})


def accelerate(folder, lora=False, reentrant=None, resume=False, **options):
    def train(first):
        accelerator = Accelerator(cpu=True, **options)
        model = language_model()
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model = with_lora(model) if lora else model
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        loader = DataLoader(sentences(28), batch_size=2)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        if first:
            accelerator.load_state(folder)
        for epoch in range(first, 2):
            for inputs in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(**inputs).loss)
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                    optimizer.zero_grad()
            if epoch == 0:
                accelerator.save_state(folder)
                accelerator.wait_for_everyone()
        return accelerator.unwrap_model(model)

    whole = train(0)
    return nn.ModuleDict({"whole": whole, "resumed": train(1)}) if resume else whole


def accelerate_on_uneven_inputs(folder):
    accelerator = Accelerator(cpu=True)
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer = accelerator.prepare(model, optimizer)
    with model.join():
        for step in range(2 + 2 * accelerator.process_index):
            optimizer.zero_grad()
            accelerator.backward(model(batch(accelerator.process_index, step)).square().mean())
            optimizer.step()
    return accelerator.unwrap_model(model)


class Automatic(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp(norm=True)

    def training_step(self, inputs):
        loss = (self.net(inputs) - inputs).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, inputs):
        self.log("held_out", self.net(inputs).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


class Manual(Automatic):
    """Accumulates over two batches, the first without synchronising."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, inputs, index):
        optimizer, is_last = self.optimizers(), index % 2 == 1
        with optimizer.toggle_model(sync_grad=is_last):
            self.manual_backward((self.net(inputs) - inputs).square().mean())
        if is_last:
            optimizer.step()
            optimizer.zero_grad()


class Adversarial(lightning.LightningModule):
    """Two optimizers, and two backwards in one step, each with the other's half frozen."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.forger, self.critic = mlp(2), nn.Linear(WIDTH, 1)

    def training_step(self, inputs):
        losses = [
            lambda: -self.critic(self.forger(inputs)).mean(),
            lambda: (self.critic(self.forger(inputs).detach()) - self.critic(inputs)).tanh().mean(),
        ]
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss())
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def validation_step(self, inputs):
        self.critic(inputs)

    def configure_optimizers(self):
        return [torch.optim.SGD(half.parameters(), lr=0.1) for half in (self.forger, self.critic)]


def rows():
    return DataLoader(batch(0, rows=32), batch_size=4)


def lightning_trainer(folder, kind="Automatic", resume=False, ddp=None, **options):
    def fit(epochs, checkpoint=None):
        torch.manual_seed(0)
        module = globals()[kind]()
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=DDPStrategy(**ddp or {}),
            max_epochs=epochs,
            default_root_dir=folder,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        )
        trainer.fit(module, rows(), rows(), ckpt_path=checkpoint)
        return module, trainer

    whole, _ = fit(2)
    if not resume:
        return whole
    fit(1)[1].save_checkpoint(f"{folder}/saved.ckpt")
    return nn.ModuleDict({"whole": whole, "resumed": fit(2, f"{folder}/saved.ckpt")[0]})


def fabric(folder, accumulate=1, resume=False):
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()

    def train(first):
        torch.manual_seed(0)
        module = mlp(norm=True)
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
        model, optimizer = fabric.setup(module, optimizer)
        state = {"model": model, "optimizer": optimizer}
        if first:
            fabric.load(f"{folder}/saved.ckpt", state)
        for epoch in range(first, 2):
            for index, inputs in enumerate(fabric.setup_dataloaders(rows()), 1):
                with fabric.no_backward_sync(model, enabled=index % accumulate != 0):
                    fabric.backward((model(inputs) - inputs).square().mean())
                if index % accumulate == 0:
                    fabric.clip_gradients(model, optimizer, max_norm=0.5)
                    optimizer.step()
                    optimizer.zero_grad()
            if epoch == 0:
                fabric.save(f"{folder}/saved.ckpt", state)
        return module

    whole = train(0)
    return nn.ModuleDict({"whole": whole, "resumed": train(1)}) if resume else whole


def fabric_with_two_models(folder):
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    halves = nn.ModuleList([mlp(2), nn.Linear(WIDTH, 1)])
    (forger, forging), (critic, judging) = (
        fabric.setup(half, torch.optim.SGD(half.parameters(), lr=0.1)) for half in halves
    )
    for inputs in fabric.setup_dataloaders(rows()):
        forged = forger(inputs)
        judging.zero_grad()
        fabric.backward(-critic(inputs).tanh().mean())
        fabric.backward(critic(forged.detach()).tanh().mean())
        judging.step()
        forging.zero_grad()
        fabric.backward(-critic(forged).mean())
        forging.step()
    return halves


def save_tiny_pretrained(folder, dropout):
    """A model and a tokenizer whose words are the numbers below ``WORDS``."""
    tokenizer = Tokenizer(models.WordLevel({str(word): word for word in range(WORDS)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    language_model(dropout).save_pretrained(folder)
