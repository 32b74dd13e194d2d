"""Finds the arguments that each pointer of a kernel is derived from.

That decides whether a store can be checked, which tensor it is compared with first, and which one an error names.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from knobs.backends.cpu.ir import Op, Value

_ADDRESS_TYPES = ("ptr", "i64")  # Only these can hold an address.


class Origins:
    """Traces the pointers of one kernel back to its arguments."""

    def __init__(self, kernel: Op) -> None:
        self._numbers = {arg: number for number, arg in enumerate(kernel.blocks[0].args) if arg.type.element == "ptr"}
        #: The values that each one is made of. What is not listed, such as a loaded value, may be any address.
        self._made_from: dict[Value, list[Value]] = {arg: [] for arg in self._numbers}
        for op in kernel.walk():
            for value, parts in _flows(op):
                self._made_from.setdefault(value, []).extend(
                    each for each in parts if each.type.element in _ADDRESS_TYPES
                )
        for op in kernel.walk():
            if op.name == "tt.int_to_ptr" and not self.of(op.result):  # An address made of constants, for one.
                del self._made_from[op.result]

    def of(self, pointer: Value) -> list[int]:
        """Return the numbers of the arguments that `pointer` may come from, or none if it may come from elsewhere."""
        seen, pending = {pointer}, [pointer]
        while pending:
            value = pending.pop()
            if value not in self._made_from:
                return []
            new = set(self._made_from[value]) - seen
            seen |= new
            pending += new
        return sorted(number for arg, number in self._numbers.items() if arg in seen)


def _flows(op: Op) -> Iterator[tuple[Value, list[Value]]]:
    """Yield each value that `op` sets in a way that we can follow, with the values that go into it."""
    ends = [block.ops[-1] for block in op.blocks]
    if op.name == "scf.for":
        for values in (op.operands[3:], ends[0].operands):
            yield from _copies(op.blocks[0].args[1:], values)
        yield from _copies(op.results, op.blocks[0].args[1:])
    elif op.name == "scf.while":
        for values in (op.operands, ends[1].operands):
            yield from _copies(op.blocks[0].args, values)
        for targets in (op.blocks[1].args, op.results):
            yield from _copies(targets, ends[0].operands[1:])
    elif op.name in ("scf.if", "tt.call"):
        if op.name == "tt.call":
            yield from _copies(op.blocks[0].args, op.operands)
        for end in ends:
            if end.name in ("scf.yield", "tt.return"):
                yield from _copies(op.results, end.operands)
    elif op.name in ("cf.br", "cf.cond_br"):
        values = op.operands[1:] if op.name == "cf.cond_br" else op.operands
        yield from _copies([arg for block in op.successors for arg in block.args], values)
    elif op.name in ("tt.addptr", "tt.gather"):  # The other operand only says where.
        yield op.result, op.operands[:1]
    elif not op.regions and op.name != "tt.load" and not op.name.startswith("tt.atomic"):
        yield from ((result, op.operands) for result in op.results)


def _copies(targets: Iterable[Value], values: Iterable[Value]) -> Iterator[tuple[Value, list[Value]]]:
    """Yield the flows by which each target gets one of the values."""
    return ((target, [value]) for target, value in zip(targets, values, strict=True))
