"""What Linux says of this machine's processor."""

from __future__ import annotations

import functools
import itertools


@functools.cache
def cpuinfo() -> list[str]:
    """Return the lines of `/proc/cpuinfo` for the first core."""
    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
            return list(itertools.takewhile(str.strip, lines))
    except OSError:
        return []


def field(*labels: str) -> str:
    """Return the first field of `cpuinfo` that has one of these labels, which differ between architectures."""
    fields = (line.partition(":") for line in cpuinfo())
    return next((text.strip() for label, _, text in fields if label.strip() in labels), "")
