"""The table in which an error shows what each rank has."""

from __future__ import annotations

from collections.abc import Sequence

from instep import _C


def factions_of(values: Sequence[str], ranks: Sequence[int]) -> dict[str, list[int]]:
    """The ranks that share each value, in order of first appearance."""
    factions: dict[str, list[int]] = {}
    for value, rank in zip(values, ranks, strict=True):
        factions.setdefault(value, []).append(rank)
    return {value: sorted(members) for value, members in factions.items()}


def tabulate(values: Sequence[str], ranks: Sequence[int]) -> str:
    """``ranks`` says whose each value is."""
    by_rank = dict(zip(ranks, values, strict=True))
    return _C.tabulate([by_rank.get(rank, "") for rank in range(max(ranks) + 1)], "  ").rstrip("\n")
