"""The loops of an entered ``Run``, which move its position."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from instep import _C
from instep._data.cursor import Position
from instep._logger import raise_logged
from instep._loops.batches import READS_AHEAD, Batches, PrefetchCheck
from instep._loops.micro_batches import MicroBatching, Step
from instep._loops.session import Session
from instep._recovery import progress, rounds

NOT_ENTERED = "use Run in a with statement: `with Run(...) as run:`."


class Loop:
    """A step is closed only when the script asks for more, since that is collective."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._cursor = session.cursor
        self._log = session.state.ddp.logger
        self._thread = threading.get_ident()
        self._micro_batching: MicroBatching | None = None
        self._prefetch_check: PrefetchCheck | None = None
        self._samples = 0  # of the open step
        self._has_looped = False
        self._has_left_step = False  # the open one, by `break`
        self._has_ended_epoch = False  # whose code at the end is still running
        self._was_left = False  # by the script's choice
        self.is_over = False  # once the Run has been left

    @property
    def step(self) -> int:
        session = self.session
        return session.position.step + (self._has_left_step and session.steps.has_run())

    def position_after_open_step(self) -> Position:
        session = self.session
        step, epoch, seen, _ = session.position
        if session.steps.is_open and session.steps.has_run():
            return Position(step + 1, epoch, seen + self._samples, True)
        return session.position

    def epochs(self, count: int) -> Batches:
        left = max(0, count - self.session.position.epoch - self._has_ended_epoch)
        return Batches(self._epochs(count), left, lambda: self._leave_epochs)

    def rest_of_epoch(self, cuts: bool) -> Batches:
        """Its steps, as micro-batches if it ``cuts``."""
        position = self.position_after_open_step()
        if self._has_ended_epoch:
            position = Position(position.step, position.epoch + 1)
        left = 0 if self.session.replay.is_past_loop else self._cursor.steps_left(position)
        return Batches(self._rest_of_epoch(cuts), left, self._prepare_break)

    def steps_until(self, total: int) -> Batches:
        return Batches(self._steps_until(total), max(0, total - self.step), self._prepare_break)

    def finish(self) -> None:
        self._close_step_and_epoch()
        self.session.finish(self._was_left)

    def _begin(self) -> None:
        session = self.session
        if session.saves is not None and not self._has_looped:
            written = session.saves.saver.about["written"]
            for note in session.state.changes.keep_new_writes(written):
                session.say("warning", note, "changed")
        self._has_looped = True

    def _epochs(self, count: int) -> Iterator[int]:
        session = self.session
        self._close_step_and_epoch()
        self._begin()
        if session.saves is not None:
            session.saves.forget_break()
        if not session.replay.begin_epochs(count, session.position):
            return
        while session.position.epoch < count:
            session.seeds.for_place("start", session.position.epoch)
            yield session.position.epoch
            if session.replay.is_past_loop:
                return
            self._next_epoch()
            session.meet(rounds.EPOCH_END, is_final=session.position.epoch >= count)
        session.seeds.for_place("after", count)

    def _steps_until(self, total: int) -> Iterator[Any]:
        session = self.session
        self._close_step()
        self._begin()
        if self.step >= total or session.replay.is_past_loop:
            session.replay.reload(is_last=False)
            return
        while self.step < total:
            before = session.position
            yield from self._rest_of_epoch(True, total)
            if self._has_ended_epoch and session.position.seen == 0 and before.step == self.step:
                message = "the loader has no batch, so no step can be made."
                raise_logged(self._log, _C.Error(message))
        session.seeds.for_place("after", total)

    def _rest_of_epoch(self, cuts: bool, total: int | None = None) -> Iterator[Any]:
        session, cursor, steps = self.session, self._cursor, self.session.steps
        if threading.get_ident() != self._thread:
            raise_logged(self._log, _C.Error(READS_AHEAD))
        self._close_step_and_epoch()
        self._begin()
        session.replay.reload(is_last=True)
        if session.replay.is_past_loop:
            return
        is_last = self._enter_epoch(cuts)
        while not is_last and (opened := self._open_step(cuts)):
            on_break = self._prepare_break()
            try:
                yield opened.pop()  # so that only the script holds it
            except GeneratorExit:
                on_break()
                raise
            if not steps.is_open:  # a later call has closed it
                return
            if self._prefetch_check and steps.on_backward is not None and not steps.has_run():
                self._prefetch_check.note_skip(sys._getframe())
            self._close_step(has_come_round=True)
            is_last = cursor.steps_left(session.position) == 0
            if session.position.step == total:
                session.meet(rounds.STEP_END, is_final=True)
                progress.own().is_in_step = False
                return
            if steps.on_backward is None or is_last:  # until then, the position is in doubt
                session.meet(rounds.STEP_END, is_last)
        steps.on_backward, self._has_ended_epoch = None, True
        progress.own().is_in_step = False
        session.seeds.for_place("end", *session.position[:2])

    def _enter_epoch(self, cuts: bool) -> bool:
        """Returns whether it has no step left."""
        session, cursor = self.session, self._cursor
        if not session.position.has_begun:
            cursor.leave(session.position)
        session.position = session.position._replace(has_begun=True)
        self._was_left, self._prefetch_check = False, None
        is_last = cursor.steps_left(session.position) == 0
        session.meet(rounds.EPOCH_START, is_last)
        if cuts:
            self._micro_batching = self._micro_batching or MicroBatching(session)
            self._micro_batching.buffers.share()
        return is_last

    def _open_step(self, cuts: bool) -> list[Any]:
        """Returns what the script gets, or nothing at a stream's end."""
        session, position, own = self.session, self.session.position, progress.own()
        own.is_in_step = True
        if own.suspects(position.step):
            own.note_samples(self._cursor.indices(position))
        if session.saves is not None:
            session.saves.forget_break()
        session.seeds.for_step(position.step)
        if self._cursor.prepare(position, session.seeds.own, cuts):
            session.seeds.for_step(position.step)
        return self._open_cut() if cuts else self._open_batch()

    def _open_batch(self) -> list[Any]:
        session = self.session
        if (batch := self._cursor.fetch(session.position, session.rounds.peers)) is None:
            return []
        if self._prefetch_check is None:
            self._prefetch_check = check = PrefetchCheck(batch.data)
            session.steps.on_backward = functools.partial(self._refuse_prefetching, check)
        self._samples, self._has_left_step = batch.samples, False
        session.steps.open(batch.share)
        return [batch.data]

    def _open_cut(self) -> list[Any]:
        session = self.session
        assert self._micro_batching is not None
        if (cut := self._cursor.fetch_cut(session.position, session.rounds.peers)) is None:
            return []
        self._samples, self._has_left_step = 1 if self._cursor.stream else cut.samples, False
        session.steps.open(None)
        if session.seeds.own != session.seeds.common or self._cursor.stream:
            session.seeds.for_micro_batch(session.position.step)
        return [Step(self._micro_batching, cut)]

    def _refuse_prefetching(self, check: PrefetchCheck) -> None:
        self.session.steps.on_backward = None
        if check.reads_ahead():
            raise_logged(self._log, _C.Error(READS_AHEAD))

    def _prepare_break(self) -> Callable[[], None]:
        return functools.partial(self._leave_step, self.session.position)

    def _leave_step(self, position: Position) -> None:
        """A generator may be collected long after its step."""
        session = self.session
        is_current = not self.is_over and session.position is position
        if is_current and session.steps.is_open and not self._has_left_step:
            self._has_left_step = self._was_left = True
            after = self.position_after_open_step()
            if session.saves is not None:
                session.saves.note_break(after)
            session.seeds.for_place("end", *after[:2])

    def _leave_epochs(self) -> None:
        session, self._was_left = self.session, True
        if self._has_ended_epoch and session.saves is not None and not self.is_over:
            session.saves.note_break(Position(self.step, session.position.epoch + 1))

    def _close_step(self, has_come_round: bool = False) -> None:
        """A pass that was left with ``break`` is a step only if it used its batch."""
        session = self.session
        if self.is_over:
            raise_logged(self._log, _C.Error(NOT_ENTERED))
        if not session.steps.is_open:
            return
        counts = has_come_round or session.steps.has_run()
        session.steps.close()
        self._has_left_step = False
        step, epoch, seen, _ = session.position
        if counts:
            session.position = Position(step + 1, epoch, seen + self._samples, True)
        else:
            self._cursor.put_back(session.position)

    def _close_step_and_epoch(self) -> None:
        """What an earlier loop has left open. An epoch that has batches left stays open."""
        self._close_step()
        if self._has_ended_epoch:
            self._next_epoch()

    def _next_epoch(self) -> None:
        self._close_step()
        session = self.session
        session.replay.reload(is_last=True)
        session.position = Position(session.position.step, session.position.epoch + 1)
        self._has_ended_epoch = self._was_left = False
        self._cursor.leave(session.position)
