"""Train on handwritten digits with the gradients and the optimizer's state sharded, and resume.

torchrun --standalone --nproc-per-node 2 examples/sharded.py --checkpoint digits.pt
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from digits import accuracy, load_data, make_network
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from instep import OSS, ShardedDataParallel


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=6, help="in all, with those of a checkpoint")
    parser.add_argument("--checkpoint", type=Path, help="saved after each epoch; resumed if there")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    is_first = dist.get_rank() == 0
    training, held_out = load_data()
    sampler = DistributedSampler(training)

    torch.manual_seed(0)
    network = make_network()
    optimizer = OSS(network.parameters(), torch.optim.AdamW, lr=2e-3)
    model = ShardedDataParallel(network, optimizer)

    done = 0
    if options.checkpoint and options.checkpoint.exists():  # from any number of ranks
        saved = torch.load(options.checkpoint)
        network.load_state_dict(saved["network"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["epochs"]

    for epoch in range(done, options.epochs):
        sampler.set_epoch(epoch)
        model.train()
        for images, labels in DataLoader(training, batch_size=16, sampler=sampler):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.clip_grad_norm(1.0)
            optimizer.step()
        if is_first:
            print(f"epoch {epoch + 1}: accuracy {accuracy(network, held_out):.1%}")
        if options.checkpoint:
            optimizer.consolidate_state_dict(recipient_rank=0)
        if options.checkpoint and is_first:
            state = {"network": network.state_dict(), "optimizer": optimizer.state_dict()}
            partial = options.checkpoint.with_suffix(".partial")
            torch.save({**state, "epochs": epoch + 1}, partial)
            partial.replace(options.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
