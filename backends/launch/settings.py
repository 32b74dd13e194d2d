"""Gives the C half all that it reads and calls: the `SETTINGS` of work.h."""

from __future__ import annotations

import functools
from typing import Any

from knobs.backends.launch import decorators, function, known, lookups, memos
from knobs.backends.launch.reasons import say
from knobs.backends.launch.triton_parts import ABSENT, Args, Kwargs, TritonParts
from knobs.core import state


def settings_for(triton: TritonParts, layers: list[Any], runs: list[Any]) -> Kwargs:
    """`layers` and `runs` are those of the `ShortPath`."""

    def elsewhere(run: Any, kernel: Any, args: Args, kwargs: Kwargs, grid: Any) -> Any:
        reason = getattr(run, "__func__", "it has another `run`")
        if runs[0] and reason not in getattr(kernel, "_knobs_said", ()):
            say(kernel, reason)
        return run(*args, **kwargs) if grid is ABSENT else run(*args, grid=grid, warmup=False, **kwargs)

    return {
        **dict.fromkeys(("absent", "tensor", "parameter", "size", "torchs_device", "quick_device"), ABSENT),
        "chain": getattr(triton.knobs, "HookChain", None),
        "compiled_kernel": triton.compiled_kernel,
        "picks": triton.picks,
        "all_kwargs": decorators.known_all_kwargs(triton.config),
        "config_options": known.CONFIG_OPTIONS,
        "inspects": hasattr(triton.knobs.runtime, "add_stages_inspection_hook"),
        "runs": runs,
        "plan_type": function.Plan,
        "plan_for": function.plan_for,
        "names_type": decorators.Names,
        "names_for": decorators.names_for,
        "dtype_texts": decorators.DtypeTexts(),
        "own_rules": function.OwnRules(),
        "constant_facts": function.FactMakers(triton, are_constants=True),
        "argument_facts": function.FactMakers(triton, are_constants=False),
        "changed": functools.partial(function.changed, triton.constexpr),
        "local_writes": state.local_writes,
        "surroundings": triton.surroundings,
        "tuners_cache": triton.tuners_cache,
        "renew": memos.renew,
        "lookups": lookups.known,
        "study": lookups.study,
        "learn": functools.partial(function.learn, triton),
        "layers": layers,
        "say": say,
        "elsewhere": elsewhere,
    }
