"""Which sample comes at each place of an epoch, with no table as long as the data set."""

from __future__ import annotations

import torch

from instep._state.generators import number_for

# The number that a stored position gives to the order that it counts in.
TABLE, KEYED = 1, 2

_BLOCK = 16384  # places that are worked out at once
_LONGEST_TABLE = 65536  # below which a keyed permutation has too few bits to mix well
_ROUNDS = 8
_MULTIPLIERS = (-0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)  # splitmix64's, as signed numbers


class Order:
    """``totals`` are the running sums of the weights, if samples are drawn by weight."""

    def __init__(
        self, length: int, seed: int | None, epoch: int, kind: int, totals: torch.Tensor | None
    ) -> None:
        self._length = length
        self._key = seed, epoch
        self._totals = totals
        self._table = None
        if totals is None and seed is not None and (kind == TABLE or length <= _LONGEST_TABLE):
            generator = torch.Generator().manual_seed((seed + epoch) % 2**64)
            self._table = torch.randperm(length, generator=generator, device="cpu")
        self._number = -1
        self._block: list[int] = []

    def between(self, start: int, stop: int) -> list[int]:
        found: list[int] = []
        while start < stop:
            number, offset = divmod(start, _BLOCK)
            if number != self._number:
                self._number, self._block = number, self._work_out(number).tolist()
            found += self._block[offset : offset + stop - start]
            start += _BLOCK - offset
        return found

    def _work_out(self, number: int) -> torch.Tensor:
        start, stop = number * _BLOCK, min((number + 1) * _BLOCK, self._length)
        if self._table is not None:
            return self._table[start:stop]
        if self._totals is not None:
            generator = torch.Generator().manual_seed(number_for(*self._key) + number)
            draws = torch.rand(stop - start, generator=generator, dtype=torch.float64, device="cpu")
            return torch.searchsorted(self._totals, draws * self._totals[-1], right=True)
        places = torch.arange(start, stop, device="cpu")
        return places if self._key[0] is None else permute(places, self._length, self._key)


def permute(places: torch.Tensor, length: int, key: object) -> torch.Tensor:
    """A Feistel network over the next power of two, repeated until a value is below ``length``."""
    bits = (length - 1).bit_length()
    keys = [number_for(key, number) for number in range(_ROUNDS)]
    found, pending = places.clone(), torch.arange(len(places), device="cpu")
    while len(pending):
        values, low_bits = found[pending], bits // 2
        for round_key in keys:
            high_bits, low = bits - low_bits, values & (2**low_bits - 1)
            mixed = (low + round_key) * _MULTIPLIERS[0]
            mixed = (mixed ^ (mixed >> 29)) * _MULTIPLIERS[1]
            high = ((values >> low_bits) ^ (mixed >> 32)) & (2**high_bits - 1)
            values, low_bits = (low << high_bits) | high, high_bits
        found[pending] = values
        pending = pending[values >= length]
    return found
