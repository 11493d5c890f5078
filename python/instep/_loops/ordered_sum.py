"""Sums the micro-batches' gradients in their order, so that the number of ranks changes no bit.

In each round every rank has one micro-batch's gradient, or none. An all-to-all gives each rank one
shard of all of them, which it adds up in order. An all-gather ends the step.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from instep import _C
from instep._comm.peers import Peers

_MOST_ELEMENTS = 1 << 18  # in one collective
_LEAST_ALONE = 1 << 15  # elements. Smaller gradients are copied together.


class _Piece(NamedTuple):
    param: int
    start: int
    stop: int


def _plan(params: Sequence[torch.Tensor], ranks: int) -> Iterator[list[_Piece]]:
    """The pieces that travel together. One that travels alone divides evenly, and needs no copy."""
    step = _MOST_ELEMENTS - _MOST_ELEMENTS % ranks
    gathered: dict[tuple[torch.dtype, torch.device], tuple[list[_Piece], int]] = {}
    for number, param in enumerate(params):
        length, kind = param.numel(), (param.dtype, param.device)
        body = length - length % ranks if length >= _LEAST_ALONE else 0
        for start in range(0, body, step):
            yield [_Piece(number, start, min(start + step, body))]
        if body < length:
            pieces, total = gathered.pop(kind, ([], 0))
            pieces.append(_Piece(number, body, length))
            if (total := total + length - body) >= _MOST_ELEMENTS:
                yield pieces
            else:
                gathered[kind] = pieces, total
    yield from (pieces for pieces, _ in gathered.values())


@contextlib.contextmanager
def _without_filling() -> Iterator[None]:
    """Under deterministic algorithms, torch would fill each new tensor with NaN."""
    before = torch._C._get_deterministic_fill_uninitialized_memory()
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch._C._set_deterministic_fill_uninitialized_memory(before)


class OrderedSum:
    """For one loop over a step's micro-batches. ``add`` and ``finish`` are collective."""

    def __init__(self, params: Sequence[torch.Tensor], peers: Peers) -> None:
        self._params = params
        self._peers = peers
        self._rank, self._ranks = peers.rank, peers.size
        self._chunks = list(_plan(params, self._ranks))
        self._shards: list[torch.Tensor | None] = [None] * len(self._chunks)
        self.used = [False] * len(params)
        # Gradients from before the loop, which are the same on all ranks.
        self._had = [param.grad is not None for param in params]
        self._earlier = None
        if any(self._had):
            flats = self._take_gradients()
            self._earlier = [self._join(chunk, flats)[self._rank].clone() for chunk in self._chunks]

    def _take_gradients(self) -> list[torch.Tensor | None]:
        flats = []
        for param in self._params:
            gradient, param.grad = param.grad, None
            if gradient is not None and (type(gradient) is not torch.Tensor or gradient.is_sparse):
                raise _C.Error(
                    "under torch.use_deterministic_algorithms(True), run.steps() cannot sum a "
                    "sparse gradient, or add to a sharded one. Use dense layers, and call "
                    "zero_grad() before each loop over a step."
                )
            flats.append(None if gradient is None else gradient.detach().reshape(-1))
        return flats

    def _join(self, chunk: list[_Piece], flats: Sequence[torch.Tensor | None]) -> torch.Tensor:
        """With a row for each rank."""
        like = self._params[chunk[0].param]
        parts = [
            like.new_zeros(stop - start) if (flat := flats[number]) is None else flat[start:stop]
            for number, start, stop in chunk
        ]
        if padding := -sum(map(len, parts)) % self._ranks:
            parts.append(like.new_zeros(padding))
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).view(self._ranks, -1)

    @_without_filling()
    def add(self, senders: Sequence[int], scale: float) -> None:
        """``senders`` are the ranks that have a micro-batch in this round."""
        flats = self._take_gradients()
        self.used = [used or flat is not None for used, flat in zip(self.used, flats, strict=True)]
        for number, chunk in enumerate(self._chunks):
            rows = self._join(chunk, flats)
            if (
                scale != 1
            ):  # apart from the sum, since only some of a kernel's lanes would fuse them
                rows = rows * scale
            if self._ranks > 1:
                sent, rows = rows, torch.empty_like(rows)
                self._peers.all_to_all(rows, sent)
            first, shard = 0, self._shards[number]
            if shard is None:
                kind = torch.promote_types(rows.dtype, torch.float32)
                first, shard = 1, rows[senders[0]].to(kind, copy=True)
                self._shards[number] = shard
            for row in senders[first:]:
                shard.add_(rows[row])

    @_without_filling()
    def finish(self, used: Sequence[bool], scale: float) -> None:
        """Sets ``.grad``, if some rank ``used`` the parameter or it had one before."""
        flats = [param.new_empty(param.numel()) for param in self._params]
        for number, chunk in enumerate(self._chunks):
            shard, self._shards[number] = self._shards[number], None
            assert shard is not None
            if scale != 1:
                shard.mul_(scale)
            if self._earlier is not None:
                shard.add_(self._earlier[number])
            parts = [flats[param][start:stop] for param, start, stop in chunk]
            shard, length = shard.to(parts[0].dtype), self._ranks * len(shard)
            whole = parts[0] if len(parts[0]) == length else shard.new_empty(length)
            if self._ranks > 1:
                self._peers.all_gather(whole, shard)
            else:
                whole.copy_(shard)
            if whole is not parts[0]:
                lengths = list(map(len, parts))
                torch._foreach_copy_(parts, whole[: sum(lengths)].split(lengths))
        for param, flat, is_used, had in zip(self._params, flats, used, self._had, strict=True):
            if is_used or had:
                gradient = flat.view(param.shape)
                is_plain = param.is_contiguous()
                param.grad = gradient if is_plain else torch.empty_like(param).copy_(gradient)
