"""Checks whether a ptxas can assemble for a GPU."""

from __future__ import annotations

from knobs.backends.adapters import triton
from knobs.backends.build.errors import BuildError
from knobs.core import registry
from knobs.namespaces import release

# Compute capability: the first CUDA release whose ptxas knows the target as Triton names it (sm_90a, not sm_90),
# and the first PTX version that has it.
_FIRST = {
    70: ((9, 0), 60),
    72: ((9, 1), 61),
    75: ((10, 0), 63),
    80: ((11, 0), 70),
    86: ((11, 1), 71),
    87: ((11, 4), 74),
    88: ((13, 0), 90),
    89: ((11, 8), 78),
    90: ((12, 0), 80),
    100: ((12, 8), 86),
    101: ((12, 8), 86),
    103: ((12, 9), 88),
    107: ((13, 4), 90),
    110: ((13, 0), 90),
    120: ((12, 8), 87),
    121: ((12, 9), 88),
}
_DROPPED_IN_13 = frozenset({50, 52, 53, 60, 61, 62, 70, 72, 101})
_VARIABLES = {"ptxas": "TRITON_PTXAS_PATH", "ptxas_blackwell": "TRITON_PTXAS_BLACKWELL_PATH"}


def assembler_for(capability: int) -> str:
    """Return the knob of the `nvidia` namespace that Triton reads to assemble for a GPU."""
    return "ptxas_blackwell" if triton.uses_second_ptxas(capability) else "ptxas"


def deciding_knob(capability: int) -> str:
    """Return the knob to change for another assembler: `ptxas_blackwell` follows `ptxas` while only that one is set."""
    is_set = {knob: registry.find(f"nvidia.{knob}").top().origin != "default" for knob in _VARIABLES}
    return "ptxas" if is_set["ptxas"] and not is_set["ptxas_blackwell"] else assembler_for(capability)


def check_ptxas(path: str, version: str, capability: int, knob: str = "ptxas") -> None:
    """Raise unless the ptxas of CUDA `version`, chosen by `nvidia.<knob>`, supports `capability`."""
    have = tuple(int(part) for part in version.split(".")[:2])
    fix = f"Set nvidia.{knob} ({_VARIABLES[knob]}) to the ptxas of"
    if have >= (13, 0) and capability in _DROPPED_IN_13:
        raise BuildError(
            f"ptxas {version} ({path}) is too new for sm_{capability}, which CUDA 13 dropped. {fix} CUDA 12."
        )
    # A GPU that is not in the table is newer than its family's first member.
    need = _FIRST.get(capability, _FIRST.get(capability // 10 * 10, ((0, 0), 0)))[0]
    if have < need:
        wanted = f"{need[0]}.{need[1]}"
        raise BuildError(
            f"ptxas {version} ({path}) is too old for sm_{capability}, which needs ptxas {wanted} or later. "
            f"{fix} CUDA {wanted} or later, or unset it if Triton bundles one that is new enough."
        )


def check_ptx_version(ptx_version: int, capability: int) -> None:
    """Raise if a kernel's `ptx_version` option is from before `capability`."""
    if capability not in _FIRST:
        return
    need = _FIRST[capability][1]
    if ptx_version < need:
        raise BuildError(
            f"ptx_version={ptx_version} is too old for sm_{capability}, which needs {need} or later. "
            "Raise that option of the kernel, or leave it out."
        )


def unknown_to_triton(version: str) -> BuildError:
    """Return the error for a ptxas whose PTX version this Triton does not know."""
    age = "old" if int(version.partition(".")[0]) < 10 else "new"
    return BuildError(
        f"ptxas {version} is too {age} for Triton {release.full_version()}, which does not know its PTX version. Unset "
        f"nvidia.ptxas ({_VARIABLES['ptxas']}) to use the one that Triton bundles, or name one of its CUDA release."
    )
