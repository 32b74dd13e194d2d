"""The functions that a kernel uses, as Triton finds them when it hashes the kernel."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.kernels.sources import chains, mentions

PLACEHOLDER = "recursion:"
"""How a function's hash begins while Triton computes it, and for good if that fails."""


def cache_key(function: triton.JITFunction) -> str:
    """Return Triton's hash of a function.

    If that raises, it raises next time too, and does not give the placeholder.
    """
    try:
        return str(function.cache_key)
    except Exception:
        for each in reachable([function]):
            if str(each.hash).startswith(PLACEHOLDER):
                each.hash = None
        raise


def hash_afresh(function: triton.JITFunction) -> str:
    """Return the hash that Triton would give a function if it had not hashed it before."""
    return str(clone(function, hash=None).cache_key)


def clone(original: Any, **attributes: Any) -> Any:
    """Return a shallow copy with some other attributes, made without asking its class."""
    made = object.__new__(type(original))
    vars(made).update(vars(original), **attributes)
    return made


class Stop(Exception):
    """Ends the `run` of a function that `stopping_at_the_compile` made."""


def stopping_at_the_compile(
    function: triton.JITFunction, call_hook: Callable[..., None], compile: Callable[..., None]
) -> Any:
    """Return a copy of a function whose `run` calls these in place of Triton's hook and of `triton.compile`."""
    return clone(
        function,
        _knobs_original=function,
        pre_run_hooks=[],
        ASTSource=lambda _, *rest: function.ASTSource(function, *rest),
        _call_hook=call_hook,
        compile=compile,
    )


def is_tritons(function: object) -> bool:
    """Return whether a function belongs to the `triton` package."""
    return str(function.__module__).partition(".")[0] == "triton"


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    """Return the variables that a Python function takes from the functions around it."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def keyed_globals() -> tuple[type, ...]:
    """Return the types of the globals whose text is in a key. Triton 3.4 has none there, so the bridge adds them."""
    language = triton.language()
    if triton.hashes_globals():
        return (language.constexpr,)
    return (language.constexpr, language.dtype, bool, int, float, str, tuple)


def helpers_of(function: triton.JITFunction) -> Iterator[Any]:
    """Yield the `@triton.jit` functions that a function names, except those behind `tl.`, which Triton's key covers."""
    scope, closure = function.fn.__globals__, closure_of(function.fn)
    for first, steps, _ in mentions(function.src):
        if first in function.fn.__code__.co_varnames:
            continue
        value = closure.get(first, scope.get(first))
        for kind, attribute in steps:
            searchable = isinstance(value, type | types.ModuleType) and value is not triton.language()
            value = vars(value).get(attribute) if searchable and kind == "attribute" else None
        aggregate = isinstance(value, type) and getattr(value, "__triton_aggregate__", False)
        yield from filter(triton.is_jit, getattr(value, "hash_attrs", ()) if aggregate else [value])


def reachable(roots: Iterable[Any]) -> list[Any]:
    """Return the `roots`, and then every `@triton.jit` function that they use."""
    found = list({id(root): root for root in roots}.values())
    seen = set(map(id, found))
    for function in found:
        for helper in helpers_of(function):
            if id(helper) not in seen:
                seen.add(id(helper))
                found.append(helper)
    return found


def constexpr_globals(function: triton.JITFunction) -> dict[tuple[str, int], Any]:
    """Return the `constexpr` globals in a function's hash, by name and scope."""
    constexpr = triton.language().constexpr
    return {key: value.value for key, (value, _) in function.used_global_vals.items() if isinstance(value, constexpr)}


def call_name(caller: Any, helper: Any) -> str:
    """Return the text that names a call of `helper` from `caller`."""
    return f"{caller.fn.__qualname__} {helper.fn.__qualname__}"


def hashed_late(roots: Iterable[Any]) -> list[str]:
    """Return the calls whose helper was hashed too late for its globals to enter the caller's hash."""
    if not triton.hash_depends_on_order():
        return []
    return sorted(
        {
            call_name(caller, helper)
            for caller in reachable(roots)
            for helper in helpers_of(caller)
            if constexpr_globals(helper).keys() - caller.used_global_vals.keys()
        }
    )


def globals_of(function: triton.JITFunction) -> list[tuple[str, str]]:
    """Return the name and text of each global of a function that the bridge keys on Triton 3.4.

    Triton's own list also has the globals of helpers that were hashed earlier.
    """
    _ = function.cache_key  # which makes that list
    names = {name for name, _ in function.used_global_vals} & chains(function.src).keys()
    closure, scope = closure_of(function.fn), function.fn.__globals__
    values = {name: closure.get(name, scope.get(name)) for name in sorted(names)}
    return [(name, repr(value)) for name, value in values.items() if isinstance(value, keyed_globals())]
