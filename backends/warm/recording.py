"""Writes each variant that a program uses to the file that `cache.record` names."""

from __future__ import annotations

import functools
import os
import re
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from knobs.backends.disk.deadlines import reraise_interruption
from knobs.backends.kernels import targets
from knobs.backends.kernels.compiling import Compile
from knobs.backends.kernels.snapshot import Snapshot
from knobs.backends.warm import record
from knobs.backends.workers.definitions import Describer
from knobs.backends.workers.values import is_large, reference
from knobs.core import rules
from knobs.core.errors import KnobError, warn_once
from knobs.core.printable import has_password

_DIGESTS = re.compile(r"[0-9a-f]{64}(,|$)")  # how a knob that names files stands in the key


class Recorder:
    def __init__(self, path: str) -> None:
        self._writer = record.Writer(path)
        self._seen: weakref.WeakKeyDictionary[Any, set[Any]] = weakref.WeakKeyDictionary()

    def launched(
        self, function: Any, args: Any, kwargs: dict[str, Any], kernel: Any, role: str | None, knobs: Snapshot | None
    ) -> bool:
        """Record a launch, and say whether it was new.

        In an autotuned call, `role` is "candidate" or "winner". `kernel` is `None` for a candidate that is only listed,
        and `knobs` for a launch that compiled nothing.
        """
        if kernel is not None:
            # One compiled kernel serves calls that differ only in the size of a tensor, where AMD's need two.
            traits, seen = (role, *_sizes((*args, *kwargs.values()))), self._seen.setdefault(kernel, set())
            if traits in seen:
                return False
            seen.add(traits)

        def describe(describer: Describer) -> record.Line:
            parameters, encoder = {each.name: each for each in function.params}, describer.encoder
            bound = function.signature.bind(*args, **{name: kwargs[name] for name in kwargs if name in parameters})
            return {
                "arguments": {
                    name: encoder.constant(value) if parameters[name].is_constexpr else encoder.argument(value)
                    for name, value in bound.arguments.items()
                },
                "options": {name: encoder.constant(kwargs[name]) for name in sorted(kwargs.keys() - parameters.keys())},
                **({"autotune": role} if role else {}),
            }

        self._write(function, None, None if role == "candidate" else kernel, describe, knobs)
        return True

    def compiled(self, call: Compile, kernel: Any) -> None:
        """Record a direct `triton.compile`, such as Inductor's."""
        src, options = call.src, call.options

        def describe(describer: Describer) -> record.Line:
            constant = describer.encoder.constant
            if isinstance(src, str):
                with open(src, encoding="utf-8") as file:
                    source = {"file": os.path.basename(src), "text": file.read()}
            else:
                source = {field: constant(dict(getattr(src, field))) for field in ("signature", "constants", "attrs")}
                source["class"] = next(filter(None, map(reference, type(src).__mro__)))
            return {"source": source, "options": {name: constant(value) for name, value in _chosen(options, kernel)}}

        self._write(None if isinstance(src, str) else src.fn, call.target, kernel, describe, call.snapshot)

    def _write(
        self,
        function: Any,
        target: Any,
        kernel: Any,
        describe: Callable[[Describer], record.Line],
        knobs: Snapshot | None,
    ) -> None:
        name = kernel.name if function is None else function.__name__
        try:
            describer = Describer(function)
            call, definition = describe(describer), describer.definition()
            target = target or sys.modules["triton.runtime.driver"].driver.active.get_current_target()
            with rules.applied(name):
                knobs = Snapshot(of=knobs)
            variant = {
                "variant": name,
                "of": definition["definition"],
                **call,
                **_knobs(knobs),
                "target": targets.name_of(target.backend, target.arch),
            }
            if key := getattr(kernel, "__dict__", {}).get("hash"):  # An asynchronous compile has none yet.
                variant["hash"] = key
            self._writer.add(definition, variant)
        except Exception as error:  # A record is not worth a job.
            reraise_interruption(error)
            cause = str(error) if isinstance(error, KnobError | OSError) else f"{type(error).__name__}: {error}"
            warn_once(("record", cause), f"cache.record: {self._writer.path} lacks kernel {name}: {cause}")


@functools.lru_cache(8)
def recorder(path: str) -> Recorder:
    return Recorder(path)


def _sizes(values: Iterable[Any]) -> Iterable[bool]:
    for value in values:
        if hasattr(value, "data_ptr"):
            yield is_large(value)
        elif isinstance(value, tuple):
            yield from _sizes(value)


def _chosen(options: dict[str, Any] | None, kernel: Any) -> list[tuple[str, Any]]:
    """Options that a backend has filled in would tie the variant to its target, and to this machine's paths."""
    if not options or "backend_name" not in options:
        return list((options or {}).items())
    usual = vars(sys.modules["triton.compiler.compiler"].make_backend(kernel.metadata.target).parse_options({}))
    return [(name, value) for name, value in options.items() if name not in usual or usual[name] != value]


def _knobs(snapshot: Snapshot) -> record.Line:
    """Those of every backend, since the record may warm another. A knob that names a file keeps its digest too."""
    texts, contents = {}, {}
    for name, key_text, layer, _ in snapshot.key:
        if layer.origin != "default":
            text = layer.slot.knob.to_env(layer.setting())
            texts[name] = None if has_password(text) else text and (text[0] or "")
            if _DIGESTS.match(key_text):
                contents[name] = key_text
    return {"knobs": texts, **({"contents": contents} if contents else {})}
