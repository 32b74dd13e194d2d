"""Writes knobs/namespaces/__init__.pyi, which gives type checkers the keywords of each `scope` and `local`.

Only our own objects have those. The classes take any keyword, since a user's subclass adds knobs.

With --print it only prints the text.
"""

import re
import subprocess
import sys
from pathlib import Path
from typing import get_args, get_origin

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import knobs  # noqa: E402
from knobs import namespaces  # noqa: E402
from knobs.namespaces import protocols  # noqa: E402

STUB = ROOT / "knobs/namespaces/__init__.pyi"
TYPE_VARIABLE = re.compile(r"\b(?:[GS]etType|[A-Z])\b")

# ruff drops the imports that are not needed.
HEAD = f"""# Written by `python scripts/stubs.py` from the declarations. Do not edit.
# mypy: disable-error-code="override"
# pyright: reportIncompatibleMethodOverride=false

import os
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal

from knobs.core.blocks import Local, Scope
from knobs.core.hooks import HookChain
from knobs.core.slots import Env
from knobs.namespaces.protocols import {", ".join(name for name in knobs.__all__ if name in vars(protocols))}
from knobs.namespaces.tools import NvidiaTool
"""


def set_type(kind, arguments):
    """Follows a kind's bases up to `env_base[SetType, GetType]`. Types are text, as in the core at run time."""
    if kind is knobs.env_base:
        return arguments[0]
    base = vars(kind).get("__orig_bases__", kind.__bases__)[0]
    passed = [each.__name__ if type(each) is type else str(each) for each in get_args(base)]
    given = dict(zip(dict.fromkeys(TYPE_VARIABLE.findall(" ".join(passed))), arguments, strict=False))
    passed = [TYPE_VARIABLE.sub(lambda match: given.get(match[0], "Any"), text) for text in passed]
    return set_type(get_origin(base) or base, passed)


def accepted(namespace, knob):
    if isinstance(knob, knobs.env_choice):
        return f"Literal{list(knob.choices)}" + " | None" * knob.optional
    if isinstance(knob, knobs.env_typed):
        return knob.kind + " | None" * (knob.optional and not knob.kind.endswith("None"))
    annotation = type(namespace).__annotations__.get(knob.name, "")  # such as env_hook[JITHook]
    return set_type(type(knob), re.findall(r"\[(.*)\]", annotation))


def method(namespace, name, declared):
    keywords = "".join(
        f"{keyword}: {accepted(namespace, knob)} | Env = ..., "
        for knob in declared
        for keyword in (knob.name, *knob.aliases)
    )
    return f"    def {name}(self, /, {keywords and '*, '}{keywords}) -> {name.title()}: ...\n"


def stub():
    imports, classes = "", ""
    for name, namespace in vars(namespaces).items():
        if isinstance(namespace, knobs.base_knobs):
            kind, declared = type(namespace), namespace.knob_descriptors.values()
            imports += f"from {kind.__module__} import {kind.__name__} as {kind.__name__}\n"
            classes += f"class _{kind.__name__}({kind.__name__}):\n"
            classes += method(namespace, "scope", declared)
            classes += method(namespace, "local", [knob for knob in declared if knob.local])
            classes += f"{name}: _{kind.__name__}\n"
    text = HEAD + imports + classes
    for job in (["check", "--fix-only"], ["format"]):
        command = [sys.executable, "-m", "ruff", *job, "--quiet", "--stdin-filename", STUB]
        text = subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True, cwd=ROOT).stdout
    return text


if __name__ == "__main__":
    if sys.argv[1:] == ["--print"]:
        print(stub(), end="")
    else:
        STUB.write_text(stub())
