"""The one door to the process environment.

A value that we mirror covers the text that the variable had. The covered text is still "the environment" among the
layers, and comes back when the mirror is withdrawn. Names and texts are bytes here, as `os.environ` stores them: going
to its store directly is what makes a read fast.
"""

from __future__ import annotations

import os

from knobs.core.lean import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable, Container
    from typing import Any

    State = tuple[dict[bytes, bytes], dict[bytes, bytes | None]]

data: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]

# Whether writes are mirrored. The package points this at its `propagate_env`.
propagating: Callable[[], bool] = lambda: True  # noqa: E731


def getenv(key: str, default: str | None = None) -> str | None:
    """A variable's text without surrounding spaces, or `default` if it is unset."""
    raw = data.get(os.fsencode(key))
    return default if raw is None else os.fsdecode(raw).strip()


def setenv(key: str, value: str | None) -> None:
    """Set a variable, or remove it for `None`. Does nothing while `propagate_env` is false."""
    if propagating():
        put(os.fsencode(key), None if value is None else os.fsencode(value))


def toenv(val: Any) -> tuple[str | None] | None:
    """The text that stands for `val` in a variable, in a 1-tuple; `None` if no text does."""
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
    """A copy of the environment, such as a child process would get."""
    return {os.fsdecode(key): os.fsdecode(raw) for key, raw in data.copy().items()}


def at_startup(key: str) -> str | None:
    """The text that a variable had when this process started."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = file.read().split(b"\0")
    except OSError:
        return getenv(key)
    prefix = os.fsencode(key) + b"="
    return next((os.fsdecode(entry[len(prefix) :]).strip() for entry in entries if entry.startswith(prefix)), None)


def put(key: bytes, raw: bytes | None) -> None:
    if raw is None:
        os.unsetenv(key)
        data.pop(key, None)
    else:
        os.putenv(key, raw)
        data[key] = raw


_native: set[bytes] = set()


def show_native(key: bytes, raw: bytes | None) -> None:
    """Make C's `getenv` answer `raw`, and leave `os.environ` as the user wrote it."""
    if raw != data.get(key):
        _native.add(key)
    elif key in _native:
        _native.discard(key)
    else:
        return
    if raw is None:
        os.unsetenv(key)
    else:
        os.putenv(key, raw)


class Mirror:
    """What we wrote to one variable (`text`, the latest of `writers`), and the text `under` it."""

    __slots__ = ("text", "under", "writers")

    def __init__(self, under: bytes | None) -> None:
        self.text = self.under = under
        self.writers: dict[object, bytes | None] = {}


mirrors: dict[bytes, Mirror] = {}


def outside(key: bytes, writer: object) -> bytes | None:
    """What the variable would hold had `writer` not mirrored a value into it."""
    raw = data.get(key)
    mirror = mirrors.get(key)
    if mirror is not None and raw == mirror.text and mirror.writers.get(writer, False) == raw:
        return mirror.under
    return raw


def cover(key: bytes, writer: object, text: bytes | None) -> None:
    """Mirror `text` into a variable."""
    raw = data.get(key)
    mirror = mirrors.get(key)
    if mirror is None:
        mirror = mirrors[key] = Mirror(raw)
    elif raw != mirror.text:
        mirror.under = raw
    mirror.writers.pop(writer, None)
    mirror.text = mirror.writers[writer] = text
    put(key, text)


def withdraw(key: bytes, writer: object) -> None:
    """End a mirror. A variable that someone else has changed since is left alone."""
    mirror = mirrors.get(key)
    if mirror is not None and writer in mirror.writers:
        showing = data.get(key) == mirror.text
        del mirror.writers[writer]
        if mirror.writers:
            mirror.text = next(reversed(mirror.writers.values()))
        else:
            mirror.text = mirror.under
            del mirrors[key]
        if showing:
            put(key, mirror.text)
    if _native:
        show_native(key, data.get(key))


def state() -> State:
    """The environment without our mirrors, and the mirrors that someone has overwritten."""
    plain = data.copy()
    overwritten = {}
    for key, mirror in mirrors.items():
        if plain.get(key) != mirror.text:
            overwritten[key] = mirror.text
        elif mirror.under is None:
            plain.pop(key, None)
        else:
            plain[key] = mirror.under
    return plain, overwritten


def differences(one: State, other: State, keys: Container[bytes]) -> list[bytes]:
    """Those of `keys` in which two states differ."""
    changed = {key for key, _ in (one[0].items() ^ other[0].items()) | (one[1].items() ^ other[1].items())}
    return [key for key in changed if key in keys]


def agree(one: State, other: State, key: bytes) -> bool:
    return one[0].get(key) == other[0].get(key) and one[1].get(key, False) == other[1].get(key, False)


def carry(key: bytes, source: State, target: State) -> None:
    """Make `target` say of one variable what `source` does."""
    pairs: Any = zip(source, target, strict=True)
    for a, b in pairs:
        if key in a:
            b[key] = a[key]
        else:
            b.pop(key, None)


def restore(key: bytes, earlier: State) -> None:
    """Undo the direct changes to one variable since `earlier`."""
    raw = earlier[0].get(key)
    mirror = mirrors.get(key)
    if mirror is not None and earlier[1].get(key, False) != mirror.text:
        mirror.under, raw = raw, mirror.text
    put(key, raw)
