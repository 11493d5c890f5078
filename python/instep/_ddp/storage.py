"""What is stored of a wrapper: its pickled state, and state dicts with or without the prefix."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

from torch import nn

from instep import _C

VERSION = 1
_PREFIX = "module."
# Format 1: these attributes, nn.Module's own, and any that the user has added, as torch keeps them.
# An attribute that joins the list needs a default on the class, for the files that lack it.
STORED = {
    "_bucket_limits",
    "_delay_all_reduce_params",
    "_has_shared_state",
    "batched_grad_copy",
    "bucket_bytes_cap",
    "bucket_bytes_cap_list",
    "device",
    "device_ids",
    "device_type",
    "dim",
    "find_unused_parameters",
    "forward_sync_buffers",
    "gradient_as_bucket_view",
    "is_multi_device_module",
    "lazy_bucket_allocation",
    "mixed_precision",
    "output_device",
    "parameters_to_ignore",
    "require_backward_grad_sync",
    "require_forward_param_sync",
    "skip_all_reduce_unused_params",
    "static_graph",
}
# A copy starts afresh: it has its own reducer and logger, no hooks, and is not inside join().
NOT_STORED = {"_adapter", "_group", "_join_config", "_compiled_call_impl", "logger", "device_mesh"}


def pack(attributes: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in attributes.items() if name not in NOT_STORED}
    return {"instep_version": VERSION, "attributes": kept}


def unpack(state: Mapping[str, Any]) -> dict[str, Any]:
    if (version := state.get("instep_version")) != VERSION:
        raise _C.Error(
            f"this wrapper was stored in format {version}, and this instep reads format {VERSION}. "
            "Upgrade instep."
        )
    return dict(state["attributes"])


def with_prefix(state_dict: Mapping[str, Any], module: nn.Module) -> Mapping[str, Any]:
    """The state dict of a wrapper around ``module``, from either that or the module's own."""
    if not isinstance(state_dict, Mapping):
        return state_dict  # for load_state_dict to refuse
    own = module.state_dict(keep_vars=True).keys()
    # Counting settles it even if the module has a child that is itself called "module".
    prefixed = sum(key.startswith(_PREFIX) and key[len(_PREFIX) :] in own for key in state_dict)
    if prefixed >= sum(key in own for key in state_dict):
        return state_dict
    result = collections.OrderedDict((_PREFIX + key, v) for key, v in state_dict.items())
    if (metadata := getattr(state_dict, "_metadata", None)) is not None:
        vars(result)["_metadata"] = {
            (_PREFIX + path).rstrip("."): v for path, v in metadata.items()
        }
    return result
