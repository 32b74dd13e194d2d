"""The Python half of the short path through `@triton.autotune` and `@triton.heuristics`."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

from knobs.backends.adapters import triton
from knobs.backends.launch.known import CONFIG_OPTIONS, UNSHARED, names_in


class Names(NamedTuple):
    """What the C half knows of one autotuner or one set of heuristics, while its `arg_names` stay the same."""

    arg_names: Any
    places: dict[str, int]
    cache: list[Any]
    """The memo of an autotuner's `cache`."""

    def __reduce__(self) -> Any:
        return UNSHARED


def names_for(kernel: Any) -> Names:
    """Make the `Names` of an autotuner or of heuristics, and keep them on it."""
    places = {name: place for place, name in enumerate(kernel.arg_names)}
    kernel._knobs_names = found = Names(copy.copy(kernel.arg_names), places, [None])
    return found


class DtypeTexts(dict[Any, str]):
    """Maps each dtype to its `str`, which is worked out once."""

    def __missing__(self, dtype: Any) -> str:
        return self.setdefault(dtype, str(dtype))


def known_all_kwargs(config: triton.Config) -> Any:
    """Return `Config.all_kwargs`, if it only adds `CONFIG_OPTIONS` to `kwargs`."""
    method = config.all_kwargs
    return method if names_in(method.__code__) == {"kwargs", *CONFIG_OPTIONS} else None
