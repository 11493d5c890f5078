"""Who is in the group after a failure. Pure functions of what the ranks have published.

A proposal only grows, and each rank merges its peers' into its own. Ranks connect once all the
members of a proposal have published exactly that one. A rank that has stayed silent may be training
elsewhere, so to evict it takes a majority of every group that this rank may have been part of.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Mapping, Sequence
from typing import Any

Names = tuple[str, ...]


class Fate(str, enum.Enum):
    RUNNING = "running"  # as far as is known
    ENDED = "ended"  # its last proposal is known
    VANISHED = "vanished"  # with its launcher, so it may have published more than is known
    OVERDUE = "overdue"  # the same, but after a silence in which it may have evicted this rank


@dataclasses.dataclass(frozen=True)
class Proposal:
    number: int  # grows with each failure, so that no connection is tried twice
    admitted: frozenset[tuple[int, int, str]]  # in which proposal, in which order, and who
    ended: frozenset[str] = frozenset()
    vanished: frozenset[str] = frozenset()
    evicted: frozenset[str] = frozenset()

    @functools.cached_property
    def excluded(self) -> frozenset[str]:
        return self.ended | self.vanished | self.evicted

    @functools.cached_property
    def members(self) -> Names:
        """By rank."""
        names = dict.fromkeys(name for _, _, name in sorted(self.admitted))
        return tuple(name for name in names if name not in self.excluded)

    def merged(self, other: Proposal) -> Proposal:
        return Proposal(
            max(self.number, other.number),
            self.admitted | other.admitted,
            self.ended | other.ended,
            self.vanished | other.vanished,
            self.evicted | other.evicted,
        )

    def encode(self) -> list[Any]:
        excluded = self.ended, self.vanished, self.evicted
        return [self.number, sorted(self.admitted), *(sorted(names) for names in excluded)]

    @classmethod
    def decode(cls, fields: Sequence[Any]) -> Proposal:
        number, admitted, *excluded = fields
        return cls(number, frozenset(map(tuple, admitted)), *map(frozenset, excluded))


@dataclasses.dataclass(frozen=True)
class Peer:
    """What is known of a rank, which may be out of date."""

    proposal: Proposal | None = None
    fate: Fate = Fate.RUNNING


@dataclasses.dataclass(frozen=True)
class Member:
    name: str
    proposal: Proposal
    groups: tuple[Names, ...]  # the last that it was in, and those that it has tried to join since


class Exit(enum.Enum):
    EVICTED = enum.auto()
    NO_QUORUM = enum.auto()


def _entries(number: int, names: Sequence[str]) -> frozenset[tuple[int, int, str]]:
    return frozenset((number, order, name) for order, name in enumerate(names))


def founder(name: str, founders: Sequence[str]) -> Member:
    return Member(name, Proposal(0, _entries(0, founders)), (tuple(founders),))


def newcomer(name: str, peers: Mapping[str, Peer]) -> Member | Exit | None:
    """None until a member has admitted it."""
    for proposal in filter(None, (peer.proposal for peer in peers.values())):
        if name in proposal.excluded:
            return Exit.EVICTED
        if name in proposal.members:
            since = min(number for number, _, who in proposal.admitted if who == name)
            seniors = {who for number, _, who in proposal.admitted if number < since}
            return Member(name, proposal, (tuple(m for m in proposal.members if m in seniors),))
    return None


def after_failure(member: Member, newcomers: Sequence[str] = ()) -> Member:
    number = member.proposal.number + 1
    proposal = member.proposal.merged(Proposal(number, _entries(number, newcomers)))
    return dataclasses.replace(member, proposal=proposal)


def advance(member: Member, peers: Mapping[str, Peer], is_overdue: bool) -> Member | Exit:
    """``is_overdue``: the ranks that have not noticed the failure have had their time."""
    proposal = member.proposal
    for name, peer in peers.items():
        if peer.proposal is None or name in proposal.excluded:
            continue
        if member.name in peer.proposal.excluded:
            return Exit.EVICTED
        if name in proposal.members:
            proposal = proposal.merged(peer.proposal)

    # Only of those whose proposals are merged above, since a rank's last may evict this one.
    others = {name: peers.get(name, Peer()) for name in member.proposal.members}
    others = {n: peer for n, peer in others.items() if n in proposal.members and n != member.name}
    ended, vanished, overdue, running = (
        frozenset(name for name, peer in others.items() if peer.fate is fate)
        for fate in (Fate.ENDED, Fate.VANISHED, Fate.OVERDUE, Fate.RUNNING)
    )
    silent = overdue | frozenset(
        name
        for name in running
        if is_overdue and (others[name].proposal or _NOTHING).number < member.proposal.number
    )
    # If none is silent, one has stopped since it answered. A new number shows which.
    number = member.proposal.number + (is_overdue and not silent)
    proposal = proposal.merged(Proposal(number, frozenset(), ended, vanished, silent))
    if not all(has_quorum(proposal, group) for group in member.groups):
        return Exit.NO_QUORUM
    return dataclasses.replace(member, proposal=proposal)


_NOTHING = Proposal(-1, frozenset())


def has_quorum(proposal: Proposal, group: Names) -> bool:
    """Of two equal halves, the one with the lowest rank has it."""
    voters = [name for name in group if name not in proposal.ended]
    if all(name in proposal.members or name in proposal.vanished for name in voters):
        return True
    present = sum(name in proposal.members for name in voters)
    return (2 * present, voters[0] in proposal.members) > (len(voters), False)


def is_agreed(member: Member, peers: Mapping[str, Peer]) -> bool:
    others = (name for name in member.proposal.members if name != member.name)
    return all(peers.get(name, Peer()).proposal == member.proposal for name in others)


def connecting(member: Member) -> Member:
    """From now on the others may have formed this group, even if this rank never finds out."""
    groups = dict.fromkeys([*member.groups, member.proposal.members])
    return dataclasses.replace(member, groups=tuple(groups))


def connected(member: Member) -> Member:
    return dataclasses.replace(member, groups=(member.proposal.members,))
