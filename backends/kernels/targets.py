"""The names of targets: sm90, gfx942, cpu."""

from __future__ import annotations

import re

from knobs.backends.adapters import triton
from knobs.core.errors import KnobValueError

_NAME = re.compile(r"sm([5-9]\d|[12]\d\d)|gfx(9|1\d)[0-9a-f]{2}|cpu")


def name_of(backend: str, arch: object) -> str:
    """Return a target's usual name, such as sm90, from Triton's backend and architecture."""
    return f"sm{arch}" if backend == "cuda" else str(arch if backend == "hip" else backend)


def _usual_spelling(text: str) -> str:
    return re.sub(r"^sm_?(\d+)a?$", r"sm\1", text.strip().lower().partition(":")[0])


def is_name(text: str) -> bool:
    """Return whether `canonical` takes this text."""
    return _NAME.fullmatch(_usual_spelling(text)) is not None


def canonical(text: str) -> str:
    """Return a target's usual name. The spellings `sm_90`, `sm_90a` and `gfx942:xnack-` are taken too."""
    name = _usual_spelling(text)
    if not _NAME.fullmatch(name):
        raise KnobValueError(
            f"{text!r} is not a target. Name an NVIDIA architecture (sm80 for the A100, sm90 for the H100), "
            "an AMD one (gfx942 for the MI300), or cpu."
        )
    return name


def backend_of(name: str) -> str:
    """Return Triton's name for the backend of a target: cuda, hip or cpu."""
    return "cuda" if name.startswith("sm") else "hip" if name.startswith("gfx") else name


def make(name: str) -> triton.Target:
    """Return Triton's target for the name of a GPU's."""
    if backend_of(name) == "cuda":
        return triton.make_target("cuda", int(name[2:]), 32)
    return triton.make_target("hip", name, 64 if name.startswith("gfx9") else 32)
