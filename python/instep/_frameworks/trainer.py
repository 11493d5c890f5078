"""Protects a call of Hugging Face ``Trainer.train()``, and resumes it where it was."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from instep._frameworks import catalog, loading
from instep._frameworks.job import Job
from instep._frameworks.overrides import Overrides, has_all
from instep._frameworks.protection import Protection, say_unprotected
from instep._frameworks.trainer_checkpoints import NEEDED_TO_SAVE, Checkpoints
from instep._frameworks.whole import Stage, Whole, read

_CALL = "Trainer.train()"
_Original = Callable[..., Any]

# Every name of Trainer's that this file uses and its docs do not show, with the parameters used.
_NEEDED = {
    "set_initial_training_values": ("args", "dataloader"),
    "get_batch_samples": (),
    "_init_training_state": ("max_steps", "num_update_steps_per_epoch", "num_train_epochs"),
    "_run_epoch": (
        *("model", "epoch", "train_dataloader", "num_update_steps_per_epoch", "trial"),
        *("ignore_keys_for_eval", "start_time", "steps_trained_in_current_epoch"),
    ),
    "_maybe_log_save_evaluate": ("tr_loss", "grad_norm", "model", "trial", "epoch", "start_time"),
    "_load_rng_state": (),
    "_finalize_training": (),
}


def extend(module: ModuleType, job: Job) -> None:
    train = module.Trainer.train

    @functools.wraps(train)
    def train_protected(
        self: Any, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        named = resume_from_checkpoint
        if reason := _why_unprotected(module, self, trial, job):
            say_unprotected(_CALL, reason)
            return train(self, named, trial, *args, **kwargs)
        with job.in_call(), Overrides() as overrides:
            call = _Call(module, self, job, overrides)
            return train(self, call.begin(named), trial, *args, **kwargs)

    module.Trainer.train = train_protected


def _why_unprotected(module: ModuleType, trainer: Any, trial: object, job: Job) -> str:
    if not has_all(module.Trainer, _NEEDED | NEEDED_TO_SAVE):
        return f"transformers {module.__version__}, whose loop instep does not know"
    accelerator = trainer.accelerator
    kind = accelerator.distributed_type.value
    sizes = (trainer.get_tp_size(), trainer.get_cp_size(), trainer.get_sp_size())
    reasons = {
        kind: kind != "NO" and not kind.startswith("MULTI_"),
        "a model that is split over the ranks": max(sizes) > 1
        or getattr(trainer, "is_distributed_loading_by_transformers", False),
        "a hyperparameter search": trial is not None,
        "auto_find_batch_size": trainer.args.auto_find_batch_size,
        "several GPUs in one process": trainer.args.n_gpu > 1,
        "another thread than the main one": threading.current_thread() != threading.main_thread(),
        "the loop of another call": job.is_in_call,
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


class _Call:
    def __init__(self, module: ModuleType, trainer: Any, job: Job, overrides: Overrides) -> None:
        self._module = module
        self._trainer = trainer
        self._overrides = overrides
        self._checkpoints = Checkpoints(module, trainer)
        self._loader: loading.Loader | None = None
        self._protection = Protection(_CALL, job, self._checkpoints, lambda: self._loader, True)
        self._watching = contextlib.ExitStack()
        self._saved: Whole | None = None  # until the loop is back where it was
        self._has_paused = True  # whether more than a step has happened since the last round

    def begin(self, named: Any) -> Any:
        """Returns the checkpoint to resume from."""
        trainer, add, protection = self._trainer, self._overrides.add, self._protection
        folder = Path(trainer.args.output_dir)
        path = named
        if named is True:
            path = folder.is_dir() and self._module.get_last_checkpoint(folder)
        found = protection.find(folder, False, str(path or ""))
        if (path := found or path) and Path(path, catalog.ABOUT).is_file():
            self._saved = read(Path(path, catalog.ABOUT).read_text())
        self._overrides.enter_context(protection.loading.hooked())
        self._checkpoints.make_atomic(self._overrides, protection)
        add(trainer, "set_initial_training_values", self._plan)
        add(trainer, "_init_training_state", self._find_epoch)
        add(trainer, "_run_epoch", self._run_epoch)
        add(trainer, "get_batch_samples", self._fetch)
        add(trainer, "_finalize_training", self._finalize)
        add(trainer.callback_handler, "on_train_begin", self._on_train_begin)
        add(trainer.callback_handler, "on_step_end", self._on_step_end)
        add(trainer.callback_handler, "on_epoch_end", self._on_epoch_end)
        self._overrides.enter_context(self._watching)
        return str(found) if found else named

    def _plan(self, original: _Original, args: Any, dataloader: Any) -> Any:
        protection, settings = self._protection, self._checkpoints.settings
        loader = getattr(dataloader, "base_dataloader", dataloader)
        if unknown := loading.why_unknown(loader):
            protection.say_position_is_unknown(unknown)
        else:
            self._loader = loader
            protection.loading.adopt()
        asked = args.gradient_accumulation_steps
        settings["batch_size"] = args.per_device_train_batch_size
        settings["number_of_samples"] = None if unknown else len(loader.dataset)
        settings["ignore_data_skip"] = False
        now = settings | {"ignore_data_skip": args.ignore_data_skip}
        settings["asked_accumulation"] = asked
        if self._saved is not None and not (
            protection.resuming.fits(self._saved, now)
            and protection.resuming.keeps_global_batch(self._saved, asked)
        ):
            self._saved = None
        if not self._trainer.accelerator.split_batches:  # or else the ranks share each batch
            found = protection.resuming.accumulation(self._saved, asked, "")
            self._overrides.set(args, "gradient_accumulation_steps", found)
        return original(args, dataloader)

    def _find_epoch(
        self, original: _Original, max_steps: int, steps: int, epochs: int, *others: Any
    ) -> Any:
        found = original(max_steps, steps, epochs, *others)
        if (saved := self._saved) is None:
            return found
        about = saved.about
        self._overrides.set(self._trainer.args, "eval_on_start", False)
        self._protection.loading.note_alive(self._protection.resuming.own_row(saved))
        about["stops"] = about["step"] >= max_steps or (
            about["stops_early"] and not self._protection.resuming.is_named
        )
        if about["stage"] != Stage.EPOCH_END:
            return about["epoch"], 0
        if about["stops"]:
            return epochs, 0
        if about["is_cut_short"]:  # by a limit that the script has raised since
            about["stage"] = Stage.EVALUATED
            return about["epoch"], 0
        return about["epoch"] + 1, 0

    def _on_train_begin(self, original: _Original, *args: Any) -> Any:
        trainer, protection, saved = self._trainer, self._protection, self._saved
        trainer.control = original(*args)
        parts, wrapper = self._checkpoints.parts()
        self._watching.enter_context(protection.watching(parts, wrapper, trainer.state.global_step))
        if saved is not None:
            self._overrides.add(trainer, "_load_rng_state", lambda *_: None)
            if saved.about["stage"] == Stage.EPOCH_END:
                self._restore(saved)
                protection.loading.resume(protection.resuming.own_row(saved), None)
                trainer.control.should_training_stop = saved.about["stops"]
        return trainer.control

    def _restore(self, saved: Whole) -> None:
        self._saved = None
        self._protection.resuming.restore_generators(saved)
        self._checkpoints.restore_callbacks(saved.about)
        self._checkpoints.epoch = saved.about["epoch"]

    def _run_epoch(self, original: _Original, **loop: Any) -> None:
        self._has_paused, self._checkpoints.epoch = True, loop["epoch"]
        self._protection.batches = 0
        self._protection.loading.end_pass()
        if self._saved is None:
            if loop["epoch"] == loop["epochs_trained"]:
                self._protection.batches = loop["steps_trained_in_current_epoch"]
            return original(**loop)  # type: ignore[no-any-return]
        with Overrides() as overrides:
            loop["steps_trained_in_current_epoch"] = self._go_back_to(self._saved, loop, overrides)
            return original(**loop)  # type: ignore[no-any-return]

    def _go_back_to(self, saved: Whole, loop: dict[str, Any], overrides: Overrides) -> int:
        """Does what was left of the saved step. Returns how many batches Trainer is to pass."""
        trainer, protection, about = self._trainer, self._protection, saved.about
        accumulation = trainer.args.gradient_accumulation_steps
        batches = -(-about["batches"] // about["accumulation"]) * accumulation
        protection.batches = min(batches, loop["steps_in_epoch"])
        self._restore(saved)
        protection.loading.resume(protection.resuming.own_row(saved), protection.batches)
        control = trainer.control
        vars(control).update(about["control"], should_training_stop=about["stops"])
        if about["stage"] == Stage.STEPPED:
            self._checkpoints.stage = Stage.EVALUATED
            names = ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")
            trainer._maybe_log_save_evaluate(trainer._tr_loss, None, *(loop[n] for n in names))
        is_over = trainer.control.should_training_stop or trainer.control.should_epoch_stop
        if self._loader is not None or is_over:
            overrides.set(self._module, "skip_first_batches", lambda loader, *_, **__: loader)
        else:  # Trainer reads up to there, which may draw from the generators
            states = protection.generators.get()
            overrides.add(trainer, "_load_rng_state", lambda *_: protection.generators.set(states))
        return int(loop["num_update_steps_per_epoch"] * accumulation if is_over else batches)

    def _fetch(self, original: _Original, *args: Any, **kwargs: Any) -> Any:
        self._checkpoints.stage = None
        if self._has_paused:
            self._has_paused = False
            self._protection.pause(Stage.READY)
        with self._protection.loading.following():
            found = original(*args, **kwargs)
        self._protection.batches += len(found[0])
        return found

    def _on_step_end(self, original: _Original, *args: Any) -> Any:
        control = self._trainer.control = original(*args)
        self._protection.pause(Stage.STEPPED)
        self._checkpoints.stage = Stage.EVALUATED
        self._has_paused = control.should_evaluate or control.should_save
        return control

    def _on_epoch_end(self, original: _Original, *args: Any) -> Any:
        control = original(*args)
        self._checkpoints.stage = Stage.EPOCH_END
        return control

    def _finalize(self, original: _Original, *args: Any, **kwargs: Any) -> Any:
        self._protection.finish()
        self._watching.close()
        return original(*args, **kwargs)
