"""The CPU backend."""

from __future__ import annotations

from knobs.core.kinds import env_bool, env_int, env_opt_bool, env_opt_int, env_str
from knobs.namespaces.base import triton_namespace


class cpu_knobs(triton_namespace, in_key=True):
    """The backend that runs kernels on the CPU."""

    _backend = "cpu"
    _per_kernel = ("threads",)

    threads = env_opt_int(
        "KNOBS_CPU_THREADS",
        min=1,
        max=1024,
        in_key="it is read at each launch",
        help="The most threads that run a grid. Unset, one for each core that the process may use.",
    )
    opt_level = env_int(
        "KNOBS_CPU_OPT_LEVEL", 2, min=0, max=3, help="The C compiler's optimisation level for kernels, 0 to 3."
    )
    arch = env_str(
        "KNOBS_CPU_ARCH",
        "native",
        help="The processor to compile for: native, generic, or a name that the C compiler knows, such as x86-64-v3.",
    )
    fast_math = env_bool(
        "KNOBS_CPU_FAST_MATH",
        help="Divide by multiplying with a reciprocal, and ignore NaN in minima and maxima and the sign of zero.",
    )
    check_bounds = env_opt_bool(
        "KNOBS_CPU_CHECK_BOUNDS",
        help="Unset, a store or atomic outside a kernel's tensors raises. If true, so does a load; if false, nothing.",
    )
