"""Checks the GPUs and their drivers."""

from __future__ import annotations

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator

from knobs.backends.doctor.report import Check, from_error
from knobs.backends.doctor.trials import Facts
from knobs.core.environ import getenv
from knobs.namespaces import amd, nvidia

NVIDIA_DEVICE = "/dev/nvidiactl"
AMD_DEVICE = "/dev/kfd"
AMD_NODES = "/sys/class/kfd/kfd/topology/nodes"
_NO_DEVICE, _STUB = 100, 34
_INIT_FAILURES = {
    _STUB: ("is the toolkit's stub, not the driver", "Take its folder out of LD_LIBRARY_PATH and TRITON_LIBCUDA_PATH."),
    802: ("reports that the system is not ready", "Start nvidia-fabricmanager, in the driver's version."),
    803: ("does not match the kernel module", "Reboot after a driver upgrade, and use the host's libcuda."),
    804: ("is for forward compatibility, which this GPU lacks", "Take CUDA's compat folder out of LD_LIBRARY_PATH."),
}


def check_gpus(cuda: Facts) -> list[Check]:
    """Return the checks of NVIDIA's and AMD's drivers and GPUs, with a note if there is no GPU."""
    checks = [*_nvidia(cuda), *_amd()]
    if not any(check.name == "gpu" or check.status == "fail" for check in checks):
        summary = "none found; `knobs run --pretend h100` runs a CUDA program without one"
        checks.append(Check("gpu", "note", summary))
    return checks


def _nvidia(facts: Facts) -> Iterator[Check]:
    """Yield the checks of the NVIDIA driver and its GPUs, from the facts of the trial `cuda`."""
    expected = os.path.exists(NVIDIA_DEVICE) or bool(nvidia.libcuda_path)
    if "path" not in facts:
        if expected:
            yield from_error("driver", facts["error"])
        return
    status = facts.get("status")
    if "error" in facts or status not in (0, _NO_DEVICE):
        general = (f"does not work: {facts.get('error', f'CUDA error {status}')}", "Reinstall it; try `nvidia-smi`.")
        cause, fix = _INIT_FAILURES.get(_STUB if "error 34" in facts.get("error", "") else status or 0, general)
        yield Check("driver", "fail" if expected else "note", f"{facts['path']} {cause}", fix)
        return
    release = re.search(r"\.so\.(\d+\.[\d.]+)$", os.path.realpath(facts["path"]))
    title = f"NVIDIA {release[1]}" if release else "NVIDIA"
    yield Check("driver", "ok", f"{title} for CUDA {facts['cuda'][0]}.{facts['cuda'][1]}, {facts['path']}")
    visible = getenv("CUDA_VISIBLE_DEVICES")
    if not facts["devices"] and visible is not None:
        yield Check(
            "gpu", "note", f"none is visible, with CUDA_VISIBLE_DEVICES={visible!r}", "Unset it to see them all."
        )
    for (name, capability), count in Counter(map(tuple, facts["devices"])).items():
        summary = f"{count} x {name} (sm_{capability})"
        if capability >= 80:
            yield Check("gpu", "ok", summary)
        else:
            fix = "Use a GPU of compute capability 8.0 or later, or the CPU backend."
            yield Check("gpu", "warn" if capability >= 70 else "fail", f"{summary} is older than Triton supports", fix)


def _amd() -> Iterator[Check]:
    """Yield the checks of the AMD GPUs that Linux lists, of their device file and of `amd.libhip_path`."""
    targets: Counter[str] = Counter()
    for path in glob.glob(f"{glob.escape(AMD_NODES)}/*/properties"):
        try:
            with open(path, encoding="ascii", errors="replace") as file:
                match = re.search(r"^gfx_target_version ([1-9]\d*)", file.read(), re.MULTILINE)
        except OSError:  # a GPU that this container was not given
            continue
        if match:
            number = int(match[1])
            targets[f"gfx{number // 10000}{number // 100 % 100:x}{number % 100:x}"] += 1
    for target, count in targets.items():
        yield Check("gpu", "ok", f"{count} x AMD {target}")
    if targets and not os.access(AMD_DEVICE, os.R_OK | os.W_OK):
        fix = "Join the `render` group, or start the container with `--device /dev/kfd --device /dev/dri`."
        yield Check("driver", "fail", f"{AMD_DEVICE} cannot be opened", fix)
    if amd.libhip_path and not os.path.isfile(amd.libhip_path):
        summary = f"amd.libhip_path (TRITON_LIBHIP_PATH) is {amd.libhip_path!r}, which is not a file"
        yield Check("driver", "fail", summary, "Set it to the path of libamdhip64.so, or unset it.")
