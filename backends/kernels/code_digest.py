"""A digest of a kernel's code and of the values that it reads, which an edit that changes no code leaves as it is.

It names tuning results and presets. It never decides which binary a kernel gets, since a binary holds line numbers.
Stored data holds these digests, so what goes into them must not change.
"""

from __future__ import annotations

import ast
import dis
import enum
import functools
import types
from typing import Any

from knobs.backends import log
from knobs.backends.adapters import triton
from knobs.backends.kernels import python_code, reads, sources
from knobs.backends.kernels.identity import digest, digest_of_texts
from knobs.backends.kernels.values import Describer, python_function

LENGTH = 32
"""The length of a digest. Those of `python_code.source_digest` are longer."""

_NOT_CODE = ("ctx", "type_comment")  # fields of syntax nodes
_LANGUAGE = ("triton.language", "triton.experimental.gluon.language")
_DECORATOR_OPTIONS = ("noinline", "debug", "do_not_specialize", "do_not_specialize_on_alignment")


def of(kernel: triton.JITFunction) -> str:
    """Return the digest of a `@triton.jit` function, of all that it calls and of the values that these read.

    Comments, docstrings, formatting, line numbers and paths are no part of it. Raises what Triton raises when it
    hashes the kernel.
    """
    reads.of(kernel)
    try:
        found = python_code.complete_walk(None, {"": (kernel,)}, _Describer, _Walk).found
    except Exception as error:  # A value's own code may raise anything.
        log.info("an edit voids the results of %s: not all that it reads is known (%s)", kernel, type(error).__name__)
        return digest(python_code.source_digest(kernel), LENGTH)
    return digest_of_texts(found)[:LENGTH]


def _is_programs_jit(value: Any) -> bool:
    """Return whether this is a `@triton.jit` function other than those of Triton's language."""
    return triton.is_jit(value) and not value.__module__.startswith(_LANGUAGE)


class _Walk(python_code.Walk):
    """A walk that leaves nothing to Triton's hash, which has line numbers and comments in it."""

    def follows(self, function: Any) -> bool:
        return _is_programs_jit(function) or super().follows(function)

    def _is_usual(self, label: str, value: Any) -> bool:
        return not _is_programs_jit(value) and super()._is_usual(label, value)

    def code_of(self, function: Any) -> str:
        if triton.is_jit(function):
            return _jit_text(function)
        plain: Any = python_function(function)
        defaults = self.describer.text((plain.__defaults__, plain.__kwdefaults__))
        return _instructions(plain.__code__) + defaults


class _Describer(Describer):
    """Also describes what `Describer` leaves to Triton's hash: torch's kernels, and which object a constant is."""

    def _compound(self, value: Any) -> str:
        if _is_programs_jit(value):
            return self._meet(value)
        text = super()._compound(value)
        kind = value if isinstance(value, type) else type(value)
        if getattr(kind, "__triton_aggregate__", False):  # An operator calls its methods without naming them.
            return text + self.text([each for each in getattr(kind, "hash_attrs", ()) if _is_programs_jit(each)])
        if isinstance(value, enum.Enum):
            return f"{text} {value.name} {self.text(value.value)}"
        if isinstance(value, self._constexpr) and not reads.is_plain(value) and not triton.is_jit(value.value):
            return f"{text} {value.value!r}"
        return text


def _jit_text(function: Any) -> str:
    """Return a `@triton.jit` function's syntax, with its decorator's options and its parameters' declared types."""
    options = {name: getattr(function, name, None) for name in _DECORATOR_OPTIONS}
    given = {
        name: sorted(map(str, each)) if isinstance(each, list | tuple | set) else each
        for name, each in options.items()
        if each
    }
    dtype = triton.language().dtype
    dtypes = {name: str(each) for name, each in function.fn.__annotations__.items() if isinstance(each, dtype)}
    constants = [name for name, each in function.fn.__annotations__.items() if "constexpr" in str(each)]
    return ascii((_syntax_digest(function.src), given, dtypes, constants))


@functools.lru_cache(1024)
def _syntax_digest(source: str) -> str:
    """Return a digest of a function's syntax, without docstrings. Unlike `ast.dump`, it is the same in every Python."""
    words: list[str] = []
    pending: list[object] = [sources.parse(source)]
    for node in pending:  # It grows meanwhile.
        if type(node) is ast.Constant:
            words.append(f"={node.value!a}")
        elif type(node) is list:
            kept = [each for each in node if not _is_docstring(each)]
            words.append(str(len(kept)))
            pending += kept
        elif isinstance(node, ast.AST):
            words.append(type(node).__name__)
            for name in node._fields:
                value = getattr(node, name, None)
                if name not in _NOT_CODE and value is not None and value != []:
                    words.append(f".{name}")
                    pending.append(value)
        else:
            words.append(ascii(node))
    return digest("\n".join(words), LENGTH)


def _is_docstring(node: object) -> bool:
    return type(node) is ast.Expr and type(node.value) is ast.Constant and type(node.value.value) is str


def _instructions(code: types.CodeType) -> str:
    """Return a Python function's instructions as text. Its file will not do: that may have changed since the import.

    A docstring shifts the numbers of constants, and a line break may add a `NOP`. So constants stand as their values,
    and the target of a jump as its position among the other instructions.
    """
    positions = {}
    steps: list[dis.Instruction] = []
    for step in dis.get_instructions(code):
        positions[step.offset] = len(steps)
        if step.opname not in ("NOP", "EXTENDED_ARG"):
            steps.append(step)
    texts = []
    for step in steps:
        operand = step.argval
        if step.opcode in dis.hasconst:  # Python 3.11 gives no `argval` for the names of keyword arguments.
            operand = code.co_consts[step.arg or 0]
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            operand = positions[operand]
        elif isinstance(operand, types.CodeType):
            operand = _instructions(operand)
        elif isinstance(operand, frozenset):
            operand = sorted(map(repr, operand))
        texts.append((step.opname, operand))
    return ascii((code.co_varnames, code.co_argcount, texts))
