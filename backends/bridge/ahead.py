"""Compiles the candidates of an autotuned kernel ahead of their launches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from knobs.backends.workers.compiles import Compiles, InPlace


def compile_ahead(tuner: Any, configs: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Compiles:
    """`args` and `kwargs` are those of `tuner.run`. Nothing is launched."""
    return InPlace(configs)
