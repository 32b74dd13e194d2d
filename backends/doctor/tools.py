"""Checks the programs that Triton runs, and the trial of the C toolchain."""

from __future__ import annotations

import re
import shlex
import shutil
from collections.abc import Iterator

from knobs.backends.adapters.triton import has_second_ptxas
from knobs.backends.build import python
from knobs.backends.build.compilers import LANGUAGES, find_compiler
from knobs.backends.build.ptxas import assembler_for, check_ptxas, deciding_knob, unknown_to_triton
from knobs.backends.build.run import execute
from knobs.backends.doctor.report import Check, Status, from_error, origin
from knobs.backends.doctor.trials import Facts
from knobs.core.environ import getenv
from knobs.core.errors import KnobError
from knobs.core.explaining import explain
from knobs.namespaces import nvidia, release

_VERSION_TIMEOUT = 10.0


def check_compiler(language: str) -> Check:
    """Find the compiler for a language, run it with `--version`, and return the check. Only C's can fail."""
    spec = LANGUAGES[language]
    name, source = f"{spec.title} compiler", origin(f"build.{spec.knob}", "found on PATH")
    try:
        compiler = find_compiler(language)
        _, output = execute([*compiler.command, "--version"], compiler, _VERSION_TIMEOUT)
    except KnobError as error:
        # Triton's drivers are C. Only some of its extras, and some backends, need C++.
        unneeded: Status = "note" if source == "found on PATH" else "warn"
        return from_error(name, str(error), "fail" if language == "c" else unneeded)
    lines = (line for line in output.splitlines() if re.search(r"\d\.\d", line) and "error" not in line)
    summary = f"{next(lines, 'version unknown')[:100]}, {shlex.join(compiler.command)} ({source})"
    text = getenv(spec.knob.upper())
    if language == "c" and text is not None and not shutil.which(text):
        summary += "; Triton alone takes all of CC as one file name, and fails"
        return Check(name, "warn", summary, "Start the job with `knobs run`, or set CC to a program without arguments.")
    return Check(name, "ok", summary)


def check_headers(trial: Facts) -> Check:
    """Return the check that `Python.h` is in a usual folder, or that the trial build found it."""
    folder = python.find_headers()
    if folder:
        return Check("Python.h", "ok", folder)
    if trial.get("built"):
        return Check("Python.h", "ok", "found through the compiler's own flags")
    return from_error("Python.h", str(python.missing_headers()))


def check_trial_build(trial: Facts, cause_is_known: bool) -> Check:
    """Return the check of the trial build. A failure is only a note if another check shows its cause."""
    name = "trial build"
    if trial.get("loaded"):
        return Check(name, "ok", "a C module was built and loaded")
    if cause_is_known:
        return Check(name, "note", "not possible until the failure above is fixed")
    fix = "Check build.cc (CC) and build.cflags (KNOBS_BUILD_CFLAGS): they must make code for this machine."
    if trial.get("ours"):
        return from_error(name, trial["error"], fix=fix)
    return Check(name, "fail", f"{'loading' if trial.get('built') else 'building'} failed: {trial.get('error')}", fix)


def check_nvidia_tools(triton: Facts, cuda: Facts) -> Iterator[Check]:
    """Yield a check for each of NVIDIA's programs, if Triton has that backend."""
    if "nvidia" not in triton.get("backends", ()):
        return
    capabilities = sorted({capability for _, capability in cuda.get("devices", ())})
    for knob in ("ptxas", "ptxas_blackwell", "cuobjdump", "nvdisasm"):
        if knob == "ptxas_blackwell" and not has_second_ptxas():
            continue
        served = [capability for capability in capabilities if assembler_for(capability) == knob]
        yield _check_tool(knob, served, cuda.get("cuda"), triton.get("cuda_releases"))


def _check_tool(knob: str, capabilities: list[int], driver: list[int] | None, known: list[int] | None) -> Check:
    """Run one of NVIDIA's programs, and return the check that it fits these GPUs, the driver and Triton.

    `known` are the CUDA releases that Triton knows.
    """
    setting = explain(f"nvidia.{knob}")
    try:
        tool = getattr(nvidia, knob)
        if knob.startswith("ptxas") and known and int(tool.version.partition(".")[0]) not in known:
            raise unknown_to_triton(tool.version)
        for capability in capabilities:
            check_ptxas(tool.path, tool.version, capability, deciding_knob(capability))
    except KnobError as error:
        return from_error(knob, str(error), "fail" if knob.startswith("ptxas") else "warn")
    is_bundled = tool.path.startswith(release.bundled(""))
    source = "bundled" if is_bundled else origin(setting.name, "follows nvidia.ptxas")
    summary = f"{tool.version}, {tool.path.replace(release.bundled(''), '<triton>/')} ({source})"
    if capabilities and driver and int(tool.version.partition(".")[0]) > driver[0]:
        summary += " is newer than the driver, which cannot load its code ('device kernel image is invalid')"
        fix = f"Upgrade the NVIDIA driver, or set nvidia.{knob} ({setting.variable}) to a ptxas of CUDA {driver[0]}."
        return Check(knob, "fail", summary, fix)
    return Check(knob, "ok", summary + "".join(f", supports sm_{capability}" for capability in capabilities))
