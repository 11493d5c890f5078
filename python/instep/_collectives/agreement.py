"""Before data moves, forwards or backwards, ranks exchange claims and judge them alike.

That is how a rank learns the others' shapes and whether any of them needs a gradient, and why
calls that do not match raise instead of hanging or mixing up their data.
"""

from __future__ import annotations

import datetime
import itertools
import json
import time
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from instep._collectives import claims, wire
from instep._collectives.signatures import Call, Claim
from instep._comm import groups
from instep._comm.check_in import RollCall
from instep._logger import Logger

_LENGTH_BYTES = 4
_USUAL_BYTES = 252  # longer claims take a second round
_TICK = datetime.timedelta(seconds=0.25)
_serials = itertools.count(1)


class Terms(NamedTuple):
    """What ranks have agreed on. The ticket is the same on all, and tells calls apart."""

    ticket: int
    is_differentiable: bool
    facts: list[Any]


def agree(call: Call, group: dist.ProcessGroup, claim: Claim) -> Terms:
    ranks = dist.get_process_group_ranks(group)
    hint = call.inputs[0].device if not claim.problem and call.inputs else None
    heard = _compare(claim, group, hint)
    if call.name.startswith("all_to_all") and sum(claim.facts for claim in heard):
        mine = [[int(n) for n in side] for side in claims.amounts(call, len(ranks))]
        _raise(claims.judge_amounts(call.name, _exchange(mine, group, hint, call.name), ranks))
    root = 0 if call.root is None else ranks.index(call.root)
    _raise(claims.judge_traced(call, heard, ranks, root))
    return _terms(heard)


def agree_on_backward(
    name: str, ticket: int, group: dist.ProcessGroup, device: torch.device, has_gradient: bool
) -> Terms:
    """The facts say which ranks have a gradient to send."""
    claim = Claim(f"the backward of {name} (exchange {ticket})", has_gradient)
    return _terms(_compare(claim, group, device))


def _terms(heard: list[Claim]) -> Terms:
    return Terms(heard[0].serial, any(c.wants_grad for c in heard), [c.facts for c in heard])


def _raise(verdict: Exception | None) -> None:
    if verdict is not None:
        Logger()._raise(
            verdict, "argument" if isinstance(verdict, TypeError | ValueError) else "desync"
        )


def _compare(claim: Claim, group: dist.ProcessGroup, hint: torch.device | None) -> list[Claim]:
    mine = claim._replace(serial=next(_serials))
    heard = [Claim(*fields) for fields in _exchange(mine, group, hint, claim.text)]
    _raise(claims.judge(heard, dist.get_process_group_ranks(group)))
    return heard


def _exchange(
    mine: object, group: dist.ProcessGroup, hint: torch.device | None, what: str
) -> list[Any]:
    device = groups.device_for_messages(group, hint)
    text = json.dumps(mine, separators=(",", ":")).encode()
    record = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    room = _USUAL_BYTES
    while True:
        width = _LENGTH_BYTES + room
        records = _gather(record[:width].ljust(width), group, device, what)
        longest = max(int.from_bytes(theirs[:_LENGTH_BYTES], "little") for theirs in records)
        if longest <= room:
            return [json.loads(theirs[_LENGTH_BYTES:]) for theirs in records]
        room = longest


def _gather(
    mine: bytes, group: dist.ProcessGroup, device: torch.device, what: str
) -> list[bytearray]:
    width = len(mine)
    all_bytes = bytearray(width * group.size())
    on_host = torch.frombuffer(all_bytes, dtype=torch.uint8)
    own = torch.frombuffer(bytearray(mine), dtype=torch.uint8).to(device)
    everyone = torch.empty_like(on_host, device=device)
    if wire.is_gloo(group, device):
        _await(wire.gather_evenly(everyone, own, group=group, async_op=True), group, what)
    else:  # instep's backend explains a wait itself, and NCCL's cannot be resumed
        wire.gather_evenly(everyone, own, group=group)
    on_host.copy_(everyone)
    return [all_bytes[start : start + width] for start in range(0, len(all_bytes), width)]


def _await(work: dist.Work, group: dist.ProcessGroup, what: str) -> None:
    since = time.monotonic()
    if _has_succeeded(work):
        return
    with RollCall(group, what, Logger()) as roll_call:
        while not work.is_completed():
            roll_call.still_waiting(since)
            _has_succeeded(work)
        try:
            work.wait()
        except RuntimeError as error:
            roll_call.failed(str(error))


def _has_succeeded(work: dist.Work) -> bool:
    """Waits for one tick at most."""
    try:
        return work.wait(_TICK)
    except RuntimeError:
        return False
