"""The rules for members and for steps, driven through seeded orders of deaths and messages."""

import dataclasses
import itertools
import random

import pytest

from instep._elastic import membership
from instep._elastic.membership import Exit, Fate, Peer
from instep._run.commit import Position, Status, decide


@dataclasses.dataclass
class Rank:
    member: membership.Member | None  # None until it is admitted
    phase: str = "agreeing"  # then "connecting" and "connected"; or "waiting", or "gone"
    fate: Fate = Fate.RUNNING
    known: dict = dataclasses.field(default_factory=dict)
    attempts: set = dataclasses.field(default_factory=set)
    exit: Exit | None = None


class World:
    """Any rank may be arbitrarily slow, hear old news, and time out at any moment."""

    def __init__(self, size):
        names = [f"r{number}" for number in range(size)]
        self.ranks = {name: Rank(membership.founder(name, names)) for name in names}
        self.trained = set(names)  # those that hold the model
        self.side = {}

    def live(self):
        return [name for name, rank in self.ranks.items() if rank.phase != "gone"]

    def reach(self, first, second):
        return self.side.get(first, 0) == self.side.get(second, 0)

    def hear(self, name, other):
        theirs = self.ranks[other]
        if self.reach(name, other):
            proposal, fate = theirs.member and theirs.member.proposal, theirs.fate
            if fate is Fate.VANISHED:  # whatever it published last went with its host
                if proposal and name in proposal.evicted:  # which took a timeout of silence
                    fate = Fate.OVERDUE
                proposal = self.ranks[name].known.get(other, Peer()).proposal
            self.ranks[name].known[other] = Peer(proposal, fate)

    def end(self, name, fate):
        self.ranks[name].phase, self.ranks[name].fate = "gone", fate

    def is_whole(self, name):
        """Whether every member of its group is there, so that it can train."""
        proposal = self.ranks[name].member.proposal
        return all(
            self.ranks[other].phase in ("connecting", "connected")
            and self.ranks[other].member.proposal == proposal
            and self.reach(name, other)
            for other in proposal.members
        )

    def act(self, name, is_overdue=False):
        rank = self.ranks[name]
        if rank.phase == "waiting":
            member = membership.newcomer(name, rank.known)
        elif rank.phase != "connected":
            member = membership.advance(rank.member, rank.known, is_overdue)
        elif self.is_whole(name):
            self.trained |= {name} if self.trained & {*rank.member.proposal.members} else set()
            return
        else:
            member = membership.after_failure(rank.member)
        if isinstance(member, Exit):
            rank.exit = member
            self.end(name, Fate.ENDED)
        elif member is not None:
            self.take(rank, member)

    def take(self, rank, member):
        if rank.member is None or member.proposal != rank.member.proposal:
            rank.phase = "agreeing"
        rank.member, proposal = member, member.proposal
        if rank.phase == "agreeing" and membership.is_agreed(member, rank.known):
            assert proposal not in rank.attempts, "the store would hold stale addresses"
            rank.member, rank.phase = membership.connecting(member), "connecting"
            rank.attempts.add(proposal)
        elif rank.phase == "connecting" and all(
            proposal in self.ranks[other].attempts for other in proposal.members
        ):
            rank.member, rank.phase = membership.connected(member), "connected"

    def admit(self, name):
        rank = self.ranks[name]
        waiting = [other for other, theirs in self.ranks.items() if theirs.phase == "waiting"]
        waiting = [other for other in waiting if other not in rank.member.proposal.members]
        if rank.phase == "connected" and waiting:
            self.take(rank, membership.after_failure(rank.member, waiting))

    def training(self):
        connected = (name for name in self.live() if self.ranks[name].phase == "connected")
        return {
            self.ranks[name].member.proposal.members for name in connected if self.is_whole(name)
        }

    def settle(self, has_timeouts=False):
        for turn in range(30):
            for name, other in itertools.product(self.live(), self.ranks):
                self.hear(name, other)
            for name in self.live():
                self.act(name, has_timeouts and turn % 8 == 7)


def disturb(world, rng, has_timeouts):
    for _ in range(rng.randrange(400)):
        if not world.live():
            return
        name, dice = rng.choice(world.live()), rng.random()
        if dice < 0.5:
            world.hear(name, rng.choice(list(world.ranks)))
        elif dice < 0.96:
            world.act(name, has_timeouts and rng.random() < 0.1)
        elif dice < 0.968:
            world.end(name, Fate.VANISHED if rng.random() < 0.5 else Fate.ENDED)
        elif dice < 0.976:
            world.ranks[f"r{len(world.ranks)}"] = Rank(None, "waiting")
        elif dice < 0.99 and world.ranks[name].member:
            world.admit(name)
        elif has_timeouts:
            world.side = {other: rng.randrange(2) for other in world.ranks if rng.random() < 0.8}
        assert len([members for members in world.training() if world.trained & {*members}]) <= 1


@pytest.mark.parametrize("seed", range(4))
def test_no_two_groups_ever_train_at_once(seed):
    for case in range(150):
        rng = random.Random(1000 * seed + case)
        world = World(rng.randint(2, 6))
        disturb(world, rng, has_timeouts=True)
        world.settle(has_timeouts=True)
        assert len([members for members in world.training() if world.trained & {*members}]) <= 1


@pytest.mark.parametrize("seed", range(4))
def test_without_timeouts_all_survivors_go_on_together_whoever_dies(seed):
    for case in range(100):
        rng = random.Random(1000 * seed + case)
        world = World(rng.randint(1, 6))
        disturb(world, rng, has_timeouts=False)
        world.settle()
        assert [rank.exit for rank in world.ranks.values() if rank.exit] == []
        members = {name for name in world.live() if world.ranks[name].phase != "waiting"}
        if members & world.trained:
            (group,) = (set(group) for group in world.training() if world.trained & {*group})
            assert group >= members & world.trained


@pytest.mark.parametrize("size", range(2, 6))
def test_after_a_partition_the_larger_side_goes_on_or_that_of_rank_0(size):
    for sides in itertools.product([0, 1], repeat=size - 1):
        world = World(size)
        world.settle()
        world.side = dict(zip(world.ranks, (0, *sides), strict=True))
        world.settle(has_timeouts=True)
        winner = int(2 * sum(sides) > size)
        assert world.training() == {tuple(n for n, side in world.side.items() if side == winner)}


def test_an_evicted_rank_does_not_go_on_once_those_who_evicted_it_have_vanished():
    world = World(3)
    world.settle()
    world.side = {"r2": 1}
    world.ranks["r2"].phase = "gone"  # frozen
    world.settle(has_timeouts=True)
    assert world.training() == {("r0", "r1")}
    for name in ("r0", "r1"):
        world.end(name, Fate.VANISHED)
    world.side, world.ranks["r2"].phase = {}, "connected"
    world.settle()
    assert world.ranks["r2"].exit is Exit.NO_QUORUM


def test_all_ranks_end_with_the_state_of_one_that_came_furthest():
    offers = [None, Position(3, 0, 24, True), Position(4, 0, 32, True)]
    kinds = [Status(offer, is_doubtful=doubt) for offer in offers for doubt in (False, True)]
    for statuses in itertools.product(kinds, repeat=3):
        verdict = decide([Status.decode(status.encode()) for status in statuses])
        if not any(status.position for status in statuses):
            assert verdict.source is None
            continue
        # Each doubtful rank may hold a model of its own.
        states = [(s.position, rank if s.is_doubtful else -1) for rank, s in enumerate(statuses)]
        after = {states[verdict.source if r in verdict.behind else r] for r in range(3)}
        assert after == {states[verdict.source]}
        assert statuses[verdict.source].position == max(
            filter(None, (s.position for s in statuses))
        )
        assert all(states[rank] != states[verdict.source] for rank in verdict.behind)
