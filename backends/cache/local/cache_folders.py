"""Finds the folders that this process uses: `cache.dir`, the layers, and a private one for when `cache.dir` fails."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from knobs.backends.cache.local import moves
from knobs.backends.cache.local.store import OWNER, STATE, Store
from knobs.backends.disk import files
from knobs.core.errors import KnobError, warn_once
from knobs.namespaces import cache

_PRIVATE_PREFIX = "triton-knobs-private-"
_SPARE_PARENTS = ("/dev/shm", "/var/tmp")

_claimed: set[str] = set()
_private: dict[str, Store] = {}
os.register_at_fork(after_in_child=_private.clear)


def absolute(path: str) -> str:
    """Return the absolute path, or `path` itself if the working directory is gone."""
    try:
        return os.path.normpath(path) if path[:1] == "/" else os.path.abspath(path)
    except OSError:  # the working directory was deleted; using the path will say so
        return path


def shared_store() -> Store:
    """Return `cache.dir` itself, whatever `cache.per_process` says."""
    return Store(absolute(cache.dir))


def with_destinations() -> list[Store]:
    """Return `cache.dir` and the folders to which programs have moved it. Commands read them all."""
    return [shared_store(), *moves.destinations(shared_store())]


def own_store() -> Store:
    """Return the folder that this process writes to.

    With `cache.per_process` that is one of its own, which is made here and marked with its owner.
    """
    if not cache.per_process:
        return shared_store()
    store = Store(f"{absolute(cache.dir)}_{os.getpid()}")
    if store.root not in _claimed or not os.path.exists(store.state(OWNER)):
        _claimed.add(store.root)
        with suppress(OSError):  # without this mark, prune would not dare to collect the folder
            store.write_state(OWNER, files.owner().encode())
    return store


def state_dir() -> str:
    """Return the folder for what is kept beside the entries. It may not exist yet."""
    return os.path.join(own_store().root, STATE)


def layers() -> list[Store]:
    """Return the folders of `cache.layers`."""
    return [Store(absolute(layer)) for layer in cache.layers]


class Config(NamedTuple):
    """The knobs that storage goes by, read once."""

    home: Store
    layers: list[Store]
    lock_timeout: float
    max_size: int | None
    max_entries: int | None


def config(home: Store | None = None) -> Config:
    """Read the knobs that storage goes by. `home` is the folder to write to, if not this process's own.

    If the program has moved `cache.dir`, this also notes that in the start folder.
    """
    moves.note(shared_store())
    return Config(home or own_store(), layers(), cache.lock_timeout, cache.max_size, cache.max_entries)


def private_stores() -> list[Store]:
    """Return the private folders that this process has had to make."""
    return list(_private.values())


def read_note(key: str, name: str) -> bytes | None:
    """Return a note that a listener left with the entry of `key`, from the first folder that has it intact."""
    for store in (own_store(), *private_stores(), *layers(), *moves.destinations(shared_store())):
        for manifest_name in store.manifest_names(key):
            note = store.notes(key, manifest_name).get(name)
            if note is not None:
                return note
    return None


def spare_stores() -> Iterator[Store]:
    """Yield private folders to try in turn, each made on first need and deleted at exit."""
    parents = list(_SPARE_PARENTS)
    with suppress(OSError):
        parents.insert(0, tempfile.gettempdir())
    for parent in dict.fromkeys(parents):
        if parent not in _private or not os.path.isdir(_private[parent].root):
            _collect_private(parent)
            try:
                root = tempfile.mkdtemp(prefix=f"{_PRIVATE_PREFIX}{files.owner()}-", dir=parent)
            except OSError:
                continue
            files.delete_at_exit(root)
            _private[parent] = Store(root)
        yield _private[parent]


def _collect_private(parent: str) -> None:
    """Delete the private folders of processes that died without cleaning up."""
    for name in files.names_in(parent):
        if name.startswith(_PRIVATE_PREFIX) and files.is_abandoned(name.removeprefix(_PRIVATE_PREFIX), idle=0):
            with suppress(OSError):
                path = os.path.join(parent, name)
                if os.lstat(path).st_uid == os.getuid():
                    files.delete(path)


def write_to_spare(knob: str, root: str, error: OSError, write: Callable[[Store], object]) -> None:
    """Call `write` with the first private folder where it works, and warn that `root` failed with `error`.

    Raises `KnobError` if it works in none.
    """
    for spare in spare_stores():
        with suppress(OSError):
            write(spare)
            break
    else:
        raise KnobError(
            f"Cannot write to {root} ({knob}) or to any temporary folder: {error}. "
            f"Triton needs one writable folder; free some space, or set {knob} or TMPDIR."
        ) from error
    warn_once(
        f"cache-unusable:{root}",
        f"Cannot use {root} ({knob}): {error.strerror or error}. What does not fit there goes to a private "
        f"temporary folder and is lost at exit. Mend the folder, or point {knob} at another.",
    )
