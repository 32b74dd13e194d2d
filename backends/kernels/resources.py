"""Reads the registers and spills of a compiled kernel from its binary, with no GPU and no tool."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

# The attributes in a cubin's `.nv.info` sections, as `cuobjdump -elf` names them.
_MIN_STACK_SIZE, _REGCOUNT, _ANNOTATIONS = 0x12, 0x2F, 0x55
_SPILL_REFILL = 1
_HAS_A_BODY = 4
_MSGPACK_WIDTHS = {0xCC: 1, 0xCD: 2, 0xCE: 4, 0xCF: 8}


class Resources(NamedTuple):
    """What a kernel uses. `None` stands for what its binary does not tell, as one for the CPU does not."""

    registers: int | None = None
    """The registers of one thread; on AMD, the vector registers."""
    spills: int | None = None
    """Triton's `n_spills`, the stack in words of 4 bytes; but 0 if no register is spilled to it."""
    shared: int | None = None
    stack: int | None = None
    """One thread's stack in bytes. `printf` and some `sin` and `cos` have a stack without a spill."""


def of_kernel(stages: dict[str, bytes], shared: int | None) -> Resources:
    """Return what a kernel uses, from its files by stage and its metadata's `shared`."""
    for stage, read in (("cubin", _of_cubin), ("hsaco", _of_hsaco)):
        with suppress(LookupError, ValueError, OverflowError, struct.error):
            registers, stack, spilled = read(_sections(stages[stage]))
            return Resources(registers, stack // 4 if spilled else 0, shared, stack)
    return Resources(shared=shared)


def machine_code(elf: bytes) -> list[bytes]:
    """Return a binary's instructions, without the paths, lines and times that it also holds."""
    with suppress(LookupError, ValueError, OverflowError, struct.error):
        return [bytes(section) for name, section in sorted(_sections(elf).items()) if name.startswith(b".text")]
    return [elf]


def _sections(elf: bytes) -> dict[bytes, memoryview]:
    """Return the sections of a 64-bit ELF file, by name."""
    (table,), (step, count, names) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<3H", elf, 58)
    headers = [struct.unpack_from("<I20xQQ", elf, table + index * step) for index in range(count)]
    found = {}
    for name, offset, size in headers:
        start = headers[names][1] + name
        found[elf[start : elf.index(0, start, start + 4096)]] = memoryview(elf)[offset : offset + size]
    return found


def _of_cubin(sections: dict[bytes, memoryview]) -> tuple[int, int, bool]:
    """Return a cubin's registers, its stack in bytes, and whether it spills."""

    def largest(attribute: int) -> int:  # Each body is a function's symbol, then the number.
        bodies = _attributes(sections[b".nv.info"], attribute)
        return max(int.from_bytes(body[4:8], "little") for body in bodies)

    spilled = any(
        int.from_bytes(body[at : at + 4], "little") == _SPILL_REFILL
        for name, section in sections.items()
        if name.startswith(b".nv.info.")
        for body in _attributes(section, _ANNOTATIONS)
        for at in range(0, len(body), 8)
    )
    return largest(_REGCOUNT), largest(_MIN_STACK_SIZE), spilled


def _attributes(section: memoryview, wanted: int) -> Iterator[memoryview]:
    """Yield the body of each attribute with the number `wanted` in a cubin's `.nv.info` section."""
    at = 0
    while at < len(section):
        form, attribute, size = struct.unpack_from("<BBH", section, at)
        start, at = at + 4, at + 4 + (size if form == _HAS_A_BODY else 0)
        if attribute == wanted:
            yield section[start:at]


def _of_hsaco(sections: dict[bytes, memoryview]) -> tuple[int, int, bool]:
    """Return an hsaco's vector registers, its stack in bytes, and whether it spills."""
    note = bytes(sections[b".note"])

    def number(field: bytes) -> int:  # The note is MessagePack, where a value follows its key.
        at = note.index(field) + len(field)
        return note[at] if note[at] < 0x80 else int.from_bytes(note[at + 1 :][: _MSGPACK_WIDTHS[note[at]]], "big")

    spilled = number(b".vgpr_spill_count") + number(b".sgpr_spill_count") > 0
    return number(b".vgpr_count"), number(b".private_segment_fixed_size"), spilled
