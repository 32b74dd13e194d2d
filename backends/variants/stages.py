"""Reads one stage of a variant: a cached file, or the SASS of its cubin."""

from __future__ import annotations

import subprocess
import tempfile

from knobs.backends.variants.variant import Variant
from knobs.core.errors import KnobError, did_you_mean
from knobs.namespaces import nvidia

BINARIES = ("cubin", "hsaco", "so")


def names(variant: Variant) -> list[str]:
    """Return the names of a variant's stages, with `sass` if it has a cubin."""
    return [*variant.stages, *["sass"] * ("cubin" in variant.stages)]


def content(variant: Variant, stage: str) -> bytes:
    """Return the bytes of one stage. `sass` runs nvdisasm. Raises `KnobError` for a stage that the variant lacks."""
    known = names(variant)
    if stage not in known:
        hint = did_you_mean(stage, known)
        raise KnobError(
            f"{variant.kernel} {variant.short_key} ({variant.target}) has no stage {stage!r}, only {', '.join(known)}. "
            f"{hint}".strip()
        )
    return _disassembled(variant.files()["cubin"]) if stage == "sass" else variant.files()[stage]


def _disassembled(cubin: bytes) -> bytes:
    """Run nvdisasm on a cubin, and return its SASS. Raises `KnobError` if that fails."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        done = subprocess.run([nvidia.nvdisasm.path, "--print-code", file.name], capture_output=True)
    if done.returncode:
        raise KnobError(
            f"{nvidia.nvdisasm.path} cannot read this cubin: {done.stderr.decode(errors='replace').strip()}. "
            "Set nvidia.nvdisasm to one that is as new as the ptxas that made it."
        )
    return done.stdout
