"""Describes Python code by its text and by the values that it names, without running it.

A description may miss what a function computes or fetches, so it never decides which binary a kernel gets. It finds the
entries and tuning results of knobs 0.2, and keys code that is no kernel if it finds nothing to doubt there.
Stored data holds its texts, so they must not change.
"""

from __future__ import annotations

import dis
import functools
import inspect
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from knobs.backends import log
from knobs.backends.adapters import triton
from knobs.backends.kernels import functions, reads, sources
from knobs.backends.kernels.identity import digest, digest_of_texts
from knobs.backends.kernels.sources import Chain
from knobs.backends.kernels.values import (
    Describer,
    StatelessDescriber,
    WholeDescriber,
    home_of,
    is_library,
    python_function,
)

_ABSENT = object()
_FIXED = ("triton", "math")  # What these packages hold is in Triton's key, or never changes.

# The libraries whose functions give equal results for equal arguments, or only report; and their parts that do not.
_PURE = (
    *("triton", "torch", "knobs", "builtins", "abc", "collections", "contextlib", "copy", "dataclasses", "enum"),
    *("functools", "hashlib", "itertools", "logging", "math", "operator", "re", "types", "typing", "warnings"),
)
_IMPURE = ("torch.cuda", "torch.distributed", "torch.serialization", "triton.runtime.autotuner")
_IMPURE_BUILTINS = {"open", "eval", "exec", "input", "getattr", "hasattr", "vars", "globals", "__import__"}


class Description(NamedTuple):
    """A digest of Python code, with what is uncertain about it."""

    digest: str
    doubt: str
    """Why equal digests may not mean equal behaviour. Empty if they do."""
    library_objects: list[Any]
    """The things of Triton's, torch's or Python's that the code uses. They are described by their names alone."""


def describe(code: Any, *, skips_state: bool = False) -> Description:
    """Describe a function, a class, or a container of them, with all that they read.

    With `skips_state`, lists, sets and dictionaries are taken for running state, such as a log, and left out.
    """
    try:
        walk = complete_walk(None, {"": code}, StatelessDescriber if skips_state else WholeDescriber)
    except Exception as error:  # A value's own code may raise anything.
        return Description("", f"it cannot be read ({type(error).__name__})", [])
    used = walk.describer.library_objects
    doubts = [*walk.doubts, *walk.describer.doubts, *filter(None, map(_doubt_about, used))]
    return Description(digest_of_texts(walk.found), doubts[0] if doubts else "", used)


def _doubt_about(library_object: Any) -> str:
    """Return why a library's object may behave differently from run to run, or "" if it is taken not to."""
    home = home_of(library_object)
    if hasattr(type(library_object), "data_ptr"):
        return "it uses a tensor"
    if home.partition(".")[0].lstrip("_") not in _PURE or home.startswith(_IMPURE):
        return f"it uses {home}"
    return ""


def unkeyed(kernel: triton.JITFunction, constants: Mapping[str, Any] | None = None) -> dict[str, str]:
    """Return a text for each value that a kernel names and Triton's hash leaves out, by the name that reads it."""
    reads.of(kernel)  # It has Triton hash the kernel, and raises if that fails.
    try:
        return complete_walk(kernel, constants or {}).found
    except Exception as error:  # A value's own code may raise anything.
        log.info("cannot tell all that %s reads (%s)", kernel.__name__, type(error).__name__)
        return {}


def unkeyed_in(src: triton.Source) -> dict[str, str]:
    """Return what `unkeyed` finds for the kernel and the constants of an `ASTSource`."""
    return unkeyed(src.fn, {reads.label_of(src.fn, path): value for path, value in src.constants.items()})


def source_digest(function: Any) -> str:
    """Return Triton's hash of a `@triton.jit` function, with the values that it names and which that leaves out."""
    found = unkeyed(function)
    if not triton.hashes_globals():  # Triton 3.4's has no globals at all.
        own = [each for each in functions.reachable([function]) if not functions.is_tritons(each)]
        found |= {f"{each.__name__} {name}": text for each in own for name, text in functions.globals_of(each)}
    return digest_of_texts({**found, "": function.cache_key}) if found else str(function.cache_key)


def complete_walk(
    kernel: triton.JITFunction | None,
    constants: Mapping[str, Any],
    describer: type[Describer] = Describer,
    kind: type[Walk] | None = None,
) -> Walk:
    """Return a walk that knew, from its start, every attribute that the code names."""
    names: set[str] = set()
    while True:  # A function that is found late may name more attributes of an object that was described early.
        known, walk = len(names), (kind or Walk)(names, kernel, constants, describer)
        if len(names) == known or not walk.describer.used_names:
            return walk


class Walk:
    """One pass over code and all that it names. `found` gets the text of each value, by the name that reads it."""

    def __init__(
        self,
        names: set[str],
        kernel: triton.JITFunction | None,
        constants: Mapping[str, Any],
        describer: type[Describer],
    ) -> None:
        self.found: dict[str, str] = {}
        self.doubts: list[str] = []
        self.describer = describer(names, self._meet)
        self._names, self._language = names, triton.language()
        self._pending: list[tuple[Any, bool]] = []
        self._seen: set[int] = set()
        if kernel is not None:
            self._seen.add(id(kernel))
            self._visit(kernel, keyed=True, called=False)
        for name, value in constants.items():
            inner = getattr(value, "value", value)
            if triton.is_jit(inner) and hasattr(value, "cache_key"):
                self._queue(inner, True)
            elif not self.describer.shows_whole(value):
                self._note(f"argument {name}", value)
        for function, keyed in self._pending:
            self._visit(function, keyed, called=True)

    def follows(self, function: Any) -> bool:
        """Return whether the values that this function names are described too."""
        return not is_library(function)

    def code_of(self, function: Any) -> str:
        """Return the text that stands for a function's own code."""
        if triton.is_jit(function):
            return repr((function.src, function.starting_line_number, getattr(function, "noinline", None)))
        plain: Any = python_function(function)
        return repr((_python_source(plain.__code__),))

    def _queue(self, function: Any, keyed: bool) -> None:
        """Have a function visited later, once, if the walk follows it."""
        if id(function) not in self._seen and self.follows(function):
            self._seen.add(id(function))
            self._pending.append((function, keyed))

    def _meet(self, function: Any) -> str:
        """Queue a function that Triton does not hash, and return its text."""
        self._queue(function, False)
        return f"function {function.__name__} ({digest(self.code_of(function))})"

    def _note(self, label: str, value: Any) -> None:
        """Add a value's text to `found`. If the label already has another text, it gets both."""
        text = self.describer.text(value)
        if self.found.setdefault(label, text) != text:  # The same name means something else in another function.
            self.found[label] += f" and {text}"

    def _visit(self, function: Any, keyed: bool, called: bool) -> None:
        """Describe the values that a function names.

        `keyed` says whether Triton's key has this function, and with it what Triton finds from there.
        """
        jit = triton.is_jit(function)
        plain: Any = function.fn if jit else python_function(function)
        source = sources.analyse(function.src) if jit else sources.of_code(plain.__code__)
        self._names.update(source.attributes)
        scope, closure = plain.__globals__, functions.closure_of(plain)
        self.doubts += [f"it imports {name}" for name in _imports(plain.__code__) if not name.startswith("triton")]
        self.doubts += [f"it calls {name}" for name in sorted(source.free.keys() & _IMPURE_BUILTINS)]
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
        """Follow one mention such as `config.block` from `value`, and note its end unless Triton's key has that."""
        root = value = self.describer.outermost(value)
        label = name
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
        value = self.describer.outermost(value)
        if fixed and (not callable(value) or is_library(value)):
            return
        if caller is not None and seen_by_triton and self._hashed_by_triton(caller, label, value):
            return
        if caller is not None and self._keyed_as_text(caller, name, root):
            return
        if self._is_usual(label, value):
            self.describer.library_objects.append(value)
        else:
            self._note(label, value)

    def _is_usual(self, label: str, value: Any) -> bool:
        """Return whether a name tells which of Triton's or Python's own things it holds, as `exp` does for `tl.exp`."""
        name = label.rpartition(".")[2]
        usual = getattr(self._language, name, _ABSENT)
        if usual is not _ABSENT and not isinstance(value, types.ModuleType):
            return usual is value and (isinstance(value, self._language.dtype) or is_library(value))
        return is_library(value) and str(getattr(value, "__name__", "")).rpartition(".")[2] == name

    def _hashed_by_triton(self, caller: Any, label: str, value: Any) -> bool:
        """Return whether Triton's hash of `caller` covers this function or aggregate. If so, follow its functions."""
        members = list(getattr(value, "hash_attrs", ())) if isinstance(value, type) else [value]
        if isinstance(value, type) and members:  # an aggregate
            for name, member in self.describer.members(value, "__init__").items():
                if not (triton.is_jit(member) and member in members) and not (callable(member) and is_library(member)):
                    self._note(f"{label}.{name}", member)
        elif not triton.is_jit(value):
            return False
        for position, helper in enumerate(filter(triton.is_jit, members)):
            # Triton hashes a function once. A helper that has been replaced or edited since is not in that hash.
            first = vars(caller).setdefault("_knobs_helpers", {})
            if first.setdefault((caller.cache_key, label, position), helper.cache_key) != helper.cache_key:
                return False
            self._queue(helper, True)
        return True

    def _keyed_as_text(self, caller: Any, name: str, value: Any) -> bool:
        """Return whether the key has this global, with its present value. On Triton 3.4 the bridge puts it there."""
        if not isinstance(value, functions.keyed_globals()) or not self.describer.shows_whole(value):
            return False
        _ = caller.cache_key  # which makes the list
        return any(
            each == name and repr(then) == repr(value) for (each, _), (then, _) in caller.used_global_vals.items()
        )


def _stands_in(name: str, module: Any) -> bool:
    """Return whether `libdevice` goes by another name, as in a program that chooses between it and `tl`."""
    return isinstance(module, types.ModuleType) and module.__name__.endswith(".libdevice") and "device" not in name


@functools.lru_cache(256)
def _python_source(code: types.CodeType) -> str:
    """Return a function's bytecode as text, without its lines and path. Its file may have changed since the import."""
    constants = [_python_source(each) if isinstance(each, types.CodeType) else each for each in code.co_consts]
    stable = [sorted(map(repr, each)) if isinstance(each, frozenset) else each for each in constants]
    return repr((code.co_code, stable, code.co_names, code.co_varnames, code.co_freevars))


def _imports(code: types.CodeType) -> Iterator[str]:
    """Yield the modules that a function imports in its own body."""
    if dis.opmap["IMPORT_NAME"] in code.co_code[::2]:  # far quicker than listing the instructions
        yield from (step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _imports(inner)
