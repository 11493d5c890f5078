"""Keeps ``import instep`` from changing process groups that do not use its backend."""

from typing import Any

import torch.distributed as dist


def hide_from_default_choice(backend: str) -> None:
    """Once ``keys()`` shows a plugin, torch gives a group like "cpu:gloo" no default backend."""

    class Plugins(dict[str, Any]):
        def keys(self) -> Any:
            return [name for name in self if name != backend.upper()]

    dist.Backend._plugins = Plugins(dist.Backend._plugins)
