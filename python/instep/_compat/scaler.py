"""``GradScaler``'s state, without the wait for the device that its ``state_dict()`` costs."""

from __future__ import annotations

from typing import Any

import torch


def copy_of_scaler(scaler: Any) -> Any:
    """It is good for ``state_dict()`` alone."""
    copy = object.__new__(type(scaler))
    for name, value in vars(scaler).items():
        vars(copy)[name] = value.clone() if isinstance(value, torch.Tensor) else value
    return copy
