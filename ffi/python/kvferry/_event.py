"""Events, and their way from the library to a thread."""

from __future__ import annotations

import ctypes
import json
import threading
from dataclasses import dataclass
from typing import Any

from . import _native


@dataclass(frozen=True)
class Event:
    """The ending of an offer or a receive. From now on, nothing touches its blocks.

    An offer's `kind` is "released", "expired", "cancelled" or "failed", and a receive's is "received", "cancelled" or
    "failed". Only a failure has a `code` and an `error`. `report` says what moved, and how.
    """

    request: str
    kind: str
    code: str | None
    error: str | None
    report: dict[str, Any]


class Taken(threading.local):
    """Events on their way from the library to a thread. Those that an interrupt leaves here go to its next `poll`."""

    def __init__(self) -> None:
        self.pointer = ctypes.POINTER(_native.Event)()
        self.events: list[Event] = []

    def take_all(self, agent: _native.Handle) -> None:
        while True:
            if not (pointer := self.pointer):
                _native.agent_poll(agent, 0.0, pointer)
            if not pointer:
                return
            raw = pointer.contents
            code, error = raw.code and raw.code.decode(), raw.error and raw.error.decode()
            event = Event(raw.request.decode(), raw.kind.decode(), code, error, json.loads(raw.report))
            # Python handles signals at calls and in loops, so none comes between these two.
            self.pointer = ctypes.POINTER(_native.Event)()
            self.events += [event]
            _native.event_free(pointer)
