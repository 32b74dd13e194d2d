"""The *start folder*: what `cache.dir` was before the program changed `TRITON_CACHE_DIR`, as vLLM and SGLang do.

It is the folder that a `knobs` command beside the job looks at. A variable holds it, since an engine's workers begin
with `TRITON_CACHE_DIR` changed already. An assignment to the knob is no such change: it names a new start folder.
"""

from __future__ import annotations

import os
from contextlib import suppress

from knobs.core import environ, observers, registry
from knobs.core.errors import KnobError
from knobs.namespaces import cache

VARIABLE = "KNOBS_START_DIR"

_slot = registry.find("cache.dir")
_unassigned: str | None = None  # the start folder while the knob is not assigned
_published: str | None = None


def if_moved() -> str | None:
    """Return the start folder if the program has moved `cache.dir` away from it, or else `None`."""
    start = environ.getenv(VARIABLE)
    if not start or _slot.top().origin != "env" or start == _absolute(cache.dir):
        return None
    return start


def for_a_new_job() -> dict[str, str]:
    """Return the variable for a program that starts with this process's knobs."""
    with suppress(KnobError):  # The program reports an invalid cache.dir.
        return {VARIABLE: _absolute(cache.dir)}
    return {}


def keep() -> None:
    """Set the variable, unless it is inherited, and keep it up to date until `forget`."""
    global _unassigned
    with suppress(KnobError):
        _unassigned = _unassigned or environ.getenv(VARIABLE) or _absolute(_at_startup())
    observers.observe(_publish, lambda slot: slot is _slot)
    _publish(None)


def forget() -> None:
    """Unset the variable, and stop keeping it up to date."""
    global _unassigned, _published
    observers.observe(_publish, None)
    environ.put(VARIABLE.encode(), None)
    _unassigned = _published = None


def _at_startup() -> str:
    """Return what `cache.dir` was when this process started."""
    text = environ.at_startup(_slot.knob.key)
    if text:
        return os.path.expanduser(text)
    from_files = (source for source in _slot.sources() if source.origin == "file")
    return str(next(from_files, _slot.default()).value())


def _publish(_: object) -> None:
    """Bring the variable up to date after a change of `cache.dir`."""
    global _unassigned, _published
    with suppress(KnobError):
        origin = _slot.top().origin
        if origin in ("file", "default"):
            _unassigned = _absolute(cache.dir)
        start = _absolute(cache.dir) if origin == "assigned" else _unassigned
        if origin != "local" and start != _published:  # Otherwise a worker would undo what its parent has sent.
            environ.setenv(VARIABLE, start)
            _published = start


def _absolute(path: str) -> str:
    with suppress(OSError):  # The working directory was deleted.
        return os.path.abspath(path)
    return path
