"""The environment variables. They are read when a wrapper is made."""

from __future__ import annotations

import dataclasses
import math
import os
import socket

from instep._logger import printable

_TRANSPORTS = ("auto", "shm", "c10d")


@dataclasses.dataclass(frozen=True)
class Settings:
    transport: str = "auto"
    host: str = ""
    patience: float = 60.0
    trace: str = ""
    is_strict: bool = True
    # What is wrong with them. It is raised once all ranks have heard, so that none is left waiting.
    problem: str = ""

    @classmethod
    def from_environment(cls) -> Settings:
        def read(name: str) -> str:
            return os.environ.get(name, "").strip()

        host = printable(read("INSTEP_HOST") or socket.gethostname())
        settings = cls(host=host, trace=read("INSTEP_TRACE"))
        try:
            return dataclasses.replace(
                settings,
                transport=_transport(read("INSTEP_TRANSPORT") or cls.transport),
                patience=_patience(read("INSTEP_PATIENCE") or str(cls.patience)),
                is_strict=_strict(read("INSTEP_STRICT") or "1"),
            )
        except ValueError as error:
            return dataclasses.replace(settings, problem=str(error))

    def patience_within(self, timeout: float) -> float:
        return min(self.patience, timeout / 2)


def _transport(text: str) -> str:
    if text.lower() not in _TRANSPORTS:
        raise ValueError(f"INSTEP_TRANSPORT is {text!r}. Use one of: {', '.join(_TRANSPORTS)}.")
    return text.lower()


def _strict(text: str) -> bool:
    if text not in ("0", "1"):
        raise ValueError(f"INSTEP_STRICT is {text!r}. Use 1 or 0.")
    return text == "1"


def _patience(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(f"INSTEP_PATIENCE is {text!r}. Use a positive number of seconds, like 60.")
    return seconds
