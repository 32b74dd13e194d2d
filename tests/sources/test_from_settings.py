"""A namespace from a `BaseSettings` class reads what the class reads."""

import enum
import sys
import uuid
from pathlib import Path
from typing import Annotated

import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, Field
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, TomlConfigSettingsSource

import knobs
from knobs.sources.checks import findings

pytestmark = pytest.mark.filterwarnings("error")


class Server(pydantic.BaseModel):
    host: str = "here"
    port: int = 80


class Level(enum.Enum):
    LOW = 1
    HIGH = 2


def settings(annotation, default, config=(), **members):
    members |= {
        "__annotations__": {"value": annotation, "other": int},
        "value": default,
        "other": 1,
        "__module__": __name__,
    }
    return type("App", (BaseSettings,), {**members, "model_config": {"env_prefix": "APP_", **dict(config)}})


def sources(choose):
    return {"settings_customise_sources": classmethod(lambda cls, settings_cls, **usual: choose(settings_cls, usual))}


def with_file(self, **values):
    BaseSettings.__init__(self, _env_file="app.env", **values)


split = pydantic.BeforeValidator(lambda text: text.split(",") if text else [])
either = pydantic.BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)
doubled = pydantic.AfterValidator(lambda number: 2 * number)
plus_other = pydantic.model_validator(mode="before")(
    classmethod(lambda cls, data: {"value": data.get("other"), **data})
)

# The class, the environment, what the class reads there, and a value to assign.
CASES = {
    "lower case": (settings(int, 5), {"app_value": "9"}, 9, 7),
    "case-sensitive": (settings(int, 5, {"case_sensitive": True}), {"APP_value": "9"}, 9, 7),
    "prefixed alias": (
        settings(int, Field(5, alias="n"), {"env_prefix_target": "all"}),
        {"APP_N": "9", "N": "3"},
        9,
        7,
    ),
    "by name": (settings(int, Field(5, alias="N"), {"populate_by_name": True}), {"APP_VALUE": "9"}, 9, 7),
    "choices": (settings(int, Field(5, validation_alias=AliasChoices("A", "B"))), {"B": "9"}, 9, 7),
    "path": (settings(int, Field(5, validation_alias=AliasChoices("A", AliasPath("B", 1)))), {"B": "[3, 9]"}, 9, 7),
    "nested": (
        settings(Server, Server(), {"env_nested_delimiter": "__"}),
        {"APP_VALUE": '{"host": "h"}', "APP_VALUE__PORT": "9"},
        Server(host="h", port=9),
        Server(port=9),
    ),
    "blank": (settings(str, "a"), {"APP_VALUE": ""}, "", " b "),
    "blank ignored": (settings(int, 5, {"env_ignore_empty": True}), {"APP_VALUE": ""}, 5, 7),
    "quotes": (settings(str, "a"), {"APP_VALUE": ' "b"'}, ' "b"', '"c"'),
    "none": (settings(int | None, 5, {"env_parse_none_str": "nil"}), {"APP_VALUE": "nil"}, None, None),
    "enum": (settings(Level, Level.LOW, {"env_parse_enums": True}), {"APP_VALUE": "HIGH"}, Level.HIGH, Level.LOW),
    "config": (settings(str, "a", {"str_to_upper": True}), {"APP_VALUE": "b"}, "B", "c"),
    "undecoded": (settings(Annotated[list[int], NoDecode, split], ""), {"APP_VALUE": "1,2"}, [1, 2], "3,4"),
    "text or list": (
        settings(Annotated[list[str], NoDecode, either], []),
        {"APP_VALUE": "a,b"},
        ["a", "b"],
        ["c", "d"],
    ),
    "validated once": (settings(Annotated[int, doubled], 1), {"APP_VALUE": "2"}, 4, 3),
    "model validator": (settings(int, 5, plus_other=plus_other), {"APP_OTHER": "9"}, 9, 7),
    "env_file": (settings(int, 5, {"env_file": "app.env"}), {}, 9, 7),
    "constructor": (settings(int, 5, __init__=with_file), {}, 9, 7),
    "secrets_dir": (settings(int, 5, {"secrets_dir": "secrets"}), {}, 9, 7),
    "own prefix": (
        settings(int, 5, **sources(lambda c, _: (EnvSettingsSource(c, env_prefix="X"),))),
        {"XVALUE": "9"},
        9,
        7,
    ),
    "own source": (
        settings(
            int, 5, {"toml_file": "app.toml"}, **sources(lambda c, u: (u["env_settings"], TomlConfigSettingsSource(c)))
        ),
        {},
        9,
        7,
    ),
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("secrets").mkdir()
    for name, text in {"app.env": "APP_VALUE=9", "app.toml": "value = 9", "secrets/app_value": "9"}.items():
        Path(name).write_text(text)


@pytest.mark.parametrize("case", CASES)
def test_the_namespace_and_the_class_agree(case, monkeypatch):
    cls, environment, value, assigned = CASES[case]
    app = knobs.from_settings("app", cls)
    for name, text in environment.items():
        monkeypatch.setenv(name, text)
    assert app.value == cls().value == knobs.to_model(app).value == value
    with app.scope(value=assigned):
        assert app.value == cls().value == knobs.to_model(app).value
        changed = app.value
    with app.local(value=assigned):
        assert app.value == knobs.to_model(app).value == changed
    assert app.value == value and findings() == []
    assert changed != value or assigned is None


def test_fields_that_share_a_variable_can_be_assigned_one_by_one(monkeypatch):
    class App(BaseSettings):
        x: int = Field(0, validation_alias=AliasPath("POINT", 0))
        y: int = Field(0, validation_alias=AliasPath("POINT", 1))

    monkeypatch.setenv("POINT", "[1, 2]")
    app = knobs.from_settings("app", App)
    app.x = 3
    assert (app.x, app.y, dict(knobs.to_model(app))) == (3, 2, {"x": 3, "y": 2})


def test_a_bad_variable_costs_only_its_own_field(monkeypatch):
    Path("app.env").write_text("APP_OTHER=2")
    app = knobs.from_settings("app", settings(list[int], [], {"env_file": "app.env"}))
    monkeypatch.setenv("APP_VALUE", "[1,")
    assert app.other == 2
    with pytest.raises(knobs.KnobError, match=r"APP_VALUE='\[1,'"):
        _ = app.value
    assert [finding.kind for finding in findings()] == ["invalid"]
    monkeypatch.setenv("APP_VALUE", "1,2")
    assert app.value == [1, 2] and [finding.kind for finding in findings()] == ["conflict"]


def test_an_edit_of_the_file_shows_and_explains_itself():
    app = knobs.from_settings("app", settings(int, 5, {"env_file": "app.env"}))
    assert app.value == 9
    Path("app.env").write_text("APP_VALUE=10")
    told = knobs.explain("app.value")
    assert (told.value, told.origin, told.where) == (10, "env", "the sources of App")
    app.value = 3
    assert knobs.explain("app.value").hides[-1].value == 5 and app.copy().reset().value != 3


def test_a_settings_file_reaches_the_class_in_the_form_that_it_reads(load):
    app = knobs.from_settings("app", cls := settings(list[str], []))
    load("app.value = 'a,b'", "knobs.toml")
    assert app.value == cls().value == ["a", "b"]


def test_a_field_from_the_secrets_dir_is_secret():
    knobs.from_settings("app", settings(str, "", {"secrets_dir": "secrets"}))
    assert (knobs.explain("app.value").value, knobs.explain("app.other").value) == ("********", 1)


def test_a_default_factory_is_asked_once():
    app = knobs.from_settings("app", settings(uuid.UUID, Field(default_factory=uuid.uuid4)))
    first, app.other = app.value, 2
    assert app.value == knobs.to_model(app).value == first


def test_the_command_line_is_left_alone_with_a_warning(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["knobs", "show"])
    with pytest.warns(knobs.KnobWarning, match="cli_parse_args"):
        assert knobs.from_settings("app", settings(int, 5, {"cli_parse_args": True})).value == 5
