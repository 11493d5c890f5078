"""A communicator for what ranks say and send to each other between steps."""

from __future__ import annotations

import json

import torch
import torch.distributed as dist

from instep import _C
from instep._comm.bootstrap import Bootstrap
from instep._logger import Logger


class Peers:
    """Every method is collective, unless it says otherwise, and the first connects."""

    def __init__(self, group: dist.ProcessGroup, log: Logger, loop: str) -> None:
        self._call = f"the end of a step of {loop}"
        self.rank, self.size = group.rank(), group.size()
        self._group = group
        self._bootstrap = Bootstrap(group, log, _C.Holder.LOOP)
        self._comm = self._bootstrap.new_communicator()

    def exchange(self, mine: bytes) -> list[bytes]:
        """Every rank's message, or nothing if all are equal, which takes one round."""
        messages = self._comm.agree(self._call, [], mine)
        self._comm.count_call()
        return messages

    def broadcast(
        self, tensors: dict[str, torch.Tensor] | None, root: int, keeps: bool = True
    ) -> dict[str, torch.Tensor]:
        """The root's dense tensors, on the CPU. Unless a rank ``keeps`` them, it gets none."""
        listing = [(k, list(t.shape), str(t.dtype)) for k, t in (tensors or {}).items()]
        mine = json.dumps(listing).encode()
        messages = self.exchange(mine)
        received = {}
        for key, shape, dtype in json.loads(messages[root] if messages else mine):
            if tensors is not None and self.rank == root:
                tensor = tensors[key].cpu().contiguous()
            else:
                kind = getattr(torch, dtype.removeprefix("torch."))
                tensor = torch.empty(shape, dtype=kind, device="cpu")
            if tensor.numel():
                self._comm.broadcast(tensor, root)
            if keeps:
                received[key] = tensor
        return received

    def _shares_memory(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu and self._bootstrap.transport == "shm"

    def all_to_all(self, output: torch.Tensor, rows: torch.Tensor) -> None:
        """Both have a row for each rank. On one host it is faster than any backend's."""
        if self._shares_memory(rows):
            self._comm.all_to_all(output, rows, [rows[0].nbytes] * self.size)
        else:
            dist.all_to_all_single(output, rows, group=self._group)

    def all_gather(self, output: torch.Tensor, row: torch.Tensor) -> None:
        if self._shares_memory(row):
            self._comm.all_gather(output, row)
        else:
            dist.all_gather(list(output.chunk(self.size)), row, group=self._group)

    def await_device(self, device: torch.device) -> None:
        """Not collective. Waits for the current stream, and raises if a rank is lost meanwhile."""
        self._comm.await_device(device)
