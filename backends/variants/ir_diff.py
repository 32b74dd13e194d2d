"""Compares the IR of two variants. Source locations, and the names and numbers of values, do not count."""

from __future__ import annotations

import difflib
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from knobs.backends.kernels import resources
from knobs.backends.variants import stages
from knobs.backends.variants.variant import Variant

_CONTEXT = 3
_LONG = 1000  # lines, beyond which difflib's exact alignment takes minutes

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_MLIR_NOISE = rf"^#loc\d* = .*| loc\((?:{_STRING}|[^()\"\n]|\((?:{_STRING}|[^()\"\n])*\))*\)|(?<=:)  // .*pred.*"
_ASSEMBLY_NOISE = r"^\s*\.(?:loc|file|cfi_\w+)\b.*|^(?:\$L__|\.L)(?:tmp|func_begin|func_end)\d+:"
_NOISE = {
    "llir": r",? !dbg !\d+|^!\d+ = (?:distinct )?!DI.*|^!\d+ = !\{(?:null|!\d+|, )*\}|^\s*#dbg_.*|^@assertFile.*"
    r"|^!llvm\.(?:dbg\.cu|module\.flags) .*|^.*\"Debug Info Version\".*|^;.*| ; preds = .*",
    "ptx": rf"{_ASSEMBLY_NOISE}|^\s*\.section\s+\.debug_[^}}]*\}}|^.* assertFile_\d+\[.*|//.*|(?<=\w), debug$",
    "amdgcn": rf"{_ASSEMBLY_NOISE}|;.*"
    r"|^\s*\.section\s+\.debug_(?s:.*?)(?=^\s*\.(?:section|text|ident|amdgpu_metadata)\b|\Z)",
    "sass": r"/\*[0-9a-f]{4,}\*/ *|//.*",
    "c": r"^\s*//.*",
}

# The first group of a name is its kind, which does count.
_VALUE = r"(%|\^bb|!(?=\d)|#[a-z_]+(?![a-z_.<]))[\w$.-]*"
_NAMES = {
    "ptx": r"(%(?:r|rd|rs|f|fd|p|h|hh)(?=\d)|\$L__BB)[\d_]+",
    "amdgcn": r"(\.LBB)[\d_]+",
    "sass": r"(\.L_x_)\d+",
    "llir": rf"{_VALUE}|^\d+(?=:)",
    "c": r"\b[A-Za-z_]\w*_\d+\b()",
}
_DEFINES = re.compile(r"(?:, %[\w$.-]+)*(?::\d+)? = |: ")


class _Line(NamedTuple):
    """One line of IR, split into what counts in a comparison and the names that do not."""

    text: str
    shape: str
    """The text without its names."""
    names: list[tuple[str, int]]
    """Each name with how often it has been defined, since MLIR uses one again in the next loop or function."""


def without_locations(data: bytes, stage: str) -> list[str]:
    """Return the lines of a stage without source locations, debug information and blank lines."""
    text = re.sub(_NOISE.get(stage, _MLIR_NOISE), "", data.decode(errors="replace"), flags=re.MULTILINE)
    return [line.rstrip().expandtabs(4) for line in text.split("\n") if line.strip()]


def _lines(data: bytes, stage: str) -> list[_Line]:
    """Parse a stage into its lines, without locations."""
    name, lines, defined = re.compile(_NAMES.get(stage, _VALUE)), [], Counter[str]()
    for text in without_locations(data, stage):
        names = []
        for match in name.finditer(text):
            defined[match[0]] += stage not in _NAMES and bool(_DEFINES.match(text, match.end()))
            names.append((match[0], defined[match[0]]))
        lines.append(_Line(text, " ".join(name.sub(r"\1", text).split()), names))
    return lines


def _alike(old: list[_Line], new: list[_Line], aligned: Iterator[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Yield those of the aligned lines whose names correspond as they did before. Swapped operands do not."""
    forward: dict[object, object] = {}
    backward: dict[object, object] = {}
    for i, j in aligned:
        if old[i].shape == new[j].shape:
            pairs = zip(old[i].names, new[j].names, strict=False)
            if not [a for a, b in pairs if (forward.setdefault(a, b), backward.setdefault(b, a)) != (b, a)]:
                yield i, j


def _differ(old: bytes, new: bytes, stage: str) -> bool:
    """Return whether two files of a stage differ in more than locations and names; binaries, in their code."""
    if old == new:
        return False
    if stage in stages.BINARIES:
        return resources.machine_code(old) != resources.machine_code(new)
    a, b = _lines(old, stage), _lines(new, stage)
    return len(a) != len(b) or len(a) != sum(1 for _ in _alike(a, b, ((i, i) for i in range(len(a)))))


def differing_stages(old: Variant, new: Variant) -> Iterator[str]:
    """Yield the stages in which two variants differ, in the order in which they were made. A cubin is named `sass`.

    `source` is left out: it is `ttir` before dead code is removed.
    """
    before, after = old.files(), new.files()
    for stage, data in before.items():
        if stage in after and stage != "source" and _differ(data, after[stage], stage):
            yield "sass" if stage == "cubin" else stage


def unified(old: bytes, new: bytes, stage: str) -> list[str]:
    """Return the lines of a unified diff. Its line numbers count the IR without locations."""
    a, b = _lines(old, stage), _lines(new, stage)
    shapes = [line.shape for line in a], [line.shape for line in b]
    blocks = difflib.SequenceMatcher(None, *shapes, autojunk=len(b) > _LONG).get_matching_blocks()
    same = dict(_alike(a, b, ((i + k, j + k) for i, j, size in blocks for k in range(size))))
    # As numbers, the lines that are alike align in just one way, and difflib has only to group them.
    numbers = [same.get(i, -1) for i in range(len(a))], range(len(b))
    lines = []
    for hunk in difflib.SequenceMatcher(None, *numbers).get_grouped_opcodes(_CONTEXT):
        (_, i, _, j, _), (_, _, i_end, _, j_end) = hunk[0], hunk[-1]
        lines.append(f"@@ -{i + 1},{i_end - i} +{j + 1},{j_end - j} @@")
        for tag, i, i_end, j, j_end in hunk:
            lines += [f"-{line.text}" for line in a[i:i_end] if tag != "equal"]
            lines += [f"{' ' if tag == 'equal' else '+'}{line.text}" for line in b[j:j_end]]
    return lines
