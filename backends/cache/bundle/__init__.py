"""Bundles: a cache as one tar file.

knobs-bundle.json       the format's version
entries/KEY/FILE        as in a cache folder
SECTION/PATH            whatever else travels with a cache
knobs-seal.json         a digest of all the above, and its signature
"""

from __future__ import annotations

import gzip
import hashlib
import io
import itertools
import json
import os
import sys
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Protocol

from knobs.backends.cache import signing, trust
from knobs.backends.cache.adopt import ELF_SUFFIXES
from knobs.backends.cache.bundle import archive
from knobs.backends.cache.copying import add_missing
from knobs.backends.cache.entry import VERSION, Damaged, Entry, check_version, is_kernel, is_key, parse_json
from knobs.backends.cache.local import cache_folders, inventory, limits
from knobs.backends.cache.local.store import Store
from knobs.backends.disk import files
from knobs.backends.disk.formats import NewerFormat
from knobs.core.errors import KnobError
from knobs.namespaces import cache

HEADER = "knobs-bundle.json"
SEAL = "knobs-seal.json"
ENTRIES = "entries"
STREAM = "-"
"""The path that means standard output or input."""

Progress = Callable[[int, int], None]
"""A function that gets the work done so far, and all the work."""


class Section(Protocol):
    """What fills and reads one more folder of a bundle."""

    def export_files(self) -> Iterable[tuple[str, bytes]]: ...
    def import_file(self, path: str, data: bytes) -> None: ...


Sections = Mapping[str, Section]


@dataclass
class Summary:
    """What an export or an import did."""

    entries: int = 0
    present: int = 0
    """Entries that an import left alone because the cache had them whole."""
    other_files: int = 0
    signed: bool = False
    """Whether an export signed the bundle, or an import checked its signature."""
    skipped: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list, compare=False)
    """The keys of all entries in an imported bundle."""


def _digest(path: str, data: bytes) -> bytes:
    return hashlib.sha256(path.encode() + b"\0" + data).digest()


def _total(digests: list[bytes]) -> bytes:
    """Return one digest of all files. Their order does not count, so a bundle survives being packed again."""
    return hashlib.sha256(b"".join(sorted(digests))).digest()


def export_bundle(
    store: Store,
    keys: list[str],
    path: str,
    sections: Sections,
    progress: Progress,
    binary_only: bool = False,
    elsewhere: Mapping[str, Store] | None = None,
) -> Summary:
    """Write the whole entries among `keys` and every section to `path`; gzipped unless it ends in `.tar`.

    `elsewhere` has the folder of each key that is not in `store`.
    Only a bundle is replaced, and never one that holds something by one that does not.
    """
    summary, digests = Summary(), []
    try:
        earlier = set() if path == STREAM else _folders_of_earlier(path, sections)
        with ExitStack() as stack:
            file: IO[bytes] | gzip.GzipFile = sys.stdout.buffer if path == STREAM else stack.enter_context(_file(path))
            if not path.endswith(".tar"):
                file = stack.enter_context(gzip.GzipFile("", "wb", 3, file, mtime=0))
            tar = stack.enter_context(tarfile.open(fileobj=file, mode="w"))
            entries = _entries({**dict.fromkeys(keys, store), **(elsewhere or {})}, summary, progress, binary_only)
            for name, data in itertools.chain(entries, _others(sections, summary)):
                digests.append(_digest(name, data))
                _add(tar, name, data)
            if not summary.entries and (ENTRIES in earlier or (earlier and not summary.other_files)):
                raise KnobError(
                    f"Will not replace the bundle {path} by an empty one: {store.root} (cache.dir) has no whole "
                    "entries, or none that the options select. `knobs cache ls` lists what it has."
                )
            value = _total(digests)
            signature = signing.sign("bundle", value)
            summary.signed = signature is not None
            _add(tar, SEAL, json.dumps({"sha256": value.hex(), "signature": signature and signature.hex()}).encode())
    except OSError as error:
        raise KnobError(f"Cannot write the bundle {path}: {error.strerror or error}.") from error
    return summary


def _file(path: str) -> AbstractContextManager[IO[bytes]]:
    """Return a context with a file that replaces the one at `path` once it is whole."""
    target = os.path.realpath(path)
    os.stat(os.path.dirname(target))  # a mistyped folder is an error, and is not made
    return files.replacing(target, os.path.dirname(target), access_of=target)


def _folders_of_earlier(path: str, sections: Sections) -> set[str]:
    """Return the top folders of the bundle now at `path`, as far as its first entry. Raise for any other file."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise KnobError(
            f"Cannot write the bundle {path}: it is not a regular file. "
            f"Name a file, such as cache.tar.gz, or {STREAM} for standard output."
        )
    if not os.path.exists(path) or not os.path.getsize(path):  # `mktemp` makes an empty file
        return set()
    found: set[str] = set()
    with open(path, "rb") as file, suppress(Damaged):  # A bundle that was cut is still a bundle.
        for name, data in archive.members(file, cache.max_bundle_size, lambda _: None):
            top = name.partition("/")[0]
            if top not in (HEADER, SEAL, ENTRIES, *sections):
                break
            found.add(top)
            if name == HEADER:
                _refuse_to_replace_newer(path, data)
            if {HEADER, ENTRIES} <= found:  # In a bundle that was packed again, the header may come last.
                break
    if HEADER not in found:
        raise KnobError(f"Will not replace {path}: it is not a bundle. Name another file, or remove that one first.")
    return found - {HEADER, SEAL}


def _refuse_to_replace_newer(path: str, header: bytes) -> None:
    """Raise `KnobError` if this header is that of a bundle in a newer format."""
    try:
        check_version(parse_json(header, HEADER), "it")
    except NewerFormat as error:
        raise KnobError(f"Will not replace the bundle {path}: {error}, or name another file.") from None


def _entries(
    folders: Mapping[str, Store], summary: Summary, progress: Progress, binary_only: bool
) -> Iterator[tuple[str, bytes]]:
    """Yield the path and bytes of the header, and of each file of the whole entries."""
    yield HEADER, json.dumps({"format": "triton-knobs bundle", "version": VERSION}).encode()
    for done, key in enumerate(sorted(folders), 1):
        try:
            entries = inventory.load_all(folders[key], key)
        except (Damaged, OSError) as error:
            summary.skipped.append(f"{key}: {error}")
            entries = []
        summary.entries += bool(entries)
        if binary_only:
            for entry in entries:
                _drop_stages(entry)
        for name, data in {name: data for entry in entries for name, data in entry.contents().items()}.items():
            yield f"{ENTRIES}/{key}/{name}", data
        progress(done, len(folders))


def _drop_stages(entry: Entry) -> None:
    """Keep only a kernel's binary, its metadata and its front end's digest, unless no file is known as its binary."""
    kept = {name: data for name, data in entry.files.items() if name.endswith((".json", *ELF_SUFFIXES))}
    if is_kernel(entry.manifest_name) and any(name.endswith(tuple(ELF_SUFFIXES)) for name in kept):
        entry.front_end, entry.files = trust.front_end_digest(entry), kept


def _others(sections: Sections, summary: Summary) -> Iterator[tuple[str, bytes]]:
    """Yield the path and bytes of each file of the sections."""
    for section, source in sections.items():
        for name, data in source.export_files():
            if archive.is_plain_path(f"{section}/{name}"):
                summary.other_files += 1
                yield f"{section}/{name}", data
            else:
                summary.skipped.append(f"{section}/{name}: a bundle cannot hold this path")


def _add(tar: tarfile.TarFile, name: str, data: bytes) -> None:
    """Write one file to the archive, which then keeps no list of its members in memory."""
    member = tarfile.TarInfo(name)
    member.size = len(data)
    tar.addfile(member, io.BytesIO(data))
    tar.members.clear()  # type: ignore[attr-defined]


def import_bundle(store: Store, path: str, sections: Sections, progress: Progress) -> Summary:
    """Add a bundle's entries to `store`. Nothing is written before all of it has passed its checks."""
    summary, config = Summary(signed=bool(cache.signing_key)), cache_folders.config(store)
    staging = Store(store.state(f"tmp/{files.unique_name()}"))
    if path != STREAM and not os.path.isfile(path):
        raise KnobError(f"Cannot read the bundle {path}: there is no such regular file.")
    try:
        with _spooled(staging.root) if path == STREAM else open(path, "rb") as file:
            size, limit = os.fstat(file.fileno()).st_size, cache.max_bundle_size
            _check(archive.members(file, limit, lambda at: progress(at, 3 * size)))
            # Checked once more as it is unpacked, in case the file has changed since.
            _check(_unpacked(archive.members(file, limit, lambda at: progress(size + at, 3 * size)), staging.root))
        unpacked = Store(os.path.join(staging.root, ENTRIES))
        keys = summary.keys = sorted(inventory.keys(unpacked.root))
        for done, key in enumerate(keys, 1):
            _import_entry(unpacked, config, key, summary)
            progress(2 * size + size * done // len(keys), 3 * size)
        _import_sections(staging.root, sections, summary)
    except (Damaged, NewerFormat) as error:
        raise KnobError(f"Refusing the bundle {path}: {error}. Nothing was imported.") from None
    except OSError as error:
        raise KnobError(f"Cannot import {path} into {store.root} (cache.dir): {error}.") from error
    finally:
        files.delete(staging.root)
    limits.enforce(config)
    return summary


@contextmanager
def _spooled(folder: str) -> Iterator[IO[bytes]]:
    """Copy standard input to a file with no name and yield that, since a bundle is read twice."""
    path = os.path.join(folder, "input")
    with open(files.create(path, os.O_RDWR), "w+b") as file:
        os.unlink(path)
        for chunk in iter(lambda: sys.stdin.buffer.read(1 << 20), b""):
            file.write(chunk)
            if file.tell() > cache.max_bundle_size:
                raise Damaged(f"it is longer than {cache.max_bundle_size} bytes (cache.max_bundle_size)")
        file.flush()
        yield file


def unpack(path: str, folder: str) -> Store:
    """Unpack and check a bundle in an empty `folder` that the caller removes. Return the store of its entries."""
    try:
        with open(path, "rb") as file:
            _check(_unpacked(archive.members(file, cache.max_bundle_size, lambda _: None), folder))
    except (Damaged, NewerFormat) as error:
        raise KnobError(f"Refusing the bundle {path}: {error}.") from None
    return Store(os.path.join(folder, ENTRIES))


def _check(members: Iterable[tuple[str, bytes]]) -> None:
    """Raise `Damaged` or `NewerFormat` unless these files are a whole bundle, signed if that is required."""
    digests, special = [], {}
    for name, data in members:
        parts = name.split("/")
        if name in (HEADER, SEAL):
            special[name] = parse_json(data, name)
        if name == HEADER:
            check_version(special[name], "it")
        if parts[0] == ENTRIES and (len(parts) != 3 or not is_key(parts[1])):
            raise Damaged(f"{name!r} is not a file of a cache entry")
        if name != SEAL:
            digests.append(_digest(name, data))
    if HEADER not in special:
        raise Damaged(f"it has no {HEADER}; bundles are made by `knobs cache export`")
    seal, value = special.get(SEAL, {}), _total(digests)
    if seal.get("sha256") != value.hex():
        raise Damaged("it was cut or changed after it was exported")
    try:
        signature = bytes.fromhex(seal["signature"])
    except (KeyError, TypeError, ValueError):
        signature = None
    signing.check_signature("bundle", value, signature)


def _unpacked(members: Iterable[tuple[str, bytes]], folder: str) -> Iterator[tuple[str, bytes]]:
    """Write each file under `folder`, and yield it."""
    for name, data in members:
        try:
            with open(files.create(os.path.join(folder, name), os.O_WRONLY | os.O_EXCL), "wb") as file:
                file.write(data)
        except (FileExistsError, NotADirectoryError):
            raise Damaged(f"it has the path {name!r} twice") from None
        yield name, data


def _import_entry(source: Store, config: cache_folders.Config, key: str, summary: Summary) -> None:
    """Move one key's entries from the unpacked bundle into the cache, and count them in `summary`."""
    where = ""
    try:
        entries = inventory.load_all(source, key)
        where = "in the cache, "
        added = add_missing(config, key, entries)
    except (Damaged, NewerFormat) as error:
        summary.skipped.append(f"{key}: {where}{error}")
        return
    summary.entries += added
    summary.present += bool(entries) and not added
    files.delete(source.folder(key))


def _import_sections(folder: str, sections: Sections, summary: Summary) -> None:
    """Hand each unpacked file to its section. Unknown sections and refused files are listed as skipped."""
    for section in sorted(set(files.names_in(folder)) - {HEADER, SEAL, ENTRIES}):
        if section not in sections:
            summary.skipped.append(f"{section}: this triton-knobs does not know the section")
            continue
        top = os.path.join(folder, section)
        for path in sorted(os.path.join(parent, name) for parent, _, names in os.walk(top) for name in names):
            name = os.path.relpath(path, top)
            try:
                sections[section].import_file(name, files.read_file(path))
                summary.other_files += 1
            except KnobError as error:
                summary.skipped.append(f"{section}/{name}: {error}")
