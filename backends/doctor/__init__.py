"""The checks behind `knobs doctor`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from knobs.backends.doctor import gpu, stack, storage, tools, trials
from knobs.backends.doctor.report import Check, from_error, redact
from knobs.core.errors import KnobError, KnobWarning

__all__: list[str] = []

FORMAT = 1  # of `knobs doctor --json`
# Importing torch can take longer than the whole report should. One that is broken nearly always fails early.
_PATIENCE = 3.0


def diagnose(findings: Sequence[tuple[str, bool]] = (), launch: bool = False, patches: str = "") -> list[Check]:
    """Run every check. `findings` is what is wrong with the settings: a message each, and whether it is a fault.

    With `launch`, wait for torch however long it takes, and run a kernel on the GPU. `patches` names the trial that
    applies every patch, which is the bridge's.
    """
    with ThreadPoolExecutor(5) as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore", KnobWarning)  # the report says the same, under the right check
        running = {
            "torch": pool.submit(trials.run, "kernel") if launch else pool.submit(trials.run, "torch", _PATIENCE)
        }
        running.update(
            {name: pool.submit(trials.run, name) for name in filter(None, ("triton", "build", "cuda", patches))}
        )

        def facts(name: str) -> trials.Facts:
            return running[name].result()

        def toolchain() -> Iterator[Check]:
            needed = [tools.check_compiler("c"), tools.check_headers(facts("build"))]
            yield from needed
            yield tools.check_trial_build(facts("build"), any(check.status == "fail" for check in needed))
            yield tools.check_compiler("c++")

        # What needs no answer from torch, which is the slowest to give one, goes first.
        last = [
            *_guarded("cache", storage.check_cache),
            *_guarded("cache", storage.check_layers),
            *_guarded("redis", storage.check_remote),
            *_check_settings(findings),
        ]
        middle = [
            *_guarded("gpu", lambda: gpu.check_gpus(facts("cuda"))),
            *_guarded("ptxas", lambda: tools.check_nvidia_tools(facts("triton"), facts("cuda"))),
            *_guarded("C compiler", toolchain),
        ]
        first = [
            stack.check_python(),
            *_guarded("triton", lambda: stack.check_triton(facts("triton"))),
            *_guarded("torch", lambda: stack.check_torch(facts("torch"), facts("triton"), facts("cuda"))),
        ]
        if patches:
            first += stack.check_patches(facts(patches))
        if launch:
            middle += stack.check_kernel(facts("torch"), facts("triton"))
        elif facts("cuda").get("devices"):
            middle.append(Check("trial kernel", "note", "not run; `knobs doctor --launch` runs one on the GPU"))
        return redact([*first, *middle, *last])


def _check_settings(findings: Sequence[tuple[str, bool]]) -> list[Check]:
    """Return a check for each finding about the settings, or a single `ok` if there is none."""
    fix = "Correct or remove the setting; `knobs explain NAME` says what it takes."
    checks = [from_error("settings", message, "fail" if fault else "warn", fix) for message, fault in findings]
    return checks or [Check("settings", "ok", "no invalid or misspelt variable")]


def _guarded(name: str, check: Callable[[], Iterable[Check]]) -> Iterator[Check]:
    """Yield a check's results, or its error as one. A check that cannot finish must not hide the others."""
    try:
        yield from check()
    except (KnobError, OSError) as error:
        yield from_error(name, str(error), fix="Correct that, and run `knobs doctor` again.")
