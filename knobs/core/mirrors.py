"""The values that we have written into variables.

A mirror covers the text that its variable had. The covered text is still "the environment" among the sources, and comes
back when the mirror is withdrawn.
"""

from __future__ import annotations

from knobs.core.environ import data, native_only, put, show_native

# By variable: our text (`None` if we removed the variable), the text under it, and each writer's own, the latest last.
# An entry is replaced, never changed, so a shallow copy of this is a snapshot.
mirrors: dict[bytes, tuple[bytes | None, bytes | None, dict[object, bytes | None]]] = {}


def outside(key: bytes, writer: object) -> bytes | None:
    """Return the text that the variable would hold had `writer` not mirrored a value into it."""
    raw = data.get(key)
    if key in mirrors:
        text, under, writers = mirrors[key]
        if raw == text == writers.get(writer, False):
            return under
    return raw


def cover(key: bytes, writer: object, text: bytes | None) -> None:
    """Mirror `text` into a variable."""
    raw = data.get(key)
    if key in mirrors:
        earlier, under, writers = mirrors[key]
        others = {each: own for each, own in writers.items() if each is not writer}
        mirrors[key] = (text, under if raw == earlier else raw, {**others, writer: text})
    else:
        mirrors[key] = (text, raw, {writer: text})
    put(key, text)


def withdraw(key: bytes, writer: object) -> None:
    """End a mirror. A variable that someone else has changed since is left alone."""
    if key in mirrors and writer in mirrors[key][2]:
        text, under, writers = mirrors[key]
        others = {each: own for each, own in writers.items() if each is not writer} if len(writers) > 1 else None
        shown = next(reversed(others.values())) if others else under
        if data.get(key) == text:  # first, so that all of this can be repeated after an interrupt
            put(key, shown)
        if others:
            mirrors[key] = (shown, under, others)
        else:
            del mirrors[key]
    if native_only:
        show_native(key, data.get(key))
