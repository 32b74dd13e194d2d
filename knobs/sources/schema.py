"""The JSON Schema of `knobs.toml`, for editors."""

from __future__ import annotations

from typing import Annotated, Any, Literal, cast

import pydantic
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypedDict

from knobs.core import registry
from knobs.core.slots import Slot
from knobs.sources import report
from knobs.sources.models import annotation_of
from knobs.sources.text import FORMAT_VERSION

_AMOUNT = r"[0-9][0-9._e+]*\s*"
_TEXT_FORMS = {
    "size": rf"^\s*{_AMOUNT}([kKmMgGtTpP][iI]?)?[bB]?\s*$",
    "duration": rf"^\s*({_AMOUNT}((ms|s|sec|m|min|h|d|w)\s*({_AMOUNT}(ms|s|sec|m|min|h|d|w)\s*)*)?)$",
    "list": "",
    "list of paths": "",
}


class _Generator(GenerateJsonSchema):
    """A generator of schemas without titles, in which a type that JSON cannot describe takes any value."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        return {}  # a type that JSON cannot describe is left to `knobs check`


def schema() -> dict[str, Any]:
    """Return the schema of every installed namespace and of the profiles.

    It gives the usual spellings; `load` takes more.
    """
    registry.discover()
    tables = {}
    for name, holder in registry.by_name().items():
        fields = {}
        for slot in registry.slots(holder):
            if slot.knob.key:
                fields[slot.knob.name] = _field(slot)
                fields.update(dict.fromkeys(slot.knob.aliases, _field(slot, deprecated=True)))
        tables[name] = _table(name, type(holder).__doc__, fields)
    kernels = _table("kernels_matching", "Values for the kernels whose name matches this pattern.", dict(tables))
    locked = Annotated[list[str], pydantic.Field(description="The knobs that no variable or later write may change.")]
    patterns = dict[str, kernels]  # type: ignore[valid-type]
    tables = {"locked": locked, **tables, "kernels": tables["kernels"] | patterns if "kernels" in tables else patterns}
    extends = Annotated[str, pydantic.Field(description="The profile whose values this one starts from.")]
    profile = _table("profile", "Values that apply when this profile is chosen.", {"extends": extends, **tables})
    version = Annotated[int, pydantic.Field(ge=1, le=FORMAT_VERSION, description="The version of the file's format.")]

    top = {"version": version, "profiles": dict[str, profile], **tables}  # type: ignore[valid-type]
    generated = pydantic.TypeAdapter(_table("knobs", None, top)).json_schema(schema_generator=_Generator)
    return {"$schema": _Generator.schema_dialect, **generated}


def _table(name: str, doc: str | None, fields: dict[str, Any]) -> Any:
    """Build the type of a TOML table that has these optional fields and no others."""
    table = cast("Any", TypedDict)(name, fields, total=False)
    table.__doc__ = doc
    table.__pydantic_config__ = pydantic.ConfigDict(extra="forbid")
    return table


def _field(slot: Slot, *, deprecated: bool = False) -> Any:
    """Build the annotated type of one knob."""
    knob = slot.knob
    annotation = annotation_of(knob)
    if knob.kind in _TEXT_FORMS:
        annotation = annotation | Annotated[str, pydantic.Field(pattern=_TEXT_FORMS[knob.kind] or None)]
    if knob.optional and annotation not in (str, Any):
        annotation = annotation | Literal[""]
    extra: dict[str, Any] = {"deprecated": True} if deprecated else {}
    default = None if knob.secret else report.portable_default(slot)
    if default is not None:
        extra["default"] = default
    description = f"{knob.help} ({knob.key})".strip()
    return Annotated[annotation, pydantic.Field(description=description, json_schema_extra=extra)]
