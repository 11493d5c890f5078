"""The context in which a training loop survives."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from instep import _C
from instep._checkpoints.folder import is_free_name
from instep._data.cursor import Position, SamplerCursor, cursor_for
from instep._data.sampler import place_of, whole_number
from instep._ddp.wrapper import DistributedDataParallel
from instep._logger import raise_logged
from instep._loops.loop import NOT_ENTERED, Loop
from instep._loops.session import Options, Session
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
        self._loop: Loop | None = None  # inside it

    @property
    def step(self) -> int:
        """The finished steps, those before a resume included. A step is a global batch."""
        return self._position.step if self._loop is None else self._loop.step

    @step.setter
    def step(self, step: int) -> None:
        step = whole_number("step", step, least=0)
        if self._loop is None:
            self._position = self._position._replace(step=step)
        else:
            self._loop.session.position = self._loop.session.position._replace(step=step)

    def __enter__(self) -> Run:
        if self._loop is not None:
            raise_logged(self._log, _C.Error("this Run has already been entered."))
        group, cursor = self._state.ddp.process_group, self._cursor
        place = group.rank(), group.size()
        if isinstance(cursor, SamplerCursor) and place_of(cursor.sampler) != place:
            raise_logged(self._log, _C.Error("the sampler must have the wrapper's process_group."))
        position = Position(self.step, *cursor.start())
        loop = Loop(Session(self._state, cursor, self._options, position))
        with contextlib.ExitStack() as stack:
            stack.callback(self._leave, loop)
            loop.session.enter(stack)
            self._loop, self._stack = loop, stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        loop = self._entered()
        with self._stack:
            if error is not None:
                loop.session.fail(error)
                return
            try:
                loop.finish()
            except BaseException as late:
                loop.session.fail(late)
                raise

    def _leave(self, loop: Loop) -> None:
        self._position, self._loop, loop.is_over = loop.session.position, None, True
        self._cursor.leave(self._position)

    def _entered(self) -> Loop:
        if self._loop is None:
            raise_logged(self._log, _C.Error(NOT_ENTERED))
        return self._loop

    def save(self, name: str) -> None:
        """Collective. Saves the state as it is now under ``name``, which is never rotated away."""
        loop = self._entered()
        saves, replay = loop.session.saves, loop.session.replay
        if not isinstance(name, str) or not is_free_name(name):
            raise ValueError(
                f"{name!r} cannot name a checkpoint. Use a plain word, such as 'best'."
            )
        if self._options.folder is None or saves is None:
            raise ValueError("run.save() needs a folder to save in. Pass checkpoint to Run.")
        # Code that runs a second time must not replace what it saved the first time.
        if not (replay.is_past_loop or replay.is_under_way):
            saves.save_as(name, loop.position_after_open_step())

    def epochs(self, count: int) -> Iterator[int]:
        """The numbers of the epochs that are left of the first ``count``."""
        count = whole_number("the number of epochs", count, least=0)
        return self._entered().epochs(count)

    def batches(self) -> Iterator[Any]:
        """This rank's shares of the batches that are left in the epoch."""
        loop = self._entered()
        if self._cursor.micro_batch_size:
            raise ValueError("the sampler has a micro_batch_size, so loop over run.steps().")
        return loop.rest_of_epoch(cuts=False)

    def steps(self, total: int | None = None) -> Iterator[Iterable[Any]]:
        """The steps that are left in the epoch, or in any epochs until ``step`` is ``total``.

        Each holds this rank's micro-batches. After a loop over it that runs their backwards,
        ``.grad`` is the gradient of the mean over all ranks' samples.
        """
        loop = self._entered()
        if total is None:
            return loop.rest_of_epoch(cuts=True)
        return loop.steps_until(whole_number("the number of steps", total, least=0))


def _absolute(folder: str | os.PathLike[str]) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise TypeError(f"checkpoint must be the path of a folder, not {folder!r}.")
    return Path(folder).expanduser().absolute()
