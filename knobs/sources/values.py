"""Converts between a knob's setting and the data that a file holds for it."""

from __future__ import annotations

import json
import os
import re
import sys
from typing import Any

from knobs.core.declaration import Declaration
from knobs.core.errors import KnobValueError
from knobs.core.hooks import function_name
from knobs.core.kinds import listing
from knobs.core.paths import env_path_list, path_base
from knobs.core.slots import Slot
from knobs.sources.text import Spelt

_PATH_FORMATS = ("path", "file-path", "directory-path")
_NEVER_A_SWITCH = ("path", "list of paths", "secret")  # `false` must not become a folder's name or a key
_COMMANDS = ("CC", "CXX")  # free text that starts with a program


def is_typed(knob: Declaration[Any, Any]) -> bool:
    """Whether the knob is an `env_typed`. This avoids the slow import of that class."""
    return hasattr(knob, "annotation") and hasattr(knob, "to_data")


def to_text(slot: Slot, data: Any, folder: str, source: str) -> str | None:
    """Return a file's data for a knob as the text of its variable; `None` for a blank. Paths count from `folder`."""
    knob = slot.knob
    if not knob.key:
        raise KnobValueError(f"{slot.name} holds a function, which only Python can give it. Assign it in code.")
    if isinstance(data, Spelt):
        data = _number_or_text(knob, data)
    if data is None or (isinstance(data, str) and not data.strip()):
        return None
    if is_typed(knob):
        text = _for_system(_typed_text(knob, data, folder))
        if not knob.reads_itself:
            return text
        return variable_text(knob, knob.parse(text, name=slot.name, source=source)) or text  # for its settings class
    if isinstance(data, list) and isinstance(knob, listing):
        text = json.dumps([str(item) if _is_number(item) else item for item in data], default=str)
    elif isinstance(data, list | dict) or (isinstance(data, bool) and knob.kind in _NEVER_A_SWITCH):
        raise KnobValueError(f"{slot.name} = {knob.shown(data)} is not of its type ({knob.kind}). Give one such value.")
    elif isinstance(data, float) and data.is_integer() and knob.kind == "integer":
        text = str(int(data))
    else:
        text = str(data).lower() if isinstance(data, bool) else str(data).strip()
    text = _for_system(text)
    if not type(knob).__module__.startswith("knobs."):
        return _from_folder(text, folder) if isinstance(knob, path_base) else text
    # The canonical text, because Triton's C++ and programs without knobs read it too.
    setting = anchored(knob, knob.parse(text, name=slot.name, source=source), folder)
    canonical = knob.to_env(knob.accept(setting, slot.name))
    return text if canonical is None else canonical[0]


def _is_number(data: object) -> bool:
    return isinstance(data, int | float) and not isinstance(data, bool)


def _number_or_text(knob: Declaration[Any, Any], number: Any) -> Any:
    """Return a file's number as a number, or as text for a knob that takes none.

    `1.000` may mean a thousand, so an integer knob gets it as text, and refuses it.
    """
    takes_numbers = is_typed(knob) or hasattr(knob, "bounded")
    if not takes_numbers or (knob.kind == "integer" and re.fullmatch(r"\d{1,3}\.\d{3}", str(number))):
        return str(number)
    return float(number) if isinstance(number, float) else int(number)


def anchored(knob: Declaration[Any, Any], setting: Any, folder: str) -> Any:
    """Return the setting with its relative paths made absolute from `folder`."""
    if isinstance(knob, env_path_list):
        return [_from_folder(path, folder) for path in setting]
    if not isinstance(setting, str):
        return setting
    if isinstance(knob, path_base) and (knob.kind != "tool" or os.sep in setting):  # a bare tool is found on PATH
        return _from_folder(setting, folder)
    if knob.key in _COMMANDS:
        return _command(setting, folder)
    return setting


def _from_folder(path: str, folder: str) -> str:
    """Return a path with `~` expanded, and made absolute from `folder`."""
    path = os.path.expanduser(path)
    return path if os.path.isabs(path) else os.path.abspath(os.path.join(folder, path))


def _command(text: str, folder: str) -> str:
    """Return a compiler command with the relative paths of its programs made absolute from `folder`."""
    import shlex

    try:
        words = shlex.split(text)
    except ValueError:
        return text  # the builder says what is wrong with it
    programs = next((index for index, word in enumerate(words) if word.startswith("-")), len(words))
    moved = [_from_folder(word, folder) if os.sep in word and "=" not in word else word for word in words[:programs]]
    if moved == words[:programs]:
        return text
    return shlex.join(moved + words[programs:])


def _typed_text(knob: Any, data: Any, folder: str) -> str:
    """Return a file's data for an `env_typed` as text, with the paths inside it made absolute."""
    try:
        schema = knob.adapter.json_schema()
    except (RuntimeError, TypeError):
        schema = {}  # a type without a schema names no path
    if isinstance(data, str) and data.lstrip().startswith(("[", "{")) and "path" in json.dumps(schema):
        try:
            data = json.loads(data)
        except (ValueError, RecursionError):
            return str(data)
    data = _anchored_data(data, schema, schema.get("$defs", {}), folder)
    return data.strip() if isinstance(data, str) else json.dumps(data, default=str)


def _anchored_data(data: Any, schema: Any, definitions: dict[str, Any], folder: str) -> Any:
    """Make the paths inside a rich value absolute before pydantic, which may look for them, sees it."""
    if not isinstance(schema, dict):
        return data
    schema = definitions.get(schema.get("$ref", "").rpartition("/")[2], schema)
    for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
        data = _anchored_data(data, option, definitions, folder)
    if isinstance(data, str) and schema.get("format") in _PATH_FORMATS:
        return data if "://" in data else _from_folder(data.strip(), folder)
    if isinstance(data, str) and schema.get("items", {}).get("format") in _PATH_FORMATS:
        data = [item for item in data.split(",") if item.strip()]
    if isinstance(data, list):
        return [_anchored_data(item, schema.get("items"), definitions, folder) for item in data]
    if isinstance(data, dict):
        fields = schema.get("properties", {})
        other = schema.get("additionalProperties")
        return {key: _anchored_data(item, fields.get(key, other), definitions, folder) for key, item in data.items()}
    return data


def _for_system(text: str) -> str:
    """Return text in the form that the environment and file names take: under an ASCII locale, its UTF-8 bytes."""
    return text if sys.getfilesystemencoding() == "utf-8" else os.fsdecode(text.encode("utf-8", "surrogateescape"))


def variable_text(knob: Declaration[Any, Any], setting: Any) -> str | None:
    """Return a setting as its variable would hold it, or `None` if no text stands for it."""
    text = knob.to_env(setting) if knob.key else None
    return None if text is None else text[0]


def to_data(knob: Declaration[Any, Any], setting: Any) -> Any:
    """Return a setting as TOML or JSON data."""
    if setting is None:
        return None
    if is_typed(knob):
        try:
            return knob.to_data(setting)  # type: ignore[attr-defined]
        except (ValueError, TypeError):
            return repr(setting)
    if type(setting) in (bool, int, float, list):
        return setting
    if not knob.key:
        return [function_name(call) for call in setting.calls] if hasattr(setting, "calls") else function_name(setting)
    text = variable_text(knob, setting)
    return repr(setting) if text is None else text
