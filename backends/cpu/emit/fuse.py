"""Decides which tiles exist in memory.

A *fused* tile is only a formula: whoever needs an element computes it, inside their own loop. A *borrowed* tile is a
loaded one whose rows stay in the caller's tensor where they can. Every other tile gets a buffer in the thread's arena.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from knobs.backends.cpu.emit import scalar
from knobs.backends.cpu.ir import Block, Op, Value

# Operations that only say where an element comes from.
REARRANGING = frozenset(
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
    """A loop that reads a tile: that of `op` for its operand with this number."""

    op: Op
    number: int


class _Site(NamedTuple):
    """Where an operation stands: at `position` in `block`, which belongs to `parent`."""

    parent: Op
    block: Block
    position: int


def writes(op: Op) -> bool:
    """Return whether `op` changes memory, or waits for another program to change it."""
    for inner in op.walk():
        if inner.name in _WRITES or inner.name.startswith("tt.atomic") or inner.flag("isVolatile"):
            return True
        if inner.name == "tt.elementwise_inline_asm" and not inner.flag("pure"):  # It may be a barrier.
            return True
    return False


def regroups(op: Op) -> bool:
    """Return whether `op` is a reshape that does more than add or drop axes of length 1."""
    if op.name != "tt.reshape":
        return False
    before, after = ([extent for extent in value.type.shape if extent > 1] for value in (*op.operands, op.result))
    return before != after


def transposes_in_blocks(op: Op) -> bool:
    """Return whether `op` is a transposition that is better done once, in blocks, than by reading across rows."""
    if op.name != "tt.trans" or op.integers("order") != [1, 0] or min(op.result.type.shape) < 4:
        return False
    definition = op.operands[0].op
    return definition is None or definition.name not in REARRANGING | _INDEXING


def converts_halves(op: Op) -> bool:
    """Return whether `op` converts rows between f16 and f32. C compilers do not find the instruction for that."""
    if op.name not in ("arith.extf", "arith.truncf") or op.result.type.shape[-1:] < (MIN_RUN,):
        return False
    return {op.operands[0].type.element, op.result.type.element} == {"f16", "f32"}


class TilePlan:
    """Says for each tile of a kernel whether it is fused, borrowed or stored in a buffer."""

    def __init__(self, kernel: Op) -> None:
        self.fused: set[Value] = set()
        self.borrowed: set[Value] = set()
        #: For an operation that writes, the borrowed tiles that are still needed when it runs.
        self.borrowed_during: dict[Op, list[Value]] = defaultdict(list)
        #: Products that are accumulated straight into the loop-carried tile that they replace.
        self.in_place: dict[Value, Value] = {}

        self._readers: dict[Value, set[Reader]] = defaultdict(set)
        #: Tiles that a reshape regroups. It reads them as one flat buffer.
        self._regrouped: set[Value] = set()
        self._stored_inputs: dict[Value, dict[Value, bool]] = {}
        ops = list(kernel.walk())
        self._sites = {
            op: _Site(parent, block, position)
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

    def stored_inputs(self, value: Value) -> dict[Value, bool]:
        """Return the stored tiles that `value` is computed from, and for each whether only at the same index."""
        if value not in self.fused or value.op is None:
            return {value: True} if value.type.shape else {}
        if value not in self._stored_inputs:
            found = self._stored_inputs[value] = {}
            for operand in value.op.operands:
                for tile, aligned in self.stored_inputs(operand).items():
                    found[tile] = found.get(tile, True) and aligned and value.op.name not in REARRANGING
        return self._stored_inputs[value]

    def _fuse(self, ops: list[Op]) -> None:
        """Choose the fused tiles: those that are cheap to compute again, and those that only one loop reads."""
        cost: dict[Value, int] = defaultdict(int)
        repeatable = set()
        for op in ops:
            total = sum(cost[operand] for operand in op.operands) + (op.name not in REARRANGING)
            if (op.name in REARRANGING and not transposes_in_blocks(op)) or (
                op.name in _INDEXING and total <= _MAX_INDEXING_COST
            ):
                repeatable.add(op)
                cost.update({result: total for result in op.results if result.type.shape})

        depth: dict[Value, int] = defaultdict(int)
        reread: set[Value] = set()  # Tiles of which a reader needs each element more than once.
        for op in reversed(ops):
            for result in op.results:
                allowed = result.type.shape and result not in self._regrouped and depth[result] < _MAX_DEPTH
                if allowed and (op in repeatable or (result not in reread and self._has_one_reader(op))):
                    self.fused.add(result)
            fused = [result for result in op.results if result in self.fused]
            for number, operand in enumerate(op.operands):
                for result in fused:
                    self._readers[operand] |= self._readers[result]
                    depth[operand] = max(depth[operand], depth[result] + 1)
                if len(fused) < len(op.results) or not op.results:
                    has_one_loop = scalar.supports(op) or op.name == "tt.reduce"
                    self._readers[operand].add(Reader(op, 0 if has_one_loop else number))
                if op.name in ("tt.broadcast", "tt.gather", "knobs.dequantize") or not reread.isdisjoint(fused):
                    reread.add(operand)
                if regroups(op):
                    self._regrouped.add(operand)

    def _has_one_reader(self, op: Op) -> bool:
        """Return whether computing `op` where it is read does no more work, and no slower work, than storing it."""
        if not scalar.supports(op) or converts_halves(op):
            return False
        readers = self._readers[op.result]
        costly = op.name.startswith("math.") or op.name == "tt.extern_elementwise"
        return len(readers) <= 1 and all(
            self._sites[reader.op].block is self._sites[op].block
            and reader.op.name != "tt.scan"
            and not (costly and reader.op.name == "tt.reduce")
            for reader in readers
        )

    def _position(self, op: Op, block: Block) -> int | None:
        """Return the position in `block` of the operation that is or contains `op`, or None if there is none."""
        while op in self._sites:
            op, own_block, position = self._sites[op]
            if own_block is block:
                return position
        return None

    def _borrow(self, load: Op) -> None:
        """Mark a loaded tile to be read in place, and note the writes before its last read.

        A tile is copied instead if its rows are short, it is regrouped or volatile, or a reader is outside its block.
        """
        tile = load.result
        if tile.type.row_length < MIN_RUN or tile in self._regrouped or load.flag("isVolatile"):
            return
        _, block, start = self._sites[load]
        reads = [self._position(reader.op, block) for reader in self._readers[tile]]
        if None not in reads:
            self.borrowed.add(tile)
            for op in block.ops[start + 1 : max(filter(None, reads), default=0) + 1]:
                if writes(op):
                    self.borrowed_during[op].append(tile)

    def _accumulate_in_place(self, body: Block) -> None:
        """Find the products in a loop's body that may overwrite the carried tile which they replace."""
        for carried, product in zip(body.args[1:], body.ops[-1].operands, strict=True):
            dot = product.op
            if dot is None or dot.name != "tt.dot" or self._sites[dot].block is not body or product in self.in_place:
                continue
            earlier = all(
                reader == (dot, 2) or (self._position(reader.op, body) or 0) < self._sites[dot].position
                for reader in self._readers[carried]
            )
            if earlier and self.stored_inputs(dot.operands[2]).get(carried, True):
                self.in_place[product] = carried
