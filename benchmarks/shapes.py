"""The lengths of well-known models' parameters and buffers, in the order that forward uses them."""

import dataclasses

import torch


@dataclasses.dataclass(frozen=True)
class Shapes:
    params: list[int]
    step_seconds: float  # assumed, for a forward and a backward
    dtype: torch.dtype = torch.float32
    buffers: tuple[tuple[int, torch.dtype], ...] = ()
    # By parameter, its share of the work. By default its length, as in a linear layer.
    work: list[int] | None = None

    def forward_seconds(self):
        work = self.work or self.params
        total = sum(work)
        return [self.step_seconds / 3 * share / total for share in work]


def resnet50():
    params, work, buffers = [], [], []

    def convolution(inputs, outputs, kernel, side):
        params.extend([inputs * outputs * kernel**2, outputs, outputs])
        work.extend([params[-3] * side**2, 0, 0])
        buffers.extend([(outputs, torch.float32)] * 2 + [(1, torch.int64)])

    convolution(3, channels := 64, 7, 112)
    for width, blocks, side in ((64, 3, 56), (128, 4, 28), (256, 6, 14), (512, 3, 7)):
        for block in range(blocks):
            convolution(channels, width, 1, side)
            convolution(width, width, 3, side)
            convolution(width, 4 * width, 1, side)
            if block == 0:
                convolution(channels, 4 * width, 1, side)
            channels = 4 * width
    head = [2048 * 1000, 1000]
    return Shapes(params + head, 0.040, buffers=tuple(buffers), work=work + head)


def transformer(embeddings, layer, layers, last, step_seconds, dtype=torch.float32):
    """The first embedding is also the output layer, so its work comes last."""
    params = embeddings + layer * layers + last
    work = [0] * len(embeddings) + params[len(embeddings) :]
    work[-1] += embeddings[0]
    return Shapes(params, step_seconds, dtype, work=work)


def linear(inputs, outputs):
    return [inputs * outputs, outputs]


def gpt2(d=768):
    layer = [d, d, *linear(d, 3 * d), *linear(d, d), d, d, *linear(d, 4 * d), *linear(4 * d, d)]
    return transformer([50257 * d, 1024 * d], layer, 12, [d, d], 0.040)


def bert_large(d=1024):
    layer = [*linear(d, d) * 4, d, d, *linear(d, 4 * d), *linear(4 * d, d), d, d]
    return transformer([30522 * d, 512 * d, 2 * d, d, d], layer, 24, linear(d, d), 0.100)


def llama_1b(d=2048):
    layer = [d, d * d, d * 512, d * 512, d * d, d, *[d * 8192] * 3]
    return transformer([128256 * d], layer, 16, [d], 0.200, torch.bfloat16)


SHAPES = {
    "ResNet-50": resnet50(),
    "GPT-2": gpt2(),
    "BERT-large": bert_large(),
    "Llama 1B": llama_1b(),
}
