"""Refuses `block: int = 64` in the class of a namespace, which looks like a knob and makes none."""

from __future__ import annotations

import os

from knobs.core.errors import KnobValueError

_KINDS = {bool: "env_bool", int: "env_int", float: "env_float", str: "env_str"}
_DATA = (bool, int, float, str, bytes, list, tuple, dict, set, os.PathLike)
_DATA_WORDS = {"bool", "int", "float", "str", "list", "Path", "pathlib", "Optional", "Union", "typing", "None", "class"}


def refuse_plain_attributes(cls: type) -> None:
    """Raise for a public attribute that holds data. Hooks, constants and a `ClassVar` or `Final` may stay."""
    try:
        annotations = cls.__annotations__
    except NameError:  # From Python 3.14 on, they are worked out here.
        annotations = {}
    for name, value in vars(cls).items():
        if _looks_like_a_setting(name, value, _words(annotations.get(name, ""))):
            namespace = cls.__name__.removesuffix("_knobs")
            variable = f"{namespace}_{name}".upper()
            kind = _KINDS.get(type(value))
            knob = f'{kind}("{variable}", DEFAULT)' if kind else f'env_typed("{variable}", TYPE, DEFAULT)'
            raise KnobValueError(
                f"{cls.__name__}.{name} is a plain {type(value).__name__}, which makes no knob. Write "
                f"{name} = knobs.{knob}. If it is meant to be no knob, annotate it as a ClassVar."
            )


def _looks_like_a_setting(name: str, value: object, annotation: set[str]) -> bool:
    """Return whether a class attribute is public data, and not code or a constant.

    `annotation` has its type's words.
    """
    if name.startswith("_") or annotation & {"ClassVar", "Final"} or callable(value) or hasattr(value, "__get__"):
        return False
    if value is None:  # Triton declares a hook this way, with the type of a function.
        return bool(annotation - {"None"}) and annotation <= _DATA_WORDS
    return bool(annotation) or (isinstance(value, _DATA) and not name.isupper())


def _words(annotation: object) -> set[str]:
    """Return the names in an annotation, which may be text or a type."""
    return set("".join(letter if letter.isalnum() else " " for letter in str(annotation)).split())
