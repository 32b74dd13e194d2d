"""Writes a whole kernel: its arguments and control flow here, and each other operation through its handler."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from knobs.backends.cpu.emit import assembly, debug, libdevice, memory, scalar, tiles
from knobs.backends.cpu.emit.bounds import Bounds
from knobs.backends.cpu.emit.fuse import REARRANGING, TilePlan, converts_halves, transposes_in_blocks
from knobs.backends.cpu.emit.writer import Writer, flatten
from knobs.backends.cpu.ir import FLOAT_BITS, Block, Location, Op, Value

_RETURNS = ("tt.return", "scf.yield", "tt.reduce.return", "tt.scan.return", "tt.map_elementwise.return")
# A program is one thread and launches never overlap, so these have nothing to do.
_IGNORED = (
    *("gpu.barrier", "ttg.barrier", "llvm.intr.assume"),
    *("tt.grid_dependency_wait", "tt.grid_dependency_launch_dependents"),
)


def emit(kernel: Op, plan: TilePlan, bounds: Bounds) -> str:
    """Return a C file that defines `knobs_kernel`, as `abi.h` describes it."""
    writer = Writer(plan, bounds)
    kinds = "".join(_argument(writer, arg, number) for number, arg in enumerate(kernel.blocks[0].args))
    _Emitter(writer).region(kernel.regions[0], [])
    if may_wait(kernel):
        writer.declarations.append("u32 rounds = 0;")
    name = scalar.string(kernel.text("sym_name"))
    return "\n".join(
        [
            *writer.preamble,
            "",
            "static void run(struct program *program) {",
            "  char *const arena = __builtin_assume_aligned(program->arena, 64);",
            *(f"  {line}" for line in (*bounds.declarations, *writer.declarations, *writer.lines)),
            "}",
            "",
            f'KERNEL(.name = {name}, .run = run, .arguments = "{kinds}", .arena_size = {writer.arena_size},',
            f"       .checks_bounds = {bounds.checks.name}, .may_wait = {int(may_wait(kernel))});",
            "",
        ]
    )


def may_wait(kernel: Op) -> bool:
    """Return whether a program of this kernel may wait for another one."""
    return any(map(_waits, kernel.walk()))


def _waits(op: Op) -> bool:
    """Return whether `op` may go on until another program has done something."""
    if op.name != "scf.while":
        return op.name == "tt.atomic_poll"
    changing: set[Value] = set()  # What may differ from one round to the next.
    for inner in op.walk():
        rereads = inner.name == "tt.load" and inner.operands[0] not in changing
        if rereads or inner.name.startswith("tt.atomic") or inner.flag("isVolatile"):
            return True
        changing.update(arg for block in inner.blocks for arg in block.args)
        if not changing.isdisjoint(inner.operands):
            changing.update(inner.results)
    return False


def _argument(writer: Writer, arg: Value, number: int) -> str:
    """Write the line that reads one argument, and return the letter by which the launcher knows its kind."""
    type = arg.type
    if type.element in FLOAT_BITS:
        kind = "f"
    elif type.element == "ptr":
        kind = "p"
    else:
        kind = "i"
    text = f"program->arguments[{number}].{'real' if kind == 'f' else 'integer'}"
    writer.names[arg] = writer.let(f"const {scalar.register_type(type)}", scalar.narrowed(type, text), arg.hint)
    return kind


class _Emitter:
    """Walks through a kernel's blocks and writes each operation."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.location = Location()
        self.handlers: dict[str, Callable[[Op], None]] = {
            "scf.for": self.counted_loop,
            "scf.while": self.conditional_loop,
            "scf.if": self.branch,
            "tt.call": self.call,
            "tt.get_program_id": lambda op: self.define(op.result, f"program->id[{op.integer('axis')}]"),
            "tt.get_num_programs": lambda op: self.define(op.result, f"program->grid[{op.integer('axis')}]"),
            "tt.unsplat": self.unsplat,
            "tt.load": partial(memory.load, writer),
            "tt.store": partial(memory.store, writer),
            "tt.atomic_rmw": partial(memory.read_modify_write, writer),
            "tt.atomic_cas": partial(memory.compare_and_swap, writer),
            "tt.atomic_load": partial(memory.atomic_load, writer),
            "tt.atomic_poll": partial(memory.atomic_poll, writer),
            "tt.atomic_store": partial(memory.atomic_store, writer),
            "tt.reduce": partial(tiles.reduce, writer, apply=self.apply),
            "tt.scan": partial(tiles.scan, writer, apply=self.apply),
            "tt.map_elementwise": partial(tiles.map_elementwise, writer, apply=self.apply),
            "tt.dot": partial(tiles.dot, writer),
            "knobs.dequantize": partial(tiles.dequantize, writer),
            "tt.elementwise_inline_asm": partial(assembly.inline_assembly, writer),
            "tt.join": partial(tiles.join, writer),
            "tt.cat": partial(tiles.concatenate, writer),
            "tt.gather": partial(tiles.gather, writer),
            "tt.histogram": partial(tiles.histogram, writer),
            "tt.assert": partial(debug.assertion, writer),
            "tt.print": partial(debug.print_values, writer),
            **dict.fromkeys(_IGNORED, lambda op: None),
        }

    def operations(self, block: Block) -> Op:
        """Write all of `block` but its last operation, which is returned."""
        for op in block.ops[:-1]:
            if op.name == "tt.extern_elementwise":
                libdevice.template(op)  # An unknown function may have effects, so it is refused even if unused.
            if op.results and self.writer.plan.fused.issuperset(op.results):
                continue
            if op.location.file and op.location != self.location:
                self.location = op.location
                self.writer.line(f"// {scalar.string(Path(op.location.file).name)}, line {op.location.line}")
            if op.name != "tt.store":
                memory.copy_borrowed(self.writer, op)
            if transposes_in_blocks(op):
                tiles.transpose(self.writer, op)
            elif converts_halves(op):
                tiles.convert_halves(self.writer, op)
            elif op.name in self.handlers:
                self.handlers[op.name](op)
            elif op.name in REARRANGING or scalar.supports(op):
                self.compute(op)
            else:
                raise op.unsupported()
        return block.ops[-1]

    def define(self, value: Value, text: str) -> None:
        """Write a constant C variable for a scalar, with `text` as its value."""
        self.writer.names[value] = self.writer.let(f"const {scalar.register_type(value.type)}", text, value.hint)

    def compute(self, op: Op) -> None:
        """Write the results of an element-wise or rearranging operation, except those that are fused."""
        writer = self.writer
        for result in op.results:
            if not result.type.shape:
                self.define(result, writer.formula(result, ()))
            elif result not in writer.plan.fused:
                writer.declare(result)
                with writer.nest(result.type.shape, vector=True) as index:
                    writer.line(f"{writer.lvalue(result, index)} = {writer.formula(result, index)};")

    def unsplat(self, op: Op) -> None:
        """Write the scalar that is the first element of a tile."""
        tile = op.operands[0]
        self.writer.declare(op.result)
        with self.writer.nest([1] * len(tile.type.shape)) as index:
            self.writer.line(f"{self.writer.names[op.result]} = {self.writer.element(tile, index)};")

    def assign(self, targets: Sequence[Value], values: Sequence[Value]) -> None:
        """Write the copy of `values` to `targets`, as if all happened at once: a value may read a target."""
        writer = self.writer
        pairs = [
            (target, value)
            for target, value in zip(targets, values, strict=True)
            if writer.names[target] != writer.names.get(value)
        ]
        changing = {writer.names[target] for target, _ in pairs}
        direct, copies = [], []
        for target, value in pairs:
            if not value.type.shape:
                copies.append((target, writer.let(scalar.register_type(value.type), writer.names[value], "next")))
            elif any(
                writer.names[tile] in changing and not (tile is target and aligned)
                for tile, aligned in writer.plan.stored_inputs(value).items()
            ):
                copies.append((target, writer.buffer(value.type, "next")))
                writer.fill(copies[-1][1], value)
            else:
                direct.append((target, value))
        for target, value in direct:
            writer.fill(writer.names[target], value)
        for target, copy in copies:
            with writer.nest(target.type.shape, vector=True) as index:
                element = f"{copy}[{flatten(target.type.shape, index)}]" if index else copy
                writer.line(f"{writer.lvalue(target, index)} = {element};")

    def receive(self, targets: Sequence[Value], values: Sequence[Value]) -> None:
        """Declare `targets`, and write the copy of `values` to them."""
        for target in targets:
            self.writer.declare(target)
        self.assign(targets, values)

    def region(self, blocks: list[Block], results: Sequence[Value]) -> None:
        """Write blocks and leave what they return in `results`. The first block's arguments must have names already."""
        writer = self.writer
        labels = {block: writer.fresh("block") for block in blocks[1:]}
        done = writer.fresh("done") if labels else ""
        for block in labels:
            for arg in block.args:
                writer.declare(arg)

        def jump(block: Block, values: Sequence[Value]) -> None:
            self.assign(block.args, values)
            writer.line(f"goto {labels[block]};")

        for block in blocks:
            if block in labels:
                writer.line(f"{labels[block]}:;")
            end = self.operations(block)
            if end.name in _RETURNS:
                self.assign(results, end.operands)
                if done:
                    writer.line(f"goto {done};")
            elif end.name == "cf.br":
                jump(end.successors[0], end.operands)
            elif end.name == "cf.cond_br":
                split = 1 + len(end.successors[0].args)
                with writer.braces(f"if ({writer.names[end.operands[0]]})"):
                    jump(end.successors[0], end.operands[1:split])
                jump(end.successors[1], end.operands[split:])
            else:
                raise end.unsupported()
        if done:
            writer.line(f"{done}:;")

    def apply(self, op: Op, args: Sequence[str]) -> list[str]:
        """Write the scalar region of `op`, such as a combiner, for `args`. Return the names of its results."""
        end = next(block.ops[-1] for block in op.blocks if block.ops[-1].name in _RETURNS)
        for arg, text in zip(op.blocks[0].args, args, strict=True):
            self.define(arg, text)
        if len(op.blocks) == 1:
            return [self.writer.names[value] for value in self.operations(op.blocks[0]).operands]
        results = [Value(value.type, "combined") for value in end.operands]
        names = [self.writer.declare(result) for result in results]
        self.region(op.regions[0], results)
        return names

    def call(self, op: Op) -> None:
        """Write the body of a helper function where it is called."""
        for result in op.results:
            self.writer.declare(result)
        with self.writer.braces():
            self.receive(op.blocks[0].args, op.operands)
            self.region(op.regions[0], op.results)

    def branch(self, op: Op) -> None:
        """Write an `if` and its `else`."""
        for result in op.results:
            self.writer.declare(result)
        for head, region in zip((f"if ({self.writer.names[op.operands[0]]})", "else"), op.regions, strict=True):
            with self.writer.braces(head):
                self.region(region, op.results)

    def counted_loop(self, op: Op) -> None:
        """Write a `for` loop over a range."""
        writer = self.writer
        counter, *carried = op.blocks[0].args
        read = scalar.unsigned if op.flag("unsignedCmp") else scalar.signed
        start, stop, step = (read(value.type, writer.names[value]) for value in op.operands[:3])
        self.receive(carried, op.operands[3:])
        # The counter is wider than its type, so that the last step cannot wrap it.
        wide = writer.fresh("count")
        c_type = "__int128" if counter.type.element == "i64" else "i64"
        with writer.braces(f"for ({c_type} {wide} = {start}; {wide} < {stop}; {wide} += {step})"):
            self.define(counter, wide)
            self.region(op.regions[0], carried)
        writer.names.update({result: writer.names[arg] for result, arg in zip(op.results, carried, strict=True)})

    def conditional_loop(self, op: Op) -> None:
        """Write a `while` loop."""
        writer = self.writer
        test, body = op.blocks
        self.receive(test.args, op.operands)
        for result, arg in zip(op.results, body.args, strict=True):
            writer.names[result] = writer.declare(arg)
        with writer.braces("for (;;)"):
            if _waits(op):
                writer.line("STOP_IF_FAILED();")
            condition, *values = self.operations(test).operands
            self.assign(body.args, values)
            writer.line(f"if (!{writer.names[condition]}) break;")
            self.region(op.regions[1], test.args)
