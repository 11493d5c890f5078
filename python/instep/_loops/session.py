"""A ``Run`` between its entry and its exit: what the ranks do each time that they meet."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import signal
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

from instep._checkpoints.folder import Folder
from instep._data import workers
from instep._data.cursor import Cursor, Position
from instep._logger import list_names, record
from instep._loops.step import StepTracker
from instep._recovery import progress, resuming, rounds, saving
from instep._recovery.progress import Phase, Request
from instep._recovery.rescue import Rescuer, Whole
from instep._recovery.rescue_thread import RescueThread, announce_stop
from instep._recovery.rounds import Rounds
from instep._recovery.saving import Saver
from instep._recovery.signals import Signals, exit_status
from instep._state import generators
from instep._state.packing import Packed
from instep._state.snapshot import Snapshot
from instep._state.state import TrainingState


@dataclasses.dataclass(frozen=True)
class Options:
    folder: Path | None
    save_every: int | None
    keep: int


class Session:
    """Every method is collective, unless it says otherwise."""

    def __init__(
        self, state: TrainingState, cursor: Cursor, options: Options, position: Position
    ) -> None:
        self.position = position
        self.loops = 0  # the calls of run.epochs() so far
        self.is_replayed = False  # whether this job has already been through this Run's loop
        self.has_run_loops_end = False  # whether the checkpoint is from after that epoch's code
        self.resume: resuming.Resume | None = None  # until it is loaded for the last time
        self.rounds = Rounds(state.ddp.process_group, state.ddp.logger, "Run")
        self._state = state
        self._cursor = cursor
        self._options = options
        self._log = state.ddp.logger
        self._progress = progress.own()
        self._signals = Signals()
        self._saver: Saver | None = None
        self._rescuer: Rescuer | None = None
        self._rescue_thread: RescueThread | None = None
        self._resuming = contextlib.ExitStack()
        self._is_due = self._has_looped = False
        self._left: Whole | None = None  # the state when the script left a loop

    # Entering.

    def enter(self, stack: contextlib.ExitStack) -> None:
        own, state = self._progress, self._state
        own.run += 1
        stack.enter_context(self._signals.caught())
        self.bases: generators.Bases = generators.draw_bases(self._device)
        loader = self._cursor.loader
        stream = loader if self._cursor.stream else None
        if stream is None:  # a stream's generators decide its order, and are part of its state
            stack.enter_context(generators.adopting(data=loader.dataset, collate=loader.collate_fn))
            if generators.adopted:
                loader._iterator = None  # persistent workers from before would not seed them
        stack.enter_context(workers.protected(stream, lambda: (self.bases, self.position.epoch)))
        stack.enter_context(self._resuming)
        self.rounds.require_equal(self._describe(is_whole=False))
        if (folder := self._folder()) is not None:
            self._saver = Saver(folder, state, self.rounds, self._options.save_every)
            self._rescuer = Rescuer(state, self._saver, self.rounds)
            stack.callback(self._saver.close)
            self._saver.open()
            self._saver.note_saved(None, self.position.step)
            state.changes.note_settings()
            self.resume = resuming.find(self._saver, state, self.rounds, self._log)
        self.steps = StepTracker(state, self.rounds.peers, self._rescuer)
        stack.enter_context(self.steps.attached())
        bases = self.rounds.gather(self.bases)
        if self.resume is not None:
            self._begin_resume(self.resume)
            bases = generators.bases_for(self.resume.about.get("bases", bases), self.rounds.size)
        self.rounds.require_equal(self._describe(is_whole=True))
        self.common_bases = bases[0]
        self.bases = bases[0 if self._cursor.micro_batch_size else self.rounds.rank]
        self.seed("entry")
        own.step = self.position.step
        if names := state.unaveraged():
            self.say(
                "warning",
                f"no wrapper that Run was given averages the gradient of {list_names(names)}, so "
                "each rank trains its own. Put it into the wrapped module, or pass its wrapper.",
                "unaveraged",
            )
        if self._saver is not None and self._rescuer is not None:
            self._saver.about = {
                "sampler": self._cursor.settings(),
                "stateful": state.kinds,
                "ranks": self.rounds.size,
                "world": dist.get_world_size(),
                "bases": bases,
                "job": progress.launched_job(),
                "run": own.run,
                "written": self.resume.about.get("written", {}) if self.resume else {},
            }
            state.changes.note_entry()
            self._rescue_thread = RescueThread(self._rescuer, self._signals, self._log)
            own.phase = Phase.TRAINING
            stack.enter_context(self._rescue_thread.running())

    @property
    def _device(self) -> Any:
        return self._state.ddp.device

    def _folder(self) -> Folder | None:
        root, keep = self._options.folder, self._options.keep
        if root is None and (private := os.environ.get(progress.PRIVATE_FOLDER)):
            root, keep = Path(private, f"run-{self._progress.run}"), 1  # it may be in memory
        if root is None:
            return None
        ranks = dist.get_process_group_ranks(self._state.ddp.process_group)
        group = min(ranks) if len(ranks) < dist.get_world_size() else None
        return Folder(root, group, keep)

    def _describe(self, is_whole: bool) -> str:
        """The sampler's are compared last, since a restart takes some from its checkpoint."""
        settings = self._cursor.settings() if is_whole else {}
        settings |= {"stateful": self._state.kinds, "save_every": self._options.save_every}
        settings["checkpoint"] = self._options.folder and "a folder"
        return ", ".join(f"{name}={value}" for name, value in settings.items())

    def say(self, kind: str, message: str, cause: str) -> None:
        """Not collective. One line for all ranks."""
        if self.rounds.rank == 0:
            record(self._log, kind, message, {"cause": cause, "step": self.position.step})

    def _begin_resume(self, resume: resuming.Resume) -> None:
        assert self._saver is not None
        notes = resume.check(self._cursor)
        self.position = resume.position
        if resume.about.get("is_tied"):
            self._cursor.tie()
        self._saver.note_saved(resume.position)
        self.steps.note_loaded(resume.load())
        mine = self._progress.run, False
        theirs = resume.about.get("run", 0), resume.about.get("is_finished", False)
        self.has_run_loops_end = resume.about.get("has_run_loops_end", False)
        self.is_replayed = resume.is_restart and theirs > mine
        for part in self._state.optimizers.values():
            self._resuming.enter_context(part.ignoring_known_groups())
        self.say("run", f"resuming after step {resume.position.step}, from {resume.path}", "resume")
        for note in notes:
            self.say("warning", note, "changed")

    def begin_loop(self) -> None:
        """Not collective. The script has called ``epochs()`` or ``batches()``."""
        if self._saver is not None and not self._has_looped:
            for note in self._state.changes.keep_new_writes(self._saver.about["written"]):
                self.say("warning", note, "changed")
        self._has_looped = True

    def reload(self, is_last: bool) -> None:
        """Undoes the script's code that has run a second time."""
        if self.resume is None:
            return
        self.steps.note_loaded(self.resume.load())
        if is_last:
            self.resume = None
            self._resuming.close()

    def seed(self, *place: object) -> None:
        """Not collective. With no ``place`` in the loop, it is for the next step."""
        number = generators.number_for(*place) if place else self.position.step
        generators.seed(self.bases, number, self._device)

    def seed_micro_batch(self, number: int) -> None:
        """Not collective. As any rank would."""
        generators.seed(self.common_bases, number, self._device)

    # Between steps.

    def meet(self, place: int, is_last_step: bool = False, is_final: bool = False) -> None:
        """It may save, and it may stop the process."""
        saver, rescuer, own, position = self._saver, self._rescuer, self._progress, self.position
        whole, digest, wants_save, problem = None, 0, False, ""
        if saver is not None and rescuer is not None:
            if self.resume is None and not (
                place == rounds.EPOCH_START and self._snapshot_still_holds(rescuer)
            ):
                whole = self._take_whole(rescuer, is_last_step or place != rounds.STEP_END)
            digest = 0 if whole is None else 1 | whole.snapshot.digest
            wants_save = is_final or self._is_due or saver.is_due(position.step)
            wants_save |= own.suspect_run == own.run and own.suspect_step == position.step
            # Nothing else would cover the script's code for the epoch's end.
            has_no_snapshot = is_last_step and whole is None
            wants_save |= has_no_snapshot and saver.seconds_unsaved() >= saving.SHORTEST_SECONDS
            problem = saver.problem
        stop = self._signals.received or rounds.RESTART * (own.request == Request.STOP)
        own.step = position.step
        verdict = self.rounds.meet(position, place, digest, stop, wants_save, problem)
        if rescuer is not None and (verdict is not None or whole is not None):
            rescuer.confirm(whole, verdict is not None and verdict.differs)
        if verdict is None:
            return
        stop = 0 if is_final and verdict.stop == rounds.RESTART else verdict.stop
        # The last step of an epoch is saved with what the script does at the epoch's end.
        waits = is_last_step and (rescuer is None or (whole is not None and not rescuer.obstacle))
        self._is_due = verdict.saves
        if waits or not (self.steps.can_save or is_final):
            return
        if stop and self._rescue_thread is not None:
            self._rescue_thread.is_stopping = True
        if saver is not None and (verdict.saves or stop):
            self._is_due = False
            if not saver.is_saved(position):
                saver.save(self._pack_live, position, **self._about())
            if stop or is_final or own.suspect_run:
                saver.finish()
        if stop:
            self._stop(stop)

    def _snapshot_still_holds(self, rescuer: Rescuer) -> bool:
        """Whether the state from before the script's code for an epoch's start will do."""
        self.rounds.meet(self.position, rounds.EPOCH_START, 0, 0, False, "")
        return all(self.rounds.gather(rescuer.still_holds()))

    def _take_whole(self, rescuer: Rescuer, is_thorough: bool) -> Whole | None:
        is_unconfirmed = self.steps.has_unconfirmed_collectives()
        if (snapshot := rescuer.take(self.steps.pending(), is_thorough)) is None:
            return None
        whole = Whole(snapshot, self.position, self._about())
        if not (is_unconfirmed or is_thorough):
            rescuer.offer(whole)
        return whole

    def _about(self) -> dict[str, Any]:
        cursor = self._cursor
        return {"loops": self.loops, "is_in_stream": cursor.is_in_stream, "is_tied": cursor.is_tied}

    def _pack_live(self) -> Packed:
        assert self._saver is not None
        pending = self.steps.pending() if self.steps.can_save else []
        return self._saver.pack(lambda left_out: self._state.pack(dict.fromkeys(left_out), pending))

    def _stop(self, reason: int) -> NoReturn:
        self._progress.phase = Phase.SAVED
        if reason == rounds.RESTART:
            message = f"saved step {self.position.step}, to start again with other ranks."
            self.say("run", message, "restart")
            raise SystemExit(exit_status(signal.SIGTERM))
        self._progress.signal = reason
        if self.rounds.rank == 0:
            outcome = ", and saved" if self._saver else ". Run has no checkpoint folder to save in"
            announce_stop(self._log, self.position.step, reason, outcome)
        raise SystemExit(exit_status(reason))

    def note_step(self) -> None:
        """Not collective. Before its batch is fetched."""
        own = self._progress
        own.is_in_step, self._left = True, None
        if own.suspect_run == own.run and own.suspect_step == self.position.step:
            own.note_samples(self._cursor.indices(self.position))

    def save_as(self, name: str, position: Position) -> None:
        assert self._saver is not None
        self.rounds.meet(position, rounds.NAMED_SAVE, 0, 0, False, self._saver.problem)
        self._saver.save(self._pack_live, position, name, **self._about())
        self._saver.finish()

    # Leaving.

    def note_break(self, position: Position) -> None:
        """Not collective. The script's code after the loop is no part of the saved state."""
        if self._left is None and self._saver is not None:
            with contextlib.suppress(Exception):
                snapshot = Snapshot(
                    self._state, self.steps.pending() if self.steps.can_save else []
                )
                self._left = Whole(snapshot, position, {})

    def forget_break(self) -> None:
        self._left = None

    def finish(self, was_left: bool) -> None:
        """``was_left`` if the loop ended by the script's choice, which a restart must not undo."""
        saver, own = self._saver, self._progress
        own.is_in_step = False
        verdict = self.rounds.meet(
            self.position,
            rounds.EXIT,
            0,
            self._signals.received,
            False,
            saver.problem if saver else "",
        )
        if saver is not None:
            if not self.is_replayed and (was_left or not saver.is_saved(self.position)):
                self._save_last(saver)
            saver.finish()
        own.phase = Phase.IDLE
        if verdict is not None and verdict.stop:
            self._stop(verdict.stop)
        self.seed("exit", self.position.step)

    def _save_last(self, saver: Saver) -> None:
        left = self._left
        holds = left is not None and left.position == self.position and left.snapshot.holds()
        snapshot = left.snapshot if all(self.rounds.gather(holds)) and left else None
        pack = functools.partial(saver.pack, snapshot.pack) if snapshot else self._pack_live
        about: dict[str, Any] = {"is_finished": True, "has_run_loops_end": snapshot is None}
        saver.save(pack, self.position, **self._about(), **about)

    def fail(self, error: BaseException) -> None:
        """Not collective. Saves what is whole."""
        if self.resume is not None:
            self._progress.phase = Phase.IDLE
        elif self._rescue_thread is not None:
            self._rescue_thread.after_failure(error)
