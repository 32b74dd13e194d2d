"""Asks a `BaseSettings` class which variables it looks for and what its sources hold, without validating any of it."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import pydantic
import pydantic_settings
from pydantic_settings import BaseSettings, CliSettingsSource, DotEnvSettingsSource, EnvSettingsSource

from knobs.core import environ
from knobs.core.errors import KnobValueError

_FILE_OPTIONS = ("env_file", "toml_file", "json_file", "yaml_file", "secrets_dir")
_ALIAS_OPTIONS = ("populate_by_name", "validate_by_name", "validate_by_alias")
_NOT_THE_ENVIRONMENT = (DotEnvSettingsSource, CliSettingsSource)

Data = dict[str, Any]


class _Found(Exception):
    """Ends the class's constructor early, with what was asked for."""


class _BeforeValidation(pydantic.BaseModel):
    """Stands between `BaseSettings` and `BaseModel`, so it gets what the sources gave."""

    def __init__(self, /, **data: Any) -> None:
        raise _Found(data)


class _Asked(dict[str, None]):
    """An empty environment that keeps the names it is asked for."""

    def get(self, name: str, default: None = None) -> None:  # type: ignore[override]
        self[name] = None


def _or_undecoded(prepare: Callable[..., Any], name: str, field: Any, text: Any, is_complex: bool) -> Any:
    """Decode a variable's text, or return it as it is: bad JSON in one must not cost the other fields their values."""
    try:
        return prepare(name, field, text, is_complex)
    except ValueError:
        return text


class SettingsReader:
    """The variables, sources and validation of one settings class, each reachable by itself."""

    def __init__(self, settings: type[pydantic.BaseModel]) -> None:
        self.settings = settings
        self.config: dict[str, Any] = dict(settings.model_config)
        self._sources: tuple[Any, ...] | None = None
        self._last: tuple[object, Data] = (None, {})
        self._choose = getattr(settings, "settings_customise_sources", BaseSettings.settings_customise_sources)
        bases = (settings,) if issubclass(settings, BaseSettings) else (settings, BaseSettings)
        members = {
            "__module__": settings.__module__,
            "settings_customise_sources": staticmethod(self._customise_sources),
            "model_config": {**self.config, "cli_parse_args": None},  # the arguments may be the `knobs` command's
        }
        self._probe = type(settings.__name__, (*bases, _BeforeValidation), members)
        sources = self._construct()
        variables = (each for each in sources if isinstance(each, EnvSettingsSource))
        self._variables = next((each for each in variables if not isinstance(each, DotEnvSettingsSource)), None)
        fields: dict[str, Any] = {
            name: (Any, pydantic.Field(None, validation_alias=field.validation_alias))
            for name, field in settings.model_fields.items()
        }
        options: Any = {name: self.config[name] for name in _ALIAS_OPTIONS if name in self.config}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the class itself has warned of its fields' names
            self._untyped = pydantic.create_model(settings.__name__, __config__=options, **fields)

    def _customise_sources(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Return the class's sources without the command line. The first call keeps them, and raises `_Found`."""
        sources = tuple(each for each in self._choose(*args, **kwargs) if not isinstance(each, CliSettingsSource))
        for source in sources:
            if isinstance(source, EnvSettingsSource):
                source.prepare_field_value = functools.partial(_or_undecoded, source.prepare_field_value)  # type: ignore[method-assign]
        if self._sources is None:
            self._sources = sources
            raise _Found(sources)
        return sources

    def _construct(self) -> Any:
        """Run the class's constructor until it raises `_Found`. Return the sources at first, and later their data."""
        try:
            with contextlib.suppress(TypeError):  # a constructor of its own may demand arguments
                self._probe()
            BaseSettings.__init__(self._probe.__new__(self._probe))  # type: ignore[call-overload]
        except _Found as found:
            return found.args[0]
        except Exception as error:  # a source of the user's may raise anything, and quote a secret
            name = self.settings.__name__
            raise KnobValueError(
                f"A source of {name} raised {type(error).__name__}. Call {name}() to see why."
            ) from None

    def add_variables(self, more: Callable[[], dict[str, str]]) -> None:
        """Let each new instance of the class see these variables too, though the environment lacks them."""
        if not issubclass(self.settings, BaseSettings):
            return
        own = inspect.getattr_static(self.settings, "settings_customise_sources")

        def choose(cls: type[BaseSettings], *args: Any, **kwargs: Any) -> Any:
            sources = own.__get__(None, cls)(*args, **kwargs)
            for source in sources:
                if isinstance(source, EnvSettingsSource) and not isinstance(source, _NOT_THE_ENVIRONMENT):
                    texts = {name if source.case_sensitive else name.lower(): text for name, text in more().items()}
                    source.env_vars = {**source.env_vars, **texts}
            return sources

        self.settings.settings_customise_sources = classmethod(choose)  # type: ignore[assignment]

    def variables(self, name: str) -> list[str]:
        """Return the variables that hold this field whole, in the order in which the class tries them."""
        if self._variables is None:
            return []
        source = copy.copy(self._variables)
        asked = _Asked()
        source.env_vars = asked
        source.get_field_value(self.settings.model_fields[name], name)
        shared = {
            f"{prefix}{path[0]}".lower() for path in self._paths(name) if path[1:] for prefix in ("", source.env_prefix)
        }
        return [each if source.case_sensitive else each.upper() for each in asked if each.lower() not in shared]

    def reads(self, variable: str, whole: str) -> bool:
        """Whether the class takes `variable` for the variable `whole`, or for a part of it."""
        source = self._variables
        if source is None:
            return False
        variable, whole = (each if source.case_sensitive else each.lower() for each in (variable, whole))
        return variable == whole or variable.startswith(whole + (source.env_nested_delimiter or "="))

    def decode(self, name: str, text: str) -> Any:
        """Return what the class makes of a variable's text before it validates it."""
        if self._variables is None:
            return text
        if text == self._variables.env_parse_none_str:
            return None
        source = copy.copy(self._variables)
        source.env_vars = {}
        prepare = functools.partial(type(source).prepare_field_value, source)
        return _or_undecoded(prepare, name, self.settings.model_fields[name], text, False)

    def in_secrets_dir(self) -> set[str]:
        """Return the fields that have a file in the class's `secrets_dir`."""
        found: set[str] = set()
        for source in self._sources or ():
            if isinstance(source, pydantic_settings.SecretsSettingsSource):
                with contextlib.suppress(ValueError, OSError):
                    found.update(self.by_field(source()))
        return found

    def data(self) -> Data:
        """Return what all the sources hold. They are asked again once the environment or one of their files changes."""
        state = (environ.data.copy(), list(self._file_states()))
        last = self._last
        if last[0] != state:
            last = self._last = (state, self._construct())
        return last[1]

    def _file_states(self) -> Iterator[object]:
        """Yield the path, inode, size and time of each file that the class reads."""
        for paths in filter(None, map(self.config.get, _FILE_OPTIONS)):
            for path in map(os.path.expanduser, map(str, paths if isinstance(paths, list | tuple) else [paths])):
                with contextlib.suppress(OSError):
                    for each in [entry.path for entry in os.scandir(path)] if os.path.isdir(path) else [path]:
                        status = os.stat(each)
                        yield each, status.st_ino, status.st_size, status.st_mtime_ns

    def by_field(self, data: Data) -> Data:
        """Return the fields that the data gives, by name, whichever alias it uses."""
        model = self._untyped.model_validate(data)
        return {name: model.__dict__[name] for name in model.model_fields_set}

    def _paths(self, name: str) -> list[list[Any]]:
        """Return the paths in the data at which the class looks for a field."""
        alias = (
            self.settings.model_fields[name].validation_alias if self.config.get("validate_by_alias", True) else None
        )
        return [getattr(each, "path", [each]) for each in getattr(alias, "choices", [alias or name])]

    def validate(self, data: Data, fields: Data) -> pydantic.BaseModel:
        """Build an instance from the data, with these fields in place of the data's."""
        data = copy.deepcopy(data)
        for name, value in fields.items():
            needed = {path[0] for other in self.settings.model_fields if other != name for path in self._paths(other)}
            (*parents, last), *others = self._paths(name)
            for unused in {name, *(path[0] for path in others)} - needed - set(parents[:1]):
                data.pop(unused, None)
            table = data
            for key in parents:
                inner = table.get(key)
                table[key] = dict(enumerate(inner)) if isinstance(inner, list) else dict(inner or {})
                table = table[key]
            table[last] = value
        instance = self.settings.__new__(self.settings)  # `__init__` would ask the sources again
        self.settings.__pydantic_validator__.validate_python(data, self_instance=instance)
        return instance
