"""``GradScaler``'s state, without the wait for the device that its ``state_dict()`` costs."""

from __future__ import annotations

from typing import Any

import torch


class ScalerSnapshot:
    def __init__(self, scaler: Any) -> None:
        self._scaler = scaler
        self._kept = {
            name: value.clone()
            if isinstance(value := getattr(scaler, name), torch.Tensor)
            else value
            for name in ("_enabled", "_scale", "_growth_tracker")
        }

    def is_in_step(self) -> bool:
        """Whether ``update()`` has yet to follow a ``step()``."""
        return bool(getattr(self._scaler, "_per_optimizer_states", None))

    def suspend(self) -> None:
        """Until ``restore``. An enabled scaler raises if there are no gradients."""
        self._scaler._enabled = False

    def restore(self) -> None:
        for name, value in self._kept.items():
            setattr(self._scaler, name, value.clone() if isinstance(value, torch.Tensor) else value)
        self._scaler._per_optimizer_states.clear()
