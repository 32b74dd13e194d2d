"""Spares a launch the properties that knobs puts on Triton's objects, while nothing that they go by has changed.

A *place* is a dictionary or a class, and a key in it. At each launch the C half looks whether each place still holds
the very same object, which is several times quicker than a property. Under a `local` it reads afresh.
"""

from __future__ import annotations

from typing import Any

from knobs.backends.launch.triton_parts import ABSENT, Source


def renew(source: Source, memo: list[Any], kernel: Any) -> Any:
    """Read, and leave `(value, kernel, its class, (where, key, object), ...)` in the memo.

    The value is `ABSENT` if it would not last. The kernel is there because a copy of it shares the memo.
    """
    # The places come first, so a write by another thread during the read spoils the memo.
    seen = [
        (where, key, where.get(key, ABSENT) if type(where) is dict else getattr(where, key, ABSENT))
        for where, key in source.places(kernel)
    ]
    value = source.read(kernel)
    memo[0] = (value if source.lasts(kernel, value) else ABSENT, kernel, type(kernel), *seen)
    return value
