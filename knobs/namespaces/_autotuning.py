"""How `@triton.autotune` picks and remembers configurations."""

from __future__ import annotations

from knobs.core.hooks import env_hook
from knobs.core.kinds import env_bool, env_choice, env_opt_bool, env_str
from knobs.core.lean import TYPE_CHECKING
from knobs.core.paths import env_opt_path, env_path_list
from knobs.core.quantities import env_duration
from knobs.namespaces.base import triton_namespace

if TYPE_CHECKING:
    from collections.abc import Callable

    from knobs.namespaces.protocols import AutotuneListener


class autotuning_knobs(triton_namespace):
    """How `@triton.autotune` picks and remembers configurations."""

    _per_kernel = True

    cache = env_bool("TRITON_CACHE_AUTOTUNING", help="Keep the results of autotuning on disk, and reuse them.")
    print = env_bool("TRITON_PRINT_AUTOTUNING", help="Print the winner and the time taken after each tuning.")
    listener: env_hook[AutotuneListener] = env_hook(
        releases="3.8+", help="Called after each choice with the winner, the timings and whether they were reused."
    )
    dir = env_opt_path(
        "KNOBS_AUTOTUNING_DIR", help="The folder of saved results. Unset, it is `autotune` in `cache.dir`."
    )
    tag = env_str(
        "KNOBS_AUTOTUNING_TAG",
        help="Any text, such as the hash of a framework's configuration. A result serves only the tag that it was "
        "tuned under.",
    )
    presets = env_path_list(
        "KNOBS_AUTOTUNING_PRESETS",
        help="Files from `knobs tune export --preset`, or folders of them. They count in this order, and before those "
        "that libraries ship.",
    )
    presets_enabled = env_bool(
        "KNOBS_AUTOTUNING_PRESETS_ENABLED",
        True,
        help="Let a preset answer a key that has no result. False ignores them all, also those that libraries ship.",
    )
    on_miss = env_choice(
        "KNOBS_AUTOTUNING_ON_MISS",
        "tune",
        ("tune", "warn", "error", "first", "nearest", "background"),
        help="What a call does that has no result: tune; warn and tune; raise; run the first candidate that fits; run "
        "the winner of the nearest tuned key; or do that while the others compile, and tune in a later call.",
    )
    search = env_choice(
        "KNOBS_AUTOTUNING_SEARCH",
        "race",
        ("race", "exhaustive"),
        help="How candidates are timed after `install()`: race drops the clear losers early; exhaustive benchmarks "
        "each in full, as Triton does.",
    )
    progress = env_bool(
        "KNOBS_AUTOTUNING_PROGRESS",
        True,
        help="Show one line of progress once tuning has taken a few seconds. Only a terminal gets it.",
    )
    restore = env_bool(
        "KNOBS_AUTOTUNING_RESTORE",
        True,
        help="Copy what a kernel may write before it is tuned, and put it back, so that tuning changes no data.",
    )
    check = env_opt_bool(
        "KNOBS_AUTOTUNING_CHECK",
        help="Compare what the candidates write, and let none win that differs from most of them. Unset, each new "
        "tuning is checked. True also checks stored results and guesses, and warns where it cannot judge.",
    )
    together = env_choice(
        "KNOBS_AUTOTUNING_TOGETHER",
        "off",
        ("off", "share", "lockstep"),
        help="Ranks tune as one and take the same winner: share divides the candidates among them; lockstep, for "
        "kernels that communicate, runs every candidate on every rank in step.",
    )
    group: env_hook[Callable[[], object]] = env_hook(
        help="Returns the group of ranks for `together` and `sync()`. Unset, they use torch's default group."
    )
    timeout = env_duration(
        "KNOBS_AUTOTUNING_TIMEOUT",
        "10m",
        min=0.001,
        max=604800,
        help="How long a rank waits for the others, in `sync()` and at each step of tuning together; a "
        "thread for another that tunes the same kernel; and a launch for a worker that compiles one candidate.",
    )
