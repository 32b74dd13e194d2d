"""Finds the program's code that goes into a graph and that torch's key misses.

That is the code of custom operators (their fake kernel, their backward, a `triton_op`'s body), and the program's own
decompositions and lowerings.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from knobs.backends.adapters import torch
from knobs.backends.kernels import python_code
from knobs.backends.kernels.identity import digest_of_texts
from knobs.backends.kernels.values import home_of

# The namespaces of the operators that come with torch, whose own digest is in each key.
_TORCHS = frozenset(
    {"aten", "prim", "prims", "rngprims", "inductor", "mkl", "mkldnn", "onednn", "profiler", "streams", "fsdp"}
    | {"c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "symm_mem"}
    | {"quantized", "_quantized", "quantized_decomposed"}
)
_TRACED = ("_abstract_fn", "_backward_fn", "_setup_context_fn", "_vmap_fn", "_torch_dispatch_fns", "_autocast_dtype")


class Operators(NamedTuple):
    """What a graph's key must hold of the program's own operators."""

    digest: str
    """The digest of their code. It is empty if the graph has no such code, or if that cannot be keyed."""
    doubt: str
    """Why it cannot be keyed, if so."""


def of_graph(graph: Any, inputs: Any, is_traced: bool) -> Operators:
    """Return the digest of the program's code that goes into a graph.

    `is_traced` is true for Inductor's graphs, which already hold all that AOTAutograd has traced.
    """
    try:
        texts = _texts(graph, inputs, is_traced)
    except _CannotKey as error:
        return Operators("", str(error))
    except Exception as error:  # This torch is not as we know it.
        return Operators("", f"its operators cannot be read ({type(error).__name__}: {error})")
    return Operators(digest_of_texts(texts) if texts else "", "")


class _CannotKey(Exception):
    """Some code that goes into a graph cannot be put in its key. The text says why."""


def _texts(graph: Any, inputs: Any, is_traced: bool) -> dict[str, str]:
    """Return a text for each operator whose code counts. Raises `_CannotKey`."""
    texts = {}
    if not is_traced:
        for each in inputs:
            if torch.is_tensor(each) and not _is_torchs(type(each)):
                raise _CannotKey(f"an input is a {type(each).__name__}, whose code is traced")
    tables = torch.operator_tables()
    overridden = [each for table in tables for each, code in table.items() if not _is_torchs(code)]
    pending = [each for each in overridden if getattr(each, "namespace", None) in _TORCHS]
    for number, (operator, node) in enumerate(_custom_operators(graph)):
        pending.append(operator)
        if is_traced:  # Inductor asks the fake kernel for nothing but this.
            texts[f"result {number}"] = str(torch.map_leaves(_layout, node.meta.get("val")))
    for operator in pending:
        if str(operator) not in texts:
            code = [table[operator] for table in tables if operator in table and not _is_torchs(table[operator])]
            if not is_traced and operator.namespace not in _TORCHS:
                code += _traced_code(operator)
            described = python_code.describe(code)
            if described.doubt:
                raise _CannotKey(f"the code of {operator} cannot be keyed: {described.doubt}")
            texts[str(operator)] = f"{operator._schema} {sorted(map(str, operator.tags))} {described.digest}"
            pending += [inner for each in described.library_objects for inner in _overloads(each)]
    return texts


def _custom_operators(graph: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each custom operator with the node that calls it, or gets it as an argument like `auto_functionalized`."""
    if graph is None:
        return
    for module in graph.modules():
        for node in getattr(getattr(module, "graph", None), "nodes", ()):
            for each in (node.target, *node.args[:2]):
                yield from ((operator, node) for operator in _overloads(each))


def _overloads(value: Any) -> list[Any]:
    """Return the custom operators that a value stands for, if any."""
    if torch.is_namespace_of_operators(value):
        raise _CannotKey("an operator's code uses torch.ops as a whole")
    return [each for each in torch.overloads_of(value) if each.namespace not in _TORCHS]


def _traced_code(operator: Any) -> list[Any]:
    """Return all that AOTAutograd runs of an operator. Only `torch.library.custom_op` keeps that readable."""
    definition = torch.definition_of(operator)
    if definition is None:
        raise _CannotKey(f"{operator} was not made by torch.library.custom_op or triton_op")
    return [*(getattr(definition, name, None) for name in _TRACED), list(operator.py_kernels.values())]


def _layout(value: Any) -> str:
    """Return a tensor's dtype, device, shape, strides and offset as text; any other value's `str`."""
    if not torch.is_tensor(value):
        return str(value)
    return f"{value.dtype} {value.device} {tuple(value.shape)} {value.stride()} {value.storage_offset()}"


def _is_torchs(code: Any) -> bool:
    """Return whether a class or function is torch's own. Some of its lowerings wrap a `functools.partial`."""
    inner = code if isinstance(code, type) else inspect.unwrap(code)
    if isinstance(inner, functools.partial):
        return _is_torchs(inner.func)
    return home_of(code).partition(".")[0] in ("torch", "builtins", "_operator", "math")
