"""Takes a resumed script through the code that it had run before its checkpoint."""

from __future__ import annotations

import contextlib

from instep._data.cursor import Position
from instep._loops.step import StepTracker
from instep._recovery import progress
from instep._recovery.resuming import Resume
from instep._state.state import TrainingState


class Replay:
    """Loads the checkpoint again after that code. Every method is collective."""

    def __init__(self, steps: StepTracker) -> None:
        self.loops = 0  # the calls of run.epochs() so far
        self.is_past_loop = False  # whether this job has already been through this Run's loop
        self._has_run_loops_end = False  # whether the checkpoint is from after that epoch's code
        self._steps = steps
        self._resume: Resume | None = None  # until it is loaded for the last time
        self._meanwhile = contextlib.ExitStack()

    @property
    def is_under_way(self) -> bool:
        return self._resume is not None

    def begin(self, resume: Resume, state: TrainingState, stack: contextlib.ExitStack) -> None:
        self._resume, about = resume, resume.about
        self.reload(is_last=False)
        saved_at = about.get("run", 0), about.get("is_finished", False)
        self.is_past_loop = resume.is_restart and saved_at > (progress.own().run, False)
        self._has_run_loops_end = about.get("has_run_loops_end", False)
        stack.enter_context(self._meanwhile)
        for part in state.optimizers.values():
            self._meanwhile.enter_context(part.ignoring_known_groups())

    def reload(self, is_last: bool) -> None:
        if self._resume is None:
            return
        self._steps.note_loaded(self._resume.load())
        if is_last:
            self._resume = None
            self._meanwhile.close()

    def begin_epochs(self, count: int, position: Position) -> bool:
        """At a call of ``run.epochs(count)``. Returns whether its loop is to be entered."""
        self.loops += 1
        if (resume := self._resume) is not None:
            has_begun, is_over = resume.position.has_begun, resume.position.epoch >= count
            is_reached = not is_over or self.loops >= resume.about.get("loops", 0)
            if is_over or not has_begun:
                self.reload(is_last=is_reached and not has_begun)
        if self.is_past_loop and (self._has_run_loops_end or not position.has_begun):
            self.reload(is_last=True)
            return False
        return True
