"""Estimates from a kernel's TTGIR whether its tiles fit in a GPU's registers, long before the assembler knows."""

from __future__ import annotations

import itertools
import math
import re

_TENSOR = re.compile(r"(?<!tensordesc<)tensor<((?:\d+x)+)(!tt\.ptr<)?(?:bf|f|i)(\d+)")
_OPERATION = re.compile(r"\s*(?:(%[\w.$-]+)(?::\d+)? = )?\"?([\w.]+)")
_VALUE = re.compile(r"%[\w.$-]+")
# Their results are constants, addresses or views, which the compiler folds into their users. So it does with
# arithmetic on nothing but these, such as an outer product.
_FOLDED = ("arith.constant", "ub.poison", "tt.splat", "tt.broadcast", "tt.expand_dims", "tt.make_range", "tt.addptr")
_ELEMENTWISE = ("arith.", "math.", "tt.extern_elementwise", "tt.elementwise_inline_asm", "tt.fp_to_fp", "tt.clampf")
_DOTS = ("tt.dot", "ttng.warp_group_dot")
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
    """Return the number in a module attribute such as `ttg.num-warps`, or 0 if there is none."""
    found = re.search(rf'"ttg\.{name}" = (\d+)', ttgir)
    return int(found[1]) if found else 0


def _bits_in_use(lines: list[str]) -> tuple[int, int]:
    """Return the bits of the largest tile, and the most bits of all tiles between their making and their last use."""
    operations = [found for found in map(_OPERATION.match, lines) if found]
    spans: list[list[int]] = []  # the bits, the first operation and the last operation of each tile
    by_name: dict[str, list[int]] = {}
    folded: dict[str, bool] = {}
    for number, operation in enumerate(operations):
        result, kind = operation.groups()
        operands = _VALUE.findall(operation.string, operation.end())
        for name in operands:
            if name in by_name:
                by_name[name][2] = number
        if result:
            folded[result] = kind in _FOLDED or (kind.startswith(_ELEMENTWISE) and all(map(folded.get, operands)))
            by_name[result] = [0 if folded[result] else _result_bits(kind, operation.string), number, number]
            spans.append(by_name[result])
    changes = [0] * len(operations)
    for bits, first, last in spans:
        changes[first] += bits
        changes[last] -= bits
    fused = _within_an_epilogue([operation[2] for operation in operations])
    in_use = [bits for number, bits in enumerate(itertools.accumulate(changes)) if number not in fused]
    return max((bits for bits, _, _ in spans), default=0), max(in_use, default=0)


def _within_an_epilogue(kinds: list[str]) -> set[int]:
    """Return the numbers of the elementwise operations after the last matrix product that another such one follows.

    An activation is worked out an element at a time, so the tiles in the middle of it never exist as a whole.
    """
    last_dot = max((number for number, kind in enumerate(kinds) if kind in _DOTS), default=len(kinds))
    is_fusable = [kind in _FOLDED or kind.startswith(_ELEMENTWISE) for kind in kinds]
    return {number for number in range(last_dot, len(kinds) - 1) if is_fusable[number] and is_fusable[number + 1]}


def _result_bits(kind: str, line: str) -> int:
    """Return the size of the tile that an operation makes. Tiles of integers are mostly indexes, and do not count."""
    tensors = list(_TENSOR.finditer(line.rpartition("->")[2]))
    if not tensors or kind == "ttg.local_load" or kind.startswith(("scf.", "arith.cmp")):
        return 0
    last = tensors[-1]
    is_index = last[0].endswith(("i1", "i32", "i64")) and kind not in ("tt.load", *_DOTS)
    return 0 if is_index else math.prod(map(int, last[1].split("x")[:-1])) * int(last[3])
