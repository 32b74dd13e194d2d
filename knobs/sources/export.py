"""Writes settings as a file that `load`, or for `env` a shell, reads back to the same values.

A default is never written as a setting: the reader's own Triton and home folder decide those.
"""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Sequence
from typing import Any

from knobs.core.errors import warn
from knobs.core.printable import MASK, has_password, printable, without_passwords
from knobs.core.slots import Slot, ValueSource
from knobs.sources import dotenv, report, values
from knobs.sources.text import FORMAT_VERSION, REFERENCE


def export(slots: Sequence[Slot], form: str, rules: Sequence[ValueSource] = ()) -> str:
    """Return the text of a settings file whose `form` is env, toml or json.

    A default or a secret is a comment; in JSON, it is left out or masked.
    """
    tables: dict[str, dict[str, Any]] = {}
    lines = [f"{dotenv.VERSION_COMMENT} {FORMAT_VERSION}" if form == "env" else f"version = {FORMAT_VERSION}"]
    extra = _rules_and_locks(slots, rules)
    if form == "env" and extra:
        warn("Locks and settings for single kernels are left out, as a .env file cannot hold them. Use --format toml.")
    elif form == "toml":
        lines += [f"{'.'.join(map(_key, path))} = {_toml(data)}" for path, data in extra.items()]
    else:
        for (*path, name), data in extra.items():
            functools.reduce(lambda table, key: table.setdefault(key, {}), path, tables)[name] = data
    for slot in slots:
        knob = slot.knob
        top = report.current(slot)
        if top.error:
            warn(f"{top.error} It is left out.")
        if top.error or not knob.key:
            continue
        data, text = _data_and_text(slot.top())
        is_set = slot.top().origin != "default" and text is not None
        if knob.secret:
            data = text = MASK if is_set else None
        masked = has_password(text)
        if masked:
            data, text = without_passwords((data, text))
        namespace = slot.name.partition(".")[0]
        if namespace not in tables:
            lines += ["", f"# {namespace}" if form == "env" else f"[{_key(namespace)}]"]
        table = tables.setdefault(namespace, {})
        if is_set:
            table[knob.name] = text if data is None else data
        if form == "env":
            line = f"export {knob.key}={dotenv.quote(text or '')}"
        else:
            line = f"{_key(knob.name)} = {_toml((text or '') if _has_null(data) else data)}"
        lines.append(line if is_set and not (knob.secret or masked) else "# " + printable(line, keep=""))
    if form == "json":
        document = {"version": FORMAT_VERSION} | {name: table for name, table in tables.items() if table}
        return _as_plain_text(json.dumps(document, indent=2)) + "\n"
    return "\n".join(lines) + "\n"


def _rules_and_locks(slots: Sequence[Slot], rules: Sequence[ValueSource]) -> dict[tuple[str, ...], Any]:
    """Return the data of the rules and the list of locked knobs, each by its path in the file."""
    locked = [slot.name for slot in slots if slot.top().locked_at]
    found: dict[tuple[str, ...], Any] = {("locked",): locked} if locked else {}
    for rule in rules:
        if rule.slot.knob.key and not rule.slot.knob.secret and not report.shown(rule).error:
            data, text = without_passwords(_data_and_text(rule))
            path = ("kernels", str(rule.pattern), *rule.slot.name.split("."))
            found[path] = (text or "") if _has_null(data) else data
    return found


def _data_and_text(source: ValueSource) -> tuple[Any, str | None]:
    """Return a source's setting as data, and as a variable's text."""
    slot = source.slot
    knob = source.slot.knob
    foreign = not type(knob).__module__.startswith("knobs.")
    text = source.text()
    if text and foreign:
        return text.strip(), text.strip()  # someone else's descriptor may have no way back from its value
    setting = values.anchored(knob, knob.get() if knob.reads_itself and foreign else source.setting(), os.curdir)
    data = values.to_data(knob, setting)
    canonical = values.variable_text(knob, setting)
    if canonical is None and source.origin != "default" and setting is not None:
        warn(f"{slot.name} is left out: no text stands for its value. Set it in code.")
    return canonical if isinstance(data, str) else data, canonical  # a string in a file is read as a variable's text


def _has_null(data: object) -> bool:
    """Whether the data holds a `None`. TOML has no null, so such a value travels as its variable's JSON text."""
    if isinstance(data, dict):
        return any(map(_has_null, data.values()))
    if isinstance(data, list):
        return any(map(_has_null, data))
    return data is None


def _as_plain_text(source: str) -> str:
    """Escape what a reader of this TOML or JSON would refuse as a reference."""
    return REFERENCE.sub(lambda found: f"\\u{ord(found[0][0]):04x}{found[0][1:]}", source)


def _key(name: str) -> str:
    """Return a name as a TOML key."""
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _toml(name)


def _toml(data: object) -> str:
    """Return data as a TOML value."""
    if isinstance(data, str):
        quoted = _as_plain_text(json.dumps(data, ensure_ascii=False))
        return "".join(c if printable(c) == c else f"\\u{ord(c):04x}" for c in quoted)
    if isinstance(data, list):
        return f"[{', '.join(map(_toml, data))}]"
    if isinstance(data, dict):
        return "{" + ", ".join(f"{_key(key)} = {_toml(item)}" for key, item in data.items()) + "}"
    return str(data).lower()
