"""The context in which a training loop survives."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from torch.utils.data import DataLoader

from instep import _C
from instep._comm.peers import to_bytes, to_tensor
from instep._ddp.wrapper import DistributedDataParallel
from instep._logger import format_by_rank, raise_logged, record
from instep._run import sampler as sampling
from instep._run import sigterm
from instep._run.checkpoints import Checkpoints
from instep._run.commit import Position, Status, Verdict, decide
from instep._run.members import is_loss, members_of
from instep._run.packing import Packed
from instep._run.sampler import GlobalBatchSampler
from instep._run.state import TrainingState
from instep._run.step import Outcome, Steps

FORMAT = 1


class Run:
    """Drives a loop over ``loader``, which resumes, stops and survives without losing a step.

    ``loader`` has a ``GlobalBatchSampler`` as its ``batch_sampler``. ``stateful`` are the other
    objects to save, each with ``state_dict`` and ``load_state_dict``. ``checkpoint`` is a folder,
    and ``save_every`` a number of steps. Entering it is collective.
    """

    def __init__(
        self,
        ddp: DistributedDataParallel,
        loader: DataLoader[Any],
        *stateful: Any,
        checkpoint: str | os.PathLike[str] | None = None,
        save_every: int | None = None,
    ) -> None:
        wrapper: object = getattr(ddp, "_orig_mod", ddp)  # inside what torch.compile returns
        if not isinstance(wrapper, DistributedDataParallel):
            kind = f"{type(wrapper).__module__}.{type(wrapper).__name__}"
            raise TypeError(f"Run needs an instep.DistributedDataParallel, not a {kind}.")
        sampler = getattr(loader, "batch_sampler", None)
        if not isinstance(sampler, GlobalBatchSampler) or not getattr(loader, "in_order", True):
            raise TypeError(
                "Run needs DataLoader(dataset, batch_sampler=instep.GlobalBatchSampler(...)), "
                "with its batches in order."
            )
        if save_every is not None and checkpoint is None:
            raise ValueError("save_every needs a folder to save in. Pass checkpoint too.")
        self._save_every = save_every
        if save_every is not None:
            self._save_every = sampling.whole_number("save_every", save_every, least=1)
        self._checkpoints = None if checkpoint is None else Checkpoints(_absolute(checkpoint))
        self._loader = loader
        self._sampler = sampler
        self._log = wrapper.logger
        others = [s for s in stateful if not any(s is known for known in (sampler, ddp, wrapper))]
        self._state = TrainingState(wrapper, others)
        self._position = Position()
        self._has_left_loop = False
        self._stack: contextlib.ExitStack | None = None

    @property
    def step(self) -> int:
        """The finished steps, those before a resume included. A step is a global batch."""
        # A step that ended in `break` is closed only at the next call, which is collective.
        return self._position.step + (self._has_left_loop and self._steps.has_succeeded())

    @step.setter
    def step(self, step: int) -> None:
        self._position = self._position._replace(step=sampling.whole_number("step", step, least=0))

    # The context.

    def __enter__(self) -> Run:
        if self._stack is not None:
            raise_logged(self._log, _C.Error("this Run has already been entered."))
        self._members = members = members_of(self._state.ddp.process_group, self._log)
        keeps_snapshots = members.can_recover or self._checkpoints is not None
        self._steps = Steps(self._state, members, keeps_snapshots)
        self._batches: Iterator[Any] | None = None
        self._saved: Position | None = None
        self._has_just_joined = members.is_newcomer
        self._has_state = not members.is_newcomer
        self._is_doubtful = members.has_been_interrupted
        self._wants_stop = self._has_ended_epoch = self._is_resuming = False
        self._problem = ""
        with contextlib.ExitStack() as stack:
            stack.enter_context(sigterm.caught(self._loader, self._request_stop))
            stack.push(lambda _, error, __: self._leave(error))
            self._steps.attach()
            stack.callback(self._steps.detach)
            stack.push(lambda _, error, __: self._save_after(error))
            if self._has_state:
                self._resume()
            self._steps.take_snapshot()
            members.enter(self._steps)
            self._meet(settings="" if members.is_newcomer else self._settings())
            self._is_resuming = self._position.has_begun
            stack.push(lambda _, error, __: None if error else self._finish())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        stack, self._stack = self._stack, None
        assert stack is not None
        stack.__exit__(*exception)

    def _request_stop(self) -> None:
        self._wants_stop = True

    def _can_save_alone(self) -> bool:
        return self._checkpoints is not None and not self._state.is_sharded

    def _settings(self) -> str:
        settings = sampling.settings_of(self._sampler)
        settings |= {"stateful": self._state.kinds(), "save_every": self._save_every}
        settings["checkpoint"] = None if self._checkpoints is None else "a folder"
        return ", ".join(f"{name}={value}" for name, value in settings.items())

    def _resume(self) -> None:
        """What goes wrong is raised at the first meeting, so that all ranks hear of it."""
        state = self._sampler.state_dict()
        self._position = Position(self.step, state["epoch"], state["seen"])
        group = self._state.ddp.process_group
        try:
            if sampling.place_of(self._sampler) != (group.rank(), group.size()):
                raise _C.Error("the sampler must have the wrapper's process_group.")
            if self._checkpoints is not None:
                self._checkpoints.prepare()
                if path := self._checkpoints.newest():
                    self._load_checkpoint(self._checkpoints.read(path), path)
        except _C.Error as error:
            self._problem = str(error)

    def _load_checkpoint(self, packed: Packed, path: Path) -> None:
        try:
            self._load(packed, is_from_peer=False)
        except ValueError as error:
            raise _C.Error(
                f"the checkpoint {path} does not fit this run: {error}\n"
                "To start afresh, pass another folder as checkpoint."
            ) from error
        self._saved = self._position
        message = f"resuming after step {self.step}, from {path}"
        record(self._log, "run", message, {"cause": "resume", "step": self.step})

    def _finish(self) -> None:
        self._close_step(was_left=True)
        self._meet(is_final=True)
        if self._wants_stop:  # it came after the last round
            raise SystemExit(sigterm.EXIT_STATUS)

    def _save_after(self, error: BaseException | None) -> None:
        """Communicates nothing."""
        if error is None or not is_loss(error) or not self._members.may_save:
            return
        if not (self._has_state and self._can_save_alone()) or self._is_doubtful:
            return
        self._steps.free_devices()
        if self._steps.is_open:
            self._advance(self._steps.abandon())
        elif not self._is_resuming:
            self._steps.restore_snapshot()
        try:
            if not self._has_state:
                raise _C.Error(f"step {self.step + 1} was left half done, so it was not saved.")
            self._write()
            message = f"saved step {self.step}. Start the job again, and it resumes from there."
        except _C.Error as problem:
            message = f"{problem} The job will resume from its last checkpoint."
        record(self._log, "warning", message, {"cause": "saved", "step": self.step})

    def _leave(self, error: BaseException | None) -> None:
        self._batches, self._has_left_loop = None, False
        sampling.move(self._sampler, *self._position[1:3], fills_empty_shares=False)
        self._members.leave(error)

    # The loops.

    def epochs(self, count: int) -> Iterator[int]:
        """The numbers of the epochs that are left of the first ``count``."""
        count = sampling.whole_number("the number of epochs", count, least=0)
        self._require_entered()
        while self._position.epoch < count:
            if self._is_resuming:
                self._steps.take_snapshot()
            yield self._position.epoch
            self._next_epoch()
            self._meet()

    def batches(self) -> Iterator[Any]:
        """This rank's shares of the batches that are left in the epoch."""
        self._require_entered()
        self._close_step(was_left=True)
        if self._has_ended_epoch:
            self._next_epoch()
        if self._is_resuming:  # the script's code for the start of the epoch has now run twice
            self._steps.restore_snapshot()
        self._is_resuming, self._batches = False, None
        self._position = self._position._replace(has_begun=True)
        self._steps.take_snapshot()
        self._members.begin_training()
        if not self._has_just_joined:
            self._meet(is_training=True)
        self._has_just_joined = False
        while self._position.seen < (end := sampling.samples_in_epoch(self._sampler)):
            if self._batches is None:
                sampling.move(self._sampler, *self._position[1:3], fills_empty_shares=True)
                self._batches = iter(self._loader)
            batch = next(self._batches)
            self._samples = min(self._sampler.batch_size, end - self._position.seen)
            self._steps.open(self._weight())
            self._has_left_loop = False
            try:
                yield batch
            except GeneratorExit:
                self._has_left_loop = True
                raise
            self._close_step(was_left=False)
            self._meet(is_training=True)
        self._batches, self._has_ended_epoch = None, True

    def _require_entered(self) -> None:
        if self._stack is None:
            raise_logged(
                self._log, _C.Error("use Run in a with statement: `with Run(...) as run:`.")
            )

    def _weight(self) -> int | None:
        size = self._members.size()
        if self._samples % size == 0:
            return None
        share = sampling.share_of(self._samples, self._members.rank(), size)
        return int(share.stop - share.start)

    def _next_epoch(self) -> None:
        self._close_step(was_left=True)
        self._position = Position(self.step, self._position.epoch + 1)
        self._has_ended_epoch = self._is_resuming = False
        self._steps.take_snapshot()

    def _close_step(self, was_left: bool) -> None:
        """A pass that was left with ``break`` is a step only if it ran a backward."""
        if self._steps.is_open:
            outcome = self._steps.close()
            is_idle = was_left and outcome is Outcome.FINISHED and not self._steps.has_trained
            self._advance(Outcome.UNDONE if is_idle else outcome)

    def _advance(self, outcome: Outcome) -> None:
        if outcome is Outcome.FINISHED:
            step, epoch, seen, _ = self._position
            self._position = Position(step + 1, epoch, seen + self._samples, True)
            self._steps.take_snapshot(is_after_step=True)
        else:
            self._batches, self._has_state = None, outcome is Outcome.UNDONE

    # Between steps.

    def _meet(self, settings: str = "", is_training: bool = False, is_final: bool = False) -> None:
        """Collective. Each turn has one exchange, and what follows depends only on its result."""
        members = self._members
        while True:
            # The last step of an epoch is saved with what the script does at the epoch's end.
            is_at_end = is_training and self._position.seen >= sampling.samples_in_epoch(
                self._sampler
            )
            newcomers = members.waiting() if is_training and not is_at_end else ()
            statuses = self._exchange(settings, newcomers)
            if statuses is None and not (is_final or self._is_save_due()):
                return
            verdict = self._judge(statuses or [Status(self._position, self._saved)])
            if members.size() < members.fewest and not is_final:
                self._stop_for_too_few()
            # A sharded gradient cannot be saved.
            waits = is_at_end or (self._state.is_sharded and self._steps.has_gradients)
            stops = verdict.stops and (is_final or not waits)
            if verdict.behind:
                self._catch_up(verdict)
            elif self._is_unsaved() and (is_final or stops or (self._is_save_due() and not waits)):
                self._save()
            elif stops:
                self._stop()
            elif verdict.newcomers:
                members.admit(verdict.newcomers)
            else:
                self._is_doubtful = False
                return

    def _status(self, settings: str, newcomers: Sequence[str]) -> Status:
        position = self._position if self._has_state else None
        wishes = self._is_doubtful, self._wants_stop, tuple(newcomers)
        return Status(position, self._saved, *wishes, settings, self._problem)

    def _exchange(self, settings: str, newcomers: Sequence[str]) -> list[Status] | None:
        """None after a single round if no rank has anything to say, as after most steps."""
        is_plain = self._has_state and not (
            self._is_doubtful or self._wants_stop or self._problem or settings or newcomers
        )
        if is_plain:
            mine = b"[[%d,%d,%d,%d],%s,0,0,[]]" % (*self._position, _encode(self._saved))
        else:
            mine = self._status(settings, newcomers).encode()
        messages, is_new = self._members.exchange(mine)
        if is_new:
            self._batches = None
            self._state.resend_buffers()
        if is_plain and not (messages or is_new):
            return None
        return list(map(Status.decode, messages or [mine] * self._members.size()))

    def _judge(self, statuses: Sequence[Status]) -> Verdict:
        if ranks := [rank for rank, status in enumerate(statuses) if status.problem]:
            problem = statuses[ranks[0]].problem
            ranks = [rank for rank in ranks if statuses[rank].problem == problem]
            where = f"on {_C.name_ranks(ranks)}, " * (len(ranks) < len(statuses))
            raise_logged(self._log, _C.Error(where + problem), "checkpoint", ranks=ranks)
        settings = [status.settings for status in statuses]
        if len(set(settings) - {""}) > 1:
            table = format_by_rank(settings, range(len(settings)))
            message = f"ranks have different settings for Run or its sampler.\n{table}"
            raise_logged(self._log, _C.MismatchError(message), "mismatch")
        verdict = decide(statuses)
        if verdict.source is None:
            cause = (
                "every rank that had the training state was lost before this one could take it.\n"
                if self._has_just_joined
                else "a rank was lost after part of a step's update had been made, so the step can "
                "be neither\nfinished nor repeated. "
            )
            error = _C.PeerLostError(f"{cause}Start the job again from its last checkpoint.")
            raise_logged(self._log, error, "unrepairable")
        if verdict.behind and self._state.is_sharded:
            message = "ranks found different checkpoints. With OSS, all must see the same folder."
            raise_logged(self._log, _C.Error(message), "checkpoint", ranks=verdict.behind)
        self._saved = verdict.saved
        return verdict

    def _catch_up(self, verdict: Verdict) -> None:
        members, source = self._members, verdict.source
        assert source is not None
        self._state.resend_buffers()
        if not members.is_intact():
            return
        with members.guard:
            is_behind = members.rank() in verdict.behind
            packed = self._pack() if members.rank() == source else None
            packed = members.peers().broadcast(packed, source, keeps=is_behind)
            if is_behind:
                self._load(packed, is_from_peer=True)
                self._has_state, self._batches = True, None
                self._steps.take_snapshot()
            self._is_doubtful = False

    def _is_unsaved(self) -> bool:
        is_saved = self._saved is not None and self._saved[:2] >= self._position[:2]
        return self._checkpoints is not None and not is_saved

    def _is_save_due(self) -> bool:
        every, saved = self._save_every, self._saved.step if self._saved else 0
        return every is not None and self.step // every > saved // every

    def _save(self) -> None:
        """Collective. The next exchange tells all ranks how it went."""
        self._state.gather()
        if self._members.rank() == 0:
            try:
                self._write()
                self._saved = self._position
            except _C.Error as error:
                self._problem = str(error)

    def _write(self) -> None:
        assert self._checkpoints is not None
        self._checkpoints.write(self._pack(), *self._position[:2], self._members.timeout)

    def _stop(self) -> NoReturn:
        saved = ", and saved" if self._checkpoints else ". Run has no checkpoint folder to save in"
        if self._members.rank() == 0:
            message = f"stopped after step {self.step} on SIGTERM{saved}."
            record(self._log, "warning", message, {"cause": "sigterm", "step": self.step})
        raise SystemExit(sigterm.EXIT_STATUS)

    def _stop_for_too_few(self) -> NoReturn:
        size, fewest = self._members.size(), self._members.fewest
        left = "1 rank is" if size == 1 else f"{size} ranks are"
        error = _C.PeerLostError(f"only {left} left, and --min-ranks is {fewest}.")
        raise_logged(self._log, error, "unrepairable")

    # The format.

    def _pack(self) -> Packed:
        about = {
            "format": FORMAT,
            "position": self._position,
            "sampler": sampling.settings_of(self._sampler),
            "stateful": self._state.kinds(),
        }
        has_gradients = self._steps.has_gradients and not self._state.is_sharded
        return {"run": to_tensor(json.dumps(about).encode()), **self._state.pack(has_gradients)}

    def _load(self, packed: Packed, is_from_peer: bool) -> None:
        about: Any = json.loads(to_bytes(packed["run"])) if "run" in packed else {"format": None}
        if about["format"] != FORMAT:
            raise ValueError(f"its format is {about['format']}, and this instep reads {FORMAT}.")
        position = Position(*about["position"])
        if is_from_peer:  # a newcomer was alone when it made its sampler
            self._sampler.batch_size = about["sampler"]["batch_size"]
            self._sampler.seed = about["sampler"]["seed"]
        self._sampler.load_state_dict({**about["sampler"], **position._asdict()})
        self._steps.has_gradients = self._state.load(packed, about["stateful"])
        self._position = position


def _encode(position: Position | None) -> bytes:
    return b"null" if position is None else b"[%d,%d,%d,%d]" % position


def _absolute(folder: str | os.PathLike[str]) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise TypeError(f"checkpoint must be the path of a folder, not {folder!r}.")
    return Path(folder).expanduser().absolute()
