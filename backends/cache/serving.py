"""What the managers of one `triton.compile` call share with the bridge.

Triton reads an entry's files again after the manager has checked them. Within `Compile`, those reads get the very
bytes that were checked, so nothing that happens to the disk in between can reach the kernel.
"""

from __future__ import annotations

import io
import threading
from collections.abc import Callable
from pathlib import PosixPath
from typing import Any


class _Thread(threading.local):
    current: Compile | None = None


_thread = _Thread()


class Compile:
    """Spans one compile. At its end, also by an exception, every manager used in it lets go of what it holds."""

    __slots__ = ("_outer", "checked", "clean_ups")

    def __enter__(self) -> None:
        self.checked: dict[str, bytes] = {}
        self.clean_ups: list[Callable[[bool], None]] = []
        self._outer, _thread.current = _thread.current, self

    def __exit__(self, kind: object, *_: object) -> None:
        _thread.current = self._outer
        for clean_up in self.clean_ups:
            clean_up(kind is not None)


def at_end(clean_up: Callable[[bool], None]) -> None:
    """Call `clean_up(failed)` when this thread's compile ends, if it is in one."""
    if _thread.current is not None:
        _thread.current.clean_ups.append(clean_up)


def serve(folder: str, files: dict[str, bytes]) -> dict[str, str]:
    """The paths of checked files, which `CheckedPath` reads from memory until the compile ends."""
    paths = {name: f"{folder}/{name}" for name in files}
    if _thread.current is not None:
        _thread.current.checked.update(zip(paths.values(), files.values(), strict=True))
    return paths


class CheckedPath(PosixPath):
    """Takes the place of `Path` in Triton's compiler module."""

    def _checked(self) -> bytes | None:
        return None if _thread.current is None else _thread.current.checked.get(str(self))

    def read_bytes(self) -> bytes:
        data = self._checked()
        return super().read_bytes() if data is None else data

    def read_text(self, *args: Any, **kwargs: Any) -> str:
        data = self._checked()
        if data is None or args or kwargs:
            return super().read_text(*args, **kwargs)
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8").read() if b"\r" in data else data.decode()
