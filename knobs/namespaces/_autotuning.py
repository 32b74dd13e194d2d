"""How `@triton.autotune` picks and remembers configurations."""

from __future__ import annotations

from knobs.core.hooks import env_hook
from knobs.core.kinds import env_bool
from knobs.core.lean import TYPE_CHECKING
from knobs.namespaces.base import triton_namespace

if TYPE_CHECKING:
    from knobs.namespaces.protocols import AutotuneListener


class autotuning_knobs(triton_namespace):
    """How `@triton.autotune` picks and remembers configurations."""

    cache = env_bool(
        "TRITON_CACHE_AUTOTUNING", releases="3.4+", help="Keep the results of autotuning on disk, and reuse them."
    )
    print = env_bool(
        "TRITON_PRINT_AUTOTUNING", releases="3.4+", help="Print the winner and the time taken after each tuning."
    )
    listener: env_hook[AutotuneListener] = env_hook(
        releases="3.8+", help="Called after each choice with the winner, the timings and whether they were reused."
    )
