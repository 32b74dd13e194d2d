"""Writes the bounds checks that stand before loads, stores and atomics.

The kernel itself only compares a whole run with the range of the argument that its pointer comes from. Where that does
not settle it, the kernel asks the runtime (`runtime/bounds.h`), which knows every argument and its gaps.
"""

from __future__ import annotations

import enum

from knobs.backends.cpu.emit import scalar
from knobs.backends.cpu.ir import Op, size_of
from knobs.backends.cpu.origins import Origins


class Checks(enum.Enum):
    """The accesses that `cpu.check_bounds` asks to check. The names are those of `enum checks` in abi.h."""

    CHECK_NOTHING = False
    CHECK_WRITES = None
    CHECK_ALL = True


class Bounds:
    """Writes the checks of one kernel, and collects the declarations that they need."""

    def __init__(self, kernel: Op, checks: Checks) -> None:
        self.checks = checks
        #: The lines that the checks need at the top of the kernel's function, in order and each once.
        self.declarations: dict[str, None] = {}
        self._origins = Origins(kernel)

    def check(self, op: Op, address: str, step: str = "", length: str = "1") -> str:
        """Return the C that ends the program if `op` may not touch this element or run, or "" if it is unchecked."""
        pointer = op.operands[0]
        kind = {"tt.load": "LOAD", "tt.store": "STORE"}.get(op.name, "ATOMIC")
        numbers = self._origins.of(pointer)
        if self.checks is Checks.CHECK_NOTHING:
            return ""
        if self.checks is Checks.CHECK_WRITES and (kind == "LOAD" or not numbers):
            return ""

        size = size_of(pointer.type.pointee)
        for number in numbers:
            self.declarations[f"const struct range range{number} = program->ranges[{number}];"] = None
        access = f"access{len(self.declarations)}"
        location = f"{scalar.string(op.location.file)}, {op.location.line}"
        origins = ", ".join(map(str, [*numbers, "END_OF_ORIGINS"]))
        self.declarations[f"static const struct access {access} = {{{kind}, {size}, {location}, {{{origins}}}}};"] = (
            None
        )

        settled = " || ".join(f"in_range(range{number}, {address}, {length} * {size})" for number in numbers) or "0"
        if step:
            settled = f"{step} == {size} && ({settled})"
        return f"CHECK_ACCESS({settled}, &{access}, {address}, {step or 0}, {length});"
