"""Checks that all ranks hold the same value, by exchanging digests."""

from __future__ import annotations

import hashlib

import torch
import torch.distributed as dist

from instep import _C
from instep._comm.all_gather import all_gather
from instep._comm.check_in import StoreCheckIn
from instep._logger import Logger, by_global_rank, format_by_rank, raise_logged
from instep._tensors import to_bytes

_PIECE = 1 << 22  # elements, so that the copies stay small


def require_same(tensor: torch.Tensor, group: dist.ProcessGroup, log: Logger) -> None:
    with StoreCheckIn(group, "the validation of a ReplicatedTensor", log) as check_in:
        summaries = all_gather(group, _summary(tensor), check_in)
    ranks = dist.get_process_group_ranks(group)
    if odd := _C.minority_ranks(by_global_rank(summaries, ranks)):
        most = [rank for rank in sorted(ranks) if rank not in odd]
        error = ValueError(
            f"the replicated tensors have different values: {_C.name_ranks(odd)} "
            f"differ{'s' * (len(odd) == 1)} from {_C.name_ranks(most)}.\n"
            f"{format_by_rank(summaries, ranks)}\n"
            "Look for a seed that differs, or a change in place that not every rank made."
        )
        raise_logged(log, error, "mismatch", ranks=odd)


def _summary(tensor: torch.Tensor) -> str:
    parts = [tensor]
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse().coalesce()
        parts = [sparse.indices(), sparse.values()]
    digest = hashlib.sha256()
    for part in parts:
        for piece in part.reshape(-1).split(_PIECE):
            digest.update(to_bytes(_canonical(piece.cpu())))
    dtype = str(tensor.dtype).removeprefix("torch.")
    return f"{dtype} {list(tensor.shape)}, digest {digest.hexdigest()[:16]}"


def _canonical(flat: torch.Tensor) -> torch.Tensor:
    """With one bit pattern for zero, and one for NaN."""
    flat = flat.resolve_conj().resolve_neg()
    if flat.is_complex():
        flat = torch.view_as_real(flat)
    if flat.is_floating_point():
        flat = flat.float() if flat.itemsize == 1 else flat
        flat = torch.where(flat.isnan(), torch.nan, flat + 0.0)
    return flat.contiguous()
