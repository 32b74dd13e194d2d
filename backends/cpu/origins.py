"""Which arguments each pointer of a kernel is derived from.

That decides whether a store can be checked, which tensor it is compared with first, and which one an error names.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from knobs.backends.cpu.ir import Op, Value

_WIDE = ("ptr", "i64")  # Only these can hold an address.


class Origins:
    def __init__(self, kernel: Op) -> None:
        self._slots = {arg: slot for slot, arg in enumerate(kernel.blocks[0].args) if arg.type.element == "ptr"}
        #: The values that each one is made of. What has no entry, such as a loaded value, may be any address.
        self._sources: dict[Value, list[Value]] = {arg: [] for arg in self._slots}
        for op in kernel.walk():
            for value, sources in _flows(op):
                self._sources.setdefault(value, []).extend(each for each in sources if each.type.element in _WIDE)
        for op in kernel.walk():
            if op.name == "tt.int_to_ptr" and not self.of(op.result):  # An address made of constants, for one.
                del self._sources[op.result]

    def of(self, pointer: Value) -> list[int]:
        """The slots of the arguments that `pointer` may be derived from. Empty if it may come from anywhere else."""
        seen, pending = {pointer}, [pointer]
        while pending:
            value = pending.pop()
            if value not in self._sources:
                return []
            new = set(self._sources[value]) - seen
            seen |= new
            pending += new
        return sorted(slot for arg, slot in self._slots.items() if arg in seen)


def _flows(op: Op) -> Iterator[tuple[Value, list[Value]]]:
    """Each value that `op` sets in a way that we can follow, and the values that go into it."""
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
    return ((target, [value]) for target, value in zip(targets, values, strict=True))
