"""The functions that a kernel uses, as Triton finds them when it hashes the kernel."""

from __future__ import annotations

import ast
import functools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from knobs.namespaces import release

# In these releases, a helper's constexpr globals enter its caller's hash only if the helper was hashed before. So a
# key depends on the order in which the program first used its kernels.
ORDER_MATTERS = "3.5-3.7"


def is_jit(value: Any) -> bool:
    """Whether Triton hashes this value by its source."""
    jit = sys.modules["triton.runtime.jit"]
    return isinstance(value, getattr(jit, "JITCallable", jit.JITFunction))


def is_tritons(function: Any) -> bool:
    return str(function.__module__).partition(".")[0] == "triton"


def closure_of(function: Any) -> dict[str, Any]:
    """The variables that a Python function takes from the functions around it."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


Chain = tuple[tuple[str, Any], ...]
"""The steps from a name to what is read: `("attribute", name)` or `("item", key)`."""


@functools.lru_cache(256)
def _mentions(source: str) -> list[tuple[str, Chain, bool]]:
    """Each of `a`, `a.b` and `a.b["c"]` in a function's source, and whether it goes no further than that."""
    found, inner = [], set()
    for node in ast.walk(ast.parse(source)):
        whole, steps = node not in inner, list[tuple[str, Any]]()
        while True:
            match node:
                case ast.Attribute(node, name):
                    steps.insert(0, ("attribute", name))
                case ast.Subscript(node, ast.Constant(key)):
                    steps.insert(0, ("item", key))
                case _:
                    break
            inner.add(node)
        if isinstance(node, ast.Name):
            found.append((node.id, tuple(steps), whole))
    return found


@functools.lru_cache(256)
def chains(source: str) -> dict[str, list[Chain]]:
    """For each name in a function's source, how far each mention of it goes."""
    found: dict[str, list[Chain]] = {}
    for name, steps, whole in _mentions(source):
        if whole:
            found.setdefault(name, []).append(steps)
    return found


def helpers_of(function: Any) -> Iterator[Any]:
    """The JIT functions that one names. Triton does not look behind `tl.`: its own key covers that."""
    scope, closure = function.fn.__globals__, closure_of(function.fn)
    for first, steps, _ in _mentions(function.src):
        if first in function.fn.__code__.co_varnames:
            continue
        value = closure.get(first, scope.get(first))
        for kind, attribute in steps:
            searchable = isinstance(value, type | types.ModuleType) and value is not sys.modules["triton.language"]
            value = vars(value).get(attribute) if searchable and kind == "attribute" else None
        aggregate = isinstance(value, type) and getattr(value, "__triton_aggregate__", False)
        yield from filter(is_jit, getattr(value, "hash_attrs", ()) if aggregate else [value])


def reachable(roots: Iterable[Any]) -> list[Any]:
    """These functions, and then all that they use."""
    found = list({id(root): root for root in roots}.values())
    seen = set(map(id, found))
    for function in found:
        for helper in helpers_of(function):
            if id(helper) not in seen:
                seen.add(id(helper))
                found.append(helper)
    return found


def constexpr_globals(function: Any) -> dict[tuple[str, int], Any]:
    """Those in a function's hash, by name and scope."""
    constexpr = sys.modules["triton.language"].constexpr
    return {key: value.value for key, (value, _) in function.used_global_vals.items() if isinstance(value, constexpr)}


def call_name(caller: Any, helper: Any) -> str:
    return f"{caller.fn.__qualname__} {helper.fn.__qualname__}"


def hashed_late(roots: Iterable[Any]) -> list[str]:
    """The calls whose helper was hashed too late for its globals to enter the caller's hash. See `ORDER_MATTERS`."""
    if not release.has(ORDER_MATTERS):
        return []
    return sorted(
        {
            call_name(caller, helper)
            for caller in reachable(roots)
            for helper in helpers_of(caller)
            if constexpr_globals(helper).keys() - caller.used_global_vals.keys()
        }
    )
