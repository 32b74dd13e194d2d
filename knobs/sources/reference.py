"""A namespace's reference page, generated from its declarations."""

from __future__ import annotations

import inspect
import re

from knobs.core import registry
from knobs.core.holder import Holder
from knobs.core.printable import printable
from knobs.core.slots import Slot
from knobs.namespaces import release
from knobs.sources import report


def reference(namespace: str | Holder, level: int = 2) -> str:
    """Return Markdown for a namespace: a heading of this level, its docstring, and a table of its knobs."""
    holder = registry.namespace(namespace) if isinstance(namespace, str) else namespace
    lines = [f"{'#' * level} {registry.name_of(holder)}", ""]
    doc = type(holder).__doc__
    if doc:
        lines += [inspect.cleandoc(doc), ""]
    lines += ["| Knob and variable | Type and default | What it does |", "|---|---|---|"]
    return printable("\n".join([*lines, *map(_row, registry.slots(holder)), ""]))


def notes(slot: Slot) -> list[str]:
    """Return sentences on what a knob's declaration says beside its help, type and default."""
    knob = slot.knob
    former = ", ".join(f"`{name}`" for name in (*knob.aliases, *knob.old_keys))
    found = [
        knob.releases not in (None, "3.4+") and f"Triton {release.in_words(knob.releases or '')}.",
        knob.recompiles and "While it is set, cached kernels are compiled again.",
        knob.secret and "Secret.",
        knob.file_key and f"`{knob.file_key}` may name a file that holds it.",
        not knob.local and "It cannot be `local`.",
        knob.local and knob.native and "Triton's C++ reads it.",
        former and f"Also known as {former}.",
    ]
    return [note for note in found if isinstance(note, str) and note]


def _row(slot: Slot) -> str:
    """Return a knob's row of the Markdown table."""
    knob = slot.knob
    default = "" if knob.secret else report.as_text(knob, report.portable_default(slot))
    bundled = knob.releases and knob.kind in ("tool", "path") and not knob.optional
    names = [_code(knob.name), knob.key and _code(knob.key)]
    kinds = [_prose(report.type_name(knob))]
    if default:
        kinds.append(_code(default))
    elif bundled:
        kinds.append("Triton's own")
    about = " ".join([knob.help, "**In the key.**" if slot.in_key else "", *notes(slot)])
    return f"| {'<br>'.join(filter(None, names))} | {'<br>'.join(filter(None, kinds))} | {_prose(about)} |"


def _escape(text: str) -> str:
    """Return text with each character that Markdown or HTML would act on as an entity."""
    return re.sub(r"[&<>|\[\]\\`]", lambda match: f"&#{ord(match[0])};", text)


def _code(text: str) -> str:
    """Return text as a code span that is safe inside a table."""
    text = " ".join(text.split())
    if "`" not in text and "|" not in text:
        return f"`{text}`"
    return "<code>" + _escape(text).replace("*", "&#42;").replace("_", "&#95;") + "</code>"


def _prose(text: str) -> str:
    """Escape help so that it keeps its code spans, and can neither end its cell nor add HTML or links to the page."""
    pieces = re.split(r"`([^`]+)`", " ".join(text.split()))
    return "".join(_code(piece) if index % 2 else _escape(piece) for index, piece in enumerate(pieces))
