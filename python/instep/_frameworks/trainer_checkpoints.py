"""Hugging Face Trainer's checkpoints: its own made atomic, and one that a rank writes alone."""

from __future__ import annotations

import contextlib
import copy
import shutil
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from instep._checkpoints.folder import explained
from instep._ddp.wrapper import DistributedDataParallel
from instep._frameworks import catalog
from instep._frameworks.generators import States, numpy_state, part, python_state
from instep._frameworks.overrides import Overrides
from instep._frameworks.protection import Protection
from instep._frameworks.whole import About, Stage, Whole
from instep._state.modules import ModulePart
from instep._state.optimizers import OptimizerPart, without_own_keys
from instep._state.parts import Mark, Part, ScalerPart
from instep._state.state import unwrapped
from instep._tensors import to_tensor

# Every name of Trainer's that this file uses and its docs do not show, with the parameters used.
NEEDED_TO_SAVE = {
    "_save": ("output_dir", "state_dict"),
    "_save_checkpoint": ("model", "trial"),
    "_get_output_dir": (),
    "_push_from_checkpoint": (),
}


class Checkpoints:
    """``module`` is ``transformers.trainer``, whose constants name the files."""

    def __init__(self, module: ModuleType, trainer: Any) -> None:
        self._module = module
        self._trainer = trainer
        self.settings: dict[str, object] = {}  # that the position in the data depends on
        self.epoch = 0
        self.stage: Stage | None = None  # of a checkpoint that Trainer would write now

    def parts(self) -> tuple[dict[str, Part], object]:
        trainer = self._trainer
        wrapper = unwrapped(trainer.model_wrapped)
        is_ours = isinstance(wrapper, DistributedDataParallel)
        model = ModulePart(wrapper.module if is_ours else wrapper, wrapper if is_ours else None)
        parts = {
            "model": model,
            "optimizer": OptimizerPart(unwrapped(trainer.optimizer), dict),
            "scheduler": Part(trainer.lr_scheduler),
            "Trainer's state": _StatePart(trainer),
        }
        if (scaler := getattr(trainer.accelerator, "scaler", None)) is not None:
            parts["scaler"] = ScalerPart(scaler)
        return parts, wrapper

    def _stateful_callbacks(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [found for found in callbacks if isinstance(found, self._module.ExportableState)]

    def describe(self, stage: Stage) -> About:
        trainer = self._trainer
        state, control = trainer.state, trainer.control
        callbacks = [(type(c).__name__, c.state()) for c in self._stateful_callbacks()]
        return {
            **self.settings,
            "step": state.global_step,
            "epoch": self.epoch,
            "accumulation": trainer.args.gradient_accumulation_steps,
            "stops_early": control.should_training_stop and state.global_step < state.max_steps,
            "is_cut_short": control.should_training_stop and state.epoch != self.epoch + 1,
            "control": dict(vars(control)) if stage == Stage.STEPPED else _stops_of(control),
            "callbacks": copy.deepcopy(callbacks) if callbacks else [],
        }

    def restore_callbacks(self, about: About) -> None:
        """Trainer does so only on request, and an early stop must come at the same step."""
        saved = list(about["callbacks"])
        for callback in self._stateful_callbacks():
            if found := next((s for s in saved if s[0] == type(callback).__name__), None):
                saved.remove(found)
                for name, value in found[1].get("attributes", {}).items():
                    setattr(callback, name, value)

    def own_states(self) -> States:
        return {}

    def usual_path(self, about: About) -> Path:
        return self._folder_for(about["step"])

    def _folder_for(self, step: int) -> Path:
        return Path(self._trainer.args.output_dir, f"{self._module.PREFIX_CHECKPOINT_DIR}-{step}")

    def best_path(self) -> str | None:
        return self._trainer.state.best_model_checkpoint  # type: ignore[no-any-return]

    def write(self, whole: Whole, path: Path, token: str) -> None:
        module, trainer, marks = self._module, self._trainer, whole.marks
        thread = threading.current_thread()

        def is_saving(original: Callable[..., bool], *args: object) -> bool:
            return threading.current_thread() is thread or original(*args)

        with Overrides() as overrides:
            overrides.add(trainer.args, "should_save", is_saving)
            for model in trainer.model.modules():
                if hasattr(type(model), "should_save_on_this_rank"):
                    overrides.add(model, "should_save_on_this_rank", is_saving)
            weights = {k.removeprefix("_orig_mod."): v for k, v in marks["model"].state().items()}
            trainer._save(str(path), state_dict=weights)
        torch.save(without_own_keys(marks["optimizer"].state()), path / module.OPTIMIZER_NAME)
        torch.save(marks["scheduler"].state(), path / module.SCHEDULER_NAME)
        if "scaler" in marks:
            torch.save(marks["scaler"].state(), path / module.SCALER_NAME)
        _write_generators(whole.rows, path)
        state = marks["Trainer's state"].state()
        for name, own in whole.about["callbacks"]:
            if isinstance(state.stateful_callbacks.get(name), dict):
                state.stateful_callbacks[name] = own
        state.save_to_json(path / module.TRAINER_STATE_NAME)
        (path / catalog.ABOUT).write_text(whole.text(token))

    def make_atomic(self, overrides: Overrides, protection: Protection) -> None:
        self._protection = protection
        # In the base class, so that a subclass finds the checkpoint under its name afterwards.
        overrides.add(self._trainer, "_save_checkpoint", self._save, self._module.Trainer)
        removing = SimpleNamespace(**vars(shutil) | {"rmtree": _remove})
        for module in (self._module, sys.modules[self._module.rotate_checkpoints.__module__]):
            overrides.set(module, "shutil", removing)

    def _save(self, original: Callable[..., None], model: object, trial: object) -> None:
        """Trainer writes into another folder, which is renamed once every rank is done."""
        trainer, protection = self._trainer, self._protection
        args, state = trainer.args, trainer.state
        if self.stage is None:  # a callback's own save, in which not all ranks may take part
            return original(model, trial)
        path = self._folder_for(state.global_step)
        token = protection.rounds.gather(catalog.new_token())[0]
        root = protection.saver.staging_for(path, token)
        staged = root / path.name
        with Overrides() as overrides:
            overrides.add(trainer, "_get_output_dir", lambda *_, **__: str(root))
            overrides.add(trainer, "_push_from_checkpoint", lambda *_: None)
            best = state.best_model_checkpoint
            original(model, trial)
        if state.best_global_step and args.save_strategy != "no":
            found = self._folder_for(state.best_global_step)
            is_there = found == path or found.exists()
            best = f"{args.output_dir.rstrip('/')}/{found.name}" if is_there else best
        state.best_model_checkpoint = best
        whole = protection.at_save(self.stage)

        def publish() -> None:
            # With save_on_each_node and a shared folder, another host may have been quicker.
            with explained(f"{path} could not be saved"), contextlib.suppress(FileNotFoundError):
                state.save_to_json(staged / self._module.TRAINER_STATE_NAME)
                if whole is None or args.save_only_model:
                    return catalog.publish(staged, path)
                (staged / catalog.ABOUT).write_text(whole.text(token))
                protection.saver.publish(staged, path, token, state.global_step)

        protection.rounds.attempt(publish if args.should_save else lambda: None)
        if args.local_process_index == 0:
            shutil.rmtree(root, ignore_errors=True)
        if args.push_to_hub:
            trainer._push_from_checkpoint(str(path))
        if args.should_save:
            self._module.rotate_checkpoints(
                output_dir=args.output_dir,
                save_total_limit=args.save_total_limit,
                best_model_checkpoint=best,
                use_mtime=True,
            )


def _stops_of(control: Any) -> dict[str, bool]:
    return {"should_epoch_stop": control.should_epoch_stop}


def _remove(path: str, **_: object) -> None:
    with contextlib.suppress(OSError):
        catalog.discard(Path(path))


def _write_generators(rows: Sequence[States], path: Path) -> None:
    """As Trainer reads them."""
    for rank, row in enumerate(rows):
        own = part("now", row)
        states = {
            "python": python_state(own.pop("python")),
            "numpy": numpy_state(own.pop("numpy")),
            "cpu": to_tensor(own.pop("cpu")),
        }
        for device in (name for name in own if not name.startswith(".")):
            state, count = to_tensor(own[device]), torch.get_device_module(device).device_count()
            states[device] = [state] * count if torch.distributed.is_initialized() else state
        torch.save(states, path / (f"rng_state_{rank}.pth" if len(rows) > 1 else "rng_state.pth"))


class _StatePart(Part):
    def mark(self) -> Mark:
        return _StateMark(self.item.state)


class _StateMark(Mark):
    """The log only grows, so its length is enough."""

    def __init__(self, state: Any) -> None:
        self._state = copy.copy(state)
        self._lines = len(state.log_history)

    def state(self) -> Any:
        state = copy.copy(self._state)
        state.log_history = state.log_history[: self._lines]
        state.stateful_callbacks = dict(state.stateful_callbacks)
        return state
