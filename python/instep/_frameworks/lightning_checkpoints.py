"""Lightning's checkpoints: its own made atomic, and one that a rank writes alone.

Each has one key more than Lightning gives it, with only what ``torch.load`` takes by default.
"""

from __future__ import annotations

import dis
import inspect
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from instep._checkpoints.folder import explained
from instep._ddp.wrapper import DistributedDataParallel
from instep._frameworks import catalog
from instep._frameworks.generators import States
from instep._frameworks.lightning_metrics import Metrics
from instep._frameworks.overrides import Overrides
from instep._frameworks.protection import Protection
from instep._frameworks.whole import About, Stage, Whole, read
from instep._logger import list_names
from instep._state.marks import Copy
from instep._state.modules import ModulePart
from instep._state.optimizers import OptimizerPart, without_own_keys
from instep._state.parts import Part, ScalerPart
from instep._state.state import unwrapped

KEY = "instep"
_Original = Callable[..., Any]
_LOOP = "loop's state"

# Every name of Lightning's that this file uses and its docs do not show, from its Trainer on.
NEEDED_TO_SAVE = dict.fromkeys(
    (
        "_checkpoint_connector.dump_checkpoint",
        "_checkpoint_connector._get_lightning_module_state_dict",
        "_logger_connector._callback_metrics",
        "_logger_connector._first_loop_iter",
        "fit_loop.epoch_loop._results",
    ),
    (),
)


def local_path(place: object) -> Path | None:
    text = str(place).removeprefix("file://")
    return None if "://" in text else Path(text).expanduser()


def rewind(checkpoint: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Takes a checkpoint back to its last whole state. Returns the metrics that were known then."""
    own = checkpoint[KEY]
    if "loop" in own:
        _put_back(checkpoint, own["loop"], own["groups"])
        weights = checkpoint["state_dict"]
        weights.update({name: value for name, value in own["buffers"].items() if name in weights})
    return dict(own["metrics"])


def _put_back(checkpoint: dict[str, Any], loop: Mapping[str, Any], groups: list[Any]) -> None:
    checkpoint.update(loop["keys"])
    checkpoint["loops"]["fit_loop"] = loop["fit_loop"]
    for state, own in zip(checkpoint["optimizer_states"], groups, strict=True):
        state["param_groups"] = own


class _LoopPart(Part):
    """What a checkpoint has besides the model and the optimizers, less what hooks add."""

    def mark(self) -> Copy:
        trainer = self.item
        callbacks = ((callback.state_key, callback.state_dict()) for callback in trainer.callbacks)
        keys = {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "callbacks": {key: state for key, state in callbacks if state},
            "lr_schedulers": [c.scheduler.state_dict() for c in trainer.lr_scheduler_configs],
        }
        if trainer.datamodule is not None and (state := trainer.datamodule.state_dict()):
            keys[type(trainer.datamodule).__qualname__] = state
        loop = {"keys": keys, "fit_loop": trainer.fit_loop.state_dict()}
        return Copy((loop, trainer._logger_connector._callback_metrics), is_bounded=False)


class Checkpoints:
    def __init__(self, package: Any, trainer: Any) -> None:
        self._trainer = trainer
        self._package = package
        self._metrics = Metrics(trainer)
        self.settings: dict[str, object] = {}  # that the position in the data depends on
        self.is_dealt = False  # whether the ranks take turns at one order of the samples
        self.stage: Stage | None = None  # of a checkpoint that ModelCheckpoint would write now
        self._is_periodic = False
        self._whole: Whole | None = None  # of the checkpoint that Lightning is writing

    def _callbacks(self) -> list[Any]:
        kind = self._package.callbacks.ModelCheckpoint
        return [found for found in self._trainer.checkpoint_callbacks if isinstance(found, kind)]

    def parts(self) -> tuple[dict[str, Part], object]:
        trainer = self._trainer
        wrapper = unwrapped(trainer.strategy.model)
        ours = wrapper if isinstance(wrapper, DistributedDataParallel) else None
        parts = {"model": ModulePart(trainer.lightning_module, ours), _LOOP: _LoopPart(trainer)}
        for number, optimizer in enumerate(trainer.optimizers):
            parts[f"optimizer {number}"] = OptimizerPart(optimizer, dict)
        if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
            parts["scaler"] = ScalerPart(scaler)
        return parts, wrapper

    def describe(self, stage: Stage) -> About:
        trainer = self._trainer
        saved = {c.state_key: c._last_global_step_saved for c in self._callbacks()}
        if self._is_periodic:
            saved[self._saving.state_key] = trainer.global_step
        reloaded = trainer.fit_loop._last_train_dl_reload_epoch
        return {
            **self.settings,
            "step": trainer.global_step,
            "epoch": trainer.current_epoch,
            "accumulation": trainer.accumulate_grad_batches,
            "stops_early": bool(trainer.should_stop),
            "is_dealt": self.is_dealt,
            "loader_epoch": reloaded,
            "last_saved": saved,
        }

    def own_states(self) -> States:
        return self._metrics.states()

    def restore(self, saved: Whole, row: States, metrics: Mapping[str, torch.Tensor]) -> None:
        """What Lightning's checkpoints lack, and its schedulers and callbacks decide by."""
        trainer = self._trainer
        device = trainer.strategy.root_device
        known = trainer._logger_connector._callback_metrics
        known.update({name: value.to(device) for name, value in metrics.items()})
        for callback in self._callbacks():
            callback._last_global_step_saved = saved.about["last_saved"].get(callback.state_key, 0)
        if saved.about["stage"] != Stage.EPOCH_END:
            self._metrics.restore_logged(row)
        if names := self._metrics.restore_objects(row):
            self._protection.say(
                f"{list_names(names)} had gathered what cannot be kept in every step, and will "
                "cover only the batches from here on."
            )

    def read(self, checkpoint: Mapping[str, Any], keeps_folders: bool) -> Whole | None:
        """A logger's next version would give the callbacks new folders, with no best in them."""
        if KEY not in checkpoint:
            return None
        for callback in self._callbacks() if keeps_folders else ():
            folder = checkpoint["callbacks"].get(callback.state_key, {}).get("dirpath")
            if folder and os.path.isdir(folder):
                callback.dirpath = folder
        return read(checkpoint[KEY]["about"])

    def usual_path(self, about: About) -> Path:
        folders = (local_path(callback.dirpath) for callback in self._callbacks())
        folder = next(filter(None, folders), Path(self._trainer.default_root_dir, "checkpoints"))
        return folder / f"interrupted-epoch={about['epoch']}-step={about['step']}.ckpt"

    def best_path(self) -> str | None:
        return None  # ModelCheckpoint chooses only among its own

    def _optimizer_states(self, whole: Whole) -> list[Any]:
        count = len(self._trainer.optimizers)
        return [without_own_keys(whole.marks[f"optimizer {n}"].state()) for n in range(count)]

    def _loop_state(self, whole: Whole) -> Any:
        loop, metrics = whole.marks[_LOOP].state()
        if "scaler" in whole.marks:
            name = type(self._trainer.precision_plugin).__qualname__
            loop["keys"][name] = whole.marks["scaler"].state()
        return loop, metrics

    def write(self, whole: Whole, path: Path, token: str) -> None:
        connector, thread = self._trainer._checkpoint_connector, threading.current_thread()

        def weights(original: _Original) -> Any:
            is_mine = threading.current_thread() is thread
            return whole.marks["model"].state() if is_mine else original()

        with Overrides() as overrides:
            overrides.add(connector, "_get_lightning_module_state_dict", weights)
            checkpoint = connector.dump_checkpoint(weights_only=False)
        loop, metrics = self._loop_state(whole)
        _put_back(checkpoint, loop, [s["param_groups"] for s in self._optimizer_states(whole)])
        checkpoint[KEY] = {"about": whole.text(token), "metrics": metrics}
        torch.save(checkpoint, path)

    def make_atomic(
        self, overrides: Overrides, own: Protection, is_at_update: Callable[[], bool]
    ) -> None:
        self._protection, self._is_at_update = own, is_at_update
        overrides.add(self._trainer, "save_checkpoint", self._save)
        overrides.add(self._trainer.strategy.checkpoint_io, "save_checkpoint", self._write_own)
        for callback in self._callbacks():
            overrides.add(callback, "_save_topk_checkpoint", self._before_periodic)
            overrides.add(callback, "_save_checkpoint", self._save_periodic)

    def _before_periodic(self, original: _Original, *args: Any, **kwargs: Any) -> None:
        """A save at a batch's end comes before the step's whole state, and may take long."""
        module = type(self._trainer.lightning_module)
        is_last_hook = module.on_train_batch_end is self._package.LightningModule.on_train_batch_end
        if self.stage == Stage.STEPPED and is_last_hook:
            self._protection.pause(Stage.STEPPED, self._is_at_update(), may_stop=False)
        original(*args, **kwargs)

    def finish_batch(self) -> None:
        """For a resume from there. A callback that has saved this step does not again."""
        trainer, self.stage = self._trainer, Stage.STEPPED
        epoch_loop, module = trainer.fit_loop.epoch_loop, trainer.lightning_module
        for callback in self._callbacks():
            callback.on_train_batch_end(trainer, module, None, None, epoch_loop.batch_idx)
        if _reads_batch(module.on_train_batch_end):
            self._protection.say(
                "ModelCheckpoint saved before the module's on_train_batch_end, which needs the "
                "batch or its outputs, and so is not called for that batch."
            )
        else:
            self._package.trainer.call._call_lightning_module_hook(
                trainer, "on_train_batch_end", None, None, epoch_loop.batch_idx
            )
        epoch_loop.batch_progress.increment_completed()
        self.stage = None

    def _save_periodic(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """ModelCheckpoint comes after the other callbacks, so the stage says what is left to do."""
        self._is_periodic, self._saving = True, original.__self__
        try:
            original(*args, **kwargs)
        finally:
            self._is_periodic = False

    def _save(self, original: _Original, *args: Any, **kwargs: Any) -> None:
        is_whole = self._is_periodic and (self.stage == Stage.EPOCH_END or self._is_at_update())
        self._whole = self._protection.at_save(self.stage if is_whole else None)
        try:
            original(*args, **kwargs)
        finally:
            self._whole = None

    def _write_own(self, original: _Original, checkpoint: Any, path: Any, **options: Any) -> None:
        """Only rank 0 comes here."""
        if (target := local_path(path)) is None:
            return original(checkpoint, path, **options)  # type: ignore[no-any-return]
        whole, token = self._whole, catalog.new_token()
        staged = self._protection.saver.staging_for(target, token)
        if whole is not None and "optimizer_states" in checkpoint:
            checkpoint = {**checkpoint, KEY: self._addition(whole, token)}
        try:
            original(checkpoint, staged, **options)
            with explained(f"{target} could not be saved"):
                if whole is not None and KEY in checkpoint:
                    self._protection.saver.publish(staged, target, token, whole.about["step"])
                else:
                    catalog.publish(staged, target)
        finally:
            catalog.discard(staged)

    def _addition(self, whole: Whole, token: str) -> dict[str, Any]:
        if not whole.marks:
            metrics = dict(self._trainer._logger_connector._callback_metrics)
            return {"about": whole.text(token), "metrics": metrics}
        # Made between two whole states, as in mid-accumulation. A resume goes back to the first.
        (loop, metrics), now = self._loop_state(whole), self._trainer.lightning_module.state_dict()
        was = whole.marks["model"].state()
        return {
            "about": whole.text(token),
            "metrics": metrics,
            "loop": loop,
            "groups": [state["param_groups"] for state in self._optimizer_states(whole)],
            "buffers": {name: v for name, v in was.items() if not _is_same(v, now.get(name))},
        }


def _is_same(one: object, other: object) -> bool:
    are_tensors = isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)
    return are_tensors and one.data_ptr() == other.data_ptr()  # type: ignore[attr-defined]


def _reads_batch(hook: Callable[..., Any]) -> bool:
    """Whether an ``on_train_batch_end`` looks at its ``outputs`` or its ``batch``."""
    code = inspect.unwrap(hook).__code__
    names = {*code.co_varnames[1 : min(3, code.co_argcount)]}
    if code.co_argcount < 3:  # they are in *args
        names.add(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
    loads = (i.argval for i in dis.get_instructions(code) if "LOAD_FAST" in i.opname)
    used = {name for load in loads for name in (load if isinstance(load, tuple) else [load])}
    return not names.isdisjoint({*used, *code.co_cellvars})
