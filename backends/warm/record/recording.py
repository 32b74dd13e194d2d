"""Writes each variant that a program uses to the file that `cache.record` names."""

from __future__ import annotations

import functools
import os
import re
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from knobs.backends.adapters import triton
from knobs.backends.disk.deadlines import reraise_interruption
from knobs.backends.kernels import front_end, replacements, targets
from knobs.backends.kernels.compiling import Compile
from knobs.backends.kernels.front_end import Output
from knobs.backends.kernels.in_memory import own_attribute
from knobs.backends.kernels.key import Key, Use
from knobs.backends.kernels.snapshot import Snapshot
from knobs.backends.kernels.source_key import SourceKey
from knobs.backends.kernels.sources import chains
from knobs.backends.warm.record import parts, record_file, tuners
from knobs.backends.warm.record.definitions import Describer
from knobs.backends.warm.record.values import Encoder, is_large, reference
from knobs.core import rules
from knobs.core.errors import KnobError, warn_once
from knobs.core.printable import has_password

_DIGESTS = re.compile(r"[0-9a-f]{64}(,|$)")  # how a knob that names files stands in the key


class Call(NamedTuple):
    """A call of `triton.compile`, made or not. `kernel` is its result, if that is at hand."""

    src: triton.Source
    options: dict[str, Any] | None
    kernel: Any = None


class Recorder:
    """Adds the variants that this process uses to one record, each once."""

    def __init__(self, path: str) -> None:
        self._writer = record_file.Writer(path)
        self._seen: weakref.WeakKeyDictionary[Any, set[Any]] = weakref.WeakKeyDictionary()

    def launched(
        self,
        function: triton.JITFunction,
        args: Any,
        kwargs: dict[str, Any],
        call: Call,
        role: str | None,
        knobs: Snapshot | None,
        tuner: triton.Autotuner | None = None,
    ) -> bool:
        """Record a launch, and return whether it was new.

        In an autotuned call, `role` is "candidate" or "winner", and `tuner` is given for the launch that it chose.
        `knobs` is `None` for a launch that compiled nothing.
        """
        if call.kernel is not None:
            # One compiled kernel serves calls that differ only in the size of a tensor, where AMD's need two.
            traits = (role, *_which_are_large((*args, *kwargs.values())))
            seen = self._seen.setdefault(call.kernel, set())
            if traits in seen:
                return False
            seen.add(traits)

        def describe(describer: Describer) -> record_file.Line:
            parameters, encoder = {each.name: each for each in function.params}, describer.encoder
            bound = function.signature.bind(*args, **{name: kwargs[name] for name in kwargs if name in parameters})
            read = chains(function.src)
            return {
                "arguments": {
                    name: parts.encode(encoder, value, read.get(name, []))
                    if parameters[name].is_constexpr
                    else encoder.argument(value)
                    for name, value in bound.arguments.items()
                },
                "options": {name: encoder.option(kwargs[name]) for name in sorted(kwargs.keys() - parameters.keys())},
                **({"autotune": role} if role else {}),
                **({"tuner": tuners.describe(tuner)} if tuner is not None else {}),
            }

        debug = kwargs.get("debug", function.debug)
        self._write(function, None, call._replace(options={**kwargs, "debug": debug}), describe, knobs)
        return True

    def compiled(self, call: Compile, kernel: triton.CompiledKernel) -> None:
        """Record a direct `triton.compile`, such as Inductor's."""
        src, options = call.src, dict(_chosen(call.options, kernel))

        def describe(describer: Describer) -> record_file.Line:
            encoder = describer.encoder
            if isinstance(src, str):
                with open(src, encoding="utf-8") as file:
                    source = {"file": os.path.basename(src), "text": file.read()}
            else:
                source = {name: encoder.table(dict(getattr(src, name))) for name in ("signature", "constants", "attrs")}
                source["class"] = next(filter(None, map(reference, type(src).__mro__)))
            return {"source": source, "options": {name: encoder.option(value) for name, value in options.items()}}

        function = None if isinstance(src, str) else src.fn
        self._write(function, call.target, Call(src, options, kernel), describe, call.snapshot)

    def _write(
        self,
        function: triton.JITFunction | None,
        target: triton.Target | None,
        call: Call,
        describe: Callable[[Describer], record_file.Line],
        knobs: Snapshot | None,
    ) -> None:
        """Add a variant and its definition to the record. A failure is only a warning."""
        name = call.kernel.name if function is None else function.__name__
        try:
            describer = Describer(function)
            described, definition = describe(describer), describer.definition()
            target = target or triton.current_target()
            variant = {"variant": name, "of": definition["definition"], **described}
            with rules.applied(name):
                variant |= _knobs(Key(Snapshot(of=knobs)))
                variant["target"] = targets.name_of(target.backend, target.arch)
                if function is not None and call.src is not None:
                    variant |= _front_end(call, target, describer.encoder, described.get("autotune") == "candidate")
            # A candidate's line is the same whether it ran or was only listed. An asynchronous compile has no key yet.
            if described.get("autotune") != "candidate":
                key = own_attribute(call.kernel, "hash")
                if key:
                    variant["hash"] = key
            self._writer.add(definition, variant)
        except _Rejected:
            pass
        except Exception as error:  # A record is not worth a job.
            reraise_interruption(error)
            cause = str(error) if isinstance(error, KnobError | OSError) else f"{type(error).__name__}: {error}"
            warn_once(("record", cause), f"cache.record: {self._writer.path} lacks kernel {name}: {cause}")


class _Rejected(Exception):
    """The front end refuses a candidate that was only listed, so there is nothing to warm."""


def _front_end(call: Call, target: triton.Target, encoder: Encoder, is_candidate: bool) -> record_file.Line:
    """Return the digest of the front end's output; and the output too, if the rest of the line cannot reproduce it."""
    usual = triton.default_options(target)
    options = {name: value for name, value in (call.options or {}).items() if name in usual and value is not None}
    source = SourceKey(call.src, target, Snapshot().options() | options)
    holds_output = not encoder.is_complete or bool(replacements.in_front_end())
    if is_candidate and source.is_direct and not holds_output:  # Its key says all, and spares running the front end.
        return {}
    stored = own_attribute(call.kernel, "asm", {}).get("source")
    try:
        output = source.output() if stored is None else Output(stored)
    except Exception:
        if is_candidate and holds_output:
            raise _Rejected from None
        return {}
    if not holds_output:
        return {"front_end": output.digest}
    if has_password(output.anonymous):
        raise KnobError("its IR holds a URL with a password.")
    held = {
        "text": output.anonymous,
        "interface": front_end.interface_of(call.src),
        "hash": source.hash if source.is_direct else None,
        "options": {name: encoder.option(value) for name, value in options.items()},
    }
    return {"front_end": output.digest, "output": held}


@functools.lru_cache(8)
def recorder(path: str) -> Recorder:
    """Return the one recorder for this path."""
    return Recorder(path)


def _which_are_large(values: Iterable[Any]) -> Iterable[bool]:
    """Yield, for each tensor among the values, whether it is too large for 32-bit addresses."""
    for value in values:
        if hasattr(value, "data_ptr"):
            yield is_large(value)
        elif isinstance(value, tuple):
            yield from _which_are_large(value)


def _chosen(options: dict[str, Any] | None, kernel: triton.CompiledKernel) -> list[tuple[str, Any]]:
    """Return the options that the caller chose.

    Those that a backend filled in hold its target and this machine's paths.
    """
    if not options or "backend_name" not in options:
        return list((options or {}).items())
    usual = triton.default_options(kernel.metadata.target)
    return [(name, value) for name, value in options.items() if name not in usual or usual[name] != value]


def _knobs(key: Key) -> record_file.Line:
    """Return the set knobs of every backend, since the record may warm another.

    One that names a file has its digest.
    """
    texts, contents = {}, {}
    for item in key.select(Use.RECORD):
        if item.source is not None and item.source.origin != "default":
            text = item.source.slot.knob.to_env(item.source.setting())
            texts[item.name] = None if has_password(text) else text and (text[0] or "")
            if _DIGESTS.match(item.text):
                contents[item.name] = item.text
    return {"knobs": texts, **({"contents": contents} if contents else {})}
