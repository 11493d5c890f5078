"""Train a small convolutional network on scikit-learn's handwritten digits.

torchrun --standalone --nproc-per-node 2 examples/digits.py
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tqdm import tqdm

from instep import DistributedDataParallel  # the only line that differs from a torch script


def choose_device():
    """An accelerator for this rank if there is one, and the backend that goes with it."""
    count, ranks = torch.accelerator.device_count(), int(os.getenv("LOCAL_WORLD_SIZE", "1"))
    kind = torch.accelerator.current_accelerator().type if count else "cpu"
    # Ranks can share a card through Gloo, but not through NCCL.
    if kind == "cpu" or (count < ranks and kind != "cuda"):
        return torch.device("cpu"), "gloo"
    device = torch.device(kind, int(os.getenv("LOCAL_RANK", "0")) % count)
    torch.accelerator.set_device_index(device.index)
    return device, dist.get_default_backend_for_device(device) if count >= ranks else "gloo"


def load_data():
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
    labels = torch.tensor(digits.target)
    split = train_test_split(range(len(labels)), test_size=0.2, stratify=labels, random_state=0)
    return [TensorDataset(images[rows], labels[rows]) for rows in split]


def make_network():
    def stage(inputs, outputs):
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]

    head = [
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    ]
    return nn.Sequential(*stage(1, 16), *stage(16, 32), *head)


def train(model, data, device, epochs, label):
    """Returns the seconds that it took."""
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=16, sampler=sampler)
    steps = epochs * len(loader)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=steps)
    start = time.perf_counter()
    with tqdm(total=steps, desc=label, unit="step", disable=dist.get_rank() != 0) as progress:
        for epoch in range(epochs):
            sampler.set_epoch(epoch)
            for images, labels in loader:
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
                loss.backward()
                optimizer.step()
                schedule.step()
                progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
                progress.update()
    return time.perf_counter() - start


@torch.no_grad()
def accuracy(model, data):
    images, labels = (tensor.to(next(model.parameters()).device) for tensor in data.tensors)
    return (model.eval()(images).argmax(1) == labels).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--compare", action="store_true", help="also train under torch's DDP")
    options = parser.parse_args()
    device, backend = choose_device()
    dist.init_process_group(backend)
    training, held_out = load_data()

    wrappers = {"instep": DistributedDataParallel}
    if options.compare:
        wrappers["torch"] = nn.parallel.DistributedDataParallel
    for name, wrapper in wrappers.items():
        torch.manual_seed(0)
        model = wrapper(make_network().to(device))
        if dist.get_rank() == 0 and name == "instep":
            transport = model.stats()["transport"] if device.type == "cpu" else backend
            print(f"{dist.get_world_size()} ranks on {device.type}, transport: {transport}")
        seconds = train(model, training, device, options.epochs, name)
        if dist.get_rank() == 0:
            score = accuracy(model.module, held_out)
            print(
                f"{name}: accuracy {score:.1%} on {len(held_out)} held-out images, {seconds:.1f} s"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
