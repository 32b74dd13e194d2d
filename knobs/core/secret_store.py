"""Keeps secrets where this process's descendants can read them, so that a variable need only hold a *handle*.

The store is a file in memory with no name in any folder. Descendants inherit its descriptor. One whose parent closed
that, as `subprocess` does, opens it through `/proc` in another process that has it, which Linux allows only to the
same user. A small shell, the *keeper*, has it open for as long as a process may still ask.

A handle is `knobs-secret:1:STORE:DESCRIPTOR:TAG`, and tells nothing of the secret. A store begins with random bytes
whose digest is its name, so no other file can pass for it. Then come entries, each a tag and a text between NULs. They
are only ever added, so a child finds the value that it was started with.
"""

from __future__ import annotations

import os

from knobs.core.lean import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Iterator

_PREFIX = b"knobs-secret:"
_VERSION = b"1"
_SEED_SIZE = 32
_LOWEST_DESCRIPTOR = 10  # Shell scripts take those below for their own.

# It waits until all who inherited the pipe have ended, and then while any process has a handle in its environment.
# One that is just starting shows no environment, hence the second look.
_KEEPER = """
needed() { grep -qsF "$0" /proc/[0-9]*/environ; }
exec 3<&0
{ read -r _ <&3; while needed || { sleep 0.2; needed; }; do sleep 1 || exit; done; } &
"""

_handles: dict[bytes, bytes] = {}  # by secret
_secrets: dict[bytes, bytes] = {}  # by handle
_store: tuple[str, int] | None = None  # the name and descriptor of the store that this process adds to


def is_handle(text: bytes | None) -> bool:
    return text is not None and text.startswith(_PREFIX)


def conceal(secret: bytes) -> bytes:
    """Return the handle of a secret. If no store can be written, only this process and its forks can reveal it.

    The first secret also starts a small shell process, the store's keeper.
    """
    if is_handle(secret):
        return secret
    if secret not in _handles:
        tag = os.urandom(8).hex().encode()
        try:
            name, descriptor = _own_store()
            os.write(descriptor, b"\0%s%s\0" % (tag, secret))
        except OSError:
            name, descriptor = "none", 0
        handle = b"%s%s:%s:%d:%s" % (_PREFIX, _VERSION, name.encode(), descriptor, tag)
        _secrets[handle] = secret
        _handles.setdefault(secret, handle)
    return _handles[secret]


def reveal(text: bytes) -> bytes | None:
    """Return the secret of a handle, or `None` if it is out of reach. Any other text is returned as it is."""
    if not is_handle(text):
        return text
    if text not in _secrets:
        secret = _fetch(text)
        if secret is None:
            return None
        _secrets[text] = secret
        _handles.setdefault(secret, text)
    return _secrets[text]


def _name(seed: bytes) -> str:
    """Return the name of the store that begins with `seed`."""
    import hashlib

    return f"knobs-{hashlib.sha256(seed).hexdigest()[:32]}"


def _has_open(process: str, name: str, descriptor: int) -> bool:
    """Return whether a process, named as in `/proc`, has the store `name` open at this descriptor."""
    try:
        return name in os.readlink(f"/proc/{process}/fd/{descriptor}")
    except OSError:
        return False


def _own_store() -> tuple[str, int]:
    """Return the name and descriptor of this process's store.

    It is made at the first need, and again if the program has closed its descriptor.
    """
    global _store
    if _store is None or not _has_open("self", *_store):
        import fcntl

        seed = os.urandom(_SEED_SIZE)
        descriptor = _inheritable(memory_file(_name(seed)))
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)  # Forks add to it too.
        os.write(descriptor, seed)
        _store = _name(seed), descriptor
        _start_keeper(*_store)
    return _store


def memory_file(name: str) -> int:
    """Make a file in memory and return its descriptor, also on a Python that lacks `os.memfd_create`."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    import ctypes  # A Python that was built for old systems, as conda's and uv's can be, lacks that function.

    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    descriptor: int = -1 if create is None else create(name.encode(), 1)  # closed on exec
    if descriptor < 0:
        raise OSError("memfd_create failed")
    return descriptor


def _inheritable(descriptor: int) -> int:
    """Replace a descriptor by a duplicate that stays open through `exec`."""
    import fcntl

    try:
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD, _LOWEST_DESCRIPTOR)
    finally:
        os.close(descriptor)


def _start_keeper(name: str, descriptor: int) -> None:
    """Start the keeper of a store. The shell that starts it ends at once, so the program has no child to wait for."""
    import contextlib
    import subprocess

    from knobs.core.environ import getenv

    reading, writing = os.pipe()
    _inheritable(writing)
    # Without a keeper, the store lasts as long as those who have inherited it.
    with open(reading, "rb") as pipe, contextlib.suppress(OSError):
        subprocess.run(
            ["/bin/sh", "-c", _KEEPER, name],
            stdin=pipe,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[descriptor],
            cwd="/",
            env={"PATH": f"{os.defpath}:{getenv('PATH', '')}"},
            start_new_session=True,  # Ctrl-C is for the program.
        )


def _fetch(handle: bytes) -> bytes | None:
    """Read a handle's secret from its store. Return `None` if that is out of reach."""
    try:
        version, name, descriptor, tag = handle.removeprefix(_PREFIX).split(b":")
        if version != _VERSION:
            return None
        for content in _contents(name.decode(), int(descriptor)):
            secret, end, _ = content.partition(b"\0" + tag)[2].partition(b"\0")
            if end:
                return secret
    except (ValueError, OSError):
        pass
    return None


def _contents(name: str, descriptor: int) -> Iterator[bytes]:
    """Yield the entries of a store, from each process that has it open and that we may look into."""
    for process in ("self", *filter(str.isdigit, os.listdir("/proc"))):
        if _has_open(process, name, descriptor):
            try:
                opened = os.open(f"/proc/{process}/fd/{descriptor}", os.O_RDONLY | os.O_NONBLOCK)
                with open(opened, "rb") as file:
                    content = file.read() if _name(file.read(_SEED_SIZE) or b"") == name else b""
            except OSError:  # That process has just ended.
                continue
            yield content
