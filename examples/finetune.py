"""Fine-tune a language model on a text file. Needs transformers and tqdm.

torchrun --standalone --nproc-per-node 2 examples/finetune.py book.txt --output tuned

Run it again with the same --output, and it resumes from the last checkpoint. Under
`instep run --elastic` it starts again by itself when a rank dies.
"""

import argparse
import functools
import hashlib
import os
import re
import resource
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import instep

PADDING = -100  # the target that cross_entropy ignores
WARM_UP_STEPS = 10
MAX_NORM = 1.0


def parse(arguments=None):
    def count(text):
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be at least 1")
        return int(text)

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 file, with blank lines between paragraphs")
    add("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    add("--output", type=Path, help="a folder for checkpoints, losses.csv and the tuned model")
    add("--steps", type=count, default=200, help="in all, counting those before a resume")
    add("--save-every", type=count, default=50, metavar="STEPS")
    add("--batch-size", type=count, default=2, help="the most samples in one forward")
    add("--global-batch-size", type=count, help="samples in a step (--batch-size for each rank)")
    add("--deterministic", action="store_true", help="the same bits on any number of ranks")
    add("--length", type=count, default=64, help="the most tokens in a sample")
    add("--lr", type=float, default=5e-5)
    add("--sharded", action="store_true", help="divide gradients and optimizer state among ranks")
    add("--torch-ddp", action="store_true", help="use torch's DistributedDataParallel")
    options = parser.parse_args(arguments)
    if not options.text.is_file():
        parser.error(f"{options.text} is not a file")
    return options


def read_samples(path, tokenizer, length):
    """Paragraphs, cut into pieces. A piece has one token more than the model reads: the target."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 text: {error}")
    paragraphs = [part.strip() for part in re.split(r"\n\s*\n", text) if part.strip()]
    encoded = tokenizer(paragraphs, verbose=False).input_ids if paragraphs else []
    samples = [
        torch.tensor(ids[start : start + length + 1])
        for ids in encoded
        for start in range(0, len(ids) - 1, length)
    ]
    if not samples:
        sys.exit(f"{path} has no paragraph of two tokens or more.")
    return samples


def collate(rows):
    """Inputs and targets."""
    # Padding comes last, where a causal model's real tokens cannot see it, so it needs no mask.
    pad = functools.partial(nn.utils.rnn.pad_sequence, batch_first=True)
    return pad([row[:-1] for row in rows]), pad([row[1:] for row in rows], padding_value=PADDING)


def prepare(module, lr, sharded=False, torch_ddp=False, **torch_options):
    """The wrapper and its optimizer."""
    if sharded:
        optimizer = instep.OSS(module.parameters(), torch.optim.AdamW, lr=lr, fused=True)
    else:
        optimizer = torch.optim.AdamW(module.parameters(), lr=lr, fused=True)
    if torch_ddp:
        return nn.parallel.DistributedDataParallel(module, **torch_options), optimizer
    if sharded:
        return instep.ShardedDataParallel(module, optimizer), optimizer
    return instep.DistributedDataParallel(module), optimizer


def train_step(model, optimizer, micro_batches, device="cpu"):
    """Descends the mean loss over all ranks' tokens. Returns that loss, and their number."""
    totals, is_ours = torch.zeros(2, dtype=torch.float64), hasattr(model, "set_batch_weight")
    for inputs, targets in micro_batches:
        logits = model(input_ids=inputs.to(device), use_cache=False).logits
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), targets.to(device).flatten())
        del logits  # backward does not need them, and they are large
        tokens = int((targets != PADDING).sum())
        totals += torch.tensor([loss.item() * tokens, tokens])
        if is_ours:
            model.set_batch_weight(tokens)
            loss.backward()
        else:  # torch's wrapper gives ranks equal weights, so the loss has to make up for that
            dist.all_reduce(totals)
            (loss * (tokens * dist.get_world_size() / totals[1].item())).backward()
    if is_ours:
        dist.all_reduce(totals)  # only to report them
    if hasattr(optimizer, "clip_grad_norm"):
        optimizer.clip_grad_norm(MAX_NORM)
    else:
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
    optimizer.step()
    model.zero_grad()
    return (totals[0] / totals[1]).item(), int(totals[1])


class Losses(list):
    """Saved with the model, since it has these two methods."""

    def state_dict(self):
        return {"losses": list(self)}

    def load_state_dict(self, state):
        self[:] = state["losses"]

    def write(self, folder):
        if folder and dist.get_rank() == 0:
            rows = [f"{step},{loss:.6f}\n" for step, loss in enumerate(self, 1)]
            (folder / "losses.csv").write_text("".join(["step,loss\n", *rows]))


def global_batch_size(folder, wanted):
    """A run keeps the one that it started with, on any number of ranks."""
    if folder is None:
        return wanted
    if not (path := folder / "batch_size.txt").exists():
        (part := folder / f"batch_size.{dist.get_rank()}").write_text(f"{wanted}\n")
        part.replace(path)
    return int(path.read_text())


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def whole_shares(run, total):
    """For torch's wrapper: steps in which a rank's share is its one micro-batch."""
    while run.step < total:
        for batch in run.batches():
            if run.step == total:
                return
            yield [batch]


def train(run, model, optimizer, losses, options, device):
    all_tokens, seconds = 0, 0.0
    steps = whole_shares(run, options.steps) if options.torch_ddp else run.steps(options.steps)
    bar = tqdm(steps, initial=run.step, total=options.steps, disable=dist.get_rank() != 0)
    for step in bar:
        if run.step % options.save_every == 0:
            losses.write(options.output)
        began = time.perf_counter()
        for group in optimizer.param_groups:
            group["lr"] = options.lr * min(1, (run.step + 1) / WARM_UP_STEPS)
        loss, tokens = train_step(model, optimizer, step, device)
        losses.append(loss)
        all_tokens += tokens
        seconds += time.perf_counter() - began
        bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
    if all_tokens:
        mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        say(f"loss {loss:.3f}, {all_tokens / seconds:.0f} tokens/s, peak {mib:.0f} MiB on rank 0")


def finetune(options, device="cpu"):
    logging.disable_progress_bar()
    if options.deterministic:
        torch.use_deterministic_algorithms(True)
        # torchrun limits the threads only where a host has several ranks.
        torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", 1)))
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    samples = read_samples(options.text, tokenizer, options.length)
    module = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if options.length > (most := getattr(module.config, "max_position_embeddings", sys.maxsize)):
        sys.exit(f"--length is {options.length}, and {options.model} reads at most {most} tokens.")
    if options.output:
        options.output.mkdir(parents=True, exist_ok=True)
    module.train().to(device)
    model, optimizer = prepare(module, options.lr, options.sharded, options.torch_ddp)
    if options.torch_ddp and isinstance(model, instep.DistributedDataParallel):
        sys.exit("`instep run` replaces torch's wrapper. Launch --torch-ddp with torchrun.")
    batch_size = options.global_batch_size or options.batch_size * dist.get_world_size()
    sampler = instep.GlobalBatchSampler(
        samples,
        global_batch_size(options.output, min(batch_size, len(samples))),
        drop_last=True,
        micro_batch_size=None if options.torch_ddp else options.batch_size,
    )
    loader = DataLoader(samples, batch_sampler=sampler, collate_fn=collate)
    losses = Losses()

    wrapper = model
    if options.torch_ddp:  # Run takes only instep's wrapper, so it gets one that is never called
        os.environ["INSTEP_WARN_UNAVERAGED"] = "0"
        wrapper = instep.DistributedDataParallel(module)
    saving = {}
    if options.output:
        saving = {"checkpoint": options.output / "run", "save_every": options.save_every}
    torch.manual_seed(dist.get_rank())
    with instep.Run(wrapper, loader, optimizer, losses, **saving) as run:
        train(run, model, optimizer, losses, options, device)

    if options.deterministic:
        weights = b"".join(p.detach().cpu().numpy().tobytes() for p in module.parameters())
        say(f"the weights' SHA-256 begins with {hashlib.sha256(weights).hexdigest()[:16]}")
    losses.write(options.output)
    if options.output and dist.get_rank() == 0:
        module.save_pretrained(options.output / "model")
        tokenizer.save_pretrained(options.output / "model")
        say(f"the model is in {options.output / 'model'}")


def main():
    options = parse()
    if "LOCAL_RANK" not in os.environ:
        sys.exit(f"Launch it with: torchrun --standalone --nproc-per-node 2 {' '.join(sys.argv)}")
    device, backend = "cpu", "gloo" if options.torch_ddp else "instep"
    count, ranks = torch.accelerator.device_count(), int(os.environ["LOCAL_WORLD_SIZE"])
    # Too few cards can be shared through Gloo, but not through NCCL.
    if count >= ranks or torch.cuda.is_available():
        device = torch.accelerator.current_accelerator().type
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]) % count)
        name = dist.get_default_backend_for_device(device) if count >= ranks else "gloo"
        # torch cannot put two backends that are not its own in one group.
        backend = f"cpu:{backend if device == 'cuda' else 'gloo'},{device}:{name}"
    dist.init_process_group(backend)
    say(f"{dist.get_world_size()} ranks on {device}, with the backend {backend}")
    finetune(options, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
