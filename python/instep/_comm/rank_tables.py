"""The table in which an error shows what each rank has."""

from __future__ import annotations

from collections.abc import Sequence

from instep import _C


def group_ranks(values: Sequence[str], ranks: Sequence[int]) -> dict[str, list[int]]:
    """The ranks that share each value, in order of first appearance."""
    by_value: dict[str, list[int]] = {}
    for value, rank in zip(values, ranks, strict=True):
        by_value.setdefault(value, []).append(rank)
    return {value: sorted(members) for value, members in by_value.items()}


def format_by_rank(values: Sequence[str], ranks: Sequence[int]) -> str:
    """``ranks`` says whose each value is."""
    by_rank = dict(zip(ranks, values, strict=True))
    return _C.format_by_rank(
        [by_rank.get(rank, "") for rank in range(max(ranks) + 1)], "  "
    ).rstrip("\n")
