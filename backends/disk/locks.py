"""`flock` locks that die with their process, stay out of forked children and leave no file behind."""

from __future__ import annotations

import errno
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from knobs.backends.disk import files
from knobs.backends.disk.deadlines import attempts

_LOOK_UP_EVERY = 20
_REOPENINGS = 200
_STALE_AFTER = 120.0

_open: set[_Descriptor] = set()
_holders: dict[str, int] = {}
_stuck: set[str] = set()
"""Locks that a wait ran out on. Their holder may be stopped, so `held` does not wait for them again."""
# Keeps a fork from falling between opening a descriptor and listing it.
_listing = threading.RLock()


class LocksUnsupported(OSError):
    """The file system refuses `flock`."""


def try_lock(fd: int, mode: int = fcntl.LOCK_EX) -> bool:
    """Try to lock an open file without waiting, and return whether that worked. No other call takes a lock."""
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):  # SMB says the latter of a lock that is held
            return False
        raise LocksUnsupported(error.errno, error.strerror) from None
    return True


@contextmanager
def holding(fd: int, seconds: float) -> Iterator[bool]:
    """Lock an open file for a block whose work is safe without it. Yield False if someone kept it for `seconds`."""
    try:
        in_time = True
        with suppress(LocksUnsupported):
            in_time = any(try_lock(fd) for _ in attempts(time.monotonic() + seconds))
        yield in_time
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

    def take(self, path: str) -> bool:
        """Try to lock the file, and return whether it was free."""
        try:
            return try_lock(self.fd)
        except LocksUnsupported as error:
            if error.errno != errno.EBADF:
                raise
        # On another user's file, NFS gives only a shared lock. That shows when the file may be replaced by our own.
        free = try_lock(self.fd, fcntl.LOCK_SH)
        if free and self.is_at(path):
            with suppress(PermissionError):
                os.unlink(path)
        return free

    def is_at(self, path: str) -> bool:
        """Return whether the open file is still the one at `path`."""
        try:
            return os.path.samestat(os.fstat(self.fd), os.stat(path))
        except OSError:
            return False

    def close(self, *, unlock: bool = True) -> None:
        """Close the file. Unlocking it first frees the lock also from copies in children that we never heard of."""
        fd, self.fd = self.fd, -1
        if fd >= 0:
            with suppress(OSError):
                try:
                    if unlock:
                        fcntl.flock(fd, fcntl.LOCK_UN)
                finally:
                    _open.discard(self)
                    os.close(fd)


def _forget_in_child() -> None:
    """Close a forked child's copies of its parent's locks, without unlocking them."""
    _listing.release()
    for descriptor in list(_open):
        descriptor.close(unlock=False)
    _open.clear()
    _holders.clear()


os.register_at_fork(before=_listing.acquire, after_in_parent=_listing.release, after_in_child=_forget_in_child)


class Lock:
    """An exclusive lock on a file that exists only while it is held. A thread that holds it may take it again."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor: _Descriptor | None = None
        self.waited = 0.0
        """For how many seconds someone else had it, at the last try."""

    def acquire(self, deadline: float = 0.0, give_up: Callable[[], bool] = lambda: False) -> bool:
        """Wait for the lock until `deadline`, or until `give_up()` is true. Return whether it was taken."""
        if self.held_by_this_thread():
            return True
        descriptor, start = None, time.monotonic()
        try:
            for attempt in attempts(deadline):
                self.waited = time.monotonic() - start if attempt else 0.0
                # Waiting is one call on an open file: looking paths up would slow the holder's file system down.
                descriptor = descriptor or _Descriptor(self._open)
                for _ in range(_REOPENINGS):
                    if not self._is_free(descriptor):
                        break
                    if descriptor.is_at(self._path):
                        self._descriptor, descriptor = descriptor, None
                        _holders[self._path] = threading.get_ident()
                        return True
                    descriptor.close()  # its last holder has finished, and unlinked it
                    if give_up() or time.monotonic() > max(deadline, start + 0.1):
                        return False
                    descriptor = _Descriptor(self._open)
                else:
                    raise LocksUnsupported(errno.ESTALE, "a locked file is never the one at its path")
                if attempt % _LOOK_UP_EVERY == 0 and give_up():
                    break
            return False
        except LocksUnsupported:
            with suppress(OSError):
                os.unlink(self._path)
            raise
        finally:
            if descriptor is not None:
                descriptor.close()

    def _is_free(self, descriptor: _Descriptor) -> bool:
        """Lock the file, or close it if it is of no more use. Return False while someone else holds it."""
        try:
            return descriptor.take(self._path)
        except OSError as error:
            if error.errno not in (errno.ESTALE, errno.ENOENT):  # NFS says so of a file that its holder has unlinked
                raise
        descriptor.close()
        return True

    @contextmanager
    def held(self, seconds: float = 0) -> Iterator[bool]:
        """Hold the lock for a block if it can be had within `seconds`, and yield whether it could."""
        deadline, by_folder = time.monotonic() + (0 if self._path in _stuck else seconds), False
        try:
            try:
                ours = self.acquire(deadline)
            except LocksUnsupported:
                ours = by_folder = any(self._make_folder() for _ in attempts(deadline))
            if ours:
                _stuck.discard(self._path)
            elif seconds:
                _stuck.add(self._path)
            yield ours
        finally:
            self.release()
            if by_folder:
                files.delete(f"{self._path}-folder")

    def _make_folder(self) -> bool:
        """Try to lock by making a folder, which is atomic where there is no `flock`. Return whether that worked."""
        try:
            folder = f"{self._path}-folder"
            os.mkdir(folder)
        except FileExistsError:
            if files.age(folder) > _STALE_AFTER:
                files.delete(folder)
            return False
        return True

    def held_by_this_thread(self) -> bool:
        return _holders.get(self._path) == threading.get_ident()

    def _open(self) -> int:
        """Open the lock's file, and make it if need be. One of another user's is opened for reading."""
        try:
            return files.create(self._path, os.O_RDWR)
        except PermissionError:
            with suppress(FileNotFoundError):
                return os.open(self._path, os.O_RDONLY)  # another user's
        return files.create(self._path, os.O_RDWR)

    def release(self) -> None:
        """Delete the lock's file and unlock it, if this object took the lock."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None and descriptor.fd >= 0:
            _holders.pop(self._path, None)
            with suppress(OSError):
                if descriptor.is_at(self._path):
                    os.unlink(self._path)
            descriptor.close()


class EntryLock:
    """A lock on an entry's folder: shared by those who use the entry, exclusive for the one who evicts it.

    Where folders cannot be locked, every lock counts as held.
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
