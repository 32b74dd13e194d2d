"""Moves many values at once between folders and a server, for commands. A server that fails raises `KnobError`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from knobs.backends.cache import signing
from knobs.backends.cache.copying import add_missing, has
from knobs.backends.cache.entry import (
    INDUCTOR,
    MANIFEST_PREFIXES,
    STOCK,
    Damaged,
    Entry,
    is_kernel,
    is_key,
    is_plain_name,
)
from knobs.backends.cache.local import cache_folders, inventory, limits
from knobs.backends.cache.local.inventory import Wanted
from knobs.backends.cache.local.items import ENTRY, EntryItem
from knobs.backends.cache.local.store import Store
from knobs.backends.cache.local.verify import Verdict
from knobs.backends.cache.remote.server import Server
from knobs.backends.cache.remote.transports import Listed
from knobs.backends.disk.formats import NewerFormat
from knobs.core.errors import KnobError

A = TypeVar("A")
B = TypeVar("B")


class Tunings(Protocol):
    """The store of tuning results. On a server, each is a value of its own."""

    VALUE_NAME: str
    MAX_VALUE_SIZE: int

    def values(self, *, layers: bool = ..., moved: bool = ...) -> dict[str, bytes]:
        """Return each stored result as a server would keep it, by key."""

    def in_value(self, key: str, data: bytes) -> dict[Any, Any]:
        """Return the results in a server's value."""

    def write(self, results: dict[Any, Any]) -> None:
        """Add results to the store."""


@dataclass
class Summary:
    """What a push or a pull did."""

    entries: list[str] = field(default_factory=list)
    """The keys of the entries that were moved."""
    results: list[str] = field(default_factory=list)
    present: list[str] = field(default_factory=list)
    """The keys of the entries and results that were there already."""
    skipped: list[str] = field(default_factory=list)


class Stored(NamedTuple):
    """An entry on a server."""

    key: str
    kind: str
    name: str
    target: str
    size: int
    stored: float | None


class Transfer:
    """One command's work with one server. `progress` gets the work done so far, and all the work."""

    def __init__(self, server: Server, tunings: Tunings, jobs: int, progress: Callable[[int, int], None]) -> None:
        self._server, self._tunings, self._jobs, self._progress = server, tunings, jobs, progress
        self._summary = Summary()

    def push(self, folders: Mapping[str, Store], *, layers: bool, repair: bool) -> Summary:
        """Upload the entries of these keys, and all results. `repair` also replaces values that fail their checks."""
        there = {(each.key, each.name): each for each in self._listing()} if self._server.transport.can_list else {}
        results, summary = self._tunings.values(layers=layers), self._summary

        def send(key: str, name: str, data: bytes, limit: int, sent: list[str]) -> None:
            listed = there.get((key, name))
            if listed and not (repair and self._verdict(listed).state in ("damaged", "skipped")):
                summary.present.append(key)
                return
            if len(data) >= limit:
                raise Damaged(f"it has more than {limit >> 20} MiB")
            blob = signing.seal(key, name, data)
            self._server.demand(lambda: self._server.transport.put(key, name, blob))
            sent.append(key)

        def push_one(key: str) -> None:
            with self._skipping(key, OSError):
                if key in results:
                    send(key, self._tunings.VALUE_NAME, results[key], self._tunings.MAX_VALUE_SIZE, summary.results)
                    return
                for entry in inventory.load_all(folders[key], key):
                    if is_kernel(entry.manifest_name) and entry.origin == STOCK:
                        raise Damaged("Triton stored it without knobs; `knobs cache verify --repair` adopts it")
                    item = EntryItem(key, entry.manifest_name)
                    send(key, item.name, item.pack(entry), item.max_size, summary.entries)

        self._each(push_one, [*folders, *results])
        return summary

    def pull(self, store: Store, wanted: Wanted) -> Summary:
        """Download the wanted entries and the results that `store` lacks."""
        config, known, summary = cache_folders.config(store), self._tunings.values(moved=False), self._summary
        results: dict[Any, Any] = {}

        def pull_one(listed: Listed) -> None:
            key, manifest = listed.key, _manifest_name(listed)
            with self._skipping(key):
                is_present = has(store, key, manifest) if manifest else key in known
                if is_present:
                    summary.present.append(key)
                    return
                value = self._fetch(listed)
                if isinstance(value, dict):
                    results.update(value)
                    summary.results.append(key)
                elif value and wanted.has(inventory.describe_entry(value)):
                    if add_missing(config, key, [value]):
                        summary.entries.append(key)
                    else:
                        summary.present.append(key)

        try:
            self._each(pull_one, self._listing(wanted))
            if summary.entries:
                limits.enforce(config)
        except OSError as error:
            raise KnobError(f"Cannot pull into {store.root} (cache.dir): {error.strerror or error}.") from error
        self._tunings.write(results)
        return summary

    def entries(self, wanted: Wanted) -> list[Stored]:
        """Return the wanted entries on the server.

        A listing shows no target, and no name of a graph. To select by those, an entry is downloaded.
        """

        def describe(listed: Listed) -> Stored | None:
            manifest = _manifest_name(listed)
            label = inventory.label_of(manifest)
            if wanted.targets or (wanted.pattern and manifest.startswith(INDUCTOR)):
                with suppress(Damaged, NewerFormat):
                    entry = self._fetch(listed)
                    if isinstance(entry, Entry):
                        label = inventory.describe_entry(entry)
            else:
                label = label._replace(target="")
            return Stored(listed.key, *label, listed.size, listed.written) if wanted.has(label) else None

        return list(filter(None, self._each(describe, list(filter(_manifest_name, self._listing(wanted))))))

    def verify(self) -> list[Verdict]:
        """Check every entry and result as a job would."""
        return self._each(self._verdict, self._listing())

    def _listing(self, wanted: Wanted | None = None) -> list[Listed]:
        """List the results, and the entries whose name may match. Whatever else the server holds is passed over."""

        def may_match(listed: Listed) -> bool:
            manifest = _manifest_name(listed)
            if not manifest:
                return listed.name == self._tunings.VALUE_NAME
            return not wanted or manifest.startswith(INDUCTOR) or wanted.has_name(inventory.label_of(manifest).name)

        return [each for each in self._server.listing() if is_key(each.key) and may_match(each)]

    def _fetch(self, listed: Listed) -> Entry | dict[Any, Any] | None:
        """Download an entry or a tuning result.

        Return None if it has just expired. Raises `Damaged` or `NewerFormat`.
        """
        key, name = listed.key, listed.name
        blob = self._server.demand(lambda: self._server.transport.get(key, [name])).get(name)
        if blob is None:
            return None
        manifest = _manifest_name(listed)
        if manifest:
            return EntryItem(key, manifest).unpack(signing.unseal(key, name, blob, EntryItem.max_size))
        return self._tunings.in_value(key, signing.unseal(key, name, blob, self._tunings.MAX_VALUE_SIZE))

    def _verdict(self, listed: Listed) -> Verdict:
        """Download one value, and return whether it passes its checks."""
        try:
            return Verdict(listed.key, "skipped" if self._fetch(listed) is None else "ok")
        except NewerFormat as error:
            return Verdict(listed.key, "unreadable", str(error))
        except Damaged as error:
            return Verdict(listed.key, "damaged", str(error))

    @contextmanager
    def _skipping(self, key: str, *more: type[Exception]) -> Iterator[None]:
        """List the key as skipped if the block finds its value damaged or newer, or raises one of `more`."""
        faults: tuple[type[Exception], ...] = (Damaged, NewerFormat, *more)
        try:
            yield
        except faults as error:
            self._summary.skipped.append(f"{key}: {error}")

    def _each(self, work: Callable[[A], B], things: Sequence[A]) -> list[B]:
        """Return `work` of each thing, done in threads. The first error ends them all."""
        done: list[B] = []
        with ThreadPoolExecutor(self._jobs) as threads:
            try:
                for result in threads.map(work, things):
                    done.append(result)
                    self._progress(len(done), len(things))
            finally:
                threads.shutdown(cancel_futures=True)
        return done


def _manifest_name(listed: Listed) -> str:
    """Return the name of the manifest if the value is an entry, or else ""."""
    manifest = listed.name.removeprefix(ENTRY)
    return (
        manifest
        if listed.name.startswith(ENTRY) and manifest.startswith(MANIFEST_PREFIXES) and is_plain_name(manifest)
        else ""
    )
