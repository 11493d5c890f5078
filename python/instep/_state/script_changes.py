"""Tells what a changed script asks for from what training has changed."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from instep._state.parts import DictPart, Part
from instep._state.settings import texts_of

_ABSENT = "absent"

Texts = dict[str, dict[str, str]]  # by part, and then by setting


@dataclasses.dataclass(frozen=True)
class Change:
    """A setting with which the script now begins, and did not when the checkpoint was saved."""

    name: str
    first: str
    now: str
    saved: str

    @property
    def was_trained(self) -> bool:
        return self.saved != self.first


def _changes(
    first: Mapping[str, str], now: Mapping[str, str], saved: Mapping[str, str]
) -> list[Change]:
    return [
        Change(name, first[name], value, saved.get(name, _ABSENT))
        for name, value in now.items()
        if name in first and value not in (first[name], saved.get(name))
    ]


class ScriptChanges:
    def __init__(self, parts: Mapping[str, Part]) -> None:
        self.first: Texts = {}  # the settings with which the script began
        self._parts = parts
        self._asked: dict[tuple[str, str], Any] = {}  # those that replace the checkpoint's
        self._new_keys: dict[str, dict[Any, Any]] = {}

    def note_settings(self) -> None:
        """Before anything is loaded or trained."""
        self.first = {name: texts_of(part.settings()) for name, part in self._parts.items()}

    def compare(self, first: Texts, states: Mapping[str, Any]) -> list[str]:
        """With a checkpoint, whose script began with ``first``. Returns warnings."""
        notes = []
        for name, state in states.items():
            part, now = self._parts[name], self.first[name]
            saved = texts_of(part.settings_in(state)) if now else {}
            for change in _changes(first.get(name, {}), now, saved):
                notes.append(self._resolve(name, change))
            # An earlier Run in this process has left these, so they are not how the script begins.
            now |= {
                k: was for k, was in first.get(name, {}).items() if now.get(k, 0) == saved.get(k)
            }
            if isinstance(part, DictPart):
                known = {*state, *(key.partition(".")[0] for key in first.get(name, ()))}
                self._new_keys[name] = {k: v for k, v in part.item.items() if k not in known}
        return notes

    def _resolve(self, name: str, change: Change) -> str:
        part = self._parts[name]
        what = f"the {part.kind}'s {change.name} was {change.first} and is now {change.now}"
        if change.was_trained and part.is_schedule:
            raise ValueError(
                f"{what} in the script, but training had taken it to {change.saved}.\nBegin with "
                f"{change.first} again, and make the change inside `with Run(...)`."
            )
        if change.was_trained or isinstance(part, DictPart):
            return f"{what} in the script. The checkpoint's {change.saved} holds."
        holder, key = part.settings()[change.name]
        self._asked[name, change.name] = copy.deepcopy(holder[key])
        return f"{what}, which holds from here on."

    def note_entry(self) -> None:
        """Once the checkpoint is loaded, if there is one."""
        self._at_entry = self._schedules()

    def _schedules(self) -> dict[tuple[str, str], str]:
        parts = {name: part for name, part in self._parts.items() if part.is_schedule}
        texts = {name: texts_of(part.settings()) for name, part in parts.items()}
        return {(name, key): text for name, own in texts.items() for key, text in own.items()}

    def keep_new_writes(self, known: dict[str, str]) -> list[str]:
        """For the script's code between its entry and its loop, which ``load`` would undo.

        ``known`` is what earlier starts set there, and is brought up to date. Returns warnings.
        """
        notes = []
        for (name, setting), text in self._schedules().items():
            if (loaded := self._at_entry.get((name, setting), text)) == text:
                continue
            if (key := f"{name} {setting}") not in known:
                known[key] = text
                holder, slot = self._parts[name].settings()[setting]
                self._asked[name, setting] = copy.deepcopy(holder[slot])
            elif known[key] != text:
                notes.append(
                    f"the script sets the {self._parts[name].kind}'s {setting} to {text} before "
                    f"its loop, and first set it to {known[key]}. The checkpoint's {loaded} holds. "
                    "To change it, do so in the loop, at a run.step of your choice."
                )
        return notes

    def apply_to(self, states: Mapping[str, Any]) -> None:
        """Puts what the script asks for into a checkpoint's states."""
        for (name, setting), value in self._asked.items():
            if slot := self._parts[name].settings_in(states[name]).get(setting):
                slot[0][slot[1]] = copy.deepcopy(value)
        for name, new in self._new_keys.items():
            states[name].update(new)
