"""Tells the timeline of each compile of `torch.compile`, and `knobs why` of each that repeats an earlier one."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from knobs.backends.adapters import torch
from knobs.backends.bridge.patching import Group, Stage
from knobs.backends.timeline import spans

group = Group(
    "Dynamo's compiles",
    lost="`knobs why` misses the recompiles of torch.compile, and the timeline its time",
    stage=Stage.INSTALLED,
)

# By Dynamo's number for a function, its name and where it is defined. Only the report of a forward has those.
_functions: dict[object, tuple[str, str]] = {}


@group.wrap("torch._dynamo.utils:record_compilation_metrics", ["start_time_ns", "end_time_ns", "metrics", "exc_type"])
def _noting_the_compile(
    original: Callable[..., None],
    start_time_ns: int,
    end_time_ns: int,
    metrics: dict[str, Any],
    exc_type: type[BaseException] | None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Note a compile that Dynamo reports at its end. No frame of knobs is on the stack during the compile itself."""
    original(start_time_ns, end_time_ns, metrics, exc_type, *args, **kwargs)
    report = torch.compile_report(metrics)
    if report is None:
        return
    if report.function:
        _functions[report.number] = report.function, report.defined_at
    function, defined_at = _functions.get(report.number, ("", ""))
    seconds = max(time.time_ns() - start_time_ns, 0) / 1e9
    spans.add_past(spans.GRAPH, f"backward of {function}" if report.is_backward else function, seconds)
    if report.failed_guard and function:
        from knobs.backends.why import recompiles

        recompiles.add(function, defined_at, report.failed_guard, seconds, gave_up=exc_type is not None)
