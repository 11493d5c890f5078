"""Speed, memory and losses of examples/finetune.py on distilgpt2, on two ranks.

python benchmarks/language_model.py
python benchmarks/language_model.py --losses docs/finetune.svg  # needs matplotlib
"""

import argparse
import contextlib
import inspect
import itertools
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from instep._launch import allocator

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "finetune.py"
TEXT = "\n\n".join(topics.values())  # the language reference, which comes with Python
RANKS, SAMPLES, LENGTH = 2, 2, 64
WARM_UP_STEPS = 3
DEADLINE_SECONDS = 600

TUNED = {"gradient_as_bucket_view": True, "bucket_cap_mb": 5}
if "batched_grad_copy" in inspect.signature(torch.nn.parallel.DistributedDataParallel).parameters:
    TUNED["batched_grad_copy"] = True
CONTENDERS = {
    "instep": {},
    "sharded": {"sharded": True},
    "torch": {"torch_ddp": True},
    "torch views": {"torch_ddp": True, "gradient_as_bucket_view": True},
    "torch tuned": {"torch_ddp": True, **TUNED},
}
REFERENCE = "instep"


def serve(rank, contender, model_name, folder, pipe):
    """Takes a step whenever it is asked to."""
    sys.path.append(str(EXAMPLE.parent))
    import finetune

    torch.set_num_threads(1)
    allocator.install()
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    finetune.logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    ids = torch.tensor(tokenizer(TEXT[:50_000], verbose=False).input_ids)
    samples = list(ids.unfold(0, LENGTH + 1, LENGTH))  # all full, so that steps are alike
    module = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    model, optimizer = finetune.prepare(module.train(), 5e-5, **CONTENDERS[contender])
    shares = itertools.cycle(
        finetune.instep.GlobalBatchSampler(samples, RANKS * SAMPLES, drop_last=True)
    )
    while pipe.recv():
        batch = finetune.collate([samples[index] for index in next(shares)])
        dist.barrier()
        began = time.perf_counter()
        finetune.train_step(model, optimizer, [batch])
        seconds = time.perf_counter() - began
        pipe.send((seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))
    dist.destroy_process_group()


@contextlib.contextmanager
def job(contender, model_name):
    """Yields a function that takes a step, and returns the worse rank's seconds and peak MiB.

    Each contender needs processes of its own, since a peak belongs to a process.
    """

    def step():
        for pipe in pipes:
            pipe.send(True)
        if not all(pipe.poll(DEADLINE_SECONDS) for pipe in pipes):
            raise TimeoutError(f"{contender} did not finish a step")
        return tuple(map(max, *(pipe.recv() for pipe in pipes)))

    os.environ.update(allocator.additions_to(os.environ), OMP_NUM_THREADS="1")
    spawn, pipes, processes = multiprocessing.get_context("spawn"), [], []
    with tempfile.TemporaryDirectory() as folder:
        for rank in range(RANKS):
            mine, theirs = spawn.Pipe()
            arguments = rank, contender, model_name, folder, theirs
            processes.append(spawn.Process(target=serve, args=arguments, daemon=True))
            processes[-1].start()
            theirs.close()
            pipes.append(mine)
        for _ in range(WARM_UP_STEPS):
            step()
        yield step
        for pipe in pipes:
            pipe.send(False)
        for process in processes:
            process.join(DEADLINE_SECONDS)


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def compare_steps(options):
    """All at once would not fit in memory, so each takes turns with the reference."""

    def report(case, steps, ratios):
        seconds, peaks = zip(*steps, strict=True)
        speed = RANKS * SAMPLES * LENGTH / statistics.median(seconds)
        row(case, f"{speed:.0f}", f"{statistics.median(ratios):.2f}x", f"{max(peaks):,.0f}")

    row("", "Tokens/s", "Step time against the reference", "Peak MiB a rank")
    row(*["---"] * 4)
    references = []
    with job(REFERENCE, options.model) as reference:
        for case in [case for case in options.contenders if case != REFERENCE]:
            with job(case, options.model) as step:
                turns = [(reference(), step()) for _ in range(options.rounds)]
            references += [base for base, _ in turns]
            report(case, [own for _, own in turns], [own[0] / base[0] for base, own in turns])
        references = references or [reference() for _ in range(options.rounds)]
    report(REFERENCE, references, [1])


def losses_of(flags, options):
    with tempfile.TemporaryDirectory() as folder:
        source = f"{folder}/source"
        Path(folder, "text").write_text(TEXT, encoding="utf-8")
        # Without dropout, whose masks run.steps() seeds otherwise than a plain loop does.
        config = AutoConfig.from_pretrained(options.model)
        config.update({key: 0.0 for key in config.to_dict() if key.endswith(("pdrop", "dropout"))})
        AutoModelForCausalLM.from_pretrained(options.model, config=config).save_pretrained(source)
        AutoTokenizer.from_pretrained(options.model).save_pretrained(source)
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += [f"--nproc-per-node={RANKS}", EXAMPLE, f"{folder}/text", *flags]
        command += ["--model", source, "--output", folder]
        command += [f"--steps={options.steps}", f"--save-every={options.steps}"]
        subprocess.run(command, check=True, stdout=sys.stderr)
        lines = Path(folder, "losses.csv").read_text().splitlines()[1:]
    return torch.tensor([float(line.partition(",")[2]) for line in lines], dtype=torch.float64)


def compare_losses(options):
    import matplotlib.pyplot as plt

    runs = {"torch": ["--torch-ddp"], "instep": [], "sharded": ["--sharded"]}
    curves = {name: losses_of(flags, options) for name, flags in runs.items()}
    row("", "Mean loss, first 10 steps", "Last 10", "Greatest difference from torch")
    row(*["---"] * 4)
    for name, losses in curves.items():
        gap = (losses - curves["torch"]).abs().max()
        row(name, f"{losses[:10].mean():.4f}", f"{losses[-10:].mean():.4f}", f"{gap:.1g}")

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "instep"})
    figure, axes = plt.subplots(figsize=(6.5, 4), layout="constrained")
    styles = {
        "torch": {"linewidth": 5, "color": "lightgrey"},
        "sharded": {"linestyle": "", "marker": "."},
    }
    for name, losses in curves.items():
        axes.plot(range(1, len(losses) + 1), losses, label=name, **styles.get(name, {}))
    axes.set(xlabel="step", ylabel="loss", title=f"Fine-tuning {options.model} on two ranks")
    axes.legend()
    figure.savefig(options.losses, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--losses", type=Path, metavar="SVG", help="compare and plot the losses")
    parser.add_argument("--steps", type=int, default=30, help="with --losses")
    options = parser.parse_args()
    (compare_losses if options.losses else compare_steps)(options)


if __name__ == "__main__":
    main()
