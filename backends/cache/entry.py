"""An entry in memory, and the manifest that vouches for its files.

The manifest of a group is stock Triton's `__grp__NAME` file with one more member, so that a single rename publishes
both, and a stock process that rewrites the group drops our digests along with it. A file outside any group has a
manifest of the same shape in `__sum-NAME`.
"""

from __future__ import annotations

import base64
import hashlib
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from knobs.backends.disk import formats
from knobs.backends.disk.files import MAX_FILE_SIZE
from knobs.core.errors import KnobValueError

VERSION = 1
GROUP = "__grp__"
SINGLE = "__sum-"
NOTE = "__note-"
INDUCTOR = f"{GROUP}inductor-"
"""The manifests of `torch.compile`'s graphs and tuning results."""
MANIFEST_PREFIXES = (GROUP, SINGLE)
RESERVED = (GROUP, SINGLE, NOTE)
MAX_MANIFEST_SIZE = 1 << 20
"""The most bytes of a manifest, a kernel's metadata or other JSON of ours. Parsing takes up to 25 times as many."""
MAX_ENTRY_SIZE = 512 << 20
MAX_NAME_BYTES = 255 - len(NOTE)

# A kernel's origin, which says how far its entry is trusted. `trust.py` has the rules.
CONFIRMED = "confirmed"
"""Made by a running program's front end, or found equal to what that makes."""
UNCONFIRMED = "unconfirmed"
"""Made from a record or by knobs before 0.3, or adopted."""
STOCK = "stock"
"""Made by Triton without knobs."""
ORIGINS = (STOCK, UNCONFIRMED, CONFIRMED)  # the least trusted first

is_key = re.compile(r"[A-Z2-7]{52}").fullmatch

Reader = Callable[[str, int], bytes]
"""A function that returns the bytes of one of an entry's files, from its name and the most bytes that it may have."""


class Damaged(Exception):
    """The entry is not what was written. The text says what is wrong."""


def key_of(hex_digest: str) -> str:
    """Return the folder name that Triton gives to a hash."""
    return base64.b32encode(bytes.fromhex(hex_digest)).decode().rstrip("=")


def is_plain_name(name: object) -> bool:
    """Return whether `name` can only mean one thing directly inside a folder."""
    if not isinstance(name, str) or name in ("", ".", "..") or "/" in name or "\0" in name:
        return False
    try:
        return len(name.encode()) <= 255
    except UnicodeEncodeError:
        return False


def check_key(key: str) -> str:
    """Return `key`, or raise `KnobValueError` if it cannot name a folder in `cache.dir`."""
    if not is_plain_name(key) or key.startswith("."):
        raise KnobValueError(
            f"{key!r} cannot be a cache key, because it names a folder inside cache.dir. "
            "Use at most 255 bytes, no '/' and no leading '.'."
        )
    return key


def check_name(name: str) -> str:
    """Return `name`, or raise `KnobValueError` if a cached file cannot have it."""
    if not is_plain_name(name) or name.startswith(RESERVED) or len(name.encode()) > MAX_NAME_BYTES:
        raise KnobValueError(
            f"{name!r} cannot be the name of a cached file. Use at most {MAX_NAME_BYTES} bytes, "
            f"no '/', and none of the prefixes {', '.join(RESERVED)}."
        )
    return name


def parse_json(data: bytes, what: str) -> dict[str, Any]:
    """Return the JSON object in `data`, or raise `Damaged`. `what` names it in the error."""
    if len(data) > MAX_MANIFEST_SIZE:
        raise Damaged(f"{what} is longer than {MAX_MANIFEST_SIZE} bytes")
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        raise Damaged(f"{what} is {'not valid JSON' if data else 'empty'}") from None
    if not isinstance(value, dict):
        raise Damaged(f"{what} is not a JSON object")
    return value


def check_version(document: dict[str, Any], what: str) -> None:
    """Raise `NewerFormat` or `Damaged` unless the document has our format version."""
    version = document.get("version")
    if version != VERSION:
        formats.refuse_newer(what, version, VERSION)
        raise Damaged(f"{what} has no valid format version")


class Entry:
    """The files of one group, or one single file, held in memory."""

    __slots__ = ("files", "front_end", "key", "manifest_name", "notes", "origin", "seconds", "vouched")

    def __init__(
        self,
        key: str,
        manifest: str,
        files: dict[str, bytes],
        notes: dict[str, bytes] | None = None,
        seconds: float = 0,
    ) -> None:
        self.key = key
        self.manifest_name = manifest
        """The name of the manifest file."""
        self.files = files
        self.notes = notes or {}
        self.seconds = seconds
        """How long it took to make."""
        self.vouched = True
        """False when it came without digests."""
        self.origin = UNCONFIRMED
        self.front_end = ""
        """The digest of the `.source` file, for a kernel that lacks that file."""

    def contents(self, folder: str = "") -> dict[str, bytes]:
        """Return every file of the entry as it lies in `folder`, the manifest last."""
        document: dict[str, Any] = {}
        if self.manifest_name.startswith(GROUP):
            document["child_paths"] = {name: os.path.join(folder, name) for name in self.files}
        document["knobs"] = {
            "version": VERSION,
            "key": self.key,
            "seconds": round(self.seconds, 4),
            "files": _digests(self.files),
            "notes": _digests(self.notes),
        }
        if is_kernel(self.manifest_name):
            document["knobs"]["origin"] = self.origin
            if self.front_end:
                document["knobs"]["front_end"] = self.front_end
        notes = {NOTE + name: data for name, data in self.notes.items()}
        return {**self.files, **notes, self.manifest_name: json.dumps(document).encode()}


def is_kernel(manifest: str) -> bool:
    """Return whether a manifest of this name is a kernel's. Triton names that after the metadata file."""
    return manifest.startswith(GROUP) and manifest.endswith(".json")


def _digests(files: dict[str, bytes]) -> dict[str, tuple[int, str]]:
    """Return each file's size and SHA-256, by name."""
    return {name: (len(data), hashlib.sha256(data).hexdigest()) for name, data in files.items()}


class Manifest:
    """A parsed manifest file. `digests` maps a name to its size and SHA-256, or to None if stock Triton wrote it."""

    __slots__ = ("digests", "front_end", "key", "name", "notes", "origin", "seconds", "vouched")

    def __init__(self, key: str, name: str, data: bytes) -> None:
        self.key, self.name = key, name
        document = parse_json(data, name)
        self.vouched = "knobs" in document
        self.digests: dict[str, Any]
        self.notes: dict[str, Any] = {}
        self.seconds, self.origin, self.front_end = 0.0, STOCK, ""
        try:
            if self.vouched:
                ours = document["knobs"]
                check_version(ours, name)
                if ours["key"] != key:
                    raise Damaged(f"{name} belongs to another key")
                self.digests, self.notes = dict(ours["files"]), dict(ours["notes"])
                self.seconds = ours["seconds"] if 0 <= ours["seconds"] < 1e9 else 0.0
                # Version 0.2 gave digests to stock's entries unasked. They are the ones that took it no time to make.
                usual = STOCK if is_kernel(name) and not self.seconds else UNCONFIRMED
                self.origin = ours["origin"] if ours.get("origin") in ORIGINS else usual
                self.front_end = str(ours.get("front_end", ""))
                if not sum(abs(each[0]) for each in (*self.digests.values(), *self.notes.values())) <= MAX_ENTRY_SIZE:
                    raise Damaged(f"{name} lists more than {MAX_ENTRY_SIZE >> 20} MiB")
                if name.startswith(SINGLE) and list(self.digests) != [name.removeprefix(SINGLE)]:
                    raise Damaged(f"{name} belongs to another file")
            elif any(isinstance(member, dict) and {"key", "files"} <= member.keys() for member in document.values()):
                raise Damaged(f"{name} has its digests under another name")  # It must not pass for stock's.
            else:
                # The paths are ignored: they name the folder where the cache first was.
                self.digests = dict.fromkeys(document["child_paths"])
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
            raise Damaged(f"{name} does not list the entry's files") from None
        for file in (*self.digests, *self.notes):
            if not is_plain_name(file) or file.startswith(RESERVED):
                raise Damaged(f"{name} lists a file outside the entry")

    def load(self, read: Reader, *, notes: bool = False) -> Entry:
        """Read and check the files, and return them as an entry. Notes only explain it, so a bad one is dropped."""
        files, room = {}, MAX_ENTRY_SIZE
        for name, digest in self.digests.items():
            files[name] = self._checked(read, name, digest, room)
            room -= len(files[name])
        entry = Entry(self.key, self.name, files, self.read_notes(read) if notes else None, self.seconds)
        entry.vouched, entry.origin, entry.front_end = self.vouched, self.origin, self.front_end
        return entry

    def read_notes(self, read: Reader) -> dict[str, bytes]:
        """Return the notes that match their digests."""
        notes = {}
        for name, digest in self.notes.items():
            with suppress(Damaged, OSError):
                notes[name] = self._checked(read, NOTE + name, digest)
        return notes

    def _checked(self, read: Reader, name: str, digest: Any, room: int = MAX_ENTRY_SIZE) -> bytes:
        """Return one file's bytes. Raise `Damaged` if it is missing or does not match its digest."""
        try:
            data = read(name, min(digest[0] if self.vouched else room, MAX_FILE_SIZE))
        except (FileNotFoundError, KeyError):
            raise Damaged(f"{name} is missing") from None
        if self.vouched and digest != [len(data), hashlib.sha256(data).hexdigest()]:
            raise Damaged(f"{name} {'does not match its digest' if data else 'is empty'}")
        return data
