"""Keeps what a launch reads through our properties on Triton's objects, until one of their inputs changes.

The C half checks the inputs' guards at each launch, which is several times quicker than calling a property. Under a
`local` it reads afresh.
"""

from __future__ import annotations

from typing import Any

from knobs.backends.kernels.guards import ABSENT, Guard
from knobs.backends.launch.triton_parts import Source


def renew(source: Source, memo: list[Any], kernel: Any) -> Any:
    """Read a value, and leave `(value, kernel, its class, guards)` in the memo.

    The value is `ABSENT` if it would not last. The kernel is there because a copy of it shares the memo.
    """
    # The guards come first, so a write by another thread during the read spoils the memo.
    guards = tuple(Guard(holder, key).for_c(exact=True) for holder, key in source.places(kernel))
    value = source.read(kernel)
    memo[0] = (value if source.lasts(kernel, value) else ABSENT, kernel, type(kernel), guards)
    return value
