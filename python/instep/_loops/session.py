"""A ``Run`` between its entry and its exit: what the ranks do each time that they meet."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

from instep._checkpoints.folder import Folder
from instep._data import seeding, workers
from instep._data.cursor import Cursor, Position
from instep._logger import list_names, record
from instep._loops.replay import Replay
from instep._loops.saves import Saves
from instep._loops.seeds import Seeds
from instep._loops.step import StepTracker
from instep._recovery import progress, resuming, rounds
from instep._recovery.progress import Phase, Request
from instep._recovery.rescue import Rescuer
from instep._recovery.rescue_thread import RescueThread, announce_stop
from instep._recovery.rounds import NO_REPORT, Report, Rounds
from instep._recovery.saving import Saver
from instep._recovery.signals import Signals, exit_status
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
        self.state = state
        self.cursor = cursor
        self.position = position
        self.rounds = Rounds(state.ddp.process_group, state.ddp.logger, "Run")
        self.seeds = Seeds(state.ddp.device)
        self.saves: Saves | None = None  # without a folder
        self._options = options
        self._log = state.ddp.logger
        self._progress = progress.own()
        self._signals = Signals()
        self._rescue_thread: RescueThread | None = None

    def enter(self, stack: contextlib.ExitStack) -> None:
        state, cursor = self.state, self.cursor
        self._progress.run += 1
        stack.enter_context(self._signals.caught())
        self._take_over_loader(stack)
        self.rounds.require_equal(self._describe({}))
        saver = self._open_saver(stack)
        resume = None if saver is None else resuming.find(saver, state, self.rounds, self._log)
        rescuer = None if saver is None else Rescuer(saver)
        self.steps = StepTracker(state, self.rounds.peers, rescuer)
        stack.enter_context(self.steps.attached())
        self.replay = Replay(self.steps)
        if saver is not None and resume is not None:
            self._resume(resume, stack)
            saver.note_saved(resume.position)
        saved = {} if resume is None else resume.about
        # The sampler's are compared last, since a restart takes some from its checkpoint.
        self.rounds.require_equal(self._describe(cursor.settings()))
        bases = self.seeds.agree(self.rounds, saved.get("bases"), bool(cursor.micro_batch_size))
        self.seeds.for_place("entry")
        self._progress.step = self.position.step
        self._warn_of_unaveraged()
        if saver is not None and rescuer is not None:
            saver.about = self._about_run() | {"bases": bases, "written": saved.get("written", {})}
            state.changes.note_entry()
            self.saves = Saves(saver, rescuer, self.steps, self._about_now)
            self._rescue_thread = RescueThread(rescuer, self._signals, self._log)
            self._progress.phase = Phase.TRAINING
            stack.enter_context(self._rescue_thread.running())

    def _take_over_loader(self, stack: contextlib.ExitStack) -> None:
        def place() -> workers.Place:
            return self.seeds.own, self.position.epoch

        loader, is_stream = self.cursor.loader, self.cursor.stream is not None
        salt = 0 if self.cursor.micro_batch_size else self.rounds.rank
        stack.enter_context(seeding.adopting(loader, is_stream, salt))
        stack.enter_context(workers.protected(loader, place if is_stream else None))

    def _describe(self, samplers: dict[str, Any]) -> str:
        settings = samplers | {"stateful": self.state.kinds, "save_every": self._options.save_every}
        settings["checkpoint"] = self._options.folder and "a folder"
        return ", ".join(f"{name}={value}" for name, value in settings.items())

    def _open_saver(self, stack: contextlib.ExitStack) -> Saver | None:
        root, keep = self._options.folder, self._options.keep
        if root is None and (private := os.environ.get(progress.PRIVATE_FOLDER)):
            root, keep = Path(private, f"run-{self._progress.run}"), 1  # it may be in memory
        if root is None:
            return None
        ranks = dist.get_process_group_ranks(self.state.ddp.process_group)
        folder = Folder(root, min(ranks) if len(ranks) < dist.get_world_size() else None, keep)
        saver = Saver(folder, self.state, self.rounds, self._options.save_every)
        stack.callback(saver.close)
        saver.open()
        saver.note_saved(None, self.position.step)
        self.state.changes.note_settings()
        return saver

    def _resume(self, resume: resuming.Resume, stack: contextlib.ExitStack) -> None:
        notes = resume.check(self.cursor)
        self.position = resume.position
        if resume.about.get("is_tied"):
            self.cursor.tie()
        self.replay.begin(resume, self.state, stack)
        self.say("run", f"resuming after step {resume.position.step}, from {resume.path}", "resume")
        for note in notes:
            self.say("warning", note, "changed")

    def _warn_of_unaveraged(self) -> None:
        if names := self.state.unaveraged():
            self.say(
                "warning",
                f"no wrapper that Run was given averages the gradient of {list_names(names)}, so "
                "each rank trains its own. Put it into the wrapped module, or pass its wrapper.",
                "unaveraged",
            )

    def _about_run(self) -> dict[str, Any]:
        return {
            "sampler": self.cursor.settings(),
            "stateful": self.state.kinds,
            "ranks": self.rounds.size,
            "world": dist.get_world_size(),
            "job": progress.launched_job(),
            "run": self._progress.run,
        }

    def _about_now(self) -> dict[str, Any]:
        cursor, loops = self.cursor, self.replay.loops
        return {"loops": loops, "is_in_stream": cursor.is_in_stream, "is_tied": cursor.is_tied}

    def say(self, kind: str, message: str, cause: str) -> None:
        """Not collective. One line for all ranks."""
        if self.rounds.rank == 0:
            record(self._log, kind, message, {"cause": cause, "step": self.position.step})

    def meet(self, place: int, is_last_step: bool = False, is_final: bool = False) -> None:
        """It may save, and it may stop the process."""
        saves, own, position = self.saves, self._progress, self.position
        whole, report = None, NO_REPORT
        if saves is not None:
            whole = None if self.replay.is_under_way else saves.take(position, place, is_last_step)
            report = saves.report(position.step, whole, is_last_step, is_final)
        stop = self._signals.received or rounds.RESTART * (own.request == Request.STOP)
        own.step = position.step
        verdict = self.rounds.meet(position, place, stop, report)
        can_wait = saves is None or saves.confirm(whole, verdict)
        # The last step of an epoch is saved with what the script does at the epoch's end.
        if verdict is None or (is_last_step and can_wait) or not (self.steps.can_save or is_final):
            return
        stop = 0 if is_final and verdict.stop == rounds.RESTART else verdict.stop
        if stop and self._rescue_thread is not None:
            self._rescue_thread.is_stopping = True
        if saves is not None and (verdict.saves or stop):
            saves.save(position, waits=bool(stop or is_final))
        if stop:
            self._stop(stop)

    def _stop(self, reason: int) -> NoReturn:
        self._progress.phase = Phase.SAVED
        if reason == rounds.RESTART:
            message = f"saved step {self.position.step}, to start again with other ranks."
            self.say("run", message, "restart")
            raise SystemExit(exit_status(signal.SIGTERM))
        self._progress.signal = reason
        if self.rounds.rank == 0:
            outcome = ", and saved" if self.saves else ". Run has no checkpoint folder to save in"
            announce_stop(self._log, self.position.step, reason, outcome)
        raise SystemExit(exit_status(reason))

    def finish(self, was_left: bool) -> None:
        """``was_left`` if the loop ended by the script's choice, which a restart must not undo."""
        saves, own, position = self.saves, self._progress, self.position
        own.is_in_step = False
        report = NO_REPORT if saves is None else Report(problem=saves.saver.problem)
        verdict = self.rounds.meet(position, rounds.EXIT, self._signals.received, report)
        if saves is not None:
            if not self.replay.is_past_loop and (was_left or not saves.saver.is_saved(position)):
                saves.save_last(position)
            saves.saver.finish()
        own.phase = Phase.IDLE
        if verdict is not None and verdict.stop:
            self._stop(verdict.stop)
        self.seeds.for_place("exit", position.step)

    def fail(self, error: BaseException) -> None:
        """Not collective. Saves what is whole."""
        if self.replay.is_under_way:
            self._progress.phase = Phase.IDLE
        elif self._rescue_thread is not None:
            self._rescue_thread.after_failure(error)
