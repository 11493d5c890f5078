"""The table in which an error shows what each rank has."""

from __future__ import annotations

from collections.abc import Sequence

from instep import _C

_MOST_ROWS = 8


def factions_of(values: Sequence[str], ranks: Sequence[int]) -> dict[str, list[int]]:
    """The ranks that share each value, in order of first appearance."""
    factions: dict[str, list[int]] = {}
    for value, rank in zip(values, ranks, strict=True):
        factions.setdefault(value, []).append(rank)
    return {value: sorted(members) for value, members in factions.items()}


def tabulate(values: Sequence[str], ranks: Sequence[int]) -> str:
    rows = [(f"{_C.name_ranks(who)}:", value) for value, who in factions_of(values, ranks).items()]
    width = max(len(who) for who, _ in rows[:_MOST_ROWS])
    lines = [f"  {who:{width}} {value}" for who, value in rows[:_MOST_ROWS]]
    if len(rows) > _MOST_ROWS:
        lines.append(f"  and {len(rows) - _MOST_ROWS} more")
    return "\n".join(lines)
