"""Estimates from a kernel's TTGIR whether its tiles fit in a GPU's registers, long before the assembler knows."""

from __future__ import annotations

import itertools
import math
import re

_TENSOR = re.compile(r"tensor<((?:\d+x)+)(!tt\.ptr<)?(?:bf|f|i)(\d+)")
_OPERATION = re.compile(r"\s*(?:(%[\w.$-]+)(?::\d+)? = )?\"?([\w.]+)")
_VALUE = re.compile(r"%[\w.$-]+")
# Their results are constants, addresses or views, which the compiler folds into their users.
_FREE = ("arith.constant", "tt.splat", "tt.broadcast", "tt.expand_dims", "tt.make_range", "tt.addptr", "ttg.local_load")
_NVIDIA_REGISTERS, _AMD_REGISTERS = (255, 65536), (512, 131072)  # the most for a thread, and for a block
_BESIDE_A_TILE = 1.5  # To work on a tile takes registers too.
_ELSEWHERE = ("ttng.tmem_", "ttg.warp_specialize")  # The tiles lie in tensor memory, or belong to other warps.


def pressure(ttgir: str) -> float | None:
    """Return the registers that a kernel's tiles need at once, as a multiple of those that its threads may have.

    Well above 1, the kernel spills. Return `None` if its layouts do not tell.
    """
    warps, lanes, blocks = (_attribute(ttgir, name) for name in ("num-warps", "threads-per-warp", "num-ctas"))
    if not (warps and lanes and blocks) or any(name in ttgir for name in _ELSEWHERE):
        return None
    threads = warps * lanes
    of_a_thread, of_a_block = _AMD_REGISTERS if 'ttg.target = "hip' in ttgir else _NVIDIA_REGISTERS
    allowed = min(of_a_thread, of_a_block // threads)
    largest, peak = _bits_in_use(ttgir.splitlines())
    room = 32 * allowed * threads * blocks
    return max(peak, _BESIDE_A_TILE * largest) / room


def _attribute(ttgir: str, name: str) -> int:
    found = re.search(rf'"ttg\.{name}" = (\d+)', ttgir)
    return int(found[1]) if found else 0


def _bits_in_use(lines: list[str]) -> tuple[int, int]:
    """Return the bits of the largest tile, and the most bits of all tiles between their making and their last use."""
    spans: list[list[int]] = []  # the bits, the first line and the last line of each tile
    by_name: dict[str, list[int]] = {}
    for number, line in enumerate(lines):
        operation = _OPERATION.match(line)
        if operation is None:
            continue
        for name in _VALUE.findall(line, operation.end()):
            if name in by_name:
                by_name[name][2] = number
        if operation[1]:
            by_name[operation[1]] = [_result_bits(operation[2], line), number, number]
            spans.append(by_name[operation[1]])
    changes = [0] * len(lines)
    for bits, first, last in spans:
        changes[first] += bits
        changes[last] -= bits
    return max((bits for bits, _, _ in spans), default=0), max(itertools.accumulate(changes), default=0)


def _result_bits(operation: str, line: str) -> int:
    """Return the size of the tile that an operation makes. Tiles of integers are mostly indexes, and do not count."""
    tensors = list(_TENSOR.finditer(line.rpartition("->")[2]))
    if not tensors or operation in _FREE or operation.startswith(("scf.", "arith.cmp")):
        return 0
    last = tensors[-1]
    is_index = last[0].endswith(("i1", "i32", "i64")) and operation not in ("tt.load", "tt.dot", "ttng.warp_group_dot")
    return 0 if is_index else math.prod(map(int, last[1].split("x")[:-1])) * int(last[3])
