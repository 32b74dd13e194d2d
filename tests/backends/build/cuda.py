"""A described NVIDIA driver, for machines that have none."""

import re
from pathlib import Path

from knobs.namespaces import release
from tests.backends.build.sources import shared_library


def described_libcuda(folder, *, capability=90, version=12080, init=0, devices=1):
    """A libcuda.so.1 that answers questions about itself. Whatever else Triton's driver module uses only links."""
    answers = f"""
    int cuInit(unsigned flags) {{ return {init}; }}
    int cuDriverGetVersion(int *out) {{ *out = {version}; return 0; }}
    int cuDeviceGetCount(int *out) {{ *out = {devices}; return 0; }}
    int cuDeviceGet(int *out, int index) {{ *out = index; return 0; }}
    int cuDeviceGetName(char *out, int size, int device) {{ __builtin_strcpy(out, "Described GPU"); return 0; }}
    int cuDeviceGetAttribute(int *out, int what, int device) {{
        *out = what == 75 ? {capability // 10} : what == 76 ? {capability % 10} : what;
        return 0;
    }}
    """
    backend = Path(release.folder(), "backends/nvidia")
    used = set(re.findall(r"\bcu[A-Z]\w+", (backend / "driver.c").read_text() + (backend / "driver.py").read_text()))
    rest = {name + ending for name in used for ending in ("", "_v2")} - set(re.findall(r"\bcu\w+", answers))
    return shared_library(
        folder / "libcuda.so.1", answers + "".join(f"int {name}() {{ return 1; }}\n" for name in rest)
    )
