"""Keeps what a launch reads through our properties on Triton's objects, until one of their inputs changes.

The C half checks the inputs' guards at each launch, which is several times quicker than calling a property. Under a
`local` it reads afresh.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from knobs.backends.kernels.guards import ABSENT, Guard

WatchedKeys = list[tuple[Any, Any]]
"""Each is a dictionary with a key, or an object with an attribute's name."""


class CachedRead(NamedTuple):
    """Something that a launch reads of a kernel, and keeps a memo of."""

    read: Callable[[Any], Any]
    inputs: Callable[[Any], WatchedKeys]
    is_stable: Callable[[Any, Any], bool]
    """Gets the kernel and what was read, and tells whether those inputs are all that it goes by, as things are."""


def renew(source: CachedRead, memo: list[Any], kernel: Any) -> Any:
    """Read a value, and leave `(value, kernel, its class, guards)` in the memo.

    The value is `ABSENT` if it would not last. The kernel is there because a copy of it shares the memo.
    """
    # The guards come first, so a write by another thread during the read spoils the memo.
    guards = tuple(Guard(holder, key).for_c(exact=True) for holder, key in source.inputs(kernel))
    value = source.read(kernel)
    kept = value if source.is_stable(kernel, value) else ABSENT
    memo[0] = (kept, kernel, type(kernel), guards)
    return value
