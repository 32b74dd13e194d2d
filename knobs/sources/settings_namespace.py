"""`from_settings`: a namespace whose knobs read what a `BaseSettings` class reads."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import json
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import pydantic
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings

from knobs.core import environ, registry
from knobs.core.declaration import require_fits_a_variable
from knobs.core.errors import Invalid, KnobError, KnobValueError, warn
from knobs.core.namespace import base_knobs
from knobs.core.slots import ValueSource
from knobs.core.typed import complaints, env_typed
from knobs.sources.settings_reader import Data, SettingsReader

_VALIDATORS: dict[str, Any] = {
    "before": pydantic.BeforeValidator,
    "after": pydantic.AfterValidator,
    "wrap": pydantic.WrapValidator,
    "plain": pydantic.PlainValidator,
}


def from_settings(name: str, settings: type[BaseSettings]) -> Any:
    """Register a `BaseSettings` class as the namespace `name`, with its sources, types, defaults and validators."""
    if not (isinstance(settings, type) and issubclass(settings, pydantic.BaseModel)):
        raise KnobError(f"from_settings({name!r}, ...) got a {type(settings).__name__}. Pass a BaseSettings class.")
    reader = SettingsReader(settings)
    if reader.config.get("cli_parse_args"):
        warn(f"The namespace {name!r} does not follow {settings.__name__}'s cli_parse_args. Assign those values.")
    secret = reader.in_secrets_dir()
    fields = {field: _env_field(reader, name, field, field in secret) for field in settings.model_fields}
    members = {"__module__": settings.__module__, "__doc__": settings.__doc__, "_reader": reader, **fields}
    holder = types.new_class(settings.__name__, (_settings_knobs,), exec_body=lambda body: body.update(members))()
    for knob in fields.values():
        knob.holder = holder
    reader.add_variables(holder._secrets)
    return registry.register(name, holder)


class _settings_knobs(base_knobs):
    """The base of the namespaces that `from_settings` makes."""

    _reader: SettingsReader
    _last: tuple[object, pydantic.BaseModel | None, Data] = (None, None, {})

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def _written(self) -> Data:
        """Return the settings that the class's own sources may not see, by field."""
        knobs: dict[str, Any] = self._declared
        tops = {slot.knob.name: slot.top() for slot in registry.slots(self)}
        seen = {name: ("default", "env") if knob.shared_with_class else ("default",) for name, knob in knobs.items()}
        written = {name: top.setting() for name, top in tops.items() if top.origin not in seen[name]}
        for name, top in tops.items():
            if top.is_indirect:
                with contextlib.suppress(KnobError):  # Whoever reads that field is told.
                    written[name] = top.setting()
        return written

    def _secrets(self) -> dict[str, str]:
        """Return, by variable, the texts that the environment gives through a handle or `NAME_FILE`."""
        found = {}
        for slot in registry.slots(self):
            shown = next((source for source in slot.sources() if source.in_environment), None)
            if shown and shown.where not in slot.knob.old_keys and environ.getenv(slot.knob.key) is None:
                shown.setting()  # which raises if it gives no value
                found[slot.knob.key] = shown.text()
        return {variable: text for variable, text in found.items() if text}

    def _validated(self, data: Data, written: Data) -> pydantic.BaseModel:
        """Build an instance of the class from its sources' `data`, with the `written` settings over that."""
        given = self._reader.by_field(data)
        made = {name: value for name, knob in self._declared.items() if name not in given for value in knob.made}  # type: ignore[attr-defined]
        return self._reader.validate(data, copy.deepcopy(made | written))

    def _present(self) -> tuple[pydantic.BaseModel | None, Data]:
        """Return the class's instance, or `None` if it refuses the values; and the input of each field that is set."""
        data = self._reader.data()
        written = self._written()
        state = (data, written)
        last = self._last
        if last[0] != state:
            try:
                instance = self._validated(data, written)
            except Exception:  # `conflicts` and `to_model` report it; the valid fields stay readable
                instance = None
            last = type(self)._last = (state, instance, self._reader.by_field(data) | written)
        return last[1:]

    def _to_model(self) -> pydantic.BaseModel:
        """Return an instance of the class with the present values. Raises `KnobValueError` if it refuses them."""
        for name in self._declared:
            getattr(self, name)  # a field's own fault names its knob and variable
        try:
            return self._validated(self._reader.data(), self._written())
        except pydantic.ValidationError as error:
            secret = any(knob.secret and name in self._present()[1] for name, knob in self._declared.items())
            raise KnobValueError(" ".join(f"{self._name}: {s}" for s in complaints(error, secret=secret))) from None

    def conflicts(self) -> Iterator[str]:
        """Yield what the class objects to, though each field is valid by itself."""
        for name in self._declared:
            getattr(self, name)
        try:
            self._to_model()
        except KnobValueError as error:
            yield str(error)


class _env_field(env_typed[Any]):
    """The knob for one field of a settings class.

    A validator may turn a value into one that it would refuse or change again. The setting is then the validator's
    input.
    """

    reads_itself = key_varies = True
    plain = False
    renamed = False
    holder: _settings_knobs

    def __init__(self, reader: SettingsReader, namespace: str, name: str, secret: bool) -> None:
        self.reader = reader
        self.name = name
        self.full_name = f"{namespace}.{name}"
        field = reader.settings.model_fields[name]
        checks = (*field.metadata, *_field_validators(reader.settings, name))
        if field.discriminator is not None:
            checks = (pydantic.Field(discriminator=field.discriminator), *checks)
        annotated: Any = (field.annotation, *checks)
        annotation: Any = Annotated[annotated] if checks else field.annotation
        variables = reader.variables(name)
        self.shared_with_class = bool(variables)
        key, *others = variables or [f"{reader.config.get('env_prefix', '')}{name}".upper()]
        self.made: list[Any] = []  # what a default factory gave: it is asked once
        super().__init__(key, annotation, None)  # enough to validate the default
        super().__init__(
            key, annotation, self._default_of(field), help=field.description or "", secret=self.secret or secret
        )
        self.old_keys = tuple(others)

    def _default_of(self, field: FieldInfo) -> Any:
        """Return a field's default as a knob takes it. That of a required field is a function which raises."""

        def missing() -> Any:
            raise KnobValueError(f"{self.full_name} has no default and is not set. Set {self.key}.")

        if field.is_required():
            return missing
        factory = field.default_factory
        if factory is not None:
            if getattr(field, "default_factory_takes_validated_data", False):
                return lambda holder: factory(_OtherFields(holder))  # type: ignore[call-arg]
            self.made.append(factory())  # type: ignore[call-arg]
        value = self.made[0] if self.made else field.default
        with contextlib.suppress(Invalid):  # a variable may yet replace a default that is not valid
            value = self.transform(value) if self.reader.config.get("validate_default") else value
        return (lambda: value) if callable(value) else value

    @functools.cached_property
    def adapter(self) -> pydantic.TypeAdapter[Any]:
        config: Any = {
            key: item for key, item in self.reader.config.items() if key in pydantic.ConfigDict.__annotations__
        }
        with contextlib.suppress(pydantic.PydanticUserError):  # a model has a configuration of its own
            return pydantic.TypeAdapter(self.annotation, config=config)
        return super().adapter

    def value_in(self, source: ValueSource) -> Any:
        """Return the field's value in one source.

        The class is asked only for the source that decides: for a weaker source, it would see the stronger through the
        variable.
        """
        if source.is_indirect:
            source.setting()  # which raises if it gives no value
        top = registry.spellings(self.holder)[self.name].top()
        if (top.origin, top.where) == (source.origin, source.where):
            return self.get()
        return copy.deepcopy(source.setting()) if source.origin == "default" else self.transform(source.setting())

    def get(self) -> Any:
        instance, given = self.holder._present()
        if instance is not None:
            return copy.deepcopy(getattr(instance, self.name))
        if self.name not in given:
            return copy.deepcopy(self.default_for(self.holder))
        value = given[self.name]
        if isinstance(value, str):
            value = self.parse(value, name=self.full_name, source=f"the sources of {self.reader.settings.__name__}")
        try:
            return self.transform(value)
        except Invalid as error:
            raise self._refusal(f"{self.full_name} = {self.shown(value)}", error, "") from None

    def reads(self, variable: str) -> bool:
        """Return whether the class takes this variable for the field, or for a part of it."""
        return any(self.reader.reads(variable, key) for key in (self.key, *self.old_keys))

    def found_in(self) -> str | None:
        return f"the sources of {self.reader.settings.__name__}" if self.name in self.holder._present()[1] else None

    def transform(self, val: Any) -> Any:
        try:
            return self.adapter.validate_python(copy.deepcopy(val))
        except pydantic.ValidationError as error:
            raise self._invalid(error) from None
        except (AttributeError, TypeError):
            raise Invalid("is of a type that its validator does not take", "Give it as in its variable.") from None

    def check(self, val: Any) -> Any:
        value = self.transform(val)
        setting = value if self._gives(value, value) else copy.deepcopy(val)
        require_fits_a_variable((self.to_env(setting) or ("",))[0] or "")
        return setting

    def _gives(self, setting: Any, value: Any) -> bool:
        """Whether validating `setting` gives `value`."""
        with contextlib.suppress(Invalid):
            return bool(self.transform(setting) == value)
        return False

    def from_env(self, val: str) -> Any:
        with contextlib.suppress(Invalid):
            return self.check(self.reader.decode(self.name, val))
        try:
            return super().from_env(val)  # the spellings of every typed knob, such as `a,b`
        except (AttributeError, TypeError):
            return self.transform(self.reader.decode(self.name, val))

    def to_env(self, val: Any) -> tuple[str | None] | None:
        """Return a text that the class reads back as the same value."""
        if val is None and self.derive is None and self._default is None:
            return (None,)
        with contextlib.suppress(ValueError, TypeError):
            value = self.transform(val)
            data = val if isinstance(val, str) else self.to_data(val)
            texts = [data, self.reader.config.get("env_parse_none_str"), json.dumps(data, separators=(",", ":"))]
            for text in (*texts, getattr(val, "name", None), isinstance(data, list) and ",".join(map(str, data))):
                if isinstance(text, str) and self._gives(self.reader.decode(self.name, text), value):
                    return (str.__str__(text),)
        return ("null",) if val is None else None


class _OtherFields(dict[str, Any]):
    """The other fields, as a default factory asks for them."""

    def __init__(self, holder: base_knobs) -> None:
        self._holder = holder

    def __missing__(self, name: str) -> Any:
        return getattr(self._holder, name)

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self._holder, name, default)


def _field_validators(settings: type[pydantic.BaseModel], name: str) -> Iterator[Any]:
    """Yield a field's validators that look at it alone. A validator that takes `info` needs the whole model."""
    for decorator in settings.__pydantic_decorators__.field_validators.values():
        parameters = inspect.signature(decorator.func).parameters.values()
        required = sum(parameter.default is parameter.empty for parameter in parameters)
        without_info = 2 if decorator.info.mode == "wrap" else 1
        if {name, "*"} & set(decorator.info.fields) and required <= without_info:
            yield _VALIDATORS[decorator.info.mode](decorator.func)
