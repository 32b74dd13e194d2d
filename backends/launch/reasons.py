"""Says in the log which kernel takes Triton's own way, and why: once for each kernel and reason."""

from __future__ import annotations

from typing import Any

from knobs.backends import log
from knobs.backends.adapters import triton
from knobs.backends.launch.known import UNSHARED

MAX_REASONS = 64  # for one kernel

# By the names that the C half gives them.
_WORDS = {
    "hook": "an inspection hook is set",
    "pre_run_hooks": "it has a pre-run hook",
    "values": "its heuristics are no plain dictionary. The short path goes on beneath them",
    "too_many": "the call has more than 500 values",
}


class _Said(set[Any]):
    """The reasons that have been logged for a kernel. A copy of the kernel starts without them."""

    def __reduce__(self) -> Any:
        return UNSHARED


def say(kernel: Any, reason: Any) -> None:
    """Log once why a kernel does not take the short path.

    The `reason` is a text, the type of an argument, or a `run` function that is not Triton's.
    """
    said = getattr(kernel, "_knobs_said", ())
    if reason in said or len(said) >= MAX_REASONS or not hasattr(kernel, "__dict__"):
        return None
    vars(kernel)["_knobs_said"] = _Said((*said, reason))
    name = getattr(triton.function_of(kernel), "__name__", kernel)
    if isinstance(reason, type):
        reason = f"the short path does not know an argument of type {reason.__name__} in this place"
    code = getattr(reason, "__code__", None)
    if code:
        place = f"{code.co_filename}:{code.co_firstlineno}"
        return log.info("%s has another `run` (%s). The short path goes on where that calls Triton's", name, place)
    return log.info("%s takes Triton's own launch path: %s", name, _WORDS.get(reason, reason))
