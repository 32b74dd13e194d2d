"""How C and C++ modules are built."""

from __future__ import annotations

from knobs.core.hooks import env_hook
from knobs.core.kinds import env_opt_str
from knobs.core.lean import TYPE_CHECKING
from knobs.core.paths import env_opt_path
from knobs.core.quantities import env_duration
from knobs.namespaces.base import triton_namespace

if TYPE_CHECKING:
    from knobs.namespaces.protocols import BuildImpl


class build_knobs(triton_namespace):
    """How C and C++ modules, such as Triton's launchers, are built."""

    _per_kernel = ("cc", "cflags")

    cc = env_opt_str(
        "CC",
        runs_code=True,
        help="The C compiler, written as for make: `clang`, `ccache gcc -O2`. Unset, the first of gcc, clang and cc.",
    )
    cxx = env_opt_str(
        "CXX", runs_code=True, help="The C++ compiler, written like `cc`. Unset, the first of g++, clang++ and c++."
    )
    cflags = env_opt_str(
        "KNOBS_BUILD_CFLAGS", runs_code=True, help="More arguments for every C build, quoted as in a shell."
    )
    cxxflags = env_opt_str(
        "KNOBS_BUILD_CXXFLAGS", runs_code=True, help="More arguments for every C++ build, quoted as in a shell."
    )
    timeout = env_duration("KNOBS_BUILD_TIMEOUT", 600.0, help="How long one run of the compiler may take; 0 for ever.")
    exec_dir = env_opt_path(
        "KNOBS_BUILD_EXEC_DIR",
        help="Where a module is copied to be loaded if the cache is mounted noexec. Unset, a temporary folder.",
    )
    cudacrt_path = env_opt_path(
        "TRITON_CUDACRT_PATH",
        runs_code=True,
        help="A folder with CUDA's crt headers, added to the include path of each build.",
    )
    cudart_path = env_opt_path(
        "TRITON_CUDART_PATH",
        runs_code=True,
        help="A folder with the CUDA runtime's headers, added to the include path of each build.",
    )
    impl: env_hook[BuildImpl] = env_hook(
        releases="3.4+", help="A function that builds a module in place of the compiler command, and returns its path."
    )

    @property
    def backend_dirs(self) -> set[str]:
        """The extra include folders that are set."""
        return {path for path in (self.cudacrt_path, self.cudart_path) if path}
