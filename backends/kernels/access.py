"""Which of its arguments a compiled kernel may read and write, from the text of its IR.

Each value is traced back to the arguments that it may come from. An operation that is not known here counts as reading
and writing all that it is given.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from knobs.backends.adapters import triton

ArgumentPath = tuple[Any, ...]
"""An argument's name, and then its position within tuples."""

_READS = re.compile(r"tt\.(load|descriptor_(load|gather))|.*(global_to_local|buffer_load\w*|tma_gather)")
_WRITES = re.compile(r"tt\.(store|descriptor_(store|scatter))")
_ATOMICS = re.compile(r"tt\.(atomic_\w+|descriptor_reduce)")
_HARMLESS = re.compile(
    r"(arith|math|scf|cf|ub|builtin)\..*|ttg\.convert_layout|gluon\.set_auto_layout|tt\.(addptr|advance|splat|unsplat"
    r"|broadcast|expand_dims|reshape|trans|cat|join|split|gather|bitcast|ptr_to_int|int_to_ptr|make_tensor_\w+|print"
    r"|assert|return)"
)
_OPERATION = re.compile(r'(?:(?P<results>%[^=(]*?) = )?"?(?P<name>[a-z_]+\.[\w.]+)"?(?P<rest>.*)')
_VALUE = re.compile(r"%[\w$.-]+(?:#\d+)?")
_BINDING = re.compile(r"(%[\w$.-]+) = (%[\w$.-]+(?:#\d+)?)")
_PARAMETER = re.compile(r"(%[\w$.-]+): (\S+)")
_TEXT = re.compile(r'"(?:[^"\\]|\\.)*"')

# How a value comes from an argument: it points into it; it was loaded from it; or it is a pointer made of that.
_POINTER, _DATA, _INDIRECT = range(3)
Origin = tuple[int, int, int]
"""How, from which argument, and for data the load that read it."""


class Access(NamedTuple):
    """The arguments that a kernel may read and write."""

    reads: frozenset[ArgumentPath]
    writes: frozenset[ArgumentPath]
    reads_through: frozenset[ArgumentPath] = frozenset()
    """The arguments that hold addresses from which it loads: tables, or plain numbers."""
    writes_through: frozenset[ArgumentPath] = frozenset()
    """The arguments that hold addresses to which it stores. `()` stands for a number."""
    updates_elsewhere: bool = False
    """Whether it loads and stores through one such address."""
    depends_on_order: bool = False
    """Whether it uses what an atomic operation returns, so that two right runs may differ."""
    coarsest: str = ""
    """The floating-point type of 16 bits with the fewest digits that it computes in, as torch names it."""


def of(kernel: triton.CompiledKernel) -> Access | None:
    """Return the arguments that a compiled kernel may read and write.

    Return `None` if its IR does not tell, as for a kernel from a bundle of binaries.
    """
    text = kernel.asm.get("ttir") or kernel.asm.get("ttgir")
    pointers = tuple(path for name, kind in kernel.src.signature.items() for path in _pointers((name,), kind))
    return _analyse(text, pointers) if text else None


def _pointers(path: ArgumentPath, kind: Any) -> Iterator[ArgumentPath]:
    """Yield the paths of the pointers and descriptors in an argument of this type."""
    if isinstance(kind, tuple):
        for position, member in enumerate(kind):
            yield from _pointers((*path, position), member)
    elif str(kind).startswith(("*", "tensordesc", "nvTmaDesc")):
        yield path


@functools.lru_cache(64)
def _analyse(text: str, pointers: tuple[ArgumentPath, ...]) -> Access | None:
    """Return the access in a kernel's IR, or `None` if its pointer parameters do not match `pointers`."""
    flow = _Flow(text)
    if len(flow.pointers) != len(pointers):
        return None
    paths = dict(zip(flow.pointers, pointers, strict=True))
    read, written = flow.origins_of(flow.read), flow.origins_of(flow.written)
    return Access(
        reads=frozenset(paths[argument] for how, argument, _ in read if how == _POINTER),
        writes=frozenset(paths[argument] for how, argument, _ in written if how == _POINTER),
        reads_through=frozenset(paths.get(argument, ()) for how, argument, _ in read if how == _INDIRECT),
        writes_through=frozenset(paths.get(argument, ()) for how, argument, _ in written if how == _INDIRECT),
        updates_elsewhere=any(how == _INDIRECT for how, _, _ in read & written),
        depends_on_order=not flow.atomic_results.isdisjoint(flow.used),
        coarsest="bfloat16" if "bf16" in text else "float16" if re.search(r"[x<]f16\b", text) else "",
    )


class _Flow:
    """The values of the kernel's own function, as numbers, and what each is made from."""

    def __init__(self, text: str) -> None:
        self.pointers: list[int] = []
        self.read, self.written, self.used, self.atomic_results = set[int](), set[int](), set[int](), set[int]()
        self._names: dict[str, int] = {}  # Regions side by side reuse names, so each means its latest definition.
        self._origins: list[set[Origin]] = []
        self._edges: list[tuple[int, int, int | None]] = []  # to, from, and what an origin becomes on the way
        self._open: list[list[list[int]]] = []  # for each open region and position, the values that a yield sets
        self._branched = self._new()  # all that is passed from one block to another
        lines = [line.strip() for line in text[text.index("tt.func public") :].splitlines()]
        self._take_parameters(lines[0])
        for line in lines[1:]:
            if line.startswith(("tt.func", "#")):
                break
            self._take(line)
        self._propagate()

    def origins_of(self, values: set[int]) -> set[Origin]:
        """Return every origin that one of these values may have."""
        return set().union(*(self._origins[value] for value in values))

    def _new(self, name: str = "") -> int:
        """Add a value with no origins yet, and return its number."""
        self._origins.append(set())
        self._names[name] = len(self._origins) - 1
        return self._names[name]

    def _values(self, text: str) -> list[int]:
        """Return the numbers of the known values that a text names."""
        return [self._names[name] for name in _VALUE.findall(text) if name in self._names]

    def _connect(self, targets: list[int], sources: list[int], becomes: int | None = None) -> None:
        """Note that each target is made from each source. `becomes` changes the kind of origin on the way."""
        self._edges += [(target, source, becomes) for target in targets for source in sources]

    def _take_parameters(self, line: str) -> None:
        """Add the parameters in the function's first line, each as its own origin."""
        for name, kind in _PARAMETER.findall(line):
            value, is_pointer = self._new(name), "tensordesc" in kind or kind.startswith("!tt.ptr")
            self._origins[value].add((_POINTER if is_pointer else _DATA, value, value))
            if is_pointer:
                self.pointers.append(value)

    def _take(self, line: str) -> None:
        """Add what one line of IR does: it begins a block, ends a region, or is an operation."""
        operation = _OPERATION.match(line)
        if line.startswith("^"):
            self._connect([self._new(name) for name, _ in _PARAMETER.findall(line)], [self._branched])
        elif line.startswith("}"):
            if not line.endswith("{") and self._open:  # and not `} else {`
                self._open.pop()
        elif operation:
            self._take_operation(operation["name"], operation["results"] or "", _TEXT.sub("", operation["rest"]))
        elif line.endswith("{"):  # a region in a syntax of its own, such as a partition of warps
            self._connect([self._new(name) for name, _ in _PARAMETER.findall(line)], [self._branched])
            self._open.append([])

    def _take_operation(self, name: str, results_text: str, rest: str) -> None:
        """Add an operation's results, and connect the values that its loops and branches carry."""
        carried = _BINDING.findall(rest.partition("iter_args")[2] if name == "scf.for" else rest)
        operands = self._values(_BINDING.sub(r"\2", rest))
        starts = [self._values(start) for _, start in carried]
        results = [self._new(each) for each in _result_names(results_text)]
        self.used.update(operands)
        if name in ("scf.for", "scf.if"):
            if name == "scf.for":
                self._connect([self._new(_VALUE.findall(rest)[0])], operands[:3])
            positions = [[result] for result in results]
            for position, (inner, _), start in zip(positions, carried, starts, strict=False):
                position.append(self._new(inner))
                self._connect(position, start)
            self._open.append(positions)
        elif name == "scf.yield" and self._open and len(self._open[-1]) == len(operands):
            for position, operand in zip(self._open[-1], operands, strict=True):
                self._connect(position, [operand])
        elif name.startswith(("scf.", "cf.")) or rest.endswith("{"):  # Their positions are not told apart.
            self._connect([self._branched], operands)
            self._connect([*results, *(self._new(inner) for inner, _ in carried)], [self._branched])
            if rest.endswith("{"):
                self._open.append([])
            if not _HARMLESS.fullmatch(name) and not name.startswith("tt."):
                self._take_effects(name, operands, results, rest)
        else:
            self._take_effects(name, operands, results, rest)

    def _take_effects(self, name: str, operands: list[int], results: list[int], rest: str) -> None:
        """Note which operands an operation reads or writes through, and what its results are made from."""
        address = operands[:1]
        if _HARMLESS.fullmatch(name):
            self._connect(results, operands, _INDIRECT if name == "tt.int_to_ptr" else None)
        elif _READS.fullmatch(name):
            self.read.update(operands if not name.startswith("tt.") else address)
            self._connect(results, address, _INDIRECT if "!tt.ptr<!tt.ptr" in rest else _DATA)
        elif _WRITES.fullmatch(name):
            self.written.update(address)
        else:
            touched = address if _ATOMICS.fullmatch(name) else operands
            self.read.update(touched)
            self.written.update(touched)
            self.atomic_results.update(results if _ATOMICS.fullmatch(name) else ())
            self._connect(results, touched, _DATA if _ATOMICS.fullmatch(name) else None)

    def _propagate(self) -> None:
        """Pass origins along the connections until no value gains one."""
        changed = True
        while changed:
            changed = False
            for target, source, becomes in self._edges:
                origins = self._origins[source]
                if becomes == _DATA:
                    origins = {(_DATA, argument, target) for how, argument, _ in origins if how != _DATA}
                elif becomes == _INDIRECT:  # A pointer that only passed through an integer stays what it was.
                    stays = {each for each in origins if each[0] == _POINTER and each in self._integers(source)}
                    origins = stays or {(_INDIRECT, argument, load) for _, argument, load in origins}
                if not origins <= self._origins[target]:
                    self._origins[target] |= origins
                    changed = True

    def _integers(self, value: int) -> set[Origin]:
        """Return a value's origins; none if the kernel also loads through that value."""
        return set() if value in self.read else self._origins[value]


def _result_names(text: str) -> Iterator[str]:
    """Yield the name of each result of an operation: for `%a, %b:2` they are `%a`, `%b#0` and `%b#1`."""
    for name, count in re.findall(r"(%[\w$.-]+)(?::(\d+))?", text):
        yield from (f"{name}#{number}" for number in range(int(count))) if count else [name]
