"""Fetches the batch at a run's position."""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import Subset

from instep import _C
from instep._comm.peers import Peers
from instep._data import sampler as sampling
from instep._data import seeding
from instep._data.epoch import share_of
from instep._data.sampler import GlobalBatchSampler
from instep._data.shares import MicroBatch, Sharing, deal
from instep._data.weighting import Share
from instep._state import generators
from instep._state.generators import Bases
from instep._state.packing import pack, unpack
from instep._tensors import to_bytes


class Position(NamedTuple):
    """What has been trained. ``seen`` counts the epoch's samples, or a stream's steps."""

    step: int = 0
    epoch: int = 0
    seen: int = 0
    has_begun: bool = False  # whether the script's code for the epoch's start has run


class Batch(NamedTuple):
    data: Any
    samples: int  # of all ranks
    share: Share | None  # None if all ranks' are equal


class Cut(NamedTuple):
    """A global batch, as micro-batches."""

    mine: list[MicroBatch]
    counts: tuple[int, ...]  # of each rank's
    samples: int  # of all ranks. For a stream, its batches.
    is_tied: bool
    is_full: bool  # whether it is as large as most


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
        self.micro_batch_size: int | None = None
        self.is_tied = False  # whether every rank must get as many micro-batches
        self.cut: Cut | None = None  # the last

    def state_dict(self) -> dict[str, Any]:
        flags = {"is_in_stream": self.is_in_stream, "has_ended": self._has_ended}
        with seeding.collating(self.loader, knows_indices=False):  # torchdata's may begin a pass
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

    def prepare(self, position: Position, bases: Bases, cuts: bool) -> bool:
        """Before each fetch, which ``cuts`` or not. Returns whether it drew random numbers."""
        if is_new := self._batches is None and not self._has_ended:
            self._begin_pass()
        return is_new

    def _begin_pass(self, knows_indices: bool = False) -> None:
        with seeding.collating(self.loader, knows_indices):
            self._batches = iter(self.loader)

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
        data = mine[0] if mine else unpack("batch", packed, trusted=self._any_batch)
        return Batch(data, 1, Share(len(mine), 1, True))

    def fetch_cut(self, position: Position, peers: Peers) -> Cut | None:
        """Collective. A stream's batch is its rank's one micro-batch."""
        if (batch := self.fetch(position, peers)) is None:
            return None
        count = 1 if batch.share is None else batch.share.samples
        counts = tuple(own[0] for own in peers.exchange(bytes([count]))) or (1,) * peers.size
        mine = [MicroBatch(sum(counts[: peers.rank]), 0, 1)] * count
        self.cut = Cut(mine, counts, sum(counts), self.is_tied, False)
        return self.cut

    def next_micro_batch(self) -> Any:
        assert self._fetched is not None
        return self._fetched.data

    def tie(self) -> None:
        self.is_tied = True

    def set_counts(self, counts: tuple[int, ...]) -> None:
        """Of each rank's micro-batches, from the next step on."""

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
        self.sampler, self.micro_batch_size = sampler, sampler.micro_batch_size
        self._passes = 0
        self._asked: sampling.Pass | None = None  # of the pass under way
        self._counts: tuple[int, ...] | None = None
        self._unfetched: list[MicroBatch] = []  # of the last cut, and not yet fetched

    def start(self) -> tuple[int, int]:
        return self.sampler._passes.placed

    def settings(self) -> dict[str, Any]:
        settings, dataset, subset = sampling.settings_of(self.sampler), self.sampler.dataset, 0
        while isinstance(dataset, Subset):
            indices = torch.as_tensor(dataset.indices, dtype=torch.int64, device="cpu")
            subset = zlib.crc32(to_bytes(indices.contiguous()), subset)
            dataset = dataset.dataset  # type: ignore[assignment]
        settings["micro_batch_size"] = self.sampler.micro_batch_size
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
        sampling.adopt(self.sampler, saved)
        if saved["batch_size"] == own["batch_size"]:
            return []
        sizes = f"was {saved['batch_size']} and is now {own['batch_size']}"
        return [f"the batch size {sizes}. The epoch goes on with the samples that are left."]

    def steps_left(self, position: Position) -> int:
        return sampling.epoch_of(self.sampler).steps_after(position.seen)

    def _samples(self, position: Position) -> int:
        return sampling.epoch_of(self.sampler).batch_after(position.seen)

    def _sharing(self) -> Sharing:
        counts = None if self.is_tied else self._counts
        return Sharing(self._place[1], self.sampler.micro_batch_size, self.is_tied, counts)

    @functools.cached_property
    def _place(self) -> tuple[int, int]:
        return sampling.place_of(self.sampler)

    def indices(self, position: Position) -> list[int]:
        order, seen = sampling.order_of(self.sampler, position.epoch), position.seen
        mine = deal(self._samples(position), self._sharing())[self._place[0]]
        return [index for own in mine for index in order.between(seen + own.start, seen + own.stop)]

    def prepare(self, position: Position, bases: Bases, cuts: bool) -> bool:
        asked = bases, self._sharing(), not cuts
        # A look at a loader with persistent workers restarts the one iterator that it has.
        is_undisturbed = self._passes == self.sampler._passes.count
        if self._batches is not None and asked == self._asked and is_undisturbed:
            for _ in self._unfetched:  # the script has skipped the last step's loop
                self._next()
            has_drawn, self._unfetched = bool(self._unfetched), []
            return has_drawn
        self._asked, self._unfetched = sampling.Pass(*asked), []
        sampling.move(self.sampler, position.epoch, position.seen, self._asked)
        # A subclass may hand the loader other indices than the sampler's.
        self._begin_pass(type(self.sampler).__iter__ is GlobalBatchSampler.__iter__)
        # A loader without workers begins its pass only at the first fetch.
        self._passes = self.sampler._passes.count
        return True

    def _next(self) -> Any:
        assert self._batches is not None
        data = next(self._batches)
        self._passes = self.sampler._passes.count
        return data

    def fetch(self, position: Position, peers: Peers) -> Batch:
        samples = self._samples(position)
        return Batch(self._next(), samples, share_of(samples, *self._place))

    def fetch_cut(self, position: Position, peers: Peers) -> Cut:
        assert self._asked is not None
        samples = self._samples(position)
        dealt = deal(samples, self._asked.sharing)
        mine, is_full = dealt[self._place[0]], samples == self.sampler.batch_size
        self._unfetched, self._position = list(mine), position
        self.cut = Cut(mine, tuple(map(len, dealt)), samples, self.is_tied, is_full)
        return self.cut

    def next_micro_batch(self) -> Any:
        assert self._asked is not None
        if self._passes != self.sampler._passes.count:
            raise _C.Error("Run's loader was read in the middle of a step. Read it between steps.")
        start = self._position.seen + self._unfetched.pop(0).start
        if not self.loader.num_workers:  # as a worker would be seeded
            number = generators.number_for("samples", self._position.epoch) + start
            generators.seed(self._asked.bases, number)
        return self._next()

    def set_counts(self, counts: tuple[int, ...]) -> None:
        self._counts = counts

    def put_back(self, position: Position) -> None:
        self.leave(position)

    def leave(self, position: Position) -> None:
        self._batches = None
        sampling.move(self.sampler, position.epoch, position.seen)


def cursor_for(loader: Any) -> Cursor:
    sampler = getattr(loader, "batch_sampler", None)
    if type(loader).__module__.startswith("accelerate."):  # it has a state_dict, but no position
        raise TypeError(
            "Run needs a loader that accelerate has not prepared. Use DataLoader(dataset, "
            "batch_sampler=instep.GlobalBatchSampler(...)), and move each batch to the device."
        )
    if getattr(loader, "in_order", True):
        if isinstance(sampler, GlobalBatchSampler):
            return SamplerCursor(loader, sampler)
        if all(callable(getattr(loader, n, None)) for n in ("state_dict", "load_state_dict")):
            return Cursor(loader)
    raise TypeError(
        "Run needs DataLoader(dataset, batch_sampler=instep.GlobalBatchSampler(...)), or a loader "
        "with state_dict() and load_state_dict(), with its batches in order."
    )
