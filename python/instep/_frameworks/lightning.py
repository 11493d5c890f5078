"""Protects a call of Lightning's ``Trainer.fit()``, and resumes it where it was."""

from __future__ import annotations

import contextlib
import functools
import importlib
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.utils.data import DistributedSampler

from instep._frameworks import lightning_checkpoints, loading
from instep._frameworks.job import Job
from instep._frameworks.lightning_checkpoints import Checkpoints, local_path
from instep._frameworks.lightning_resume import NEEDED_TO_RESUME, Resume
from instep._frameworks.overrides import Overrides, has_all
from instep._frameworks.protection import Protection, say_unprotected
from instep._frameworks.whole import Stage

_CALL = "Trainer.fit()"
_Original = Callable[..., Any]

# Every name of Lightning's that this file uses and its docs do not show, from its Trainer on.
_NEEDED = dict.fromkeys(
    (
        *("_run_stage", "_checkpoint_connector.resume_start"),
        *("_checkpoint_connector._loaded_checkpoint", "fit_loop._combined_loader"),
        *("fit_loop.setup_data", "fit_loop.on_advance_end", "fit_loop.on_run_end"),
        *("fit_loop.epoch_loop.on_run_start", "fit_loop.epoch_loop.advance"),
        *("fit_loop.epoch_loop.on_advance_end", "fit_loop.epoch_loop._should_accumulate"),
        *("fit_loop.epoch_loop.batch_progress", "fit_loop.epoch_loop.val_loop.run"),
        "_signal_connector._sigterm_notifier_fn",
    ),
    (),
)


def extend(module: ModuleType, job: Job) -> None:
    run = getattr(module.Trainer, "_run", None)
    if run is None:
        return

    @functools.wraps(run)
    def run_protected(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.state.fn != "fit":
            return run(self, *args, **kwargs)
        package = importlib.import_module(module.__name__.removesuffix(".trainer.trainer"))
        if reason := _why_unprotected(package, self, job):
            say_unprotected(_CALL, reason)
            return run(self, *args, **kwargs)
        with job.in_call(), Overrides() as overrides:
            _Call(package, self, job, overrides)
            return run(self, *args, **kwargs)

    module.Trainer._run = run_protected


def _root(trainer: Any) -> tuple[str, bool]:
    """Where the checkpoints go, less a logger's version, and whether other scripts' may too."""
    for callback in trainer.checkpoint_callbacks:
        if getattr(callback, "dirpath", None) is not None:
            return str(callback.dirpath), False
    if trainer.logger is not None and trainer.logger.save_dir is not None:
        return f"{trainer.logger.save_dir}/{trainer.logger.name or ''}", True
    return trainer.default_root_dir, True


def _why_unprotected(package: Any, trainer: Any, job: Job) -> str:
    needed = _NEEDED | NEEDED_TO_RESUME | lightning_checkpoints.NEEDED_TO_SAVE
    if not package.__version__.startswith("2.") or not has_all(trainer, needed):
        return f"Lightning {package.__version__}, whose loop instep does not know"
    strategy, callbacks = trainer.strategy, package.callbacks
    known = (package.strategies.DDPStrategy, package.strategies.SingleDeviceStrategy)
    is_sharded = isinstance(strategy, package.strategies.DeepSpeedStrategy)
    tuners = (callbacks.LearningRateFinder, callbacks.BatchSizeFinder)
    reasons = {
        type(strategy).__name__: is_sharded or not isinstance(strategy, known),
        type(strategy.checkpoint_io).__name__: type(strategy.checkpoint_io)
        is not package.plugins.io.TorchCheckpointIO,
        "a remote folder": local_path(_root(trainer)[0]) is None,
        "a tuner": any(isinstance(callback, tuners) for callback in trainer.callbacks),
        "fast_dev_run": bool(trainer.fast_dev_run),
        "another thread than the main one": threading.current_thread() != threading.main_thread(),
        "the loop of another call": job.is_in_call,
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def _on_sigterm_outside_loop(ends: bool, *_: object) -> None:
    """Lightning's handler broadcasts, and would hang on ranks that have got no signal there."""
    if ends:  # or else the script has a handler, which Lightning calls next
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


class _Call:
    def __init__(self, package: Any, trainer: Any, job: Job, overrides: Overrides) -> None:
        self._package = package
        self._trainer = trainer
        self._overrides = overrides
        self._root = _root(trainer)  # before the callbacks fill in their folders
        self._checkpoints = Checkpoints(package, trainer)
        self._protection = Protection(_CALL, job, self._checkpoints, self._known_loader, False)
        self._watching = contextlib.ExitStack()
        self._resume: Resume | None = None
        self._has_paused = True  # whether more than a step has happened since the last round
        self._is_whole = True  # whether no gradient waits for an update
        self._stepped: set[int] = set()  # the optimizers that have, since the last whole state
        overrides.enter_context(self._protection.loading.hooked())
        overrides.add(trainer._checkpoint_connector, "resume_start", self._begin)
        overrides.add(trainer.fit_loop, "setup_data", self._following)
        overrides.add(trainer, "_run_stage", self._run_stage)
        ends = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        outside_loop = functools.partial(_on_sigterm_outside_loop, ends)
        overrides.add(trainer._signal_connector, "_sigterm_notifier_fn", outside_loop)

    def _why_loader_is_unknown(self) -> str:
        combined = self._trainer.fit_loop._combined_loader
        if combined is None or len(combined.flattened) != 1:
            return "several loaders"
        return loading.why_unknown(combined.flattened[0])

    def _known_loader(self) -> Any:
        if self._why_loader_is_unknown():
            return None
        return self._trainer.fit_loop._combined_loader.flattened[0]

    def _following(self, original: _Original, *args: Any) -> None:
        with self._protection.loading.following():
            original(*args)

    def _begin(self, original: _Original, named: Any = None, *args: Any, **kwargs: Any) -> None:
        """The process group exists by now, and the optimizers do not."""
        trainer, protection, (root, is_shared) = self._trainer, self._protection, self._root
        found = protection.find(local_path(root) or Path(), is_shared, str(named or ""))
        if found is not None and "weights_only" in kwargs:
            kwargs["weights_only"] = False  # the job's own file, with the script's hyperparameters
        original(found or named, *args, **kwargs)
        checkpoint = trainer._checkpoint_connector._loaded_checkpoint
        saved = self._checkpoints.read(checkpoint, keeps_folders=not protection.resuming.is_named)
        asked = self._checkpoints.settings["asked_accumulation"] = trainer.accumulate_grad_batches
        if saved is not None and not protection.resuming.keeps_global_batch(saved, asked):
            saved = None
        accumulation = protection.resuming.accumulation(
            saved, asked, self._why_ranks_are_fixed(saved)
        )
        if accumulation != asked:
            self._overrides.set(trainer, "accumulate_grad_batches", accumulation)
            for name in ("val_check_interval", "limit_train_batches"):
                if isinstance(batches := getattr(trainer, name), int):
                    self._overrides.set(trainer, name, -(-batches * accumulation // asked))
        if saved is not None:
            self._resume = Resume(trainer, protection, self._checkpoints, saved, checkpoint)

    def _why_ranks_are_fixed(self, saved: Any) -> str:
        trainer, scheduler = self._trainer, self._package.callbacks.GradientAccumulationScheduler
        if not trainer.lightning_module.automatic_optimization:
            return "manual optimization cannot accumulate for it"
        if any(isinstance(callback, scheduler) for callback in trainer.callbacks):
            return "its GradientAccumulationScheduler is set for those"
        if saved is not None and not saved.about["is_dealt"]:
            return "its loader has no DistributedSampler that could share them otherwise"
        return ""

    def _run_stage(self, original: _Original) -> Any:
        """Lightning has set its signal handlers, and has yet to move the model back to the CPU."""
        trainer, protection = self._trainer, self._protection
        loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        with Overrides() as overrides:
            self._checkpoints.make_atomic(overrides, protection, self._is_at_update)
            overrides.add(loop, "run", self._run)
            overrides.add(loop, "on_advance_end", self._end_epoch)
            overrides.add(loop, "on_run_end", self._finish)
            overrides.add(epoch_loop, "on_run_start", self._begin_epoch)
            overrides.add(epoch_loop, "advance", self._advance)
            overrides.add(epoch_loop.val_loop, "run", self._validate)
            for optimizer in trainer.optimizers:
                overrides.callback(optimizer.register_step_post_hook(self._note_update).remove)
            overrides.enter_context(self._watching)
            parts, wrapper = self._checkpoints.parts()
            self._watching.enter_context(protection.watching(parts, wrapper, trainer.global_step))
            return original()

    def _run(self, original: _Original) -> None:
        (loop := self._trainer.fit_loop).setup_data()
        if (loader := self._known_loader()) is None and loop._combined_loader is not None:
            self._protection.say_position_is_unknown(self._why_loader_is_unknown())
        self._checkpoints.settings["loader"] = None if loader is None else loading.describe(loader)
        self._checkpoints.is_dealt = isinstance(getattr(loader, "sampler", 0), DistributedSampler)
        with Overrides() as overrides:
            if self._resume is not None:
                self._resume.prepare(overrides, loader)
            original()

    def _begin_epoch(self, original: _Original, fetcher: Any) -> None:
        self._has_paused = True
        self._protection.batches = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
        self._following(original, fetcher)

    def _note_update(self, optimizer: object, *_: object) -> None:
        self._stepped.add(id(optimizer))

    def _is_at_update(self) -> bool:
        """After a batch: whether no gradient waits for an update."""
        trainer = self._trainer
        if trainer.lightning_module.automatic_optimization:
            return not trainer.fit_loop.epoch_loop._should_accumulate()
        return all(
            id(optimizer) in self._stepped
            or all(p.grad is None for group in optimizer.param_groups for p in group["params"])
            for optimizer in trainer.optimizers
        )

    def _advance(self, original: _Original, fetcher: Any) -> None:
        protection, checkpoints = self._protection, self._checkpoints
        is_automatic = self._trainer.lightning_module.automatic_optimization
        if self._has_paused:
            self._has_paused = False
            protection.pause(Stage.READY, self._is_whole)
        self._stepped.clear()
        protection.batches += 1
        checkpoints.stage = Stage.STEPPED
        original(fetcher)
        checkpoints.stage = None
        self._is_whole = self._is_at_update()
        if self._is_whole or not is_automatic:  # by hand, ranks could differ in that
            protection.pause(Stage.STEPPED, self._is_whole)

    def _validate(self, original: _Original) -> Any:
        self._has_paused = True
        self._checkpoints.stage = Stage.EVALUATED if self._trainer.validating else None
        found = original()
        self._checkpoints.stage = None
        return found

    def _end_epoch(self, original: _Original) -> None:
        self._checkpoints.stage = Stage.EPOCH_END
        original()
        self._checkpoints.stage = None

    def _finish(self, original: _Original) -> None:
        if self._resume is not None:
            self._resume.arrive()
        self._protection.finish()
        self._watching.close()
        original()
