"""Between namespaces and pydantic models."""

from __future__ import annotations

import inspect
import types
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

import pydantic
from pydantic.fields import FieldInfo

from knobs.core import registry
from knobs.core.declaration import Declaration
from knobs.core.errors import KnobError, KnobValueError, warn
from knobs.core.namespace import base_knobs
from knobs.core.typed import complaints, env_typed

if TYPE_CHECKING:
    from pydantic_settings import BaseSettings

_TYPES: dict[str, Any] = {
    **dict.fromkeys(("text", "path", "secret", "tool", "class"), str),
    **dict.fromkeys(("integer", "size"), int),
    **dict.fromkeys(("number", "duration"), float),
    **dict.fromkeys(("list", "list of paths"), list[str]),
    "boolean": bool,
    "boolean or text": bool | str,
}
_VALIDATORS: dict[str, Any] = {
    "before": pydantic.BeforeValidator,
    "after": pydantic.AfterValidator,
    "wrap": pydantic.WrapValidator,
    "plain": pydantic.PlainValidator,
}


def annotation_of(knob: Declaration[Any, Any]) -> Any:
    """The type of a knob's setting, with its bounds. A tool is its path, and a class its name."""
    if isinstance(knob, env_typed):
        return knob.annotation
    if choices := getattr(knob, "choices", None):
        return Literal[choices]
    found = _TYPES.get(knob.kind, Any)
    if knob.kind in ("integer", "size", "number", "duration"):
        return Annotated[found, pydantic.Field(ge=getattr(knob, "min", None), le=getattr(knob, "max", None))]
    return found


def to_model(namespace: str | base_knobs) -> pydantic.BaseModel:
    """The namespace's present values as a pydantic model, whose class has the types, defaults and help.

    Hooks are left out, and secrets are `SecretStr`. A namespace made by `from_settings` gives its own class.
    """
    holder = registry.namespace(namespace) if isinstance(namespace, str) else namespace
    if isinstance(holder, _settings_knobs):
        try:
            return holder._validated()
        except pydantic.ValidationError:
            raise KnobValueError(" ".join(holder.conflicts())) from None
    fields: dict[str, Any] = {}
    present = {}
    for slot in registry.slots(holder):
        knob = slot.knob
        if not knob.key:
            continue
        annotation = pydantic.SecretStr if knob.secret and annotation_of(knob) is str else annotation_of(knob)
        present[knob.name] = slot.read() if knob.reads_itself else _field_value(knob, slot.top().setting())
        default = present[knob.name] if knob.reads_itself else _field_value(knob, knob.default_for(holder))
        field = pydantic.Field(default, description=knob.help or None, repr=not knob.secret)
        fields[knob.name] = (annotation | None if knob.optional and annotation is not Any else annotation, field)
    config = pydantic.ConfigDict(extra="forbid", frozen=True, protected_namespaces=())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Field name .* shadows")  # a knob may be called `schema` or `json`
        model: type[pydantic.BaseModel] = pydantic.create_model(
            registry.name_of(holder), __config__=config, __doc__=type(holder).__doc__, **fields
        )
    return model.model_construct(**present)


def _field_value(knob: Declaration[Any, Any], setting: Any) -> Any:
    if isinstance(knob, env_typed) or isinstance(setting, list):
        setting = knob.transform(setting)
    elif knob.kind == "class" and setting is not None:
        setting = f"{setting.__module__}:{setting.__qualname__}"
    return pydantic.SecretStr(str(setting)) if knob.secret and annotation_of(knob) is str and setting else setting


class _settings_knobs(base_knobs):
    _model: type[pydantic.BaseModel]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def _validated(self) -> pydantic.BaseModel:
        """An instance with the knobs' values. `BaseSettings.__init__` is passed over: it would read the environment."""
        model = self._model
        data = {(_alias_names(field) or [name])[0]: getattr(self, name) for name, field in model.model_fields.items()}
        instance = model.__new__(model)
        model.__pydantic_validator__.validate_python(data, self_instance=instance)
        return instance

    def conflicts(self) -> Iterator[str]:
        """What the validators that look at several fields object to."""
        try:
            self._validated()
        except pydantic.ValidationError as error:
            secret = any(slot.knob.secret and slot.top().origin != "default" for slot in registry.slots(self))
            yield from (f"{self._name}: {sentence}" for sentence in complaints(error, secret=secret))


def from_settings(name: str, settings: type[BaseSettings]) -> Any:
    """Register a `BaseSettings` class as the namespace `name`, with its variables, types, defaults and validators."""
    if not (isinstance(settings, type) and issubclass(settings, pydantic.BaseModel)):
        raise KnobError(f"from_settings({name!r}, ...) got a {type(settings).__name__}. Pass a BaseSettings class.")
    config: dict[str, Any] = dict(settings.model_config)
    for option in ("env_file", "toml_file", "json_file", "yaml_file", "secrets_dir", "env_nested_delimiter"):
        if config.get(option):
            fix = "Give a model as JSON in one variable." if "nested" in option else "Read files with knobs.load()."
            warn(f"The namespace {name!r} does not follow {settings.__name__}'s {option}. {fix}")
    members: dict[str, Any] = {"__module__": settings.__module__, "__doc__": settings.__doc__, "_model": settings}
    for field_name, field in settings.model_fields.items():
        spell: Callable[[str], str] = str if config.get("case_sensitive") else str.upper
        variable, *others = map(spell, _alias_names(field) or [config.get("env_prefix", "") + field_name])
        checks = (*field.metadata, *_field_validators(settings, field_name))
        if field.discriminator is not None:
            checks = (pydantic.Field(discriminator=field.discriminator), *checks)
        annotation: Any = Annotated[(field.annotation, *checks)] if checks else field.annotation
        knob = env_typed(variable, annotation, None, help=field.description or "", aliases=others)
        default = _default(knob, field, f"{name}.{field_name}", config.get("validate_default", False))
        members[field_name] = env_typed(variable, annotation, default, help=knob.help, aliases=others)
    cls = types.new_class(settings.__name__, (_settings_knobs,), exec_body=lambda body: body.update(members))
    return registry.register(name, cls())


def _alias_names(field: FieldInfo) -> list[str]:
    alias = field.validation_alias or field.alias
    return [each for each in getattr(alias, "choices", [alias]) if isinstance(each, str)]


def _default(knob: env_typed[Any], field: FieldInfo, name: str, validate: bool) -> Any:
    def missing() -> Any:
        raise KnobValueError(f"{name} has no default and is not set. Set {knob.key}.")

    if field.is_required():
        return missing
    if (factory := field.default_factory) is not None:
        if getattr(field, "default_factory_takes_validated_data", False):
            return lambda holder: factory(_OtherFields(holder))  # type: ignore[call-arg]
        value = factory()  # type: ignore[call-arg]
    else:
        value = field.default
    if validate and value is not None:
        value = knob.check(value)
    return (lambda: value) if callable(value) else value


class _OtherFields(dict[str, Any]):
    """The other fields, as a default factory asks for them."""

    def __init__(self, holder: base_knobs) -> None:
        self._holder = holder

    def __missing__(self, name: str) -> Any:
        return getattr(self._holder, name)

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self._holder, name, default)


def _field_validators(settings: type[pydantic.BaseModel], name: str) -> Iterator[Any]:
    """Those that look at their own field alone. One that takes `info` runs with the whole model, in `conflicts`."""
    for decorator in settings.__pydantic_decorators__.field_validators.values():
        parameters = inspect.signature(decorator.func).parameters.values()
        required = sum(parameter.default is parameter.empty for parameter in parameters)
        if {name, "*"} & set(decorator.info.fields) and required <= 1 + (decorator.info.mode == "wrap"):
            yield _VALIDATORS[decorator.info.mode](decorator.func)
