"""Finds out which arguments a heuristic or a grid's function looks at, so that it need not be handed all of them."""

from __future__ import annotations

import dis
from types import CodeType
from typing import Any

MAX_FUNCTIONS = 4096
_READS_LOCALS = {"locals", "vars", "eval", "exec", "breakpoint", "f_locals"}

# By the `id` of a function's code, since its hash is slow: the answer, and the code, which keeps the `id` its own.
known: dict[int, tuple[tuple[str, ...] | None, CodeType]] = {}


def study(code: CodeType) -> Any:
    """Find which arguments a function's code looks up, and return its new entry in `known`."""
    if len(known) >= MAX_FUNCTIONS:
        known.clear()
    known[id(code)] = entry = (_keys_read(code), code)
    return entry


def _keys_read(code: CodeType) -> tuple[str, ...] | None:
    """Return the keys that are looked up, if the function uses its first parameter only as `parameter["key"]`."""
    if not code.co_argcount or _READS_LOCALS & {*code.co_names}:
        return None
    parameter = code.co_varnames[0]
    if parameter in code.co_cellvars:
        return None
    steps, keys = list(dis.get_instructions(code)), []
    for position, step in enumerate(steps):
        variables = step.argval if isinstance(step.argval, tuple) else (step.argval,)  # From 3.13, a step may name two.
        if step.opcode not in dis.haslocal or parameter not in variables:
            continue
        if parameter in variables[:-1] or "LOAD_FAST" not in step.opname or not _is_lookup(*steps[position + 1 :][:2]):
            return None
        keys.append(steps[position + 1].argval)
    return tuple(dict.fromkeys(keys))


def _is_lookup(key: dis.Instruction, use: dis.Instruction | None = None) -> bool:
    """Return whether these two instructions subscript a value by a constant text."""
    subscripts = use is not None and (use.opname == "BINARY_SUBSCR" or (use.opname, use.argrepr) == ("BINARY_OP", "[]"))
    return subscripts and key.opname == "LOAD_CONST" and type(key.argval) is str
