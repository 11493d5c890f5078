"""What a Lightning module has added up so far in an epoch, which its checkpoints leave out."""

from __future__ import annotations

import functools
import io
import json
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from instep._frameworks.generators import States, part

# Of one torchmetrics object. It travels to the other ranks in every step in which it changes.
_MOST_BYTES = 65536


class Metrics:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    @functools.cached_property
    def _objects(self) -> dict[str, Any]:
        import torchmetrics  # which Lightning needs

        modules = self._trainer.lightning_module.named_modules()
        return {name: item for name, item in modules if isinstance(item, torchmetrics.Metric)}

    def states(self) -> States:
        used = {name: item for name, item in self._objects.items() if item._update_count}
        states = {f"metric/{name}": _state_of(item) for name, item in used.items()}
        return states | {"logged": json.dumps(self._logged_sums()).encode()}

    def _logged_sums(self) -> list[Any]:
        """Those of ``self.log(..., on_epoch=True)``. A torchmetrics object is given by its name."""
        sums = []
        for metric in self._trainer.fit_loop.epoch_loop._results.values():
            meta = metric.meta
            if meta.on_epoch and not metric.has_reset and _is_plain(meta):
                names = ("fx", "name", "prog_bar", "logger", "on_step", "add_dataloader_idx")
                options = {name: getattr(meta, name) for name in names}
                options |= {"reduce_fx": meta.reduce_fx.__name__, "sync_dist": meta.sync.should}
                options["rank_zero_only"] = meta.sync.rank_zero_only
                if not metric.is_tensor:
                    sums.append([options, meta.metric_attribute, None])
                    continue
                count = metric.cumulated_batch_size.item() if meta.is_mean_reduction else None
                sums.append([options, metric.value.item(), count])
        return sums

    def restore_logged(self, row: States) -> None:
        trainer = self._trainer
        device, results = trainer.strategy.root_device, trainer.fit_loop.epoch_loop._results
        for options, total, count in json.loads(row["logged"]):
            trainer._logger_connector._first_loop_iter = False  # or the next batch would clear them
            log = functools.partial(
                results.log, **options, sync_dist_fn=trainer.strategy.reduce, batch_size=1
            )
            if not isinstance(total, int | float):
                if total in self._objects:  # so that Lightning resets it at the epoch's end
                    log(value=self._objects[total], metric_attribute=total)
                continue
            log(value=torch.zeros((), device=device))
            metric = results[f"{options['fx']}.{options['name']}"]
            metric.value = torch.full_like(metric.value, total)
            if count is not None:
                metric.cumulated_batch_size = torch.full_like(metric.cumulated_batch_size, count)

    def restore_objects(self, row: States) -> list[str]:
        """Returns the names of those that could not be kept."""
        device, states = self._trainer.strategy.root_device, part("metric", row)
        for name, item in self._objects.items():
            if states.get(name):
                values = torch.load(io.BytesIO(states[name]), device, weights_only=True)
                for attribute, value in values.items():
                    setattr(item, attribute, value)
        return [name for name, state in states.items() if not state]


def _state_of(metric: Any) -> bytes:
    """Empty if it is too large, or holds anything but tensors."""
    state, size = {name: getattr(metric, name) for name in metric._defaults}, 0
    for value in tree_leaves(state):
        if not torch.is_tensor(value) or (size := size + max(value.nbytes, 256)) > _MOST_BYTES:
            return b""
    torch.save(state | {"_update_count": metric._update_count}, file := io.BytesIO())
    return file.getvalue()


def _is_plain(meta: Any) -> bool:
    return not meta.enable_graph and meta.sync.group is None and meta.dataloader_idx is None
