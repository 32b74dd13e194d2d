"""Settings of ours that contradict each other. Other namespaces define a `conflicts` method."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from knobs.core import registry
from knobs.core.errors import KnobValueError


def _value(name: str) -> Any:
    """Return a knob's value, or `None` if it is invalid."""
    try:
        return registry.find(name).read()
    except KnobValueError:
        return None  # it is reported as invalid


def _is_set(name: str) -> bool:
    return registry.find(name).top().origin != "default" and _value(name) is not None


def contradictions() -> Iterator[tuple[str, str, str]]:
    """Yield each two built-in knobs that contradict each other now, and what follows from it.

    Other namespaces define a `conflicts` method.
    """
    one, other = "runtime.interpret", "runtime.backend"
    if _value(one) and _value(other) == "cpu":
        yield one, other, "the interpreter runs the kernels, so the CPU backend never does. Choose one."
    one, other = "runtime.interpret", "compilation.dump_ir"
    if _value(one) and _value(other):
        yield one, other, "the interpreter compiles nothing, so nothing is dumped. Turn one off."
    one, other = "compilation.disable_line_info", "compilation.use_ir_loc"
    if _value(one) and _value(other):
        yield one, other, "without line information there are no lines to point at the IR. Unset one."
    one, other = "compilation.disable_line_info", "compilation.dump_ir_extract_di_local_variables"
    if _value(one) and _value(other):
        yield one, other, "local variables are described only along with line information. Turn one off."
    one, other = "compilation.override", "cache.override_dir"
    if _value(one) and not os.path.isdir(_value(other) or "."):
        fix = "Name the folder that has the edited stages."
        yield one, other, f"that folder does not exist, so nothing is overridden. {fix}"
    one, other = "language.force_disable_fp_fusion", "language.default_fp_fusion"
    if _value(one) and _value(other) and _is_set(other):
        yield one, other, "fusion is both forbidden and asked for. Unset one."
    one, other = "amd.swap_mir_enable_misched", "amd.swap_mir"
    if _value(one) and not _value(other):
        yield one, other, "the first applies only to MIR that the second swaps in. Set both or neither."
    one, other = "cache.dir", "cache.layers"
    if _value(one) and os.path.realpath(_value(one)) in map(os.path.realpath, _value(other) or ()):
        fix = "Take it out of the layers."
        yield one, other, f"a layer is read-only, yet this one is the folder that is written to. {fix}"
    for part in ("host", "port"):
        if _value("redis.url") and _is_set(f"redis.{part}"):
            yield "redis.url", f"redis.{part}", f"the URL decides, so the {part} has no effect. Unset one."
    one, other = "compilation.always_compile", "cache.on_miss"
    if _value(one) and _value(other) == "error":
        yield one, other, "one demands a compile of every kernel, and the other forbids any. Unset one."
