"""Checks the files that stock Triton or Inductor wrote, which come without digests."""

from __future__ import annotations

import os
import struct

from knobs.backends.cache.entry import GROUP, MAX_MANIFEST_SIZE, Damaged, Entry, is_kernel, is_key, key_of, parse_json

TEXT_SUFFIXES = frozenset({".source", ".ttir", ".ttgir", ".glir", ".llir", ".ptx", ".amdgcn", ".sass"})
ELF_SUFFIXES = frozenset({".cubin", ".hsaco", ".so"})
_BINARY_OF = {"cuda": ".cubin", "hip": ".hsaco"}
_NO_BITS = 8
_PROCESSOR_SPECIFIC = 0x70000000


def check_unvouched(entry: Entry) -> None:
    """Raise `Damaged` unless the files look whole and belong together."""
    for name, data in entry.files.items():
        suffix = os.path.splitext(name)[1]
        if not data:
            raise Damaged(f"{name} is empty")
        if suffix == ".json" and len(data) <= MAX_MANIFEST_SIZE:
            parse_json(data, name)
        elif suffix in ELF_SUFFIXES and not _is_whole_elf(data):
            raise Damaged(f"{name} is not a whole ELF file")
        elif suffix in TEXT_SUFFIXES and not _is_text(data):
            raise Damaged(f"{name} is not text")
    if is_kernel(entry.manifest_name):
        _check_kernel(entry)


def _check_kernel(entry: Entry) -> None:
    """Raise `Damaged` unless the kernel's metadata has its key, and its binary holds its name."""
    name = entry.manifest_name.removeprefix(GROUP)
    if name not in entry.files:
        raise Damaged(f"{entry.manifest_name} does not list {name}")
    metadata = parse_json(entry.files[name], name)
    try:
        backend, _, _ = (metadata["target"][field] for field in ("backend", "arch", "warp_size"))
        suffix, key, symbol = _BINARY_OF.get(backend), key_of(metadata["hash"]), metadata["name"].encode()
        if not all(field.isidentifier() for field in metadata):
            raise ValueError
    except (KeyError, TypeError, ValueError, AttributeError):
        raise Damaged(f"{name} is not a kernel's metadata") from None
    if is_key(entry.key) and key != entry.key:
        raise Damaged(f"{name} comes from another compile")
    if suffix is None:
        return
    binary = name.removesuffix(".json") + suffix
    if binary not in entry.files:
        raise Damaged(f"{entry.manifest_name} does not list {binary}")
    if symbol + b"\0" not in entry.files[binary]:
        raise Damaged(f"{binary} does not hold the kernel that {name} describes")


def _is_text(data: bytes) -> bool:
    try:
        return "\0" not in data.decode()
    except UnicodeDecodeError:
        return False


def _is_whole_elf(data: bytes) -> bool:
    """Return whether this is 64-bit ELF whose tables and sections all lie inside the file."""
    if not data.startswith(b"\x7fELF\x02\x01"):
        return False
    try:
        segments_at, sections_at = struct.unpack_from("<QQ", data, 32)
        segment_size, segments, section_size, sections, names = struct.unpack_from("<5H", data, 54)
        if max(segments_at + segments * segment_size, sections_at + sections * section_size) > len(data):
            return False
        for index in range(sections):
            _, kind, _, _, offset, size = struct.unpack_from("<IIQQQQ", data, sections_at + index * section_size)
            if index == names and size == 0:  # a tail of zeros, as a crash leaves it
                return False
            if kind != _NO_BITS and kind < _PROCESSOR_SPECIFIC and offset + size > len(data):
                return False
    except struct.error:
        return False
    return True
