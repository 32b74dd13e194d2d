"""Stage 3: decide which tiles exist in memory.

A *fused* tile is only a formula: whoever needs an element computes it, inside their own loop. A *borrowed* tile is a
loaded one whose rows stay in the caller's tensor where they can. Every other tile gets a buffer in the thread's arena.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from knobs.backends.cpu.emit import scalar
from knobs.backends.cpu.ir import Block, Op, Value

# Operations that only say where an element comes from.
VIEWS = frozenset(
    {"tt.splat", "tt.make_range", "tt.broadcast", "tt.expand_dims", "tt.reshape", "tt.trans", "tt.split"}
    | {"arith.constant", "ub.poison"}
)
# Arithmetic on addresses and masks. It is repeated for each reader, who can then see its structure.
_INDEXING = frozenset(
    {"tt.addptr", "tt.bitcast", "tt.int_to_ptr", "tt.ptr_to_int"}
    | {f"arith.{name}" for name in ("addi", "subi", "muli", "divsi", "remsi", "divui", "remui", "minsi", "maxsi")}
    | {f"arith.{name}" for name in ("cmpi", "andi", "ori", "extsi", "extui", "trunci")}
)
# After one of these, memory may hold something else than before.
_WRITES = frozenset({"tt.store", "gpu.barrier", "ttg.barrier"})
_MAX_INDEXING_COST = 96
_MAX_DEPTH = 40
MIN_RUN = 8  # Shorter rows are not worth treating as rows.


class Reader(NamedTuple):
    """A loop that reads a tile: that of `op` for its operand number `slot`."""

    op: Op
    slot: int


def writes(op: Op) -> bool:
    """Whether `op` changes memory, or waits for another program to change it."""
    for inner in op.walk():
        if inner.name in _WRITES or inner.name.startswith("tt.atomic") or inner.flag("isVolatile"):
            return True
        if inner.name == "tt.elementwise_inline_asm" and not inner.flag("pure"):  # It may be a barrier.
            return True
    return False


def regroups(op: Op) -> bool:
    """Whether `op` is a reshape that does more than add or drop axes of length 1."""
    if op.name != "tt.reshape":
        return False
    before, after = ([extent for extent in value.type.shape if extent > 1] for value in (*op.operands, op.result))
    return before != after


def moves_data(op: Op) -> bool:
    """Whether `op` is a transposition that is better done once, in blocks, than by reading across rows."""
    if op.name != "tt.trans" or op.integers("order") != [1, 0] or min(op.result.type.shape) < 4:
        return False
    source = op.operands[0].op
    return source is None or source.name not in VIEWS | _INDEXING


def converts_halves(op: Op) -> bool:
    """Whether `op` converts rows between f16 and f32. Processors can, but C compilers do not find it in a loop."""
    if op.name not in ("arith.extf", "arith.truncf") or op.result.type.shape[-1:] < (MIN_RUN,):
        return False
    return {op.operands[0].type.element, op.result.type.element} == {"f16", "f32"}


class TilePlan:
    def __init__(self, kernel: Op) -> None:
        self.fused: set[Value] = set()
        self.borrowed: set[Value] = set()
        #: For an operation that writes, the borrowed tiles that are still needed when it runs.
        self.endangered: dict[Op, list[Value]] = defaultdict(list)
        #: Products that are accumulated straight into the loop-carried tile that they replace.
        self.in_place: dict[Value, Value] = {}

        self._readers: dict[Value, set[Reader]] = defaultdict(set)
        self._flat: set[Value] = set()
        self._sources: dict[Value, dict[Value, bool]] = {}
        ops = list(kernel.walk())
        self._places = {
            op: (parent, block, position)
            for parent in ops
            for block in parent.blocks
            for position, op in enumerate(block.ops)
        }
        self._fuse(ops)
        for op in ops:
            if op.name == "tt.load":
                self._borrow(op)
            elif op.name == "scf.for":
                self._accumulate_in_place(op.blocks[0])

    def sources(self, value: Value) -> dict[Value, bool]:
        """The stored tiles that `value` is computed from, and for each whether only at the element's own index."""
        if value not in self.fused or value.op is None:
            return {value: True} if value.type.shape else {}
        if value not in self._sources:
            found = self._sources[value] = {}
            for operand in value.op.operands:
                for source, aligned in self.sources(operand).items():
                    found[source] = found.get(source, True) and aligned and value.op.name not in VIEWS
        return self._sources[value]

    def _fuse(self, ops: list[Op]) -> None:
        cost: dict[Value, int] = defaultdict(int)
        repeatable = set()
        for op in ops:
            total = sum(cost[operand] for operand in op.operands) + (op.name not in VIEWS)
            if (op.name in VIEWS and not moves_data(op)) or (op.name in _INDEXING and total <= _MAX_INDEXING_COST):
                repeatable.add(op)
                cost.update({result: total for result in op.results if result.type.shape})

        depth: dict[Value, int] = defaultdict(int)
        spread: set[Value] = set()  # Tiles of which a reader needs each element more than once.
        for op in reversed(ops):
            for result in op.results:
                allowed = result.type.shape and result not in self._flat and depth[result] < _MAX_DEPTH
                if allowed and (op in repeatable or (result not in spread and self._has_one_reader(op))):
                    self.fused.add(result)
            fused = [result for result in op.results if result in self.fused]
            for slot, operand in enumerate(op.operands):
                for result in fused:
                    self._readers[operand] |= self._readers[result]
                    depth[operand] = max(depth[operand], depth[result] + 1)
                if len(fused) < len(op.results) or not op.results:
                    self._readers[operand].add(Reader(op, 0 if scalar.supports(op) or op.name == "tt.reduce" else slot))
                if op.name in ("tt.broadcast", "tt.gather", "knobs.dequantize") or not spread.isdisjoint(fused):
                    spread.add(operand)
                if regroups(op):
                    self._flat.add(operand)

    def _has_one_reader(self, op: Op) -> bool:
        """Whether computing `op` where it is read does no more work, and no slower work, than storing it."""
        if not scalar.supports(op) or converts_halves(op):
            return False
        readers = self._readers[op.result]
        costly = op.name.startswith("math.") or op.name == "tt.extern_elementwise"
        return len(readers) <= 1 and all(
            self._places[reader.op][1] is self._places[op][1]
            and reader.op.name != "tt.scan"
            and not (costly and reader.op.name == "tt.reduce")
            for reader in readers
        )

    def _position(self, op: Op, block: Block) -> int | None:
        """Where in `block` the operation is that is or contains `op`."""
        while op in self._places:
            op, home, position = self._places[op]
            if home is block:
                return position
        return None

    def _borrow(self, load: Op) -> None:
        tile = load.result
        if tile.type.row_length < MIN_RUN or tile in self._flat or load.flag("isVolatile"):
            return
        _, block, start = self._places[load]
        reads = [self._position(reader.op, block) for reader in self._readers[tile]]
        if None not in reads:
            self.borrowed.add(tile)
            for op in block.ops[start + 1 : max(filter(None, reads), default=0) + 1]:
                if writes(op):
                    self.endangered[op].append(tile)

    def _accumulate_in_place(self, body: Block) -> None:
        for carried, product in zip(body.args[1:], body.ops[-1].operands, strict=True):
            dot = product.op
            if dot is None or dot.name != "tt.dot" or self._places[dot][1] is not body or product in self.in_place:
                continue
            earlier = all(
                reader == (dot, 2) or (self._position(reader.op, body) or 0) < self._places[dot][2]
                for reader in self._readers[carried]
            )
            if earlier and self.sources(dot.operands[2]).get(carried, True):
                self.in_place[product] = carried
