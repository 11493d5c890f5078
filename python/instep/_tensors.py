"""Tensors as plain memory, for what sends, hashes or samples them."""

from __future__ import annotations

import ctypes

import torch


def to_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def to_bytes(tensor: torch.Tensor) -> bytes:
    """Of a contiguous tensor on the CPU."""
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, or the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def is_plain(tensor: torch.Tensor) -> bool:
    has_plain_type = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return has_plain_type and tensor.layout == torch.strided and not tensor.is_quantized


def is_dense(value: object) -> bool:
    """Whether it is a plain tensor, or a DTensor whose shard is."""
    return isinstance(value, torch.Tensor) and is_plain(local(value))


def sample(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """A copy of at most that many elements, evenly spaced."""
    flat = tensor.detach().reshape(-1)
    return flat[:: 1 + len(flat) // count].clone()
