"""The process that talks to a bucket. It is run as a script, and imports nothing of ours.

obstore's threads do not survive a fork: once a process has used it, it hangs in every forked child, be that one of
Inductor's workers or the job's own data loader. So the job never loads it. And an upload outlives a killed job.

Each request comes as a socket of its own, over a socket that the job and its forked children share. The process ends
when the last of them has.
"""

from __future__ import annotations

import pickle
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any

_PAGE = 1000


class _Bucket:
    """Each method is a request, and yields its answers."""

    def __init__(self, url: str, seconds: float) -> None:
        from obstore.store import from_url

        if url.startswith("file:"):
            self._store: Any = from_url(url)
        else:  # Plain HTTP is used only where the user's endpoint says so.
            client: Any = {"allow_http": True, "timeout": timedelta(seconds=seconds)}
            retries: Any = {"max_retries": 2, "retry_timeout": timedelta(seconds=seconds)}
            self._store = from_url(url, client_options=client, retry_config=retries)

    def ready(self) -> Iterator[None]:
        yield None

    def get(self, path: str, limit: int) -> Iterator[tuple[bytes, float, str | None]]:
        found = self._store.get(path)
        meta = found.meta
        yield bytes(found.bytes()) if meta["size"] <= limit else b"", meta["last_modified"].timestamp(), meta["e_tag"]

    def put(self, path: str, data: bytes, mode: object) -> Iterator[object]:
        yield self._store.put(path, data, mode=mode, use_multipart=False)

    def delete(self, path: str) -> Iterator[None]:
        yield self._store.delete(path)

    def pages(self, prefix: str) -> Iterator[list[tuple[str, int, float]]]:
        for page in self._store.list(prefix, chunk_size=_PAGE):
            yield [(each["path"], each["size"], each["last_modified"].timestamp()) for each in page]
        yield []


def _serve(bucket: _Bucket | Exception, descriptor: int) -> None:
    with suppress(OSError), socket.socket(fileno=descriptor) as line, line.makefile("rb") as requests:
        line.setblocking(True)
        try:
            method, arguments = pickle.load(requests)
            if isinstance(bucket, Exception):
                raise bucket
            for answer in getattr(bucket, method)(*arguments):
                line.sendall(pickle.dumps((None, answer)))
        except BaseException as error:  # A panic of obstore's is no `Exception`.
            line.sendall(pickle.dumps((type(error).__name__, str(error))))


def _main(descriptor: str, url: str, seconds: str, *paths: str) -> None:
    sys.path += paths
    try:
        bucket: _Bucket | Exception = _Bucket(url, float(seconds))
    except Exception as error:
        bucket = error
    with socket.socket(fileno=int(descriptor)) as door:
        while (message := socket.recv_fds(door, 1, 1))[0]:
            for line in message[1]:
                threading.Thread(target=_serve, args=(bucket, line)).start()


if __name__ == "__main__":
    _main(*sys.argv[1:])
