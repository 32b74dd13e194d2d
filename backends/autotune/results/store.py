"""Where results are kept: a file for each configuration, then the cache's layers, then its remote tier."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from knobs.backends.autotune.results import document, merging
from knobs.backends.autotune.results.document import Unreadable
from knobs.backends.autotune.results.merging import STORE_FILE
from knobs.backends.autotune.results.model import Address, Configuration, Indexed, Result, Results
from knobs.backends.cache.entry import key_of
from knobs.backends.cache.local import cache_folders, moves
from knobs.backends.cache.storage import Storage
from knobs.backends.cache.tiers import Tier
from knobs.backends.disk import files
from knobs.backends.disk.deadlines import reraise_interruption
from knobs.backends.disk.formats import NewerFormat
from knobs.core.errors import KnobError, warn_once
from knobs.namespaces import autotuning, cache

_FOLDER = "autotune"
VALUE_NAME = "autotune.json"
MAX_VALUE_SIZE = 4 << 20


def root() -> str:
    """Return the folder to which results are written."""
    return cache_folders.absolute(autotuning.dir or os.path.join(cache.dir, _FOLDER))


def _roots() -> list[str]:
    """Return every folder from which results are read, the first to count first."""
    others = *cache_folders.layers(), *moves.also_read(cache_folders.shared_store())
    return [root(), *(os.path.join(store.root, _FOLDER) for store in others)]


def file_of(configuration: Configuration, top: str | None = None) -> str:
    """Return the path of a configuration's results under `top`, by default under `root()`."""
    return os.path.join(top or root(), configuration.digest(), STORE_FILE)


@contextmanager
def reporting(action: str, path: str) -> Iterator[None]:
    """Turn whatever goes wrong with a file into an error that names it."""
    try:
        yield
    except Unreadable as error:
        raise KnobError(f"Cannot {action} {path}: {error}. Name a file of autotune results.") from None
    except NewerFormat as error:
        raise KnobError(f"Cannot {action} {path}: {error}.") from None
    except MemoryError:
        raise KnobError(f"Cannot {action} {path}: it does not fit in this process's memory. Split it.") from None
    except OSError as error:
        reraise_interruption(error)
        knob = "autotuning.dir" if autotuning.dir else "cache.dir"
        fix = f"Mend the folder, or point {knob} at another" if path.startswith(root()) else "Check the path"
        raise KnobError(f"Cannot {action} {path}: {error.strerror or error}. {fix}.") from error


def _parts_or_warn(path: str) -> list[Indexed]:
    try:
        with reporting("read the autotune results in", path):
            return merging.parts(path)
    except KnobError as error:
        warn_once(("autotune-file", path), f"{error} Going on without them.")
        return []


def _read_or_warn(path: str, key: str | None = None) -> Results:
    parts = _parts_or_warn(path)
    return {at: part[at] for part in parts for at in (part if key is None else part.by_key.get(key, ()))}


def stored(configuration: Configuration, key: str | None = None) -> Results:
    """Return a configuration's results in the root and the layers: all, or those for one key."""
    found: Results = {}
    for top in reversed(_roots()):
        found |= _read_or_warn(file_of(configuration, top), key)
    return found


def everything(*, layers: bool = False, moved: bool = True) -> Results:
    """Return the results of all configurations. `moved` adds the folders to which programs moved `cache.dir`."""
    found: Results = {}
    tops = [os.path.join(store.root, _FOLDER) for store in moves.destinations(cache_folders.shared_store()) if moved]
    for top in reversed(tops + (_roots() if layers else [root()])):
        for name in sorted(files.names_in(top)):
            if os.path.isdir(os.path.join(top, name)):
                found |= _read_or_warn(os.path.join(top, name, STORE_FILE))
    return found


class _Item:
    """A result as an item of `Storage`. On a server each is a separate value, so machines have nothing to merge."""

    name = VALUE_NAME
    max_size = MAX_VALUE_SIZE

    def __init__(self, address: Address) -> None:
        self.address = address
        self.key = key_of(address.digest())

    def within(self, top: str) -> Result | None:
        parts = _parts_or_warn(file_of(self.address.configuration, top))
        return next((part[self.address] for part in reversed(parts) if self.address in part), None)

    def read(self, root: str) -> Result | None:
        return self.within(os.path.join(root, _FOLDER))

    def pack(self, value: Result) -> bytes:
        return document.dumps({self.address: value}).encode()

    def unpack(self, data: bytes) -> Result | None:
        return document.loads(data).get(self.address)


class _Root(Tier):
    """The tier for `root()`, which need not be inside `cache.dir`."""

    def get(self, item: _Item) -> Result | None:
        return item.within(root())

    def put(self, item: _Item, value: Result) -> None:
        keep({item.address: value})


def find(address: Address) -> Result | None:
    """Return the stored result for an address. It never raises: what cannot be read is a miss."""
    return Storage(_Root(), cache_folders.config()).get(_Item(address))


def write(results: Results) -> None:
    """Add each result to the file of its configuration."""
    for path, share in _by_file(results).items():
        with reporting("save autotune results to", path):
            merging.merge(path, share)


def keep(results: Results) -> None:
    """Add each result to its file, and only warn if that fails, since the job must go on."""
    for path, share in _by_file(results).items():
        try:
            with reporting("save autotune results to", path):
                merging.add(path, share)
        except KnobError as error:
            warn_once(("autotune-file", path), f"{error} They last only as long as this process.")


def keep_quietly(results: Results) -> None:
    """Add each result to its file if that can be written. For results that the store has under another address too."""
    for path, share in _by_file(results).items():
        with suppress(KnobError), reporting("save autotune results to", path):
            merging.add(path, share)


def _by_file(results: Results) -> dict[str, Results]:
    shares: dict[Configuration, Results] = {}
    for address, result in results.items():
        shares.setdefault(address.configuration, {})[address] = result
    return {file_of(configuration): share for configuration, share in shares.items()}


def publish(results: Results) -> None:
    """Send each result to the servers."""
    storage = Storage(_Root(), cache_folders.config())
    for address, result in results.items():
        storage.put(_Item(address), result, servers_only=True)


def values(*, layers: bool = False, moved: bool = True) -> dict[str, bytes]:
    """Return every result as a server keeps it, by key."""
    items = ((_Item(address), result) for address, result in everything(layers=layers, moved=moved).items())
    return {item.key: item.pack(result) for item, result in items}


def in_value(key: str, data: bytes) -> Results:
    """Return the result in a server's value. Raises `Damaged` or `NewerFormat`."""
    found = {at: result for at, result in document.loads(data).items() if _Item(at).key == key}
    if not found:
        raise Unreadable("it does not hold the result for its key")
    return found


class BundleSection:
    """The store as a folder of a cache bundle."""

    def __init__(self, wanted: Callable[[Address], bool] = lambda _: True) -> None:
        self._wanted = wanted
        self.imported: list[Address] = []

    def export_files(self) -> Iterator[tuple[str, bytes]]:
        results = {address: result for address, result in everything().items() if self._wanted(address)}
        for path, share in _by_file(results).items():
            yield os.path.relpath(path, root()), document.dumps(share).encode()

    def import_file(self, path: str, data: bytes) -> None:
        """Add a bundled file's results to the store. Their configuration says where they go; `path` does not."""
        results = document.loads(data)
        write(results)
        self.imported += results
