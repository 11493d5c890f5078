"""What being ready to save adds to a healthy step of Hugging Face Trainer on distilgpt2.

instep run --nproc-per-node 2 benchmarks/trainer_step.py

Two Trainers take turns, with instep's wrapper in both. Since a noisy machine hides a difference of
1%, it also counts the processor time of instep's own part of each step.
"""

import argparse
import itertools
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
import transformers

from instep._frameworks import loading, protection
from timing import row


class Clock(transformers.TrainerCallback):
    """Notes each step's time, and the part of it that the watched methods took."""

    def __init__(self):
        self.marks, self.inside = [], 0.0

    def watch(self, owner, name):
        method = getattr(owner, name)

        def timed(*args, **kwargs):
            begin = time.thread_time()
            found = method(*args, **kwargs)
            self.inside += time.thread_time() - begin
            return found

        setattr(owner, name, timed)

    def on_step_begin(self, *_, **__):
        self.marks.append((time.perf_counter(), self.inside))

    def take(self):
        """The medians, without the first two steps, in which the optimizer makes its state."""
        marks, self.marks = self.marks[2:], []
        steps = [(b[0] - a[0], b[1] - a[1]) for a, b in itertools.pairwise(marks)]
        return [statistics.median(column) for column in zip(*steps, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--steps", type=int, default=7)
    options = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    rows = torch.randint(50_000, (256, 64), generator=torch.Generator().manual_seed(0))
    samples = [{"input_ids": words, "labels": words} for words in rows]
    clock, times = Clock(), {"plain": [], "protected": []}
    clock.watch(protection.Protection, "pause")
    clock.watch(protection.Protection, "_after_backward")
    clock.watch(loading._Pass, "__next__")
    trains = {
        "plain": transformers.Trainer.train.__wrapped__,
        "protected": transformers.Trainer.train,
    }
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=not torch.accelerator.is_available(),
            max_steps=options.steps + 3,
            per_device_train_batch_size=2,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        for number in range(options.rounds):
            for name in list(trains)[:: 1 if number % 2 else -1]:
                trainer = transformers.Trainer(model, arguments, train_dataset=samples)
                trainer.remove_callback(transformers.PrinterCallback)
                trainer.add_callback(clock)
                trains[name](trainer)
                times[name].append(clock.take())
    ratios = sorted(ours[0] / plain[0] - 1 for plain, ours in zip(*times.values(), strict=True))
    step = statistics.median(plain[0] for plain in times["plain"])
    inside = statistics.median(ours[1] for ours in times["protected"])
    row("Plain step, ms", "Protected", "Range of the rounds", "instep's own part")
    row(*["---"] * 4)
    row(
        f"{1e3 * step:.0f}",
        f"{statistics.median(ratios):+.1%}",
        f"{ratios[0]:+.1%} to {ratios[-1]:+.1%}",
        f"{1e3 * inside:.2f} ms, {inside / step:.2%}",
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
