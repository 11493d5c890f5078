"""When a ``Run`` that has a folder saves, and which state it keeps at hand for a rescue."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from instep._data.cursor import Position
from instep._loops.step import StepTracker
from instep._recovery import progress, rounds, saving
from instep._recovery.rescue import Rescuer, Whole
from instep._recovery.rounds import Report, Verdict
from instep._recovery.saving import Saver
from instep._state.packing import Packed
from instep._state.snapshot import Snapshot


class Saves:
    """Every method is collective, unless it says otherwise.

    ``about()`` is what a checkpoint that is made now says besides its position.
    """

    def __init__(
        self,
        saver: Saver,
        rescuer: Rescuer,
        steps: StepTracker,
        about: Callable[[], dict[str, Any]],
    ) -> None:
        self.saver = saver
        self._rescuer = rescuer
        self._steps = steps
        self._about = about
        self._state = saver.state
        self._rounds = saver.rounds
        self._is_due = False  # a save that the last round asked for, and that had to wait
        self._left: Whole | None = None  # the state when the script left a loop

    def take(self, position: Position, place: int, is_last_step: bool) -> Whole | None:
        """Before a round. None if there is no new whole state."""
        rescuer = self._rescuer
        if place == rounds.EPOCH_START:
            # The state from before the script's code for an epoch's start may still do.
            self._rounds.meet(position, place)
            if all(self._rounds.gather(rescuer.still_holds())):
                return None
        is_thorough = is_last_step or place != rounds.STEP_END
        is_unconfirmed = self._steps.has_unconfirmed_collectives()
        if (snapshot := rescuer.take(self._steps.pending(), is_thorough)) is None:
            return None
        whole = Whole(snapshot, position, self._about())
        if not (is_unconfirmed or is_thorough):
            rescuer.offer(whole)
        return whole

    def report(self, step: int, whole: Whole | None, is_last_step: bool, is_final: bool) -> Report:
        """Not collective."""
        saver = self.saver
        wants_save = is_final or self._is_due or saver.is_due(step)
        wants_save |= progress.own().suspects(step)
        # Nothing else would cover the script's code for the epoch's end.
        has_no_snapshot = is_last_step and whole is None
        wants_save |= has_no_snapshot and saver.seconds_unsaved() >= saving.SHORTEST_SECONDS
        return Report(0 if whole is None else self._rescuer.digest, wants_save, saver.problem)

    def confirm(self, whole: Whole | None, verdict: Verdict | None) -> bool:
        """After that round. Returns whether a rank could save the new state alone."""
        if verdict is not None:
            self._is_due = verdict.saves
        if verdict is not None or whole is not None:
            self._rescuer.confirm(whole, verdict is not None and verdict.differs)
        return whole is not None and not self._rescuer.obstacle

    def save(self, position: Position, waits: bool) -> None:
        self._is_due = False
        if not self.saver.is_saved(position):
            self.saver.save(self._pack_live, position, **self._about())
        if waits or progress.own().suspect_run:
            self.saver.finish()

    def save_as(self, name: str, position: Position) -> None:
        self._rounds.meet(position, rounds.NAMED_SAVE, report=Report(problem=self.saver.problem))
        self.saver.save(self._pack_live, position, name, **self._about())
        self.saver.finish()

    def _pending(self) -> list[torch.Tensor]:
        return self._steps.pending() if self._steps.can_save else []

    def _pack_live(self) -> Packed:
        pending = self._pending()
        return self.saver.pack(lambda left_out: self._state.pack(dict.fromkeys(left_out), pending))

    def note_break(self, position: Position) -> None:
        """Not collective. The script's code after the loop is no part of the saved state."""
        if self._left is None:
            with contextlib.suppress(Exception):
                self._left = Whole(Snapshot(self._state, self._pending()), position, {})

    def forget_break(self) -> None:
        """Not collective."""
        self._left = None

    def save_last(self, position: Position) -> None:
        left, saver = self._left, self.saver
        holds = left is not None and left.position == position and left.snapshot.holds()
        snapshot = left.snapshot if all(self._rounds.gather(holds)) and left else None
        pack = functools.partial(saver.pack, snapshot.pack) if snapshot else self._pack_live
        about: dict[str, Any] = {"is_finished": True, "has_run_loops_end": snapshot is None}
        saver.save(pack, position, **self._about(), **about)
