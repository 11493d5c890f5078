"""Shows in each step whether the tensors that no wrapper keeps equal still are."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence

import torch

from instep import _C
from instep._state.packing import digest
from instep._tensors import is_dense, local

# Smaller tensors are joined first, since each digest is several operations and a wait.
_JOINED_BYTES = {True: 1 << 20, False: 32 << 20}  # by whether they are on the CPU


class Checksums:
    """It reads a part's CPU tensors only after a write, so state that lies idle costs nothing.

    Those on a device are always read, since a write through ``.data`` shows only in the values.
    """

    def __init__(self) -> None:
        self._known: dict[str, tuple[int, int]] = {}  # by part: the stamp, and the checksum then

    def of(self, part: str, tensors: Sequence[torch.Tensor]) -> int:
        plain = [local(tensor) for tensor in tensors if is_dense(tensor)]
        stamp = _C.stamp(on_cpu := [tensor for tensor in plain if tensor.is_cpu])
        if part not in self._known or self._known[part][0] != stamp:
            self._known[part] = stamp, _checksum(on_cpu)
        return self._known[part][1] ^ _checksum([t for t in plain if not t.is_cpu])


@torch.no_grad()
def _checksum(tensors: Sequence[torch.Tensor]) -> int:
    return zlib.crc32("".join(map(digest, _joined(tensors))).encode())


def _joined(tensors: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    kinds: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    for alike in kinds.values():
        waiting, size, most = [], 0, _JOINED_BYTES[alike[0].is_cpu]
        for tensor in alike:
            if tensor.nbytes >= most // 4:
                yield tensor
                continue
            waiting.append(tensor.reshape(-1))
            if (size := size + tensor.nbytes) >= most:
                yield torch.cat(waiting)
                waiting, size = [], 0
        if waiting:
            yield torch.cat(waiting)
