"""Finds and stores values over an ordered list of tiers: the folder that is written, the layers, the servers."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import TYPE_CHECKING

from knobs.backends import log
from knobs.backends.cache.local import cache_folders, moves
from knobs.backends.cache.local.cache_folders import Config
from knobs.backends.cache.local.store import Store
from knobs.backends.cache.tiers import Item, Release, T, Tier
from knobs.backends.disk import files
from knobs.backends.kernels import compiling
from knobs.core.errors import warn_once
from knobs.namespaces import cache, redis

if TYPE_CHECKING:
    from knobs.backends.cache.remote.server import Server

other_folders: list[Callable[[], list[str]]] = []
"""Functions of the bridge that name folders which another program filled. These follow the layers; a hit is copied."""


class ReadOnlyFolder(Tier):
    """One of `cache.layers`. A hit is served where it lies."""

    label = "layer"

    def __init__(self, store: Store) -> None:
        self._root = store.root

    def get(self, item: Item[T]) -> T | None:
        try:
            value = item.read(self._root)
            if value is None:
                os.stat(self._root)  # a mistyped or unmounted one would otherwise miss in silence
            return value
        except OSError as error:
            message = f"Cannot read from {self._root} (cache.layers): {error.strerror or error}. Passing over it."
            warn_once(f"cache-layer:{self._root}", message)
            return None


class OtherFolder(ReadOnlyFolder):
    """One of `other_folders`. An entry that another user could have written there is passed over."""

    def get(self, item: Item[T]) -> T | None:
        folder = os.path.join(self._root, item.key)
        paths = [os.path.join(folder, name) for name in files.names_in(folder)]
        return None if files.others_can_write(self._root, folder, *paths) else super().get(item)


class MovedFolder(Tier):
    """A folder that is, or was, `cache.dir` at another moment of the job. A hit is copied."""

    def __init__(self, store: Store) -> None:
        self._root = store.root

    def get(self, item: Item[T]) -> T | None:
        with suppress(OSError):
            return item.read(self._root)
        return None


def configured_servers() -> Sequence[Server]:
    """Return the servers that a job uses, nearest first."""
    if cache.remote_manager_class is None and not redis.url and not cache.remote:
        return ()  # and their modules stay unloaded
    from knobs.backends.cache.remote import servers

    return servers()


class Storage:
    """Finds and stores values in the tiers, for one caller at a time. It calls `servers` once the folders miss."""

    def __init__(self, home: Tier, config: Config, servers: Callable[[], Sequence[Tier]] = configured_servers) -> None:
        _ = cache.remote, redis.url, cache.signing_key  # A mistyped one is an error now, and not at a miss hours later.
        self._folders = [home, *map(ReadOnlyFolder, config.layers)]
        self._servers, self._patience = servers, config.lock_timeout
        self._claims: list[Release] = []
        self.found_in = home
        """The tier of the last hit."""

    def _tiers(self) -> Iterator[Tier]:
        """Yield every tier in the order of a look-up: `cache.dir`, layers, other folders, and last the servers."""
        yield from self._folders
        yield from map(MovedFolder, moves.also_read(cache_folders.shared_store()))
        yield from (OtherFolder(Store(root)) for find in other_folders for root in find())
        yield from self._servers()

    def get(self, item: Item[T], *, claim: bool = False) -> T | None:
        """Return the value from the first tier that has it. A server's is kept in the first tier and nearer servers.

        With `claim`, a miss means that the caller is the one to make it, and others wait until `release`.
        This machine's processes queue first, so only one of them asks the servers.
        """
        value: T | None = None

        def look(tiers: Iterator[Tier] | list[Tier]) -> bool:
            nonlocal value
            if value is not None:
                return True
            for tier in tiers:
                value = tier.get(item)
                if value is not None:
                    self.found_in = tier
                    return True
            return False

        def arrived() -> bool:
            call = compiling.current.get()
            if call is not None:
                call.waiting()
            return look(self._tiers())

        deadline = time.monotonic() + self._patience
        if not look(self._folders if claim else self._tiers()) and claim:
            for tier in self._tiers():
                release = tier.claim(item, deadline, arrived)
                if release:
                    self._claims.append(release)
                    look(self._tiers())  # its last holder may just have delivered
                if value is not None:
                    break
        if value is None:
            log.info("miss: %s/%s", item.key, item.name)
            return None
        log.debug("hit (%s): %s/%s", self.found_in.label, item.key, item.name)
        if self.found_in not in self._folders:
            self._folders[0].put(item, value)
        if self.found_in.label == "remote":
            for nearer in takewhile(lambda tier: tier is not self.found_in, self._servers()):
                nearer.put(item, value)
        return value

    def put(self, item: Item[T], value: T, *, servers_only: bool = False) -> None:
        """Store the value in every tier that can be written."""
        for tier in self._servers() if servers_only else self._tiers():
            tier.put(item, value)

    def release(self) -> None:
        """Let those who wait for a value that `get` claimed go on."""
        while self._claims:
            self._claims.pop()()
