"""The process that talks to a bucket, or to a folder whose mount may hang.

It is run as a script, and imports nothing of ours.

obstore's threads do not survive a fork: once a process has used it, it hangs in every forked child, be that one of
Inductor's workers or the job's own data loader. So the job never loads it. And an upload outlives a killed job.

Each request comes as a socket of its own, over a socket that the job and its forked children share. The process ends
when the last of them has.
"""

from __future__ import annotations

import fcntl
import os
import pickle
import socket
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any

_PAGE = 1000

Found = tuple[bytes, float, dict[str, str]]
"""An object's data, unless it is too large; when it was written; and the `mode` of a put that replaces only it."""
Page = list[tuple[str, int, float]]
"""Paths, with their sizes and times. An empty page is the last."""


class _Bucket:
    """Serves requests from object storage. Each method is a request, and yields its answers."""

    def __init__(self, url: str, seconds: float) -> None:
        from obstore.store import from_url

        # Plain HTTP is used only where the user's endpoint says so.
        client: Any = {"allow_http": True, "timeout": timedelta(seconds=seconds)}
        retries: Any = {"max_retries": 2, "retry_timeout": timedelta(seconds=seconds)}
        self._store: Any = from_url(url, client_options=client, retry_config=retries)

    def ready(self) -> Iterator[None]:
        yield None

    def get(self, path: str, limit: int) -> Iterator[Found]:
        found = self._store.get(path)
        meta = found.meta
        revision = {"e_tag": meta["e_tag"] or "", "version": meta["version"] or ""}  # Google's store takes the version.
        yield bytes(found.bytes()) if meta["size"] <= limit else b"", meta["last_modified"].timestamp(), revision

    def put(self, path: str, data: bytes, mode: object) -> Iterator[object]:
        yield self._store.put(path, data, mode=mode, use_multipart=False)

    def delete(self, path: str) -> Iterator[None]:
        yield self._store.delete(path)

    def pages(self, prefix: str) -> Iterator[Page]:
        for page in self._store.list(prefix, chunk_size=_PAGE):
            yield [(each["path"], each["size"], each["last_modified"].timestamp()) for each in page]
        yield []


class _Folder:
    """Serves the same requests for `file://`.

    Paths count from the root. A file with `#` in its name is being written.
    """

    def ready(self) -> Iterator[None]:
        yield None

    def get(self, path: str, limit: int) -> Iterator[Found]:
        with open(f"/{path}", "rb", opener=_never_waiting) as file:
            status = os.fstat(file.fileno())
            data = file.read(status.st_size) if stat.S_ISREG(status.st_mode) and status.st_size <= limit else b""
        yield data, status.st_mtime, _revision(status)

    def put(self, path: str, data: bytes, mode: object) -> Iterator[None]:
        target, draft = f"/{path}", f"/{path}#{int.from_bytes(os.urandom(4), 'big')}"
        os.makedirs(os.path.dirname(target), exist_ok=True)
        try:
            with open(draft, "xb") as file:
                file.write(data)
            if mode == "create":
                os.link(draft, target)
            elif mode == "overwrite":
                os.replace(draft, target)
            else:
                _replace_revision(draft, target, mode)
        finally:
            with suppress(OSError):
                os.unlink(draft)
        yield None

    def delete(self, path: str) -> Iterator[None]:
        os.unlink(f"/{path}")
        yield None

    def pages(self, prefix: str) -> Iterator[Page]:
        for folder, _, names in os.walk(f"/{prefix}", onerror=_raise_unless_missing):
            page = []
            for path in [os.path.join(folder, name) for name in names if "#" not in name]:
                with suppress(FileNotFoundError):
                    status = os.stat(path)
                    page.append((path[1:], status.st_size, status.st_mtime))
            if page:
                yield page
        yield []


def _never_waiting(path: str, flags: int) -> int:
    """Open a file without blocking, as a named pipe would until it has a writer."""
    return os.open(path, flags | os.O_NONBLOCK)


def _revision(status: os.stat_result) -> dict[str, str]:
    """Return what tells this state of a file from a later one, in the form of a put's `mode`."""
    return {"version": f"{status.st_ino} {status.st_mtime_ns}"}


def _replace_revision(draft: str, target: str, revision: object) -> None:
    """Replace `target` by `draft` if it still has this revision, or else raise `FileExistsError`.

    Without locks on the mount, two machines may both succeed, which costs a compile.
    """
    mode = "r+b" if os.access(target, os.W_OK) else "rb"  # NFS locks only a file that is open for writing.
    with open(target, mode, buffering=0, opener=_never_waiting) as old:
        with suppress(OSError):
            fcntl.flock(old, fcntl.LOCK_EX)
        if _revision(os.stat(target)) != revision:
            raise FileExistsError(target)
        os.replace(draft, target)


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _serve(bucket: _Bucket | _Folder | Exception, descriptor: int) -> None:
    """Answer the one request on this socket. An error is sent as its class's name and its text."""
    with suppress(OSError), socket.socket(fileno=descriptor) as connection, connection.makefile("rb") as requests:
        connection.setblocking(True)
        try:
            method, arguments = pickle.load(requests)
            if isinstance(bucket, Exception):
                raise bucket
            for answer in getattr(bucket, method)(*arguments):
                connection.sendall(pickle.dumps((None, answer)))
        except BaseException as error:  # A panic of obstore's is no `Exception`.
            connection.sendall(pickle.dumps((type(error).__name__, str(error))))


def _main(descriptor: str, url: str, seconds: str) -> None:
    """Serve each socket that arrives on `descriptor` in a thread, until the job closes its end."""
    try:
        bucket: _Bucket | _Folder | Exception = _Folder() if url.startswith("file:") else _Bucket(url, float(seconds))
    except Exception as error:
        bucket = error
    with socket.socket(fileno=int(descriptor)) as control:
        while True:
            message, descriptors, _, _ = socket.recv_fds(control, 1, 1)
            if not message:
                return
            for each in descriptors:
                threading.Thread(target=_serve, args=(bucket, each)).start()


if __name__ == "__main__":
    _main(*sys.argv[1:])
