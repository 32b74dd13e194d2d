"""A namespace as a pydantic model."""

from __future__ import annotations

import warnings
from typing import Annotated, Any, Literal, cast

import pydantic

from knobs.core import registry
from knobs.core.declaration import Declaration
from knobs.core.namespace import base_knobs
from knobs.core.printable import has_password
from knobs.core.typed import env_typed

_TYPES: dict[str, Any] = {
    **dict.fromkeys(("text", "path", "secret", "tool", "class"), str),
    **dict.fromkeys(("integer", "size"), int),
    **dict.fromkeys(("number", "duration"), float),
    **dict.fromkeys(("list", "list of paths"), list[str]),
    "boolean": bool,
    "boolean or text": bool | str,
}


def annotation_of(knob: Declaration[Any, Any]) -> Any:
    """Return the type of a knob's setting, with its bounds. A tool is its path, and a class its name."""
    if isinstance(knob, env_typed):
        return knob.annotation
    choices = getattr(knob, "choices", None)
    if choices:
        return Literal[choices]
    found = _TYPES.get(knob.kind, Any)
    if knob.kind in ("integer", "size", "number", "duration"):
        return Annotated[found, pydantic.Field(ge=getattr(knob, "min", None), le=getattr(knob, "max", None))]
    return found


def to_model(namespace: str | base_knobs) -> pydantic.BaseModel:
    """Return the namespace's present values as a pydantic model, whose class has the types, defaults and help.

    Hooks are left out, and secrets are `SecretStr`. A namespace made by `from_settings` gives its own class.
    """
    holder = registry.namespace(namespace) if isinstance(namespace, str) else namespace
    own_model = getattr(type(holder), "_to_model", None)
    if own_model:
        return cast("pydantic.BaseModel", own_model(holder))
    fields: dict[str, Any] = {}
    present = {}
    for slot in registry.slots(holder):
        knob = slot.knob
        if not knob.key:
            continue
        annotation = pydantic.SecretStr if knob.secret and annotation_of(knob) is str else annotation_of(knob)
        present[knob.name] = slot.read() if knob.reads_itself else _field_value(knob, slot.top().setting())
        default = present[knob.name] if knob.reads_itself else _field_value(knob, knob.default_for(holder))
        hidden = knob.secret or has_password(present[knob.name])
        field = pydantic.Field(default, description=knob.help or None, repr=not hidden)
        fields[knob.name] = (annotation | None if knob.optional and annotation is not Any else annotation, field)
    config = pydantic.ConfigDict(extra="forbid", frozen=True, protected_namespaces=())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Field name .* shadows")  # a knob may be called `schema` or `json`
        model: type[pydantic.BaseModel] = pydantic.create_model(
            registry.name_of(holder), __config__=config, __doc__=type(holder).__doc__, **fields
        )
    return model.model_construct(**present)


def _field_value(knob: Declaration[Any, Any], setting: Any) -> Any:
    """Return a setting as the model's field holds it."""
    if isinstance(knob, env_typed) or isinstance(setting, list):
        setting = knob.transform(setting)
    elif knob.kind == "class" and setting is not None:
        setting = f"{setting.__module__}:{setting.__qualname__}"
    return pydantic.SecretStr(str(setting)) if knob.secret and annotation_of(knob) is str and setting else setting
