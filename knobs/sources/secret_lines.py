"""Reads the lines of a `.env` file that set a secret knob, by the rules that hold for the environment."""

from __future__ import annotations

import os

from knobs.core import registry, secret_sources
from knobs.core.state import FaultyWrite
from knobs.sources.profiles import fold
from knobs.sources.text import Problem, Statement


def resolved(file: str, lines: list[Statement], problems: list[Problem]) -> list[Statement]:
    """Return the lines with each secret's `NAME` and `NAME_FILE` replaced by one `NAME` that holds the secret."""
    for slot in [slot for slot in registry.slots() if slot.knob.file_key]:
        knob = slot.knob
        variables = {fold(knob.key): knob.key, fold(knob.file_key): knob.file_key}
        own = {variables[fold(line.path[0])]: line for line in lines if fold(line.path[0]) in variables}
        if not own:
            continue
        texts = {name: str(line.value).encode(errors="surrogateescape") for name, line in own.items()}
        folder = os.path.dirname(file) if os.path.isfile(file) else ""  # a pipe lies in no folder
        write = secret_sources.given(knob, slot.name, texts.get(knob.key), texts.get(knob.file_key), folder=folder)
        lines = [line for line in lines if fold(line.path[0]) not in variables]
        number = max(line.line for line in own.values())
        if isinstance(write, FaultyWrite):
            problems.append(Problem(file, number, write.fault))
        else:
            secret = write.text.decode(errors="surrogateescape") if write and write.text else ""
            lines.append(Statement((knob.key,), secret, number))
    return lines
