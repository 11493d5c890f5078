"""Match two views of the same things, with every rank's embeddings as negatives, as CLIP does.

torchrun --standalone --nproc-per-node 2 examples/contrastive.py
"""

import torch
import torch.distributed as dist
from torch import nn

import instep
from instep.functional import all_gather

CONTENT, WIDTH, STEPS, TEMPERATURE = 8, 32, 60, 0.1


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = (
            nn.Sequential(nn.Linear(WIDTH, 64), nn.ReLU(), nn.Linear(64, 16)) for _ in range(2)
        )

    def forward(self, left, right):
        return nn.functional.normalize(self.left(left)), nn.functional.normalize(self.right(right))


def pairs(count, lenses):
    """The same random content, seen through two lenses."""
    content = torch.randn(count, CONTENT)
    return [content @ lens + 0.1 * torch.randn(count, WIDTH) for lens in lenses]


def contrastive_loss(left, right):
    # Gradients flow back through the gather, to the rank that made each embedding.
    parts = all_gather(right)
    everyone = torch.cat(parts)
    first = sum(len(part) for part in parts[: dist.get_rank()])
    partners = first + torch.arange(len(left))
    total = nn.functional.cross_entropy(left @ everyone.T / TEMPERATURE, partners, reduction="sum")
    # The wrapper averages over ranks, so this trains on the mean over all ranks' pairs.
    return total * dist.get_world_size() / len(everyone)


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    lenses = torch.randn(2, CONTENT, WIDTH)
    model = instep.DistributedDataParallel(Towers())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    torch.manual_seed(1 + rank)
    for _ in range(STEPS):
        optimizer.zero_grad()
        batch = pairs(24 + 8 * rank, lenses)  # batch sizes may differ
        contrastive_loss(*model(*batch)).backward()
        optimizer.step()
    if rank == 0:
        with torch.no_grad():
            left, right = model(*pairs(200, lenses))
        found = ((left @ right.T).argmax(1) == torch.arange(200)).float().mean()
        print(f"found the partner among 200 new pairs: {found:.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
