"""Fetches the batch at a run's position."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import Subset

from instep._comm.peers import Peers, to_bytes
from instep._data import sampler as sampling
from instep._data.sampler import GlobalBatchSampler
from instep._state.generators import Bases
from instep._state.packing import pack, unpack


class Position(NamedTuple):
    """What has been trained. ``seen`` counts the epoch's samples, or a stream's steps."""

    step: int = 0
    epoch: int = 0
    seen: int = 0
    has_begun: bool = False  # whether the script's code for the epoch's start has run


class Batch(NamedTuple):
    data: Any
    samples: int  # of all ranks
    weight: int | None  # this rank's, or None if all ranks' are equal


class Cursor:
    """Over a loader that has ``state_dict`` and ``load_state_dict``, or a subclass's."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.stream: Cursor | None = self  # what a checkpoint keeps besides the position
        self.is_in_stream = False  # whether any rank's has begun and not ended
        self._has_ended = False  # this rank's, while another's goes on
        self._batches: Iterator[Any] | None = None
        self._fetched: Batch | None = None
        self._unused: Batch | None = None
        self._last: list[Any] = []

    def state_dict(self) -> dict[str, Any]:
        flags = {"is_in_stream": self.is_in_stream, "has_ended": self._has_ended}
        return {"loader": self.loader.state_dict(), **flags}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state["loader"])
        self.is_in_stream, self._has_ended = state["is_in_stream"], state["has_ended"]
        self._batches = self._unused = None

    def start(self) -> tuple[int, int]:
        """The epoch and the samples seen, for a run without a checkpoint."""
        return 0, 0

    def settings(self) -> dict[str, Any]:
        """All that decides the batches."""
        return {"loader": "a stream"}

    def adopt(self, saved: Mapping[str, Any], is_same_script: bool) -> list[str]:
        """Raises ValueError if a position under those settings means nothing under today's."""
        if ("loader" in saved) != (self.stream is not None):
            raise ValueError("only one of the two reads its data with a GlobalBatchSampler.")
        return []

    def steps_left(self, position: Position) -> int | None:
        return None

    def indices(self, position: Position) -> list[int]:
        """This rank's samples in the next step, if they have indices."""
        return []

    def prepare(self, position: Position, bases: Bases) -> bool:
        """Before each ``fetch``. Returns whether it may have drawn random numbers."""
        if is_new := self._batches is None and not self._has_ended:
            self._batches = iter(self.loader)
        return is_new

    def fetch(self, position: Position, peers: Peers) -> Batch | None:
        """Collective. A rank whose stream has ended gets another's batch, with no weight."""
        self._fetched, self._unused = self._unused or self._fetch_new(peers), None
        return self._fetched

    def _fetch_new(self, peers: Peers) -> Batch | None:
        batches = () if self._has_ended or self._batches is None else self._batches
        mine = list(itertools.islice(batches, 1))
        has_batch = peers.exchange(bytes([len(mine)]))
        self.is_in_stream = bool(mine or has_batch)
        self._has_ended = self.is_in_stream and not mine
        if not self.is_in_stream:
            self._batches = None
            return None
        self._last = mine or self._last
        if not has_batch:
            return Batch(mine[0], 1, None)
        lender = has_batch.index(b"\1")
        packed = peers.broadcast(pack("batch", mine[0]) if mine else None, lender, keeps=not mine)
        if mine:
            return Batch(mine[0], 1, 1)
        return Batch(unpack("batch", packed, trusted=self._any_batch), 1, 0)

    def _any_batch(self) -> object:
        """The classes in it may come from a peer. A rank may have resumed after its last."""
        if not self._last:
            state = self.loader.state_dict()
            self._last = list(itertools.islice(self.loader, 1))
            self.loader.load_state_dict(state)
        return self._last

    def put_back(self, position: Position) -> None:
        """The loop was left before it used the last batch."""
        self._unused = self._fetched

    def leave(self, position: Position) -> None:
        """The next ``fetch``, if any, is in another epoch. A stream that has not ended goes on."""


class SamplerCursor(Cursor):
    def __init__(self, loader: Any, sampler: GlobalBatchSampler) -> None:
        super().__init__(loader)
        self.stream = None
        self.sampler = sampler
        self._passes = 0

    def start(self) -> tuple[int, int]:
        return self.sampler._placed

    def settings(self) -> dict[str, Any]:
        settings, dataset, subset = sampling.settings_of(self.sampler), self.sampler.dataset, 0
        while isinstance(dataset, Subset):
            indices = torch.as_tensor(dataset.indices, dtype=torch.int64, device="cpu")
            subset = zlib.crc32(to_bytes(indices.contiguous()), subset)
            dataset = dataset.dataset  # type: ignore[assignment]
        return settings | ({"subset": subset} if dataset is not self.sampler.dataset else {})

    def adopt(self, saved: Mapping[str, Any], is_same_script: bool) -> list[str]:
        super().adopt(saved, is_same_script)
        if is_same_script:  # it may have derived them from the clock or the number of ranks
            self.sampler.batch_size, self.sampler.seed = saved["batch_size"], saved["seed"]
        own = self.settings()
        if saved.get("subset", own.get("subset")) != own.get("subset"):
            raise ValueError(
                "the data set is a Subset with other indices than it had. Give random_split a "
                "seeded generator, so that every start makes the same split."
            )
        for name in ("samples", "shuffle", "seed", "drop_last"):
            if saved[name] != own[name]:
                raise ValueError(
                    f"the sampler has {name}={own[name]}, but its state was saved with "
                    f"{name}={saved[name]}."
                )
        if saved["batch_size"] == own["batch_size"]:
            return []
        sizes = f"was {saved['batch_size']} and is now {own['batch_size']}"
        return [f"the batch size {sizes}. The epoch goes on with the samples that are left."]

    def steps_left(self, position: Position) -> int:
        end = sampling.end_of_epoch(self.sampler, position.seen)
        return max(0, -((position.seen - end) // self.sampler.batch_size))

    def _samples(self, position: Position) -> int:
        return min(self.sampler.batch_size, len(self.sampler.dataset) - position.seen)

    def indices(self, position: Position) -> list[int]:
        share = sampling.share_of(self._samples(position), *sampling.place_of(self.sampler))
        return self.sampler._order(position.epoch)[position.seen :][share].tolist()

    def prepare(self, position: Position, bases: Bases) -> bool:
        # A look at a loader with persistent workers restarts the one iterator that it has.
        if self._batches is not None and self._passes == self.sampler._passes:
            return False
        sampling.move(self.sampler, position.epoch, position.seen, bases)
        self._batches, self._place = iter(self.loader), sampling.place_of(self.sampler)
        return True

    def fetch(self, position: Position, peers: Peers) -> Batch:
        assert self._batches is not None
        data, samples = next(self._batches), self._samples(position)
        self._passes = self.sampler._passes
        rank, size = self._place
        if samples % size == 0:
            return Batch(data, samples, None)
        share = sampling.share_of(samples, rank, size)
        return Batch(data, samples, share.stop - share.start)

    def put_back(self, position: Position) -> None:
        self.leave(position)

    def leave(self, position: Position) -> None:
        self._batches = None
        sampling.move(self.sampler, position.epoch, position.seen, None)


def cursor_for(loader: Any) -> Cursor:
    sampler = getattr(loader, "batch_sampler", None)
    if getattr(loader, "in_order", True):
        if isinstance(sampler, GlobalBatchSampler):
            return SamplerCursor(loader, sampler)
        if all(callable(getattr(loader, n, None)) for n in ("state_dict", "load_state_dict")):
            return Cursor(loader)
    raise TypeError(
        "Run needs DataLoader(dataset, batch_sampler=instep.GlobalBatchSampler(...)), or a loader "
        "with state_dict() and load_state_dict(), with its batches in order."
    )
