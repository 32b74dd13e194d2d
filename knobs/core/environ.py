"""The only access to the process environment. Names and texts are bytes here, as `os.environ` stores them."""

from __future__ import annotations

import os
import posix

from knobs.core.lean import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Through `os.environ` itself, a read takes ten times as long: it encodes the name, and raises for an unset one.
data: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]

# Whether writes are mirrored. The package points this at its `propagate_env`.
propagating: Callable[[], bool] = lambda: True  # noqa: E731


def getenv(key: str, default: str | None = None) -> str | None:
    """Return a variable's text without surrounding spaces, or `default` if it is unset."""
    raw = data.get(os.fsencode(key))
    return default if raw is None else os.fsdecode(raw).strip()


def setenv(key: str, value: str | None) -> None:
    """Set a variable, or remove it for `None`. Does nothing while `propagate_env` is false."""
    if propagating():
        if value is None:
            os.environ.pop(key, None)
        else:
            os.environ[key] = value


def toenv(val: object) -> tuple[str | None] | None:
    """Return the text that stands for `val` in a variable, in a 1-tuple; `None` if no text does."""
    if val is True or val is False:
        return ("1" if val else "0",)
    if val is None:
        return (None,)
    if isinstance(val, str):
        return (str.__str__(val),)
    if isinstance(val, int | float):
        return (repr(int(val) if isinstance(val, int) else float(val)),)
    return (os.fsdecode(val),) if isinstance(val, os.PathLike) else None


def snapshot() -> dict[str, str]:
    """Return a copy of the environment, such as a child process would get."""
    return {os.fsdecode(key): os.fsdecode(raw) for key, raw in data.copy().items()}


def at_startup(key: str) -> str | None:
    """Return the text that a variable had when this process started."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = file.read().split(b"\0")
    except OSError:
        return getenv(key)
    prefix = os.fsencode(key) + b"="
    return next((os.fsdecode(entry[len(prefix) :]).strip() for entry in entries if entry.startswith(prefix)), None)


# Each is called with a variable and its new text whenever what C's `getenv` answers is written.
watchers: dict[object, Callable[[bytes, bytes | None], None]] = {}
os.register_at_fork(after_in_child=watchers.clear)
# Whether the bridge has `os.putenv` and `os.unsetenv`, and so `os.environ`, call `reported`.
reporting = False
before_direct_write: list[Callable[[bytes, bytes | None], None]] = []


def reported(write: Callable[..., None], key: Any, *text: Any) -> None:
    """Carry out a `putenv` or `unsetenv` that is not a knob's, and tell the watchers.

    A watcher may begin or end at any moment, so each is told before and after.
    """
    name = os.fsencode(key)
    raw = os.fsencode(*text) if text else None
    for callback in before_direct_write:
        callback(name, raw)
    native_only.discard(name)
    _tell(name, raw)
    write(key, *text)
    _tell(name, raw)


def _tell(key: bytes, raw: bytes | None) -> None:
    """Tell each watcher of a variable's new text, which is `None` if it is unset."""
    for watcher in tuple(watchers.values()):
        watcher(key, raw)


def put(key: bytes, raw: bytes | None) -> None:
    """Set a variable in `os.environ` and for C, or unset it for `None`.

    If this is interrupted, `data` has the text, and so the text is withdrawn later.
    """
    if raw is None:
        posix.unsetenv(key)
        data.pop(key, None)
    else:
        data[key] = raw
        posix.putenv(key, raw)
    if watchers:
        _tell(key, raw)


def placehold(key: bytes, held: bool) -> None:
    """Make an unset variable blank in `os.environ` alone, or take that back. To a knob, blank is unset."""
    if held:
        data.setdefault(key, b"")
    elif data.get(key) == b"":
        del data[key]


# The variables for which C's `getenv` may answer differently from `os.environ`.
native_only: set[bytes] = set()


def show_native(key: bytes, raw: bytes | None) -> None:
    """Make C's `getenv` answer `raw`, and leave `os.environ` as the user wrote it."""
    if raw != data.get(key):
        native_only.add(key)
    elif key in native_only:
        native_only.discard(key)
    else:
        return
    _write_native(key, raw)
    _tell(key, raw)


class shown_briefly:
    """A block in which C's `getenv` answers `raw`. No watcher is told, so the caller keeps other readers out."""

    def __init__(self, key: bytes, raw: bytes | None) -> None:
        self._key = key
        self._raw = raw
        self._before = os.fsencode(native_text(key)) or None

    def __enter__(self) -> None:
        _write_native(self._key, self._raw)

    def __exit__(self, *_: object) -> None:
        _write_native(self._key, self._before)


def _write_native(key: bytes, raw: bytes | None) -> None:
    """Set or unset a variable for C alone. `os.environ` does not change."""
    if raw is None:
        posix.unsetenv(key)
    else:
        posix.putenv(key, raw)


_c_getenv: Any = None


def native_text(key: bytes) -> str:
    """Return what C's `getenv` answers; blank if the variable is unset."""
    global _c_getenv
    if _c_getenv is None:
        import ctypes

        _c_getenv = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.PyDLL(None)))
    return os.fsdecode(_c_getenv(key) or b"")


def accounts_for(key: str) -> bool:
    """Whether what C's `getenv` answers for a variable came from `os.environ` or from `show_native`."""
    raw_key = os.fsencode(key)
    return raw_key in data or raw_key in native_only
