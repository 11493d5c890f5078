"""Lets ``torch.distributed.checkpoint`` write and read each rank's shards where they lie."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from instep import _C
from instep._sharded.sharded_param import ShardedParam

Box = tuple[tuple[int, ...], tuple[int, ...]]  # offsets and sizes


def boxes(shape: Sequence[int], start: int, end: int) -> Iterator[Box]:
    """Cuts a run of elements, counted row by row, into as few boxes as it can, in order."""
    if start == end:
        return
    inner = tuple(shape[1:])
    row = math.prod(inner)
    while start < end:
        first, within = divmod(start, row)
        if within == 0 and (rows := (end - start) // row):
            yield (first, *[0] * len(inner)), (rows, *inner)
            start += rows * row
            continue
        length = min(end - start, row - within)
        for offsets, sizes in boxes(inner, within, within + length):
            yield (first, *offsets), (1, *sizes)
        start += length


class Scattered(torch.Tensor):
    """A tensor of the optimizer's state, of which this rank has only ``chunks``, by offset.

    Pickles refer to this class and module by name.
    """

    chunks: dict[tuple[int, ...], torch.Tensor]

    @staticmethod
    def __new__(cls, shape: Sequence[int], dtype: torch.dtype) -> Scattered:
        self = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=torch.device("cpu")
        )
        self.chunks = {}
        return self

    @classmethod
    def of(
        cls,
        sharded: ShardedParam,
        shape: Sequence[int],
        dtype: torch.dtype,
        mine: torch.Tensor | None,
    ) -> Scattered:
        self = cls(shape, dtype)
        if mine is None or sharded.own_range is None:
            return self
        if not sharded.is_split:
            self.chunks[(0,) * len(shape)] = mine
            return self
        _, start, length = sharded.own_range
        back = [sharded.order.index(dim) for dim in range(len(shape))]
        cut = list(boxes([shape[dim] for dim in sharded.order], start, start + length))
        parts = mine.split([math.prod(sizes) for _, sizes in cut])
        for (offsets, sizes), part in zip(cut, parts, strict=True):
            self.chunks[tuple(offsets[dim] for dim in back)] = part.view(sizes).permute(back)
        return self

    def shard_for(self, sharded: ShardedParam) -> torch.Tensor | None:
        """A copy of this rank's shard, or None if this is not what the chunks make up."""
        if not sharded.is_split:
            return next((chunk.clone() for chunk in self.chunks.values()), None)
        assert sharded.own_range is not None
        shard = torch.empty(sharded.own_range.length, dtype=self.dtype)
        wanted = self.of(sharded, self.shape, self.dtype, shard).chunks
        if {k: v.shape for k, v in wanted.items()} != {k: v.shape for k, v in self.chunks.items()}:
            return None
        for offsets, chunk in wanted.items():
            chunk.copy_(self.chunks[offsets])
        return shard

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<optimizer state of shape {list(self.shape)}, {len(self.chunks)} chunks here>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Scattered, (tuple(self.shape), self.dtype), {"chunks": self.chunks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.chunks = state["chunks"]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name = op.overloadpacket.__name__
        if name not in ("detach", "clone", "_to_copy", "new_empty"):  # what staging a save does
            raise _C.Error(
                f"{name} cannot be applied to sharded optimizer state, which only "
                "torch.distributed.checkpoint can read. OSS.state_dict() gives ordinary tensors."
            )
        result = cls(args[0].shape, args[0].dtype)
        if name != "new_empty":
            result.chunks = {k: op(v, **kwargs or {}) for k, v in args[0].chunks.items()}
        return result

    # The protocol of torch.distributed.checkpoint, which is slow to import.

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(torch.Size(k), v.shape) for k, v in self.chunks.items()]

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(self.dtype), self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        return self.chunks[tuple(index.offset)]
