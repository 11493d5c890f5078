"""Fine-tune a language model on a text file. Needs transformers and tqdm.

torchrun --standalone --nproc-per-node 2 examples/finetune.py book.txt --output tuned

Run it again with the same --output, and it resumes from the last checkpoint.
"""

import argparse
import functools
import os
import re
import resource
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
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
    add("--batch-size", type=count, default=2, help="samples on each rank")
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


@functools.lru_cache(maxsize=1)
def shuffled(count, epoch):
    return torch.randperm(count, generator=torch.Generator().manual_seed(epoch))


def batch_after(seen, samples, size):
    """This rank's inputs and targets, once all ranks together have seen so many samples."""
    first = seen + dist.get_rank() * size
    places = (divmod(position, len(samples)) for position in range(first, first + size))
    rows = [samples[shuffled(len(samples), epoch)[index]] for epoch, index in places]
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


def train_step(model, optimizer, inputs, targets):
    """Descends the mean loss over all ranks' tokens. Returns that loss, and their number."""
    logits = model(input_ids=inputs, use_cache=False).logits
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    del logits  # backward does not need them, and they are large
    tokens = (targets != PADDING).sum()
    totals = torch.stack([loss.detach() * tokens, tokens])
    if hasattr(model, "set_batch_weight"):
        model.set_batch_weight(tokens)
        loss.backward()
        dist.all_reduce(totals)  # only to report them
    else:  # torch's wrapper gives ranks equal weights, so the loss has to make up for that
        dist.all_reduce(totals)
        (loss * (tokens * dist.get_world_size() / totals[1])).backward()
    if hasattr(optimizer, "clip_grad_norm"):
        optimizer.clip_grad_norm(MAX_NORM)
    else:
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
    optimizer.step()
    model.zero_grad()
    return (totals[0] / totals[1]).item(), int(totals[1])


def save(folder, module, optimizer, losses, seen):
    """The checkpoint suits any number of ranks, and any of the flags."""
    if hasattr(optimizer, "consolidate_state_dict"):
        optimizer.consolidate_state_dict(recipient_rank=0)
    if dist.get_rank() == 0:
        state = {"model": module.state_dict(), "optimizer": optimizer.state_dict()}
        # A kill in mid-write must leave the last checkpoint whole.
        torch.save({**state, "losses": losses, "seen": seen}, folder / "checkpoint.part")
        os.replace(folder / "checkpoint.part", folder / "checkpoint.pt")
        rows = [f"{step},{loss:.6f}\n" for step, loss in enumerate(losses, 1)]
        (folder / "losses.csv").write_text("".join(["step,loss\n", *rows]))


def resume(folder, module, optimizer):
    """The losses so far, and the number of samples seen."""
    if folder is None or not (folder / "checkpoint.pt").exists():
        return [], 0
    state = torch.load(folder / "checkpoint.pt", map_location="cpu", mmap=True)
    module.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    say(f"resuming after step {len(state['losses'])}")
    return state["losses"], state["seen"]


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def finetune(options, device="cpu"):
    logging.disable_progress_bar()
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
    losses, seen = resume(options.output, module, optimizer)

    rank, size = dist.get_rank(), dist.get_world_size()
    first, all_tokens, seconds = len(losses), 0, 0.0
    steps = range(first + 1, options.steps + 1)
    progress = tqdm(steps, initial=first, total=options.steps, unit="step", disable=rank != 0)
    for step in progress:
        began = time.perf_counter()
        torch.manual_seed(step * size + rank)  # so that a resumed run has the same dropout
        for group in optimizer.param_groups:
            group["lr"] = options.lr * min(1, step / WARM_UP_STEPS)
        inputs, targets = batch_after(seen, samples, options.batch_size)
        loss, tokens = train_step(model, optimizer, inputs.to(device), targets.to(device))
        losses.append(loss)
        seen += size * options.batch_size
        all_tokens += tokens
        seconds += time.perf_counter() - began
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
        if options.output and (step % options.save_every == 0 or step == options.steps):
            save(options.output, module, optimizer, losses, seen)

    if steps:
        mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        say(f"loss {loss:.3f}, {all_tokens / seconds:.0f} tokens/s, peak {mib:.0f} MiB on rank 0")
    if options.output and rank == 0:
        module.save_pretrained(options.output / "model")
        tokenizer.save_pretrained(options.output / "model")
        say(f"the model is in {options.output / 'model'}")


def main():
    options = parse()
    if "LOCAL_RANK" not in os.environ:
        sys.exit(f"Launch it with: torchrun --standalone --nproc-per-node 2 {' '.join(sys.argv)}")
    device, backend = "cpu", "gloo"
    count, ranks = torch.accelerator.device_count(), int(os.environ["LOCAL_WORLD_SIZE"])
    # Too few cards can be shared through Gloo, but not through NCCL.
    if count >= ranks or torch.cuda.is_available():
        device = torch.accelerator.current_accelerator().type
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]) % count)
        backend = dist.get_default_backend_for_device(device) if count >= ranks else "gloo"
    dist.init_process_group(backend)
    say(f"{dist.get_world_size()} ranks on {device}, with the backend {backend}")
    finetune(options, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
