"""Hands the library's log to Python."""

from __future__ import annotations

import atexit
import itertools
import logging
from collections.abc import Callable

from . import _check, _native

# Python's level for each of the library's, from KVFERRY_LOG_ERROR (1) to KVFERRY_LOG_TRACE (5).
_LEVELS = (logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG, 5)

# By context. A replaced callback still gets the lines that were queued for it.
_callbacks: dict[int, Callable[[int, str], object]] = {}
_contexts = itertools.count(1)


def _deliver(context: int, level: int, message: bytes) -> None:
    if callback := _callbacks.get(context):
        callback(_LEVELS[level - 1], message.decode())


_DELIVER, _NOWHERE = _native.LogCallback(_deliver), _native.LogCallback()


def set_log(callback: Callable[[int, str], object] | None, level: int = logging.INFO) -> None:
    """Sends the log to `callback(level, message)`, or with None nowhere. Levels are those of `logging`.

    So `set_log(logging.getLogger("kvferry").log)` joins the program's own log. The callback runs on a thread of its
    own. When this returns, the one that it replaced has had its last call.
    """
    if callback is not None and not callable(callback):
        raise _check.wrong("callback", callback, "a function of a level and a message, such as a logger's log, or None")
    level = _check.integer("level", level)
    verbosity = max(1, sum(known >= level for known in _LEVELS))
    context = next(_contexts)
    if callback is not None:
        _callbacks[context] = callback
    _native.set_log(_NOWHERE if callback is None else _DELIVER, context, verbosity)
    for older in [known for known in list(_callbacks) if known < context]:
        _callbacks.pop(older, None)


# The log's thread must not enter an interpreter that is shutting down.
atexit.register(set_log, None)
