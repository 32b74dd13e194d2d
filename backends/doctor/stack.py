"""Checks Python, Triton and torch, and whether they fit together."""

from __future__ import annotations

import platform
import re
import sys
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec

from knobs.backends.doctor.report import Check, Status, from_error
from knobs.backends.doctor.trials import Facts
from knobs.namespaces.release import KNOWN

OLDEST, *_, NEWEST = KNOWN
_RANGE = f"'triton>={OLDEST[0]}.{OLDEST[1]},<{NEWEST[0]}.{NEWEST[1] + 1}'"
_DISTRIBUTIONS = ("triton", "pytorch-triton", "pytorch-triton-rocm", "triton-rocm", "pytorch-triton-xpu", "triton-xpu")


def minor_release(version: str) -> tuple[int, ...]:
    """Return the major and minor numbers of a version, such as (3, 6) for "3.6.0"."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def check_python() -> Check:
    """Return the line that names this Python and system. It never fails."""
    system = " ".join([platform.system(), platform.machine(), *platform.libc_ver()]).strip()
    return Check("python", "ok", f"{platform.python_version()} on {system}, {sys.executable}")


def check_triton(facts: Facts) -> Iterator[Check]:
    """Yield the checks that Triton imports, has backends, is a known release and is installed only once."""
    if facts.get("missing") == "triton":
        yield Check("triton", "fail", "is not installed for this Python", f"{sys.executable} -m pip install {_RANGE}")
    elif "error" in facts:
        yield Check("triton", "fail", f"fails to import: {facts['error']}", _import_fix("triton", facts["error"]))
    elif "version" not in facts:
        fix = f"Rename or remove it, and if Triton is then missing: pip install {_RANGE}"
        yield Check("triton", "fail", f"`import triton` finds {facts.get('path')}, which is not Triton", fix)
    else:
        folder = facts["path"].removesuffix("/__init__.py")
        summary = f"{facts['version']} ({', '.join(facts['backends']) or 'no backends'}), {folder}"
        release = minor_release(facts["version"])
        if not facts["backends"]:
            yield Check("triton", "fail", summary, "Its entry points are lost: pip install --force-reinstall triton")
        elif OLDEST <= release <= NEWEST:
            yield Check("triton", "ok", summary)
        else:
            status: Status = "fail" if release < OLDEST else "warn"
            yield Check("triton", status, f"{summary}: not a release that we know", f"pip install {_RANGE}")
    installed = [name for name in _DISTRIBUTIONS if _distribution(name)]
    if len(installed) > 1:
        summary = f"{' and '.join(installed)} are both installed, and overwrite each other's files"
        yield Check("triton", "warn", summary, f"pip uninstall {' '.join(installed)}, then install one of them")


def check_torch(facts: Facts, triton: Facts, cuda: Facts) -> Iterator[Check]:
    """Yield the checks that torch imports, was made for this Triton, and sees the GPU."""
    if facts.get("missing") == "torch":
        yield Check("torch", "note", "is not installed; kernels compile without it, but most need its tensors to run")
        return
    if "error" in facts and "version" not in facts:
        yield Check("torch", "fail", f"fails to import: {facts['error']}", _import_fix("torch", facts["error"]))
        return
    facts = facts or _described_torch()
    if "version" not in facts:
        yield Check("torch", "note", "is slow to import; `knobs doctor --launch` waits for it")
        return
    if facts["cuda"]:
        built_for = f"CUDA {facts['cuda']}"
    elif facts["hip"]:
        built_for = f"ROCm {facts['hip']}"
    else:
        built_for = "CPU only"
    summary = f"{facts['version']} ({built_for})"
    name, wanted = _pinned_triton()
    if wanted and "version" in triton and minor_release(wanted) != minor_release(triton["version"]):
        summary += f" was made for Triton {wanted}, not {triton['version']}"
        yield Check(
            "torch", "fail", summary, f"pip install '{name}=={wanted}', or the torch that goes with your Triton"
        )
    else:
        yield Check("torch", "ok", summary + (f", made for Triton {wanted}" if wanted else ""))

    too_new = bool(facts["cuda"] and cuda.get("devices")) and minor_release(facts["cuda"])[0] > cuda["cuda"][0]
    if cuda.get("devices") and not facts.get("sees_gpu", facts["cuda"] and not too_new):
        if too_new:
            cause, fix = f"needs a driver for CUDA {facts['cuda']}", "Upgrade the NVIDIA driver, or install a torch"
        else:
            cause, fix = f"is built for {built_for}", "Install a torch"
        fix += f" built for CUDA {cuda['cuda'][0]}.x: see https://pytorch.org/get-started/locally"
        yield Check("torch", "fail", f"does not see the GPU; it {cause}", fix)


def check_kernel(torch: Facts, triton: Facts) -> Iterator[Check]:
    """Yield the check of the trial kernel, from the facts of the trial that launched it."""
    if not torch.get("sees_gpu") or "version" not in triton:
        yield Check("trial kernel", "note", "not possible without Triton, and a torch that sees a GPU")
        return
    fix = "Follow any other fix here first. If there is none, run `knobs cache verify`, then reinstall Triton."
    if torch.get("launched"):
        yield Check("trial kernel", "ok", "compiled, ran on the GPU and gave the right result")
    elif torch.get("ours"):
        yield from_error("trial kernel", torch["error"], fix=fix)
    else:
        yield Check("trial kernel", "fail", torch.get("error", "ran, but gave a wrong result"), fix)


def _described_torch() -> Facts:
    """Return what torch's version file says, without importing torch."""
    try:
        origin = getattr(find_spec("torch"), "origin", None) or "/"
        with open(origin.removesuffix("__init__.py") + "version.py", encoding="utf-8") as file:
            values = dict(re.findall(r"""^(\w+)[^=\n]*= *['"]([^'"]+)""", file.read(), re.MULTILINE))
        return {"version": values["__version__"], "cuda": values.get("cuda"), "hip": values.get("hip")}
    except (OSError, KeyError, ValueError):
        return {}


def _import_fix(package: str, error: str) -> str:
    """Return the advice for a package whose import fails with this error."""
    if "GLIBCXX" in error or "CXXABI" in error:
        return "The C++ runtime is too old: `conda install conda-forge::libstdcxx-ng`, or upgrade libstdc++6."
    if "failed to map segment" in error:
        return f"Install {package} on a file system that is not mounted noexec, and check `ulimit -v`."
    return f"Correct any setting reported below, or else: pip install --force-reinstall --no-deps {package}"


def _distribution(name: str) -> metadata.Distribution | None:
    """Return the installed distribution of this name, or `None`."""
    try:
        return metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return None


def _pinned_triton() -> tuple[str, str]:
    """Return the distribution and version of Triton that torch asks for. Its CPU builds ask for none."""
    torch = _distribution("torch")
    for requirement in (torch.requires if torch else None) or ():
        match = re.match(r"([\w-]+)\s*\(?[=~]=\s*([\w.+]+)", requirement)
        if match and match[1].replace("_", "-") in _DISTRIBUTIONS:
            return match[1], match[2]
    return "", ""


def check_patches(facts: Facts) -> Iterator[Check]:
    """Check that each of our patches fits the installed Triton and torch. Other checks report one that is broken."""
    for library in ("triton", "torch"):
        if library not in facts:
            continue
        for lost, fault in facts[library]["misfits"]:
            fix = f"Upgrade triton-knobs, or use a release of {library} that it supports."
            yield Check(f"{library} patches", "fail", f"{lost}: {fault}", fix)
        if not facts[library]["misfits"]:
            yield Check(f"{library} patches", "ok", f"all {facts[library]['applied']} fit")
    if "triton" in facts and "error" in facts:
        yield Check("torch patches", "note", f"not checked: {facts['error']}")
