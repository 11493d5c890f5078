"""What a framework's call takes from its checkpoint, perhaps on another number of ranks."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from instep import _C
from instep._frameworks import job
from instep._frameworks.generators import States, part
from instep._frameworks.loading import Loading
from instep._frameworks.whole import Whole
from instep._logger import Logger, raise_logged
from instep._recovery import progress
from instep._recovery.rounds import Rounds
from instep._state.generators import number_for


class Resuming:
    """Nothing here communicates. ``say`` prints one line for all ranks."""

    def __init__(
        self,
        own_job: job.Job,
        rounds: Rounds,
        loading: Loading,
        log: Logger,
        say: Callable[[str], None],
    ) -> None:
        self.is_named = False  # whether the call begins at a checkpoint that the script chose
        self._job = own_job
        self._rank, self._size = rounds.rank, rounds.size
        self._loading = loading
        self._log = log
        self._say = say

    def accumulation(self, saved: Whole | None, asked: int, fixed_by: str) -> int:
        """The one that keeps the global batch. ``fixed_by`` forbids a change."""
        own = self._job
        if saved is not None and len(saved.rows) == self._size and fixed_by:
            return asked
        if saved is not None:
            was, batches = len(saved.rows), len(saved.rows) * saved.about["accumulation"]
            own.first_ranks = batches // asked
        elif self.is_named:
            return asked
        else:
            was = own.first_ranks or progress.first_ranks() or self._size
            batches = was * asked
        try:
            found = job.accumulation_for(batches, self._size, was, fixed_by)
        except _C.Error as error:
            raise_logged(self._log, error, "checkpoint")
        if was != self._size:
            self._say(
                f"the job trained on {was} ranks and now has {self._size}. Each accumulates "
                f"{found} batch{'es' * (found > 1)} in a step, so the global batch stays."
            )
        return found

    def fits(self, saved: Whole, settings: Mapping[str, object]) -> bool:
        """Whether the place in the data means the same with these settings."""
        changed = [name for name, value in settings.items() if saved.about[name] != value]
        if changed and not self.is_named:
            name, self.is_named = changed[0], True
            self._say(
                f"the {name.replace('_', ' ')} was {saved.about[name]} and is {settings[name]}, "
                "so the framework alone decides where in the data the job goes on."
            )
        return not changed

    def keeps_global_batch(self, saved: Whole, asked: int) -> bool:
        """Whether the script asks for the same accumulation, or has adapted it."""
        is_adapted = asked * self._size == saved.about["accumulation"] * len(saved.rows)
        return is_adapted or self.fits(saved, {"asked_accumulation": asked})

    def own_row(self, saved: Whole) -> States:
        """On other ranks than before, only the order of the data still holds."""
        row = saved.rows[self._rank % len(saved.rows)]
        if len(saved.rows) == self._size:
            return row
        dropped = ("indices", "is ahead", "ahead/", "worker ")
        return {name: state for name, state in row.items() if not name.startswith(dropped)}

    def restore_generators(self, saved: Whole) -> None:
        """Generators that were alike stay so, and the others stay apart."""
        self._loading.set_generators(own := part("now", self.own_row(saved)))
        if self._rank >= len(saved.rows):
            rows = [part("now", row) for row in saved.rows]
            apart = {name: None for name in own if len({row.get(name) for row in rows}) > 1}
            self._loading.generators.seed(apart, number_for(own["cpu"], self._rank))
