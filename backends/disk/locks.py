"""`flock` locks that die with their process, stay out of forked children and leave no file behind."""

from __future__ import annotations

import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from knobs.backends.disk import files
from knobs.backends.disk.deadlines import attempts

_LOOK_UP_EVERY = 20
_STALE_AFTER = 120.0

_open: set[_Descriptor] = set()
_holders: dict[str, int] = {}
# Keeps a fork from falling between opening a descriptor and listing it.
_listing = threading.RLock()


class LocksUnsupported(OSError):
    """The file system refuses `flock`."""


def try_lock(fd: int, mode: int = fcntl.LOCK_EX) -> bool:
    """The only call that takes a lock. It never waits."""
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise LocksUnsupported(error.errno, error.strerror) from None
    return True


@contextmanager
def holding(fd: int, seconds: float) -> Iterator[None]:
    """Lock an open file for a block if that can be done within `seconds`. For work that is safe without it."""
    try:
        with suppress(LocksUnsupported):
            any(try_lock(fd) for _ in attempts(time.monotonic() + seconds))
        yield
    finally:
        with suppress(OSError):  # Closing would not do, if another thread has forked meanwhile.
            fcntl.flock(fd, fcntl.LOCK_UN)


class _Descriptor:
    """A descriptor that a forked child closes, since it would otherwise keep its parent's lock alive."""

    __slots__ = ("fd",)

    def __init__(self, opener: Callable[[], int]) -> None:
        with _listing:
            self.fd = opener()
            _open.add(self)

    def is_at(self, path: str) -> bool:
        try:
            return os.path.samestat(os.fstat(self.fd), os.stat(path))
        except OSError:
            return False

    def close(self, *, unlock: bool = True) -> None:
        """Unlocking first frees the lock also from copies of the descriptor in children that we never heard of."""
        fd, self.fd = self.fd, -1
        if fd >= 0:
            if unlock:
                with suppress(OSError):
                    fcntl.flock(fd, fcntl.LOCK_UN)
            _open.discard(self)
            with suppress(OSError):
                os.close(fd)


def _forget_in_child() -> None:
    global _listing
    _listing = threading.RLock()
    for descriptor in list(_open):
        descriptor.close(unlock=False)
    _open.clear()
    _holders.clear()


os.register_at_fork(
    before=lambda: _listing.acquire(), after_in_parent=lambda: _listing.release(), after_in_child=_forget_in_child
)


class Lock:
    """An exclusive lock on a file that exists only while it is held. A thread that holds it may take it again."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor: _Descriptor | None = None
        self.waited = 0.0
        """For how many seconds someone else had it, at the last try."""

    def acquire(self, deadline: float = 0.0, give_up: Callable[[], bool] = lambda: False) -> bool:
        """Wait for the lock until `deadline`, or until `give_up()` says that it is no longer wanted."""
        if self.held_by_this_thread():
            return True
        descriptor, start = None, time.monotonic()
        try:
            for attempt in attempts(deadline):
                self.waited = time.monotonic() - start if attempt else 0.0
                # Waiting is one call on an open file: looking paths up would slow the holder's file system down.
                descriptor = descriptor or _Descriptor(self._open)
                while try_lock(descriptor.fd):
                    if descriptor.is_at(self._path):
                        self._descriptor, descriptor = descriptor, None
                        _holders[self._path] = threading.get_ident()
                        return True
                    descriptor.close()  # its last holder has finished, and unlinked it
                    if give_up() or time.monotonic() > deadline + 1:
                        return False
                    descriptor = _Descriptor(self._open)
                if (attempt + 1) % _LOOK_UP_EVERY == 0 and give_up():
                    break
            return False
        except LocksUnsupported:
            with suppress(OSError):
                os.unlink(self._path)
            raise
        finally:
            if descriptor is not None:
                descriptor.close()

    @contextmanager
    def held(self, seconds: float = 0) -> Iterator[bool]:
        """Hold the lock for a block if it can be had within `seconds`, and say whether it could."""
        deadline, by_folder = time.monotonic() + seconds, False
        try:
            try:
                ours = self.acquire(deadline)
            except LocksUnsupported:
                ours = by_folder = any(self._make_folder() for _ in attempts(deadline))
            yield ours
        finally:
            self.release()
            if by_folder:
                files.delete(f"{self._path}-folder")

    def _make_folder(self) -> bool:
        """Making a folder is atomic on the file systems that have no `flock`."""
        try:
            os.mkdir(folder := f"{self._path}-folder")
        except FileExistsError:
            if files.age(folder) > _STALE_AFTER:
                files.delete(folder)
            return False
        return True

    def held_by_this_thread(self) -> bool:
        return _holders.get(self._path) == threading.get_ident()

    def _open(self) -> int:
        try:
            return files.create(self._path, os.O_RDWR)
        except PermissionError:
            if not os.path.exists(self._path):
                raise
            return os.open(self._path, os.O_RDONLY)  # another user's

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None and descriptor.fd >= 0:
            _holders.pop(self._path, None)
            with suppress(OSError):
                if descriptor.is_at(self._path):
                    os.unlink(self._path)
            descriptor.close()


class Pin:
    """A lock on an entry's folder: shared by those who use the entry, exclusive for the one who evicts it.

    Where folders cannot be locked, every pin succeeds.
    """

    __slots__ = ("_descriptor", "held")

    def __init__(self, folder: str, *, exclusive: bool = False) -> None:
        self._descriptor = _Descriptor(lambda: os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
        try:
            locked = try_lock(self._descriptor.fd, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
            self.held = locked and self._descriptor.is_at(folder)
        except LocksUnsupported:
            self.held = True

    def release(self) -> None:
        if hasattr(self, "_descriptor"):
            self._descriptor.close()

    __del__ = release
