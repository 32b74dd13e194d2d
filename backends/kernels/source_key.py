"""The part of a compile's key that says which kernel it is. There are two kinds, as in ccache.

A *direct* key is Triton's own hash of the source, with any plain data that this leaves out. It is used only where
`reads` is certain, and a hit needs no front end. Any other key is a digest of the front end's output.
"""

from __future__ import annotations

import functools
import hashlib
import sys
import threading
from collections.abc import Hashable
from typing import Any

from knobs.backends import log
from knobs.backends.adapters import triton
from knobs.backends.kernels import front_end, functions, guards, reads, replacements
from knobs.backends.kernels.front_end import Output
from knobs.backends.kernels.identity import digest_of_texts
from knobs.backends.kernels.in_memory import outdated

Runs = dict[Hashable, list[tuple[Output, reads.Reads]]]
"""Runs of the front end, by their arguments."""
SharedRuns = dict[str, Runs]
"""The runs for one tuning's candidates, by the knobs: another thread may meanwhile change one that C++ reads."""


class SourceKey:
    """One variant of a `@triton.jit` function, as the program has it now. Make it in the thread that launches."""

    def __init__(
        self, src: triton.Source, target: triton.Target, options: dict[str, Any] | None, shared: Runs | None = None
    ) -> None:
        self._src, self._target, self._options = src, target, options
        self._shared = {} if shared is None else shared
        self._output: Output | None = None
        self._thread = threading.get_ident()
        self.reads = reads.of(src.fn, src.constants)
        self.reads.doubt = self.reads.doubt or _doubt_about(src)
        self.is_direct = not self.reads.doubt
        if not self.is_direct:
            log.debug("the key of %s needs the front end: %s", src.name, self.reads.doubt)
        if outdated.get() is not None and shared is None and sys.getprofile() is None:
            # A value has changed since the last launch. If only a branch that is not taken names it, let it change.
            with front_end.noting_visits() as visited:
                self.output()
            self.reads.drop_unvisited_guards(visited)

    @functools.cached_property
    def hash(self) -> str:
        """The hash that stands in Triton's key in place of `src.hash()`."""
        if not self.is_direct:
            return hash_of_output(self._src.name, self.output().digest)
        return with_values(self._stock_hash, self.reads.unkeyed)

    @functools.cached_property
    def _stock_hash(self) -> str:
        """Triton's own hash of the source. That of release 3.4 has no globals at all, so they are added."""
        digest, src = str(self._src.hash()), self._src
        if triton.hashes_globals():
            return digest
        roots = filter(triton.is_jit, [src.fn, *src.constants.values()])
        used = [functions.globals_of(each) for each in functions.reachable(roots) if not functions.is_tritons(each)]
        return hashlib.sha256(repr((digest, used)).encode()).hexdigest() if any(used) else digest

    @property
    def may_have_former_hashes(self) -> bool:
        """Whether stock Triton or an earlier knobs could have stored this variant under another hash."""
        return not self.is_direct or bool(self.reads.unkeyed) or self.reads.skipped_a_global

    @functools.cached_property
    def former_hashes(self) -> list[str]:
        """The other hashes under which stock Triton, knobs 0.1 or 0.2 may have stored it. They prove nothing."""
        if not self.may_have_former_hashes:
            return []
        from knobs.backends.kernels import python_code

        try:
            found = [with_values(self._stock_hash, python_code.unkeyed_in(self._src)), self._stock_hash]
        except Exception:  # A value's own code may raise anything.
            return []
        return [each for each in dict.fromkeys(found) if each != self.hash]

    @property
    def has_output(self) -> bool:
        """Whether the front end has run for this key already."""
        return self._output is not None

    def output(self) -> Output:
        """Return the front end's output. It runs at the first call, unless a run for another candidate serves."""
        if self._output is None:
            backend = triton.compiler().make_backend(self._target)
            options = backend.parse_options({**(self._options or {}), **self._src.parse_options()})
            runs = self._shared.setdefault(front_end.arguments_of(self._src), [])
            self._output = next((run for run, its in runs if run.serves(options) and guards.hold(its.guards)), None)
            if self._output is None:
                self._output = front_end.run(self._src, self._target, options)
                self.reads.drop_volatile_guards()
                runs.append((self._output, self.reads))
        return self._output

    def text(self) -> str:
        """Return the IR that the later stages get, and that is stored."""
        return self.output().text if self.is_direct else self.output().anonymous

    def is_outdated(self) -> bool:
        """Return whether another thread has changed a value, so that a direct key no longer tells the output."""
        return self.is_direct and (not guards.hold(self.reads.guards) or bool(replacements.in_front_end()))

    def agrees_with(self, digest: str) -> bool:
        """Return whether the front end's output has this digest. If it raises, the compile that follows will too."""
        try:
            return self.output().digest == digest
        except Exception:
            return False

    def stand_in(self, source_hash: str) -> Any:
        """Return the source for Triton's `compile`: it has this hash, and does not run the front end again."""
        src = self._src
        if not (self.has_output or self.may_have_former_hashes) and triton.hashes_globals():
            return src
        clone = functions.clone(src, hash=lambda: source_hash)
        if self.has_output:
            clone.make_ir = self._module
        return clone

    def _module(self, *arguments: Any) -> Any:
        """Stand in for `make_ir`: return the module of a front end that has already run."""
        try:
            return front_end.parse(self.text(), arguments[-1])
        except front_end.Unreadable:
            module = self._src.make_ir(*arguments) if threading.get_ident() == self._thread else None
            if module is None or not self.agrees_with(front_end.digest_of(str(module))):
                raise
            return module


class TextKey(SourceKey):
    """The key of a source that `front_end.source_from` made, in a worker or from a record."""

    def __init__(self, src: Any) -> None:
        self._src, self._output, self.reads = src, Output(src.text), reads.Reads()
        self.hash = src.source_hash
        self.is_direct = self.hash != hash_of_output(src.name, self._output.digest)

    @property
    def may_have_former_hashes(self) -> bool:
        return False

    def stand_in(self, source_hash: str) -> Any:
        return self._src


def hash_of_output(kernel: str, digest: str) -> str:
    """Return the hash of a kernel that is keyed by the digest of its front end's output."""
    return digest_of_texts({"kernel": kernel, "front end": digest})


def with_values(stock_hash: str, values: dict[str, str]) -> str:
    """Return Triton's hash of a source, combined with the values that it leaves out, if there are any."""
    return digest_of_texts({**values, "": stock_hash}) if values else stock_hash


def _doubt_about(src: triton.Source) -> str:
    """Return why this source object rules out a direct key, or "" if it does not."""
    if not replacements.is_stock(type(src)) or vars(src).keys() & {"hash", "make_ir"}:
        return "its source is no plain ASTSource"
    for position, *_ in src.constants:  # Triton's hash does not say which arguments the constants are for.
        parameter = src.fn.params[position]
        if not parameter.is_constexpr and "constexpr" not in str(src.signature.get(parameter.name)):
            return f"its signature does not call {parameter.name} a constant"
    return ""
