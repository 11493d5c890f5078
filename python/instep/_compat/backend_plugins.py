"""How torch treats a backend that a package registers."""

import sys
import traceback
from typing import Any

import torch.distributed as dist


def hide_from_default_choice(backend: str) -> None:
    """Once ``keys()`` shows a plugin, torch gives a group like "cpu:gloo" no default backend."""

    class Plugins(dict[str, Any]):
        def keys(self) -> Any:
            return [name for name in self if name != backend.upper()]

    dist.Backend._plugins = Plugins(dist.Backend._plugins)


def other_custom_backends(backend: str) -> list[str]:
    """Of the group that torch is making further up the stack. It tells a plugin only its own."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if isinstance(config := frame.f_locals.get("backend_config"), dist.BackendConfig):
            custom = dist.ProcessGroup.BackendType.CUSTOM
            return [
                f"{device}:{name}"
                for device, name in config.get_device_backend_map().items()
                if name != backend and dist.Backend.backend_type_map.get(name, custom) == custom
            ]
    return []
