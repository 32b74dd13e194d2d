"""Gives the C half all that it reads and calls: the `SETTINGS` of work.h."""

from __future__ import annotations

import functools
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.kernels.guards import ABSENT
from knobs.backends.launch import decorators, function, known, lookups, memos
from knobs.backends.launch.known import Args, Kwargs
from knobs.backends.launch.path import ShortPath
from knobs.backends.launch.reasons import say
from knobs.core import state


def settings_for(
    path: ShortPath, surroundings: memos.CachedRead, tuners_cache: memos.CachedRead, picks: type
) -> Kwargs:
    """Return the settings of the C half.

    For a function, `surroundings` reads `triton.knobs.runtime`, the knobs that `run` makes options of, the driver and
    `device_caches`. `picks` is the subclass of `dict` that an autotuner's `cache` is.
    """

    def elsewhere(run: Any, kernel: Any, args: Args, kwargs: Kwargs, grid: Any) -> Any:
        """Launch through a `run` that the short path does not stand in for, and log that."""
        reason = getattr(run, "__func__", "it has another `run`")
        if path.known[0] and reason not in path.known:
            say(kernel, reason)
        return run(*args, **kwargs) if grid is ABSENT else run(*args, grid=grid, warmup=False, **kwargs)

    return {
        **dict.fromkeys(("absent", "tensor", "parameter", "size", "torchs_device", "quick_device"), ABSENT),
        "chain": getattr(triton.settings(), "HookChain", None),
        "compiled_kernel": triton.compiler().CompiledKernel,
        "picks": picks,
        "all_kwargs": decorators.known_all_kwargs(triton.autotuner().Config),
        "config_options": known.CONFIG_OPTIONS,
        "inspects": hasattr(triton.settings().runtime, "add_stages_inspection_hook"),
        "known": path.known,
        "steps_for": path.steps_for,
        "plan_type": function.Plan,
        "plan_for": function.plan_for,
        "names_type": decorators.Names,
        "names_for": decorators.names_for,
        "dtype_texts": decorators.DtypeTexts(),
        "own_rules": function.OwnRules(),
        "constant_facts": function.FactMakers(are_constants=True),
        "argument_facts": function.FactMakers(are_constants=False),
        "changed": functools.partial(function.changed, triton.language().constexpr),
        "local_writes": state.local_writes,
        "surroundings": surroundings,
        "tuners_cache": tuners_cache,
        "renew": memos.renew,
        "lookups": lookups.known,
        "study": lookups.study,
        "learn": function.learn,
        "methods": path.methods,
        "say": say,
        "elsewhere": elsewhere,
    }
