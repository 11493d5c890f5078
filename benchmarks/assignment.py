"""Time bucket assignment beside torch's, taking turns: python benchmarks/assignment.py"""

import statistics
import time

import torch
import torch.distributed as dist

import instep

CONTENDERS = {
    "instep": instep.compute_bucket_assignment_by_size,
    "torch": dist._compute_bucket_assignment_by_size,
}


def main():
    print("| tensors | instep, ms | torch, ms |\n| --- | --- | --- |")
    dtypes = (torch.float32, torch.float16, torch.float64)
    for count in (10_000, 100_000, 1_000_000):
        tensors = [torch.empty(1 + i % 16, dtype=dtypes[i % 3]) for i in range(count)]
        times = {name: [] for name in CONTENDERS}
        for _ in range(15):
            for name, assign in CONTENDERS.items():
                start = time.perf_counter()
                assign(tensors, [1 << 10, 1 << 16])
                times[name].append(time.perf_counter() - start)
        cells = [f"{1e3 * statistics.median(samples):.2f}" for samples in times.values()]
        print(f"| {count:,} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
