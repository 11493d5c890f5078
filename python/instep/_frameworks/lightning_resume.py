"""Puts Lightning's loops back where a checkpoint was made.

Lightning's own restart infers the place from counters, and leaves out validation, some schedulers'
steps and the position in the data. So it is switched off, and the loops are entered as in an
undisturbed run.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from instep._frameworks import loading
from instep._frameworks.lightning_checkpoints import Checkpoints, rewind
from instep._frameworks.overrides import Overrides
from instep._frameworks.protection import Protection
from instep._frameworks.whole import Stage, Whole

_Original = Callable[..., Any]

# Every name of Lightning's that this file uses and its docs do not show, from its Trainer on.
NEEDED_TO_RESUME = dict.fromkeys(
    (
        *("fit_loop.skip", "fit_loop.done", "fit_loop.on_advance_start"),
        *("fit_loop.on_iteration_done", "fit_loop.epoch_progress", "fit_loop.epoch_loop.reset"),
        *("fit_loop._last_train_dl_reload_epoch", "fit_loop.epoch_loop._skip_next_val"),
        *("fit_loop.epoch_loop.update_lr_schedulers", "fit_loop.epoch_loop._batches_that_stepped"),
        "fit_loop.epoch_loop._num_ready_batches_reached",
    ),
    (),
)


class Resume:
    """It is made when the checkpoint has been read, and before any of it is loaded."""

    def __init__(
        self,
        trainer: Any,
        protection: Protection,
        checkpoints: Checkpoints,
        saved: Whole,
        checkpoint: dict[str, Any],
    ) -> None:
        self._trainer = trainer
        self._protection = protection
        self._checkpoints = checkpoints
        self._saved = saved
        self._stage = Stage(saved.about["stage"])
        self._row = protection.resuming.own_row(saved)
        self._metrics = rewind(checkpoint)
        self._weights = {"state_dict": checkpoint["state_dict"]}  # until `arrive`
        self._is_pending = False
        protection.loading.note_alive(self._row)

    def prepare(self, overrides: Overrides, loader: loading.Loader | None) -> None:
        """The checkpoint has been loaded, and the loader made."""
        trainer, about = self._trainer, self._saved.about
        loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        if not self._protection.resuming.fits(
            self._saved, {"loader": self._checkpoints.settings["loader"]}
        ):
            self._weights.clear()
            return
        self._is_pending, self._loader = True, loader
        for each in (loop, epoch_loop, epoch_loop.val_loop):
            each.on_iteration_done()
        self._count_batches_anew(epoch_loop.batch_progress)
        if (
            not self._protection.resuming.is_named
        ):  # the hooks at the end of training have yet to run
            overrides.add(loop, "skip", lambda _: False)
            trainer.should_stop = about["stops_early"]
        overrides.add(loop, "on_advance_start", self._begin_epoch)
        epochs = loop.epoch_progress
        if self._stage == Stage.EPOCH_END:
            if epochs.total.completed < epochs.total.processed:
                self._checkpoints.restore(self._saved, self._row, self._metrics)
                if epoch_loop._num_ready_batches_reached():
                    epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
                epochs.increment_completed()
            return
        for counts in (epochs.total, epochs.current):  # the epoch's start counts them again
            counts.ready, counts.started = counts.ready - 1, counts.started - 1
        overrides.add(loop, "done", lambda original: not self._is_pending and original())
        overrides.add(epoch_loop, "reset", lambda original: self._is_pending or original())
        overrides.add(epoch_loop, "on_run_start", self._go_back)

    def _count_batches_anew(self, batches: Any) -> None:
        was, now = len(self._saved.rows), self._protection.size
        for counts in (batches.total, batches.current) if was != now else ():
            for name, count in vars(counts).items():
                setattr(counts, name, -(-count * was // now))
        if was != now and batches.is_last_batch:
            vars(batches.current).update(
                dict.fromkeys(vars(batches.current), self._trainer.num_training_batches)
            )

    def arrive(self) -> None:
        """Where the undisturbed run was when it was saved."""
        if self._is_pending:
            self._is_pending = False
            self._weights.clear()
            self._checkpoints.restore(self._saved, self._row, self._metrics)
            self._protection.resuming.restore_generators(self._saved)

    def _begin_epoch(self, original: _Original) -> None:
        trainer = self._trainer
        if not self._is_pending:
            original()
        elif self._stage == Stage.EPOCH_END:
            trainer.fit_loop._last_train_dl_reload_epoch = self._saved.about["loader_epoch"]
            self.arrive()
            self._protection.loading.resume(self._row, None)
            original()
        else:
            # The epoch's hooks run again for what they set up. Their writes must not count twice.
            schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
            states = [scheduler.state_dict() for scheduler in schedulers]
            groups = [(g, dict(g)) for each in trainer.optimizers for g in each.param_groups]
            original()
            trainer.strategy.load_model_state_dict(self._weights, strict=False)
            trainer.fit_loop._last_train_dl_reload_epoch = self._saved.about["loader_epoch"]
            for scheduler, state in zip(schedulers, states, strict=True):
                scheduler.load_state_dict(state)
            for group, was in groups:
                group.update(was)

    def _go_back(self, original: _Original, fetcher: Any) -> None:
        if not self._is_pending:
            return original(fetcher)  # type: ignore[no-any-return]
        trainer, epoch_loop = self._trainer, self._trainer.fit_loop.epoch_loop
        self.arrive()
        if self._loader is not None:
            self._protection.loading.resume(self._row, epoch_loop.batch_progress.current.ready)
            if trainer.current_epoch == 0:  # in which Lightning keeps the pass that it has begun
                with self._protection.loading.following():
                    iter(fetcher)
            original(fetcher)
        else:  # one with a state has loaded it into that pass
            with Overrides() as overrides:
                overrides.add(fetcher, "__iter__", lambda _: fetcher)
                original(fetcher)
        counts = epoch_loop.batch_progress.current
        if counts.completed < counts.processed:
            self._checkpoints.finish_batch()
        if self._stage != Stage.READY:
            epoch_loop._skip_next_val = self._stage == Stage.EVALUATED
            epoch_loop.on_advance_end(fetcher)
