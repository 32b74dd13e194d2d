"""What a kernel's compile reads and Triton's key leaves out.

Triton keys the source of the `@triton.jit` functions that it finds by name, the text of the `constexpr` globals that
they name, and the text of constant arguments. Its front end reads more: attributes of modules and objects, helpers'
defaults, and whatever the Python functions that it calls read in turn.
"""

from __future__ import annotations

import functools
import inspect
import sys
import textwrap
import types
from collections.abc import Mapping
from typing import Any

from knobs.backends.kernels import functions
from knobs.backends.kernels.identity import digest
from knobs.backends.kernels.sources import Chain, Source, analyse
from knobs.backends.kernels.values import Describer, is_library, python_function
from knobs.core.errors import warn_once

_ABSENT = object()
_tritons: dict[int, Any] = {}  # Functions that were found to be Triton's own. Most of what a kernel names is.
_FIXED = ("triton", "math")  # What these packages hold is in Triton's key, or never changes.


def unkeyed(kernel: Any, constants: Mapping[str, Any] | None = None) -> dict[str, str]:
    """By the name under which it is read, a text for each such value. Empty if Triton's key is complete."""
    names: set[str] = set()
    try:
        while True:  # A function that is found late may name more attributes of an object that was described early.
            known, walk = len(names), _Walk(names, kernel, constants or {})
            if len(names) == known or not walk.describer.used_names:
                return walk.found
    except Exception as error:  # A value's own code may raise anything, and Triton would compile all the same.
        name = getattr(kernel, "__name__", "a hook")
        warn_once(
            ("unkeyed", name),
            f"Cannot tell all that {name} reads ({type(error).__name__}: {error}), so it has only Triton's key. After "
            "a change to a module or object that it reads, compile it once with compilation.always_compile.",
        )
        return {}


def unkeyed_in(src: Any) -> dict[str, str]:
    """The same for an `ASTSource`."""
    return unkeyed(
        src.fn, {f"{src.fn.arg_names[at[0]]}{list(at[1:]) or ''}": each for at, each in src.constants.items()}
    )


def digest_of(found: Mapping[str, str]) -> str:
    return digest(ascii(sorted(found.items())), 64)


def source_key(function: Any) -> str:
    """Triton's `cache_key` if that is complete, or else one that is."""
    found = unkeyed(function)
    if len(functions.keyed_globals()) > 1:  # Triton 3.4's has no globals at all.
        own = [each for each in functions.reachable([function]) if not functions.is_tritons(each)]
        found |= {f"{each.__name__} {name}": text for each in own for name, text in functions.globals_of(each)}
    return digest_of({**found, "": function.cache_key}) if found else str(function.cache_key)


def describe(function: Any) -> str:
    """A digest of a Python function, and of all that it reads."""
    return digest_of(unkeyed(None, {"": function}))


class _Walk:
    def __init__(self, names: set[str], kernel: Any, constants: Mapping[str, Any]) -> None:
        self.found: dict[str, str] = {}
        self.describer = Describer(names, self._meet)
        self._names, self._language = names, sys.modules["triton.language"]
        self._pending: list[tuple[Any, bool]] = []
        self._seen: set[int] = set()
        if kernel is not None:
            self._seen.add(id(kernel))
            self._visit(kernel, keyed=True, called=False)
        for name, value in constants.items():
            if functions.is_jit(inner := getattr(value, "value", value)) and hasattr(value, "cache_key"):
                self._queue(inner, True)
            elif not self.describer.shows_whole(value):
                self._note(f"argument {name}", value)
        for function, keyed in self._pending:
            self._visit(function, keyed, called=True)

    def _queue(self, function: Any, keyed: bool) -> None:
        if id(function) not in self._seen and not is_library(function):
            self._seen.add(id(function))
            self._pending.append((function, keyed))

    def _meet(self, function: Any) -> str:
        """The text for a function that Triton does not hash."""
        self._queue(function, False)
        if functions.is_jit(function):
            parts = (function.src, function.starting_line_number, getattr(function, "noinline", None))
        else:
            parts = (_python_source(python_function(function).__code__),)  # type: ignore[assignment,union-attr]
        return f"function {function.__name__} ({digest(repr(parts))})"

    def _note(self, label: str, value: Any) -> None:
        text = self.describer.text(value)
        if self.found.setdefault(label, text) != text:  # The same name means something else in another function.
            self.found[label] += f" and {text}"

    def _visit(self, function: Any, keyed: bool, called: bool) -> None:
        """`keyed` says whether Triton's key has this function, and with it what Triton finds from there."""
        jit = functions.is_jit(function)
        plain: Any = function.fn if jit else python_function(function)
        source = analyse(function.src) if jit else _python_reads(plain.__code__)
        self._names.update(source.attributes)
        scope, closure = plain.__globals__, functions.closure_of(plain)
        for name, chains in source.free.items():
            value = closure[name] if name in closure else scope.get(name, _ABSENT)
            if value is not _ABSENT and (jit or name not in plain.__code__.co_varnames):
                for chain in chains:
                    self._read(function if keyed else None, name, value, chain, name not in source.assigned)
        if called and (plain.__defaults__ or plain.__kwdefaults__):
            for name, parameter in inspect.signature(plain).parameters.items():
                if name in source.computed_defaults and not self._is_usual(
                    source.computed_defaults[name], parameter.default
                ):
                    self._note(f"the default of {name} in {plain.__name__}", parameter.default)

    def _read(self, caller: Any, name: str, value: Any, chain: Chain, seen_by_triton: bool) -> None:
        root, label = value, name
        fixed = not isinstance(root, types.ModuleType) and self._is_usual(name, root)
        for kind, step in chain:
            holder = value.value if isinstance(value, self._language.constexpr) and step != "value" else value
            if isinstance(holder, types.ModuleType):
                fixed = holder.__name__.partition(".")[0] in _FIXED and not _stands_in(name, root)
            seen_by_triton = seen_by_triton and kind == "attribute" and holder is value and not fixed
            try:
                if kind == "attribute":
                    value = getattr(holder, step)
                elif kind == "item" or isinstance(holder, Mapping):
                    value = holder[step] if kind == "item" else holder.get(step)
                else:
                    break
            except Exception:  # as it would for the kernel, if that gets here
                value = None
            label += f".{step}" if kind == "attribute" else f"[{step!r}]"
        if fixed and (id(value) in _tritons or not callable(value)):
            return
        if fixed and is_library(value):
            _tritons.update({id(value): value} if len(_tritons) < 4096 else ())
            return
        if caller is not None and seen_by_triton and self._hashed_by_triton(caller, label, value):
            return
        if caller is not None and self._keyed_as_text(caller, name, root):
            return
        if not self._is_usual(label, value):
            self._note(label, value)

    def _is_usual(self, label: str, value: Any) -> bool:
        """Whether the name itself says which of Triton's or Python's own things this is, as `exp` does for `tl.exp`."""
        name = label.rpartition(".")[2]
        usual = getattr(self._language, name, _ABSENT)
        if usual is not _ABSENT and not isinstance(value, types.ModuleType):
            return usual is value and (isinstance(value, self._language.dtype) or is_library(value))
        return is_library(value) and str(getattr(value, "__name__", "")).rpartition(".")[2] == name

    def _hashed_by_triton(self, caller: Any, label: str, value: Any) -> bool:
        members = [value]
        if isinstance(value, type) and (members := list(getattr(value, "hash_attrs", ()))):  # an aggregate
            for name, member in self.describer.members(value, "__init__").items():
                if not (functions.is_jit(member) and member in members) and not (
                    callable(member) and is_library(member)
                ):
                    self._note(f"{label}.{name}", member)
        elif not functions.is_jit(value):
            return False
        for place, helper in enumerate(filter(functions.is_jit, members)):
            # Triton hashes a function once. A helper that has been replaced or edited since is not in that hash.
            first = vars(caller).setdefault("_knobs_helpers", {})
            if first.setdefault((caller.cache_key, label, place), helper.cache_key) != helper.cache_key:
                return False
            self._queue(helper, True)
        return True

    def _keyed_as_text(self, caller: Any, name: str, value: Any) -> bool:
        """Whether the key has this global, with the value that it has now. On Triton 3.4 the bridge puts it there."""
        if not isinstance(value, functions.keyed_globals()) or not self.describer.shows_whole(value):
            return False
        _ = caller.cache_key  # which makes the list
        return any(
            each == name and repr(then) == repr(value) for (each, _), (then, _) in caller.used_global_vals.items()
        )


def _stands_in(name: str, module: Any) -> bool:
    """A program may choose between `tl` and `libdevice`, which have the same functions, by giving either one name."""
    return isinstance(module, types.ModuleType) and module.__name__.endswith(".libdevice") and "device" not in name


@functools.lru_cache(256)
def _python_source(code: types.CodeType) -> str:
    """The file may have been edited since it was loaded, so this is the code itself, without its lines and its path."""
    constants = [_python_source(each) if isinstance(each, types.CodeType) else each for each in code.co_consts]
    stable = [sorted(map(repr, each)) if isinstance(each, frozenset) else each for each in constants]
    return repr((code.co_code, stable, code.co_names, code.co_varnames, code.co_freevars))


@functools.lru_cache(256)
def _python_reads(code: types.CodeType) -> Source:
    try:
        return analyse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):  # generated code, or a lambda in the middle of an expression: all is read whole
        names = [*code.co_names, *code.co_freevars]
        defaults = dict.fromkeys(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], "")
        return Source({name: [()] for name in names}, frozenset(), frozenset(names), defaults)
