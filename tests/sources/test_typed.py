import datetime
import enum
import os
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

import knobs
from knobs.core import registry
from knobs.sources.export import export
from tests.support import run_python


class Colour(enum.Enum):
    RED = "red"
    DARK_BLUE = "navy"


class Upstream(pydantic.BaseModel):
    host: str
    port: int = 80
    certificate: Path | None = None


class Login(pydantic.BaseModel):
    user: str
    password: pydantic.SecretStr


def declare(annotation, default=None, **options):
    class own_knobs(knobs.base_knobs):
        value = knobs.env_typed("OWN_VALUE", annotation, default, **options)

    return knobs.register("own", own_knobs())


READINGS = [
    (Literal["fast", "safe"], "FAST", "fast"),
    (Literal[2, 4], "2", 2),
    (Colour, "navy", Colour.DARK_BLUE),
    (Colour, "dark_blue", Colour.DARK_BLUE),
    (Annotated[float, pydantic.Field(gt=0)], " 0.5 ", 0.5),
    (bool, "Yes", True),
    (str, "12", "12"),
    (str, "[x", "[x"),
    (str | None, '"null"', "null"),
    (int | str, '"1"', "1"),
    (int | str, "1", 1),
    (list[int], "1, 2", [1, 2]),
    (list[int], "1", [1]),
    (list[Colour], "RED,navy", [Colour.RED, Colour.DARK_BLUE]),
    (set[str], "b,a", {"a", "b"}),
    (tuple[int, int], "[3, 4]", (3, 4)),
    (dict[str, int], '{"a b": 1}', {"a b": 1}),
    (datetime.timedelta, "PT90S", datetime.timedelta(seconds=90)),
    (Upstream, '{"host": "h"}', Upstream(host="h")),
]


@pytest.mark.parametrize(("annotation", "text", "value"), READINGS)
def test_from_text_and_back(annotation, text, value, monkeypatch):
    monkeypatch.setenv("OWN_VALUE", text)
    own = declare(annotation)
    assert own.value == value
    own.value = value
    assert type(own).value.parse(os.environ["OWN_VALUE"]) == value


@pytest.mark.parametrize("form", ["env", "toml", "json"])
def test_every_type_replays(load, form):
    for annotation, _, value in READINGS:
        own = declare(annotation)
        with own.scope(value=value):
            text = export(registry.slots(own), form)
        with own.scope():
            load(text, f"replay.{form}")
            assert own.value == value, text


@pytest.mark.parametrize(
    ("annotation", "text", "complaint"),
    [
        (Literal["fast", "safe"], "fsat", "'fast' or 'safe'"),
        (pydantic.PositiveInt, "0", "greater than 0"),
        (list[int], "1,x", "1: Input should be a valid integer"),
        (Upstream, '{"port": 1}', "host: Field required"),
        (Upstream, '{"host": ', "Invalid JSON"),
        (list[int], "[" * 5000, "Invalid JSON"),
    ],
    ids=range(6),
)
def test_a_bad_value_names_knob_and_cause(annotation, text, complaint, monkeypatch):
    monkeypatch.setenv("OWN_VALUE", text)
    with pytest.raises(knobs.KnobError, match=r"OWN_VALUE=.*own\.value") as caught:
        _ = declare(annotation).value
    assert complaint in str(caught.value) and isinstance(caught.value, ValueError)


def test_a_refused_assignment_changes_nothing():
    own = declare(pydantic.PositiveInt, 4)
    for value in (0, None, "many"):
        with pytest.raises(knobs.KnobError, match=r"own\.value = "):
            own.value = value
    assert own.value == 4 and "OWN_VALUE" not in os.environ


def test_none_over_another_default_reaches_children():
    own = declare(int | None, 4)
    own.value = None
    assert own.value is None and type(own).value.parse(os.environ["OWN_VALUE"]) is None


def test_a_value_that_was_read_or_assigned_is_not_shared():
    own = declare(list[Upstream], [])
    own.value.append("x")
    assert own.value == []
    own.value = [mine := Upstream(host="a")]
    mine.host = own.value[0].host = "b"
    assert own.value[0].host == "a"


def test_models_as_tables_with_paths_from_the_file(load, tmp_path):
    own = declare(Upstream)
    with own.scope():
        load("[own.value]\nhost = 'h'\nport = 1_000\ncertificate = 'tls/a.pem'\n")
        assert own.value == Upstream(host="h", port=1000, certificate=tmp_path / "tls/a.pem")
    own = declare(list[Upstream])
    load("[[own.value]]\nhost = 'a'\n[[own.value]]\nhost = 'b'\n", "lists.toml")
    assert [upstream.host for upstream in own.value] == ["a", "b"]


def test_a_secret_inside_a_type_makes_the_knob_secret(monkeypatch):
    own = declare(Login)
    own.value = Login(user="u", password="hunter2")
    assert "hunter2" not in str(os.environ)
    assert declare(Login).value.password.get_secret_value() == "hunter2"  # as a child reads it
    del own.value
    monkeypatch.setenv("OWN_VALUE", '{"password": "hunter2"}')
    assert (
        "hunter2" not in repr(knobs.explain("own.value")) and "user: Field required" in knobs.explain("own.value").error
    )


def test_the_fingerprint_follows_the_value_not_its_order():
    own = declare(dict[str, int], {}, in_key=True)
    prints = []
    for value in (knobs.env, {}, {"a": 1, "b": 2}, {"b": 2, "a": 1}):
        own.value = value
        prints.append(knobs.fingerprint("own"))
    assert prints[0] == prints[1] != prints[2] == prints[3]


def test_pydantic_loads_on_first_need():
    code = """
        import sys, typing, knobs

        class own_knobs(knobs.base_knobs):
            mode = knobs.env_typed("OWN_MODE", typing.Literal["a", "b"], "a")

        own = own_knobs()
        assert own.mode == "a" and "pydantic" not in sys.modules
        own.mode = "b"
        assert own.mode == "b" and "pydantic" in sys.modules
    """
    run_python(code)
