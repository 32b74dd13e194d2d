"""What the text of a function mentions."""

from __future__ import annotations

import ast
import functools
import inspect
import os
import textwrap
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

Chain = tuple[tuple[str, Any], ...]
"""The steps from a name to what is read: `("attribute", name)`, `("item", key)` or, for `.get(key)`, `("get", key)`."""


_STEPS = (ast.Attribute, ast.Subscript, ast.Call)
_LEAVES = (ast.expr_context, ast.operator, ast.cmpop, ast.unaryop, ast.boolop, ast.Constant)
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp, ast.SetComp, ast.DictComp)
_FUNCTIONS = (ast.FunctionDef, ast.Lambda)
_ASSIGNMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign)

_parsing = threading.RLock()
os.register_at_fork(after_in_child=_parsing._at_fork_reinit)  # type: ignore[attr-defined]


def among_threads(parse: Callable[..., ast.AST]) -> Callable[..., ast.AST]:
    """Return `parse` behind a lock.

    Before Python 3.11.8 and 3.12.2, `ast.parse` raises `SystemError` if another thread parses meanwhile.
    """

    def alone(*args: Any) -> ast.AST:
        with _parsing:
            return parse(*args)

    return alone


parse = among_threads(ast.parse)


def follow(node: ast.AST, inner: set[ast.AST], gets: bool = False) -> tuple[ast.AST, Chain]:
    """Return where an expression such as `a.b["c"]` starts, and its steps.

    The nodes on the way are added to `inner`.
    """
    if type(node) not in _STEPS:  # Most nodes are none, and this is far quicker than the `match`.
        return node, ()
    steps: list[tuple[str, Any]] = []
    while True:
        match node:
            case ast.Attribute(node, name):
                steps.insert(0, ("attribute", name))
            case ast.Subscript(node, ast.Constant(key)):
                steps.insert(0, ("item", key))
            case ast.Call(ast.Attribute(node, "get") as method, [ast.Constant(key), *_]) if gets:
                steps.insert(0, ("get", key))
                inner.add(method)
            case _:
                return node, tuple(steps)
        inner.add(node)


@functools.lru_cache(256)
def mentions(source: str) -> list[tuple[str, Chain, bool]]:
    """Return each of `a`, `a.b` and `a.b["c"]` in a function's source, and whether it goes no further than that."""
    found, inner = [], set[ast.AST]()
    for node in ast.walk(parse(source)):
        whole, (start, steps) = node not in inner, follow(node, inner)
        if isinstance(start, ast.Name):
            found.append((start.id, steps, whole))
    return found


@functools.lru_cache(256)
def chains(source: str) -> dict[str, list[Chain]]:
    """Return, for each name in a function's source, the steps of each mention of it."""
    found: dict[str, list[Chain]] = {}
    for name, steps, whole in mentions(source):
        if whole:
            found.setdefault(name, []).append(steps)
    return found


class Source(NamedTuple):
    """What the source of one function mentions."""

    free: dict[str, list[Chain]]
    """The names that its body may read from outside. Unlike Python, Triton looks there for a local that is not set."""
    assigned: frozenset[str]
    attributes: frozenset[str]
    """Each name after a dot, and each text that could be one for `getattr`."""
    computed_defaults: dict[str, str]
    """By parameter, the expression of a default that the source alone does not tell."""
    compares_identity: bool = False
    """Whether it uses `is` on something other than `None`, `True` or `False`, which equal values may answer apart."""
    only_of_triton: frozenset[str] = frozenset()
    """Those of `attributes` that only ever follow `tl.`."""


@functools.lru_cache(1024)
def analyse(source: str) -> Source:
    """Return the names, attributes and defaults that a function's source mentions."""
    tree, free, assigned, inner = parse(source), dict[str, list[Chain]](), set[str](), set[ast.AST]()

    def visit(node: ast.AST, bound: set[str]) -> None:
        """Note the names that a node reads and assigns. `bound` has those that are certain to be local by now."""
        if isinstance(node, _LEAVES):
            return
        start, steps = (node, ()) if node in inner else follow(node, inner, gets=True)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            bound.add(node.id)
            assigned.add(node.id)
        elif isinstance(start, ast.Name) and node not in inner and start.id not in bound:
            known = free.setdefault(start.id, [])
            if steps not in known:
                known.append(steps)
        if isinstance(node, ast.Name):
            return
        if isinstance(node, ast.If):
            visit(node.test, bound)
            bound |= block(node.body, bound) & block(node.orelse, bound)
        elif isinstance(node, _FUNCTIONS):
            parameters = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
            block(node.body if isinstance(node.body, list) else [node.body], bound | parameters)
        elif isinstance(node, _LOOPS):
            block([*getattr(node, "generators", ()), *ast.iter_child_nodes(node)], bound)
        else:
            if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                visit(ast.Name(node.target.id, ast.Load()), bound)
            children = list(ast.iter_child_nodes(node))
            for child in reversed(children) if isinstance(node, _ASSIGNMENTS) else children:
                visit(child, bound)

    def block(nodes: list[Any], bound: set[str]) -> set[str]:
        """Visit the nodes of a block, and return the names that are local after it."""
        own = set(bound)
        for node in nodes:
            visit(node, own)
        return own

    visit(tree, set())
    attributes, of_triton, defaults, compares_identity = set(), set(), {}, False
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare) and any(isinstance(each, ast.Is | ast.IsNot) for each in node.ops):
            compares_identity |= not any(map(_is_singleton, (node.left, *node.comparators)))
        elif (
            isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "tl" and "tl" in free.keys() - assigned
        ):
            of_triton.add(node.attr)
        elif isinstance(node, ast.Attribute | ast.Constant):
            attributes.add(node.attr if isinstance(node, ast.Attribute) else str(node.value))
        elif isinstance(node, ast.arguments):
            positional = zip(reversed([*node.posonlyargs, *node.args]), reversed(node.defaults), strict=False)
            for parameter, default in (*positional, *zip(node.kwonlyargs, node.kw_defaults, strict=True)):
                if default is not None and not _is_literal(default):
                    defaults[parameter.arg] = ast.unparse(default)
    names = frozenset(filter(str.isidentifier, attributes | of_triton))
    return Source(free, frozenset(assigned), names, defaults, compares_identity, frozenset(of_triton - attributes))


@functools.lru_cache(256)
def of_code(code: types.CodeType) -> Source:
    """Return what `analyse` finds in the source of a Python function."""
    try:
        return analyse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):  # generated code, or a lambda in the middle of an expression: all is read whole
        names = [*code.co_names, *code.co_freevars]
        defaults = dict.fromkeys(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], "")
        return Source({name: [()] for name in names}, frozenset(), frozenset(names), defaults)


def _is_singleton(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, bool | None)


def _is_literal(node: ast.AST) -> bool:
    """Return whether an expression names no variable, so that the source alone tells its value."""
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("constexpr"):
        return all(map(_is_literal, node.args))
    return not any(isinstance(each, ast.Name) and each.id != "float" for each in ast.walk(node))
