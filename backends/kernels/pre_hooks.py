"""Tells whether a candidate's `pre_hook` does nothing but size tensor descriptors, so that nobody can notice a call."""

from __future__ import annotations

import dis
import types
from typing import Any

from knobs.backends.kernels.reads import is_plain
from knobs.backends.kernels.replacements import is_stock

_READ_ONLY = {"block_shape", "shape", "strides", "dtype", "get", "base", "element_size", "cdiv", "next_power_of_2"}
_BUILTINS = {"isinstance", "hasattr", "len", "min", "max", "int", "list", "tuple", "range", "zip", "AssertionError"}
_EFFECTS = ("STORE_GLOBAL", "STORE_DEREF", "STORE_SUBSCR", "STORE_SLICE", "DELETE_", "IMPORT_", "MAKE_FUNCTION")


def only_sets_block_shapes(hook: Any) -> bool:
    """Return whether a hook's code can have no effect but to set the `block_shape` of descriptors."""
    if type(hook) is not types.FunctionType or not all(is_plain(cell.cell_contents) for cell in hook.__closure__ or ()):
        return False
    if not all(map(is_plain, hook.__defaults__ or ())):
        return False
    return all(_is_harmless(step, hook.__globals__) for step in dis.get_instructions(hook))


def _is_harmless(step: dis.Instruction, scope: dict[str, Any]) -> bool:
    """Return whether an instruction only reads plain data, or sets a `block_shape`."""
    if step.opname == "STORE_ATTR":
        return bool(step.argval == "block_shape")
    if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return step.argval in _READ_ONLY
    if step.opname == "LOAD_GLOBAL":
        if step.argval not in scope:
            return step.argval in _BUILTINS
        value = scope[step.argval]
        return is_plain(value) or (isinstance(value, type | types.ModuleType) and is_stock(value))
    is_in_place = "INPLACE_" in step.opname or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
    return not step.opname.startswith(_EFFECTS) and not is_in_place
