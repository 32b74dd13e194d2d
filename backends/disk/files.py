"""Reads and writes single files so that no fault leaves half of one, and tells whose leftovers are whose."""

from __future__ import annotations

import atexit
import functools
import grp
import hashlib
import os
import pwd
import re
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

MAX_FILE_SIZE = 256 << 20
ABANDONED_AFTER = 3600.0
"""Seconds after which a leftover goes even though nobody can tell whether its writer lives."""

_ACCESS_LIST = "system.posix_acl_access"
_OWNER = re.compile(r"([0-9a-f]{12})-(\d{1,9})\b")
_UNIQUE_NAME = re.compile(r"[0-9a-f]{12}-\d+-[0-9a-f]{12}")


class NotPlainFile(OSError):
    """The path holds a folder, a pipe or a device, or more bytes than allowed."""


def read_file(path: str, limit: int = MAX_FILE_SIZE) -> bytes:
    """Read a regular file of at most `limit` bytes. A pipe at that path does not block."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            raise NotPlainFile(f"{os.path.basename(path)} is not a regular file")
        if status.st_size > limit:
            raise NotPlainFile(f"{os.path.basename(path)} is longer than {limit} bytes")
        data = os.read(fd, status.st_size)
        while len(data) < status.st_size:
            more = os.read(fd, status.st_size - len(data))
            if not more:
                break
            data += more
        return data
    finally:
        os.close(fd)


def read_or_empty(path: str, limit: int = MAX_FILE_SIZE) -> bytes:
    """Return a file's bytes; none if it cannot be read, or is longer than `limit`."""
    try:
        return read_file(path, limit)
    except OSError:
        return b""


def create(path: str, flags: int, mode: int = 0o666) -> int:
    """Open `path`, making it and its folders if need be. Return the descriptor."""
    flags |= os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        return os.open(path, flags, mode)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, flags, mode)


@contextmanager
def replacing(path: str, scratch: str, *, access_of: str | None = None) -> Iterator[IO[bytes]]:
    """Yield a file that replaces `path` in one step, if the block ends well. Until then it lies in `scratch`.

    If the file `access_of` exists, the new one is at no time open to more users than that.
    """
    temporary = os.path.join(scratch, unique_name())
    model = access_of if access_of and os.path.exists(access_of) else None
    try:
        with open(create(temporary, os.O_WRONLY | os.O_EXCL, 0o600 if model else 0o666), "wb") as file:
            if model:
                _copy_access(model, file.fileno())
            yield file
        os.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise


def _copy_access(model: str, fd: int) -> None:
    """Give an open file the owner, group, access list and mode of `model`, as far as this user may."""
    status = os.stat(model)
    for user, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.fchown(fd, user, group)
    with suppress(OSError):
        os.removexattr(fd, _ACCESS_LIST)  # the folder's default
    with suppress(OSError):
        os.setxattr(fd, _ACCESS_LIST, os.getxattr(model, _ACCESS_LIST))
    has_same_group = os.fstat(fd).st_gid == status.st_gid
    with suppress(OSError):  # Some file systems have no modes.
        os.fchmod(fd, status.st_mode & (0o777 if has_same_group else 0o707))


def write_file(path: str, data: bytes, scratch: str) -> None:
    """Replace the file at `path` in one step, by way of a temporary one in the folder `scratch`."""
    with replacing(path, scratch) as file:
        file.write(data)


def delete(path: str) -> None:
    """Delete a file, link or tree as far as the file system allows; what is busy stays for a later sweep."""
    try:
        os.unlink(path)
    except OSError:
        shutil.rmtree(path, ignore_errors=True)


def delete_at_exit(path: str) -> None:
    """Delete `path` when this process exits. The exit of a forked child leaves it."""
    pid = os.getpid()
    atexit.register(lambda: delete(path) if pid == os.getpid() else None)  # a forked child leaves it


def names_in(folder: str) -> list[str]:
    """Return the names in a folder; none if it is missing or cannot be read."""
    try:
        return os.listdir(folder)
    except OSError:
        return []


def refresh(folder: str) -> None:
    """Make NFS forget failed look-ups in `folder`. It believes them for up to a minute, unless the folder is opened."""
    with suppress(OSError):
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def age(path: str) -> float:
    """Return the seconds since `path` was changed, or 0 if it is gone."""
    try:
        return time.time() - os.lstat(path).st_mtime
    except OSError:
        return 0.0


def keep_newest(folder: str, count: int) -> None:
    """Delete all but the `count` newest things in one of our own folders."""
    paths = [os.path.join(folder, name) for name in names_in(folder)]
    if len(paths) > count:
        for path in sorted(paths, key=age)[count:]:
            delete(path)


@functools.cache
def _pid_space() -> str:
    """Return a name for the set of processes whose ids mean something here: one boot of one machine, one container."""
    parts = [os.uname().nodename]
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        parts += [file.read(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def owner() -> str:
    """Return a name for this process, which `is_abandoned` can judge later."""
    return f"{_pid_space()}-{os.getpid()}"


def unique_name() -> str:
    """Return a name for a temporary file, which begins with `owner()` so that a sweep can tell whose it is."""
    return f"{owner()}-{os.urandom(6).hex()}"


def is_abandoned(owner_text: str, idle: float, patience: float = ABANDONED_AFTER) -> bool:
    """Return whether the process named by `owner_text` is dead. One on another machine is, after `patience` idle."""
    match = _OWNER.match(owner_text)
    if match is None or match[1] != _pid_space():
        return idle > patience
    try:
        os.kill(int(match[2]), 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return False


def sweep(folder: str) -> None:
    """Delete what killed writers left. The folder may be the user's, so the whole name must be a `unique_name`."""
    for name in filter(_UNIQUE_NAME.fullmatch, names_in(folder)):
        path = os.path.join(folder, name)
        if is_abandoned(name, age(path)):
            delete(path)


def others_can_write(root: str, *paths: str) -> bool:
    """Return whether another user can write to one of `paths`, or to a folder above it from `root` down."""
    top = Path(root)
    for each in {top, *(part for path in map(Path, paths) for part in (path, *path.parents) if top in part.parents)}:
        with suppress(OSError):
            status = each.stat()
            if status.st_uid not in (0, os.geteuid()) or status.st_mode & stat.S_IWOTH:
                return True
            if status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid):
                return True
    return False


def _is_own_group(gid: int) -> bool:
    """Return whether the group is this user's alone. Many systems let such a group write to all the user's files."""
    with suppress(KeyError):
        group = grp.getgrgid(gid)
        return not group.gr_mem and group.gr_name == pwd.getpwuid(os.geteuid()).pw_name
    return False
