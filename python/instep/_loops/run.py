"""The context in which a training loop survives."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from instep import _C
from instep._checkpoints.folder import is_free_name
from instep._data.cursor import Position, SamplerCursor, cursor_for
from instep._data.sampler import place_of, whole_number
from instep._ddp.wrapper import DistributedDataParallel
from instep._logger import raise_logged
from instep._loops.batches import READS_AHEAD, Batches, PrefetchCheck
from instep._loops.micro_batches import MicroBatching, Step
from instep._loops.session import Options, Session
from instep._recovery import progress, rounds
from instep._state.state import TrainingState, unwrapped


class Run:
    """Drives a loop over ``loader``, which resumes, stops and survives without losing a step.

    ``loader`` has a ``GlobalBatchSampler`` as its ``batch_sampler``, or keeps its own position with
    ``state_dict`` and ``load_state_dict``. ``stateful`` are the other objects to save: dicts, or
    anything with those two methods. ``checkpoint`` is a folder, which keeps the newest ``keep``.
    ``save_every`` is a number of steps; without it, saves go by the clock. Entering is collective.
    """

    def __init__(
        self,
        ddp: DistributedDataParallel,
        loader: Any,
        *stateful: Any,
        checkpoint: str | os.PathLike[str] | None = None,
        save_every: int | None = None,
        keep: int = 3,
    ) -> None:
        wrapper = unwrapped(ddp)
        if not isinstance(wrapper, DistributedDataParallel):
            kind = f"{type(wrapper).__module__}.{type(wrapper).__name__}"
            raise TypeError(f"Run needs an instep.DistributedDataParallel, not a {kind}.")
        self._cursor = cursor_for(loader)
        if save_every is not None and checkpoint is None:
            raise ValueError("save_every needs a folder to save in. Pass checkpoint too.")
        self._options = Options(
            None if checkpoint is None else _absolute(checkpoint),
            None if save_every is None else whole_number("save_every", save_every, least=1),
            whole_number("keep", keep, least=1),
        )
        known = (getattr(self._cursor, "sampler", None), loader, ddp, wrapper)
        others = [item for item in stateful if item is None or all(item is not k for k in known)]
        self._state = TrainingState(wrapper, others, self._cursor.stream)
        self._log = wrapper.logger
        self._position = Position()  # outside the context
        self._entered: Session | None = None
        self._has_left_step = False

    @property
    def step(self) -> int:
        """The finished steps, those before a resume included. A step is a global batch."""
        if (session := self._entered) is None:
            return self._position.step
        # A step that ended in `break` is closed only at the next call, which is collective.
        return session.position.step + (self._has_left_step and session.steps.has_run())

    @step.setter
    def step(self, step: int) -> None:
        holder: Any = self._entered
        step = whole_number("step", step, least=0)
        if holder is None:
            self._position = self._position._replace(step=step)
        else:
            holder.position = holder.position._replace(step=step)

    def __enter__(self) -> Run:
        if self._entered is not None:
            raise_logged(self._log, _C.Error("this Run has already been entered."))
        group = self._state.ddp.process_group
        cursor = self._cursor
        if isinstance(cursor, SamplerCursor) and place_of(cursor.sampler) != (
            group.rank(),
            group.size(),
        ):
            raise_logged(self._log, _C.Error("the sampler must have the wrapper's process_group."))
        position = Position(self.step, *cursor.start())
        session = Session(self._state, cursor, self._options, position)
        self._thread = threading.get_ident()
        self._micro_batching: MicroBatching | None = None
        self._prefetch_check: PrefetchCheck | None = None
        self._has_left_step = self._has_ended_epoch = self._was_left = False
        with contextlib.ExitStack() as stack:
            stack.callback(self._leave, session)
            session.enter(stack)
            self._entered, self._stack = session, stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        session = self._session()
        with self._stack:
            if error is not None:
                session.fail(error)
                return
            try:
                self._close_step_and_epoch()
                session.finish(self._was_left)
            except BaseException as late:
                session.fail(late)
                raise

    def _leave(self, session: Session) -> None:
        self._position, self._entered, self._has_left_step = session.position, None, False
        self._cursor.leave(session.position)

    def _session(self) -> Session:
        if self._entered is None:
            message = "use Run in a with statement: `with Run(...) as run:`."
            raise_logged(self._log, _C.Error(message))
        return self._entered

    def save(self, name: str) -> None:
        """Collective. Saves the state as it is now under ``name``, which is never rotated away."""
        session = self._session()
        if not isinstance(name, str) or not is_free_name(name):
            raise ValueError(
                f"{name!r} cannot name a checkpoint. Use a plain word, such as 'best'."
            )
        if self._options.folder is None:
            raise ValueError("run.save() needs a folder to save in. Pass checkpoint to Run.")
        if not (
            session.is_replayed or session.resume
        ):  # or it would replace what the first time saved
            session.save_as(name, self._position_after_open_step())

    def epochs(self, count: int) -> Iterator[int]:
        """The numbers of the epochs that are left of the first ``count``."""
        count = whole_number("the number of epochs", count, least=0)
        session = self._session()
        left = max(0, count - session.position.epoch - self._has_ended_epoch)
        return Batches(self._epochs(session, count), left, lambda: self._leave_epochs)

    def _epochs(self, session: Session, count: int) -> Iterator[int]:
        self._close_step_and_epoch()
        session.begin_loop()
        session.loops += 1
        session.forget_break()
        if (resume := session.resume) is not None:
            has_begun, is_over = resume.position.has_begun, resume.position.epoch >= count
            is_reached = not is_over or session.loops >= resume.about.get("loops", 0)
            if is_over or not has_begun:
                session.reload(is_last=is_reached and not has_begun)
        if session.is_replayed and (session.has_run_loops_end or not session.position.has_begun):
            session.reload(is_last=True)
            return
        while session.position.epoch < count:
            session.seed("start", session.position.epoch)
            yield session.position.epoch
            if session.is_replayed:
                return
            self._next_epoch()
            session.meet(rounds.EPOCH_END, is_final=session.position.epoch >= count)
        session.seed("after", count)

    def batches(self) -> Iterator[Any]:
        """This rank's shares of the batches that are left in the epoch."""
        session = self._session()
        if self._cursor.micro_batch_size:
            raise ValueError("the sampler has a micro_batch_size, so loop over run.steps().")
        batches = self._rest_of_epoch(session, self._open_batch)
        return Batches(batches, self._steps_left(), self._prepare_break)

    def steps(self, total: int | None = None) -> Iterator[Iterable[Any]]:
        """The steps that are left in the epoch, or in any epochs until ``step`` is ``total``.

        Each holds this rank's micro-batches. After a loop over it that runs their backwards,
        ``.grad`` is the gradient of the mean over all ranks' samples.
        """
        session = self._session()
        if total is None:
            steps = self._rest_of_epoch(session, self._open_cut)
            return Batches(steps, self._steps_left(), self._prepare_break)
        total = whole_number("the number of steps", total, least=0)
        return Batches(self._until(session, total), max(0, total - self.step), self._prepare_break)

    def _steps_left(self) -> int | None:
        position = self._position_after_open_step()
        if self._has_ended_epoch:
            position = Position(position.step, position.epoch + 1)
        return 0 if self._session().is_replayed else self._cursor.steps_left(position)

    def _until(self, session: Session, total: int) -> Iterator[Any]:
        self._close_step()
        session.begin_loop()
        if self.step >= total or session.is_replayed:
            session.reload(is_last=False)
            return
        while self.step < total:
            before = session.position
            yield from self._rest_of_epoch(session, self._open_cut, total)
            if self._has_ended_epoch and session.position.seen == 0 and before.step == self.step:
                raise_logged(
                    self._log, _C.Error("the loader has no batch, so no step can be made.")
                )
        session.seed("after", total)

    def _rest_of_epoch(
        self, session: Session, open_step: Callable[[Session], list[Any]], total: int | None = None
    ) -> Iterator[Any]:
        cursor, steps, cuts = self._cursor, session.steps, open_step == self._open_cut
        if threading.get_ident() != self._thread:
            raise_logged(self._log, _C.Error(READS_AHEAD))
        self._close_step_and_epoch()
        session.begin_loop()
        session.reload(is_last=True)
        if session.is_replayed:
            return
        if not session.position.has_begun:
            cursor.leave(session.position)
        session.position = session.position._replace(has_begun=True)
        self._was_left, self._prefetch_check = False, None
        is_last = cursor.steps_left(session.position) == 0
        session.meet(rounds.EPOCH_START, is_last)
        if cuts:
            self._micro_batching = self._micro_batching or MicroBatching(
                self._state, cursor, session
            )
            self._micro_batching.buffers.share()
        while not is_last:
            session.note_step()
            session.seed()
            if cursor.prepare(session.position, session.bases, cuts):
                session.seed()
            if not (opened := open_step(session)):
                break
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
        session.seed("end", *session.position[:2])

    def _prepare_break(self) -> Callable[[], None]:
        session = self._session()
        return functools.partial(self._leave_step, session, session.position)

    def _leave_step(self, session: Session, position: Position) -> None:
        """A generator may be collected long after its step."""
        is_current = self._entered is session and session.position is position
        if is_current and session.steps.is_open and not self._has_left_step:
            self._has_left_step = self._was_left = True
            after = self._position_after_open_step()
            session.note_break(after)
            session.seed("end", *after[:2])

    def _leave_epochs(self) -> None:
        self._was_left = True
        if self._has_ended_epoch and (session := self._entered) is not None:
            session.note_break(Position(self.step, session.position.epoch + 1))

    def _open_batch(self, session: Session) -> list[Any]:
        if (batch := self._cursor.fetch(session.position, session.rounds.peers)) is None:
            return []
        if self._prefetch_check is None:
            self._prefetch_check = PrefetchCheck(batch.data)
            session.steps.on_backward = functools.partial(
                self._refuse_prefetching, self._prefetch_check
            )
        self._samples, self._has_left_step = batch.samples, False
        session.steps.open(batch.share)
        return [batch.data]

    def _open_cut(self, session: Session) -> list[Any]:
        assert self._micro_batching is not None
        if (cut := self._cursor.fetch_cut(session.position, session.rounds.peers)) is None:
            return []
        self._samples, self._has_left_step = 1 if self._cursor.stream else cut.samples, False
        session.steps.open(None)
        if session.bases != session.common_bases or self._cursor.stream:
            session.seed_micro_batch(session.position.step)
        return [Step(self._micro_batching, cut)]

    def _refuse_prefetching(self, check: PrefetchCheck) -> None:
        self._session().steps.on_backward = None
        if check.reads_ahead():
            raise_logged(self._log, _C.Error(READS_AHEAD))

    def _position_after_open_step(self) -> Position:
        session = self._session()
        step, epoch, seen, _ = session.position
        if session.steps.is_open and session.steps.has_run():
            return Position(step + 1, epoch, seen + self._samples, True)
        return session.position

    def _close_step(self, has_come_round: bool = False) -> None:
        """A pass that was left with ``break`` is a step only if it used its batch."""
        session = self._session()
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
        session = self._session()
        session.reload(is_last=True)
        session.position = Position(session.position.step, session.position.epoch + 1)
        self._has_ended_epoch = self._was_left = False
        self._cursor.leave(session.position)


def _absolute(folder: str | os.PathLike[str]) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise TypeError(f"checkpoint must be the path of a folder, not {folder!r}.")
    return Path(folder).expanduser().absolute()
