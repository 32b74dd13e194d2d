"""`env_typed`: a knob of any type that pydantic can check. pydantic loads when the first value needs checking."""

from __future__ import annotations

import contextlib
import copy
import enum
import functools
import json
import pathlib
import re
import typing
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar, overload

from knobs.core.declaration import require_fits_a_variable
from knobs.core.descriptor import env_base
from knobs.core.errors import Invalid, KnobError
from knobs.core.printable import without_passwords

if TYPE_CHECKING:
    import typing_extensions
    from pydantic import TypeAdapter, ValidationError
    from typing_extensions import TypeForm, Unpack

    from knobs.core.declaration import Options

    Form = typing_extensions.TypeVar("Form", default=Any)  # `Any` for a checker that does not know `TypeForm`

T = TypeVar("T")

_IMMUTABLE = (type(None), int, float, str, bytes, enum.Enum, pathlib.PurePath, tuple, frozenset)
_MAX_DEPTH = 64


class env_typed(env_base[T, T]):
    """A knob of the type `annotation`: a `Literal`, an enum, a constrained number, a list, a model, ...

    In its variable, a simple value is plain text, a list may be `a,b`, and any value may be JSON. A type that holds a
    pydantic secret makes the knob secret.
    """

    @overload
    def __init__(
        self, key: str, annotation: type[T], default: T | Callable[..., T], **options: Unpack[Options]
    ) -> None: ...
    @overload
    def __init__(
        self: env_typed[Form | None], key: str, annotation: TypeForm[Form], default: None, **options: Unpack[Options]
    ) -> None: ...
    @overload  # A default of the type `Form` would make pyright widen a `Literal` to `str`.
    def __init__(
        self: env_typed[Form], key: str, annotation: TypeForm[Form], default: object, **options: Unpack[Options]
    ) -> None: ...
    @overload
    def __init__(self: env_typed[Any], key: str, annotation: Any, default: Any, **options: Unpack[Options]) -> None: ...
    def __init__(self, key: str, annotation: Any, default: Any, **options: Unpack[Options]) -> None:
        classes = set(_classes(annotation, set()))
        options.setdefault("secret", any(hasattr(each, "get_secret_value") for each in classes))
        super().__init__(key, default, **options)
        self.annotation = annotation
        self.kind = _describe(annotation)
        self.optional = default is None or type(None) in map(_unannotated, typing.get_args(_unannotated(annotation)))
        self.stable = self.plain and all(issubclass(each, _IMMUTABLE) for each in classes)

    @functools.cached_property
    def adapter(self) -> TypeAdapter[T]:
        """The pydantic adapter that checks this type. Raises `KnobError` if pydantic cannot make one."""
        from pydantic import PydanticUserError, TypeAdapter

        try:
            return TypeAdapter(self.annotation)
        except PydanticUserError:
            raise KnobError(
                f"{self.key} is declared as {self.kind}, which pydantic cannot check. Use another type, or subclass "
                "env_base."
            ) from None

    def from_env(self, val: str) -> T:
        from pydantic import ValidationError

        errors = []
        for reading in self._readings(val):
            try:
                return reading()
            except ValidationError as error:
                if error.errors()[0]["type"] != "json_invalid" or val.startswith(("[", "{")):
                    errors.append(error)
        # The most telling complaint is one that got past the outer type, to an item or a bound.
        deeper = [e for e in errors if any(d["loc"] or not d["type"].endswith("_type") for d in e.errors())]
        raise self._invalid((deeper or errors)[0])

    def _readings(self, text: str) -> Iterator[Callable[[], T]]:
        """Yield the ways to understand a text, the most exact first."""
        adapter = self.adapter
        yield lambda: adapter.validate_json(text)
        yield lambda: adapter.validate_python(text)
        if not text.startswith(("[", "{")):
            items = [self._choice_named(item.strip()) for item in text.split(",") if item.strip()]
            yield lambda: adapter.validate_python(self._choice_named(text))
            yield lambda: adapter.validate_python(items)

    def _choice_named(self, text: str) -> Any:
        """Return the choice of a `Literal` or an enum that the text names in any letter case, or else the text."""
        for choice in _choices(self.annotation):
            if text.lower() in (str(getattr(choice, "value", choice)).lower(), getattr(choice, "name", "").lower()):
                return choice
        return text

    def check(self, val: Any) -> T:
        from pydantic import ValidationError

        try:
            checked = self.transform(self.adapter.validate_python(val))
        except ValidationError as error:
            raise self._invalid(error) from None
        except RecursionError:
            raise Invalid("is nested too deeply", f"Use at most {_MAX_DEPTH} levels.") from None
        require_fits_a_variable((self.to_env(checked) or ("",))[0] or "")
        return checked

    def _invalid(self, error: ValidationError) -> Invalid:
        """Return pydantic's error as our own complaint, without a secret's value."""
        return Invalid(f"is not a valid {self.kind}", " ".join(complaints(error, secret=self.secret)))

    def transform(self, val: T) -> T:
        return val if self.stable else copy.deepcopy(val)  # so that changing what was read changes no knob

    def to_data(self, val: T) -> Any:
        """Return a value as JSON data, secrets included, that is the same in every process."""
        dump = functools.partial(self.adapter.dump_python, val, by_alias=True, round_trip=True, warnings=False)
        return _unmasked(dump(mode="python"), dump(mode="json"), _MAX_DEPTH)

    def to_env(self, val: T) -> tuple[str | None] | None:
        if val is None and self.derive is None and self._default is None:
            return (None,)
        try:
            data = self.to_data(val)
        except (ValueError, TypeError):
            return None  # it has no JSON form, so only this process sees it
        if isinstance(data, str) and data and data == data.strip() and "\0" not in data:
            with contextlib.suppress(Invalid):
                if self.from_env(data) == val:
                    return (data,)
        return (json.dumps(data, separators=(",", ":")),)

    def key_text(self, val: T, holder: Any) -> str | None:
        with contextlib.suppress(KnobError):  # a required knob has no default
            if val == self.default_for(holder):
                return None
        try:
            return json.dumps(self.to_data(val), sort_keys=True)
        except (ValueError, TypeError):
            return repr(val)


def complaints(error: ValidationError, *, secret: bool) -> list[str]:
    """Return pydantic's findings as sentences.

    A validator's own words may quote the value, so for a secret they are left out.
    """
    sentences = []
    for detail in error.errors(include_url=False)[:5]:
        quotes = detail["type"] in ("value_error", "assertion_error", "union_tag_invalid")
        message = "A validator refused it" if secret and quotes else detail["msg"].removeprefix("Value error, ")
        location = ".".join(map(str, detail["loc"]))
        if secret and (detail["type"] == "extra_forbidden" or "[key]" in location):
            location = ""  # the user's own words
        sentences.append(f"{location[:80]}{': ' if location else ''}{without_passwords(message)[:300].rstrip('.')}.")
    return sentences


def _unannotated(annotation: Any) -> Any:
    """Return `T` for `Annotated[T, ...]`, and any other type as it is."""
    return annotation.__origin__ if hasattr(annotation, "__metadata__") else annotation


def _classes(annotation: Any, seen: set[type]) -> Iterator[type]:
    """Yield the classes of a value of this type, and of all that is inside the value."""
    annotation = _unannotated(annotation)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        yield from map(type, arguments)
        return
    cls = origin or annotation
    if not isinstance(cls, type):
        if not arguments and cls is not ...:
            yield object
    elif cls not in seen and cls.__name__ not in ("UnionType", "Union"):
        seen.add(cls)
        yield cls
        if hasattr(cls, "model_fields"):
            arguments += tuple(field.annotation for field in cls.model_fields.values())
        elif hasattr(cls, "__dataclass_fields__") or hasattr(cls, "__total__") or hasattr(cls, "_fields"):
            with contextlib.suppress(NameError):
                arguments += tuple(typing.get_type_hints(cls).values())
    for argument in arguments:
        yield from _classes(argument, seen)


def _choices(annotation: Any) -> list[Any]:
    """Return the members of every `Literal` and enum in a type."""
    annotation = _unannotated(annotation)
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    if isinstance(annotation, enum.EnumMeta):
        return list(annotation)
    return [choice for argument in typing.get_args(annotation) for choice in _choices(argument)]


def _describe(annotation: Any) -> str:
    """Return a type as it is written, without modules and constraints."""
    annotation = _unannotated(annotation)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is None or origin is typing.Literal:
        if annotation is type(None) or annotation is ...:
            return "..." if annotation is ... else "None"
        return annotation.__name__ if isinstance(annotation, type) else re.sub(r"\btyping\.", "", str(annotation))
    if origin.__name__ in ("UnionType", "Union"):
        return " | ".join(map(_describe, arguments))
    return f"{origin.__name__}[{', '.join(map(_describe, arguments))}]"


def _unmasked(python: Any, data: Any, depth: int) -> Any:
    """Return pydantic's JSON `data` with secrets unmasked and sets sorted. `python` is the same value's Python form."""
    if depth < 0:
        raise ValueError("nested too deeply")
    if hasattr(python, "get_secret_value"):
        from pydantic_core import to_jsonable_python

        return to_jsonable_python(python.get_secret_value())
    if isinstance(python, set | frozenset) and isinstance(data, list):
        return sorted(data, key=json.dumps)
    if isinstance(python, dict) and isinstance(data, dict) and len(python) == len(data):
        return {key: _unmasked(p, d, depth - 1) for p, (key, d) in zip(python.values(), data.items(), strict=True)}
    if isinstance(python, list | tuple) and isinstance(data, list) and len(python) == len(data):
        return [_unmasked(p, d, depth - 1) for p, d in zip(python, data, strict=True)]
    return data
