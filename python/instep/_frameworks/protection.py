"""One call of ``train()`` or ``fit()``: where it begins, and what the ranks keep to save it.

After each step the ranks tell each other their generators' states and their places in the data, so
that any one of them can write the framework's checkpoint for all. They first do so before the
update, so a rank that is lost during the update or an evaluation costs no step either.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import signal
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from instep import _C
from instep._ddp.wrapper import DistributedDataParallel
from instep._frameworks import job
from instep._frameworks.generators import Generators, States, under
from instep._frameworks.loading import Loader, Loading
from instep._frameworks.resuming import Resuming
from instep._frameworks.saver import Saver
from instep._frameworks.whole import About, Framework, Stage, Whole
from instep._logger import Logger, format_by_rank, raise_logged, record
from instep._recovery import progress
from instep._recovery.progress import Phase, Request
from instep._recovery.rescue_thread import UPDATING, BaseRescuer, RescueThread, announce_stop
from instep._recovery.rounds import RESTART, Rounds
from instep._recovery.signals import Signals, exit_status
from instep._state.marks import ChangedError
from instep._state.parts import Part

_IN_BACKWARD, _IN_SAVE = "in a backward", "in a save"


class _Message(NamedTuple):
    place: str
    stop: int
    digest: int | None  # None without a whole state
    changed: States
    gone: list[str]


def say_unprotected(call: str, reason: str) -> None:
    if int(os.environ.get("RANK") or 0) == 0 and not (dist.is_initialized() and dist.get_rank()):
        message = f"{call} is neither saved on a failure nor resumed, since it uses {reason}."
        record(Logger(), "warning", message, {"cause": "unprotected"})


class Protection(BaseRescuer):
    """Every method is collective, unless it says otherwise."""

    advice = "A restart goes on from there, and so does a new launch with --resume."

    def __init__(
        self,
        call: str,
        own_job: job.Job,
        framework: Framework,
        training_loader: Callable[[], Loader | None],
        loads_ahead: bool,
    ) -> None:
        super().__init__()
        self.generators = Generators()
        self.loading = Loading(self.generators, training_loader, loads_ahead, self._on_other_order)
        self.batches = 0  # of the epoch, that the framework has fetched
        self._call = call
        self._job = own_job
        self._framework = framework
        self._log = Logger()
        self._signals = Signals()
        self._parts: Mapping[str, Part] = {}
        self._whole: Whole | None = None
        self._stop = 0
        self._is_predictable: bool | None = None  # whether nothing is drawn after a backward
        self._has_met_in_backward = False
        self._may_abort = False

    # Beginning.

    def find(self, root: Path, is_shared: bool, named: str) -> Path | None:
        """The checkpoint to go on from. Other commands may use ``root`` if it ``is_shared``."""
        has_peers = dist.is_initialized() and dist.get_world_size() > 1
        self.rounds = Rounds(dist.group.WORLD if has_peers else None, self._log, self._call)
        self.rank, self.size = self.rounds.rank, self.rounds.size
        self._rows: list[States] = [{}] * self.size
        self.saver = Saver(self._job, self._framework, self.rounds, root, is_shared)
        if (path := self.saver.find(named)) is not None:
            self.say(f"{self._call} resumes from {path}.")
        elif not named and (interrupted := self.saver.interrupted()):
            self.say(
                f"an interrupted run lies in {interrupted}. This job starts afresh. To go on with "
                "that one, launch with --resume."
            )
        self.resuming = Resuming(self._job, self.rounds, self.loading, self._log, self.say)
        self.resuming.is_named = path is None and bool(named)
        return path

    def say(self, message: str) -> None:
        """Not collective. One line for all ranks."""
        if self.rank == 0:
            record(self._log, "warning", message, {"cause": "resumed"})

    def say_position_is_unknown(self, loader: str) -> None:
        self.say(
            f"the position in {loader} is not protected: after a failure the weights are saved, "
            "and the framework alone decides where in the data the job goes on."
        )

    def _on_other_order(self) -> None:
        self.say(
            "the sampler does not give the order that it gave before the job was interrupted, so "
            "this epoch repeats some samples and misses others. Seed it from the epoch."
        )

    @contextlib.contextmanager
    def watching(self, parts: Mapping[str, Part], wrapper: object, step: int) -> Iterator[None]:
        """Not collective. Meanwhile a signal stops the job, and a failure saves it."""
        self._parts, own = parts, progress.own()
        devices = {param.device for param in parts["model"].item.parameters()}
        self.devices = [device for device in devices if device.type != "cpu"]
        for device in self.devices[:1]:
            self.generators.add_device(device)
        self.saver.first_step = step
        self._rescue_thread = RescueThread(self, self._signals, self._log)
        with contextlib.ExitStack() as stack:
            if isinstance(wrapper, DistributedDataParallel):
                wrapper._adapter.set_on_averaged(self._after_backward)
                stack.callback(wrapper._adapter.set_on_averaged, None)
            elif self.size > 1:
                self._give_up(f"the model is wrapped in a {type(wrapper).__name__}")
            for item in (each.item for each in parts.values()):
                if isinstance(item, torch.optim.Optimizer):
                    stack.callback(item.register_step_pre_hook(self._before_update).remove)
                    if hasattr(item, "consolidate_state_dict"):
                        self._give_up("each rank has its own shard of the optimizer's state")
            own.run, own.step, own.phase = own.run + 1, step, Phase.TRAINING
            stack.callback(self.forget)
            stack.enter_context(self._signals.caught())
            stack.enter_context(self._rescue_thread.running())
            try:
                yield
            except BaseException as error:
                # The script may catch its own error and train on, for which it needs its group.
                self._may_abort = isinstance(error, (_C.Error, dist.DistError))
                if type(error).__name__ != "TrialPruned":  # Optuna's way to end a call
                    self._rescue_thread.after_failure(error)
                raise
            finally:
                if own.phase != Phase.SAVED:
                    own.phase = Phase.IDLE
        if self._signals.received:  # after the last round
            if self._job.may_run_again:
                own.phase = Phase.SAVED
            signal.raise_signal(self._signals.received)

    def _give_up(self, obstacle: str) -> None:
        self.obstacle = obstacle
        self.say(f"only the script's own checkpoints protect {self._call}, since {obstacle}.")

    # In the loop.

    def _before_update(
        self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """Lightning runs the forward and the backward in the optimizer's closure."""

        def begin() -> None:
            self.forget()
            self.require_unaborted()

        closure: Any = kwargs.get("closure")

        def run_and_begin() -> object:
            loss = closure()
            begin()
            return loss

        if not callable(closure):
            begin()
            return None
        return args, {**kwargs, "closure": run_and_begin}

    def _own_row(self) -> States:
        row = under("now", self.generators.get())
        return row | self.loading.states(self.batches) | self._framework.own_states()

    def _meet(self, place: str, row: States, digest: int | None = None) -> list[_Message]:
        # An aborted kernel releases its neighbours with garbage, so a mean counts only once every
        # rank has said that its own device has it.
        if place == _IN_BACKWARD:
            self.await_devices(self.rounds.peers)
        asked = RESTART * (progress.own().request == Request.STOP)
        sent = self._rows[self.rank]
        changed = {name: state for name, state in row.items() if sent.get(name) != state}
        gone = [name for name in sent if name not in row]
        mine = (place, self._signals.received or asked, digest, changed, gone)
        received = self.rounds.exchange(pickle.dumps(mine))
        messages = [_Message(*m) for m in list(map(pickle.loads, received)) or [mine] * self.size]
        if len({message.place for message in messages}) > 1:
            table = format_by_rank([message.place for message in messages], range(self.size))
            problem = (
                f"ranks are at different places in {self._call}.\n{table}\nEvery rank must stop, "
                "evaluate and save at the same step. Decide that from a value that all ranks share."
            )
            raise_logged(self._log, _C.DesyncError(problem), "desync")
        self._rows = [
            {name: state for name, state in (old | new.changed).items() if name not in new.gone}
            if new.changed or new.gone
            else old
            for old, new in zip(self._rows, messages, strict=True)
        ]
        self._stop = self._stop or min((m.stop for m in messages if m.stop), default=0)
        return messages

    def _after_backward(self) -> None:
        if self.size > 1 and not self.obstacle:
            self._meet(_IN_BACKWARD, self._own_row())
            self._has_met_in_backward = True

    def _describe(self, stage: Stage) -> About:
        return {"stage": stage.value, "batches": self.batches, **self._framework.describe(stage)}

    def _take(self, stage: Stage) -> Whole | None:
        if self.obstacle:
            return None
        try:
            marks = {name: part.mark() for name, part in self._parts.items()}
        except Exception as error:
            self._give_up(f"its state cannot be copied ({type(error).__name__}: {error})")
            return None
        return Whole(self._describe(stage), self._rows, marks)

    def pause(self, stage: Stage, is_whole: bool = True, may_stop: bool = True) -> None:
        """Between two steps. It ends the process if any rank has been asked to stop."""
        row, whole = self._own_row(), self._take(stage) if is_whole else None
        follows_backward, self._has_met_in_backward = self._has_met_in_backward, False
        if whole and follows_backward and self._is_predictable and row == self._rows[self.rank]:
            self._whole = whole  # before the round, in which a loss usually shows
        # Of buffers that differ between the ranks, the checkpoint has rank 0's.
        messages = self._meet(stage.value, row, whole and whole.marks["model"].digest)
        self.require_unaborted()
        digests = [message.digest for message in messages]
        if whole and follows_backward:
            is_as_told = not any(m.changed or m.gone for m in messages) and len(set(digests)) == 1
            self._is_predictable = is_as_told and self._is_predictable is not False
        if whole is not None and None not in digests:
            progress.own().step = whole.about["step"]
            is_first_ranks = digests[self.rank] == digests[0]
            self._whole = whole._replace(rows=self._rows) if is_first_ranks else None
        if self._stop and is_whole and may_stop:
            self._exit(self._describe(stage)["step"], None not in digests)

    def _exit(self, step: int, saves: bool) -> None:
        self._rescue_thread.is_stopping = True
        own = progress.own()
        if saves:
            own.phase = Phase.SAVING
            self._save_together(is_finished=False)
            own.phase = Phase.SAVED
        if self._stop != RESTART and self.rank == 0:
            announce_stop(self._log, step, self._stop, ", and saved" if saves else ", unsaved")
        if self._stop == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(exit_status(self._stop))

    def finish(self) -> None:
        """When the loop has ended. A later attempt will have to get past this call."""
        self.pause(Stage.EPOCH_END)
        if self._job.may_run_again:
            self._save_together(is_finished=True)
        if self.rank == 0:
            self.saver.note_finish()

    def _save_together(self, is_finished: bool) -> None:
        """Rank 0 writes it, and then one rank of each host that cannot see it."""

        def save(is_turn: bool) -> None:
            with self._lock:
                if is_turn and self._whole is not None:
                    self.saver.save(self._whole, is_finished)

        for is_turn in (self.rank == 0, self.rank != 0):
            self.rounds.attempt(functools.partial(save, is_turn))

    # The script's own checkpoints.

    def at_save(self, stage: Stage | None) -> Whole | None:
        """What such a checkpoint needs for an exact resume, if it is to be had.

        At no stage of the loop, that is the last whole state, whose marks say what to put back.
        """
        self._meet(_IN_SAVE, self._own_row())
        self._has_met_in_backward = False
        if stage is not None:
            return Whole(self._describe(stage), self._rows, {})
        with contextlib.suppress(ChangedError):
            if (whole := self._whole) is not None:
                whole.check()
                return whole
        return None

    # For the rescue thread.

    @property
    def can_rescue(self) -> bool:
        return self._whole is not None

    def forget(self) -> None:
        with self._lock:
            self._whole = None

    def rescue(self) -> int:
        reason = self.obstacle or UPDATING
        if self._may_abort or self.loss or not self._rescue_thread.is_stopping:
            self.free_devices()
        with self._lock:
            if (whole := self._whole) is not None:
                try:
                    self.saver.save(whole, is_finished=False)
                    return int(whole.about["step"])
                except ChangedError as error:
                    reason = f"{error} had changed since the last whole step"
        raise _C.Error(f"nothing more was saved, since {reason}.")
