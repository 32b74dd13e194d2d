"""Launches and tunes a kernel under the rules that are for it. Until there is a rule, a launch pays nothing."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

from knobs.backends.bridge.patching import Patches
from knobs.core import rules, state

_local_writes = state.local_writes.get


def apply(patches: Patches) -> None:
    launches = patches.branch()

    def follow(_: object) -> None:
        if rules.everything() and not launches.applied:
            function = sys.modules["triton.runtime.jit"].JITFunction
            tuner = sys.modules["triton.runtime.autotuner"].Autotuner
            launches.set(function, "run", _Run(function.run, operator.attrgetter("__name__")))
            launches.set(tuner, "run", _Run(tuner.run, operator.attrgetter("base_fn.__name__")))

    patches.observe(follow, lambda _: False)
    follow(None)


class _Run:
    """`run`, which is Triton's own for a kernel that no rule is for: a wrapper would pass all arguments on again."""

    def __init__(self, stock: Callable[..., Any], name_of: Callable[[Any], str]) -> None:
        @functools.wraps(stock)
        def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            with rules.applied(name_of(kernel)):
                return stock(kernel, *args, **kwargs)

        self._stock, self._ruled, self._name_of = stock, run, name_of

    def __get__(self, kernel: Any, cls: type | None = None) -> Callable[..., Any]:
        if kernel is None:
            return self._ruled
        plain = rules.view_of(self._name_of(kernel)) is None and _local_writes() is None
        return MethodType(self._stock if plain else self._ruled, kernel)
