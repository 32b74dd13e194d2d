"""Reads Triton's module into the objects of `ir`.

Triton's Python bindings hide most attributes, so we read MLIR's generic text form, in which every operation is

    %results = "name"(%operands)[^successors] <{properties}> ({regions}) {attributes} : (types) -> types loc(...)

and the printer puts each operation, block label and region bracket on a line of its own.
"""

from __future__ import annotations

import re
import tempfile
from collections import ChainMap, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.cpu.errors import UnsupportedError
from knobs.backends.cpu.ir import Block, Location, Op, Type, Value, unquote

# Triton's passes that run first, of which each release has most. They leave plain pointers and no helper functions.
PASSES = (
    "common.add_inliner",
    "ttir.add_rewrite_tensor_pointer",
    "ttir.add_rewrite_tensor_descriptor_to_pointer",
    "common.add_canonicalizer",
    "ttir.add_combine",
    "ttir.add_reorder_broadcast",
    "common.add_cse",
    "common.add_symbol_dce",
)

_STRING = r'"(?:[^"\\]|\\.)*"'
_PUNCTUATION = re.compile(rf"{_STRING}|->|[(<\[{{]|[)>\]}}]|[, ]")
_HEAD = re.compile(r'(?:(%[^=]+) = )?"([\w.]+)"\(([^)]*)\)(?:\[([^\]]*)\])?(.*)')
_LABEL = re.compile(r"(\^\w+)(?:\((.*)\))?:(?:\s*//.*)?")
_LOCATION = re.compile(rf"({_STRING}):(\d+):\d+|(#loc\d*)")

Names = ChainMap[str, Value]


def read(module: Any) -> Op:
    """Return a live MLIR module as an `Op`. The module is left as it was."""
    ir = triton.native().ir
    with tempfile.TemporaryDirectory(prefix="knobs-") as folder:
        path = Path(folder, "kernel.ttir")
        path.write_text(str(module), encoding="utf-8")
        copy = ir.parse_mlir_module(str(path), module.context)
    # The bindings have no switch for the generic form, but MLIR uses it for a module that fails to verify.
    copy.set_attr("generic", ir.builder(module.context).get_bool_attr(True))
    return parse(str(copy), foreign=(folder, f"{triton.folder()}/"))


def parse(text: str, foreign: tuple[str, ...] = ()) -> Op:
    """Parse the generic form. Source lines in files that start with one of `foreign` give way to their caller's."""
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    aliases = dict(line.split(" = ", 1) for line in lines if line.startswith("#"))
    body = (line for line in lines if not line.startswith("#"))
    return _Parser(body, aliases, foreign).operation(next(body), ChainMap(), {})


def parse_type(text: str) -> Type:
    """Return the `Type` for a text such as `tensor<4x!tt.ptr<f32>>`."""
    tile = re.fullmatch(r"tensor<((?:\d+x)*)(.*)>", text)
    if tile:
        scalar = parse_type(tile[2])
        return Type(scalar.element, tuple(int(extent) for extent in tile[1].split("x")[:-1]), scalar.pointee)
    pointer = re.fullmatch(r'!tt\.ptr<(.*?)(?:, [\w"]+)?>', text)
    if pointer:
        return Type("ptr", (), parse_type(pointer[1]).element)
    return Type(text)


def _split(text: str, separator: str) -> list[str]:
    """Split `text` at the commas or spaces that are outside all brackets and strings."""
    parts, depth, start = [], 0, 0
    for match in _PUNCTUATION.finditer(text):
        token = match[0]
        if token in "(<[{":
            depth += 1
        elif token in ")>]}":
            depth -= 1
        elif token == separator and depth == 0:
            parts.append(text[start : match.start()])
            start = match.end()
    return [part.strip() for part in (*parts, text[start:]) if part.strip()]


class _Parser:
    """Reads operations from the lines of the generic form. `aliases` has the text of each `#loc`."""

    def __init__(self, lines: Iterator[str], aliases: dict[str, str], foreign: tuple[str, ...]) -> None:
        self.lines = lines
        self.aliases = aliases
        self.foreign = foreign
        self.locations: dict[str, Location] = {}

    def operation(self, line: str, names: Names, blocks: dict[str, Block]) -> Op:
        """Read the operation that starts on `line`, with its regions, and add its results to `names`."""
        head = _HEAD.fullmatch(line)
        if head is None:
            raise UnsupportedError(f"The CPU backend cannot read this line of Triton's IR: {line}")
        results, name, operands, successors, rest = head.groups(default="")
        op = Op(name, successors=[blocks[label] for label in _split(successors, ",")])
        if rest.endswith("({"):
            rest = rest.removesuffix("({") + self.regions(op, names)
        words = _split(rest, " ")
        for word in words[: words.index(":")]:
            for attribute in _split(word[2:-2] if word.startswith("<") else word[1:-1], ","):
                key, _, value = attribute.partition(" = ")
                op.attrs[key] = value
        op.location = self.location(words[-1])
        op.operands = [self.value(operand, names) for operand in _split(operands, ",")]

        returned = words[words.index("->") + 1]
        types = iter(_split(returned[1:-1], ",") if returned.startswith("(") else [returned])
        for group in _split(results, ","):
            stem, _, count = group.partition(":")
            result_names = [f"{stem}#{number}" for number in range(int(count))] if count else [stem]
            for result in result_names:
                op.results.append(self.define(result, next(types), names, op))
        return op

    def regions(self, op: Op, outer: Names) -> str:
        """Read the regions of `op`, and return what follows their closing bracket."""
        while True:
            names = outer.new_child()
            blocks: dict[str, Block] = defaultdict(Block)
            region: list[Block] = []
            line = next(self.lines)
            while not line.startswith("}"):
                label = _LABEL.fullmatch(line)
                if label:
                    region.append(blocks[label[1]])
                    for arg in _split(label[2] or "", ","):
                        name, type_text = _split(arg, " ")[:2]
                        region[-1].args.append(self.define(name.rstrip(":"), type_text, names, None))
                else:
                    if not region:  # A first block without arguments has no label.
                        region.append(Block())
                    region[-1].ops.append(self.operation(line, names, blocks))
                line = next(self.lines)
            op.regions.append(region)
            if line.startswith("})"):
                return line[2:]

    def value(self, name: str, names: Names) -> Value:
        """Return the value with this name. A use may be printed before the definition, and then makes the value."""
        return names.setdefault(name, Value(Type("undefined")))

    def define(self, name: str, type_text: str, names: Names, op: Op | None) -> Value:
        """Give the value with this name its type and its operation, and return it."""
        value = self.value(name, names)
        value.type, value.op = parse_type(type_text), op
        value.hint = re.sub(r"_?\d*(#\d+)?$", "", name[1:])
        return value

    def location(self, text: str) -> Location:
        """Return the innermost source line in a `loc(...)` that the user wrote."""
        if text not in self.locations:
            nested = (
                self.location(self.aliases[alias]) if alias else Location(unquote(file), int(line))
                for file, line, alias in _LOCATION.findall(text)
            )
            own = (each for each in nested if each.file and not each.file.startswith(self.foreign))
            self.locations[text] = next(own, Location())
        return self.locations[text]
