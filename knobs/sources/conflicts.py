"""Settings of ours that contradict each other. Other namespaces define a `conflicts` method."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any

from knobs.core import registry
from knobs.core.errors import KnobValueError


def _both(one: Any, other: Any) -> bool:
    return bool(one and other)


def _without(one: Any, other: Any) -> bool:
    return bool(one and not other)


def _is_set(name: str) -> bool:
    return registry.find(name).top()[0] != "default"


def _same_folder(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


# Two knobs, the test of their values, and what follows if it is true.
RULES: list[tuple[str, str, Callable[[Any, Any], bool], str]] = [
    (
        "runtime.interpret",
        "runtime.backend",
        lambda interpret, backend: interpret and backend == "cpu",
        "the interpreter runs the kernels, so the CPU backend never does. Choose one.",
    ),
    (
        "runtime.interpret",
        "compilation.dump_ir",
        _both,
        "the interpreter compiles nothing, so nothing is dumped. Turn one off.",
    ),
    (
        "compilation.disable_line_info",
        "compilation.use_ir_loc",
        _both,
        "without line information there are no lines to point at the IR. Unset one.",
    ),
    (
        "compilation.disable_line_info",
        "compilation.dump_ir_extract_di_local_variables",
        _both,
        "local variables are described only along with line information. Turn one off.",
    ),
    (
        "compilation.override",
        "cache.override_dir",
        lambda override, folder: override and not os.path.isdir(folder),
        "that folder does not exist, so nothing is overridden. Name the folder that has the edited stages.",
    ),
    (
        "language.force_disable_fp_fusion",
        "language.default_fp_fusion",
        lambda never, default: never and default and _is_set("language.default_fp_fusion"),
        "fusion is both forbidden and asked for. Unset one.",
    ),
    (
        "amd.swap_mir_enable_misched",
        "amd.swap_mir",
        _without,
        "the first applies only to MIR that the second swaps in. Set both or neither.",
    ),
    (
        "cache.dir",
        "cache.layers",
        lambda folder, layers: any(_same_folder(folder, layer) for layer in layers),
        "a layer is read-only, yet this one is the folder that is written to. Take it out of the layers.",
    ),
    (
        "redis.url",
        "redis.host",
        lambda url, host: bool(url) and _is_set("redis.host"),
        "the URL decides, so the host has no effect. Unset one.",
    ),
    (
        "redis.url",
        "redis.port",
        lambda url, port: bool(url) and _is_set("redis.port"),
        "the URL decides, so the port has no effect. Unset one.",
    ),
    (
        "compilation.always_compile",
        "cache.on_miss",
        lambda always, on_miss: always and on_miss == "error",
        "one demands a compile of every kernel, and the other forbids any. Unset one.",
    ),
]


def contradictions() -> Iterator[tuple[str, str]]:
    """The first knob's name and a message, for each rule that the present settings break."""
    for first, second, test, consequence in RULES:
        try:
            broken = test(registry.find(first).read(), registry.find(second).read())
        except KnobValueError:
            continue  # it is reported as invalid
        if broken:
            yield first, f"{first} and {second} contradict each other: {consequence}"
