"""The one logger, `logging.getLogger("knobs")`. `runtime.log` sends it to standard error."""

from __future__ import annotations

import sys

from knobs.core.lean import TYPE_CHECKING
from knobs.core.printable import printable
from knobs.namespaces import runtime

if TYPE_CHECKING:
    from logging import Handler, Logger

DEBUG, INFO = 10, 20

_shown: tuple[str, Handler | None] = ("off", None)


def _logger() -> Logger | None:
    """Return the logger, or `None` while nobody can be listening, so that `logging` stays unloaded.

    It also adds or removes our handler, as `runtime.log` says.
    """
    global _shown
    wanted = runtime.log
    if wanted == "off" and "logging" not in sys.modules:
        return None
    import logging

    logger, (shown, handler) = logging.getLogger("knobs"), _shown
    if wanted != shown:
        handler = handler or logging.StreamHandler()
        handler.setFormatter(logging.Formatter("knobs[%(process)d]: %(message)s"))
        if wanted == "off":
            logger.removeHandler(handler)
            logger.setLevel("NOTSET")
        else:
            logger.addHandler(handler)
            logger.setLevel(wanted.upper())
        _shown = (wanted, handler)
    return logger


def debug(message: str, *values: object) -> None:
    """Log what happens all the time: a key's parts, a hit."""
    _write(DEBUG, message, values)


def info(message: str, *values: object) -> None:
    """Log what costs time: a miss, a wait, a fault of the remote tier."""
    _write(INFO, message, values)


def _write(level: int, message: str, values: tuple[object, ...]) -> None:
    """Log a message with its passwords masked and its control characters escaped."""
    logger = _logger()
    if logger and logger.isEnabledFor(level):
        logger.log(level, printable(message % values if values else message, keep=""), stacklevel=3)
