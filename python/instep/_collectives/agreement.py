"""Before data moves, forwards or backwards, ranks exchange signatures and compare them.

That is how a rank learns the others' shapes and whether any of them needs a gradient, and why
calls that do not match raise instead of hanging or mixing up their data.
"""

from __future__ import annotations

import datetime
import itertools
import json
import time
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from instep._collectives import linear_maps, private, signatures
from instep._collectives.signatures import Call, Signature
from instep._comm import groups
from instep._comm.check_in import StoreCheckIn
from instep._logger import Logger, raise_logged
from instep._tensors import to_tensor

_LENGTH_BYTES = 4
_USUAL_BYTES = 252  # longer signatures take a second round
_TICK = datetime.timedelta(seconds=0.25)
_serials = itertools.count(1)
# How many calls each group has had. Its backend does not see all of them.
calls: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()


class Agreement(NamedTuple):
    """What ranks have agreed on. The sequence number is the same on all, and names the call."""

    sequence: int
    is_differentiable: bool
    facts: list[Any]


def agree(call: Call, group: dist.ProcessGroup, signature: Signature) -> Agreement:
    calls[group] = calls.get(group, 0) + 1
    ranks = dist.get_process_group_ranks(group)
    hint = call.inputs[0].device if not signature.problem and call.inputs else None
    received = _compare(signature, group, hint)
    if call.name.startswith("all_to_all") and sum(signature.facts for signature in received):
        mine = [[int(n) for n in side] for side in signatures.amounts(call, len(ranks))]
        _raise(
            signatures.diagnose_amounts(call.name, _exchange(mine, group, hint, call.name), ranks)
        )
    root = 0 if call.root is None else ranks.index(call.root)
    _raise(signatures.diagnose_traced(call, received, ranks, root))
    return _agreed(received)


def agree_on_backward(
    name: str, sequence: int, group: dist.ProcessGroup, device: torch.device, has_gradient: bool
) -> Agreement:
    """The facts say which ranks have a gradient to send."""
    signature = Signature(f"the backward of {name} (exchange {sequence})", has_gradient)
    return _agreed(_compare(signature, group, device))


def _agreed(received: list[Signature]) -> Agreement:
    return Agreement(
        received[0].serial, any(c.wants_grad for c in received), [c.facts for c in received]
    )


def _raise(error: Exception | None) -> None:
    if error is not None:
        raise_logged(
            Logger(), error, "argument" if isinstance(error, TypeError | ValueError) else "desync"
        )


def _compare(
    signature: Signature, group: dist.ProcessGroup, hint: torch.device | None
) -> list[Signature]:
    mine = signature._replace(serial=next(_serials))
    received = [Signature(*fields) for fields in _exchange(mine, group, hint, signature.text)]
    _raise(signatures.diagnose(received, dist.get_process_group_ranks(group)))
    return received


def _exchange(
    mine: object, group: dist.ProcessGroup, hint: torch.device | None, what: str
) -> list[Any]:
    text = json.dumps(mine, separators=(",", ":")).encode()
    if communicator := private.by_group.get(group):
        return list(map(json.loads, communicator.gather(text, group, what)))
    device = groups.device_for_messages(group, hint)
    record = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    room = _USUAL_BYTES
    while True:
        width = _LENGTH_BYTES + room
        records = _gather(record[:width].ljust(width), group, device, what)
        longest = max(int.from_bytes(theirs[:_LENGTH_BYTES], "little") for theirs in records)
        if longest <= room:
            private.connect_if_gloo(group)  # now that all ranks are known to be here
            return [json.loads(theirs[_LENGTH_BYTES:]) for theirs in records]
        room = longest


def _gather(
    mine: bytes, group: dist.ProcessGroup, device: torch.device, what: str
) -> list[bytearray]:
    width = len(mine)
    all_bytes = bytearray(width * group.size())
    on_host = torch.frombuffer(all_bytes, dtype=torch.uint8)
    own = to_tensor(mine).to(device)
    everyone = torch.empty_like(on_host, device=device)
    if private.is_gloo(group, device):
        _await(linear_maps.gather_evenly(everyone, own, group=group, async_op=True), group, what)
    else:  # instep's backend explains a wait itself, and NCCL's cannot be resumed
        linear_maps.gather_evenly(everyone, own, group=group)
    on_host.copy_(everyone)
    return [all_bytes[start : start + width] for start in range(0, len(all_bytes), width)]


def _await(work: dist.Work, group: dist.ProcessGroup, what: str) -> None:
    since = time.monotonic()
    if _has_succeeded(work):
        return
    with StoreCheckIn(group, what, Logger()) as check_in:
        while not work.is_completed():
            check_in.still_waiting(since)
            _has_succeeded(work)
        try:
            work.wait()
        except RuntimeError as error:
            check_in.failed(str(error))


def _has_succeeded(work: dist.Work) -> bool:
    """Waits for one tick at most."""
    try:
        return work.wait(_TICK)
    except RuntimeError:
        return False
