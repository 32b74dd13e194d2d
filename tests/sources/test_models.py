import pydantic
import pytest
from pydantic_settings import BaseSettings, SettingsConfigDict

import knobs
from knobs.core import registry
from knobs.sources.checks import findings
from knobs.sources.schema import schema


class Settings(BaseSettings):
    """The application."""

    model_config = SettingsConfigDict(env_prefix="app_")

    name: str
    workers: int = pydantic.Field(4, ge=1, description="Worker processes.")
    most: int = 8
    token: pydantic.SecretStr | None = pydantic.Field(None, validation_alias="SERVICE_TOKEN")
    tags: list[str] = pydantic.Field(default_factory=list)

    @pydantic.field_validator("name")
    @classmethod
    def lower(cls, value):
        return value.lower()

    @pydantic.model_validator(mode="after")
    def within(self):
        if self.workers > self.most:
            raise ValueError("workers is above most")
        return self


@pytest.fixture
def app(monkeypatch):
    monkeypatch.setenv("APP_NAME", "Demo")
    return knobs.from_settings("app", Settings)


def test_it_reads_what_the_settings_class_reads(app, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "hunter2")
    monkeypatch.setenv("APP_TAGS", '["a"]')
    assert app.knobs == dict(Settings()) and app.name == "demo"
    assert knobs.explain("SERVICE_TOKEN").value == "********"


def test_it_gains_scopes_files_and_the_schema(app, load):
    load("[app]\nworkers = 2\n")
    with app.scope(most=3, tags=["x"]):
        assert knobs.to_model("app") == Settings() and Settings().most == 3
    with app.local(workers=1):
        assert knobs.to_model(app).workers == 1
    with pytest.raises(knobs.KnobError, match="greater than or equal to 1"):
        app.workers = 0
    workers = schema()["$defs"]["app"]["properties"]["workers"]
    assert (workers["minimum"], workers["default"], workers["description"]) == (1, 4, "Worker processes. (APP_WORKERS)")


def test_check_runs_the_model_s_validators(app):
    app.workers = 9
    assert [finding.message for finding in findings()] == ["app: workers is above most."]
    with pytest.raises(knobs.KnobError, match="workers is above most"):
        knobs.to_model(app)


def test_a_required_field(app, monkeypatch):
    monkeypatch.delenv("APP_NAME")
    assert [finding.message for finding in findings()] == ["app.name has no default and is not set. Set APP_NAME."]
    with app.scope(name="x"):
        assert app.name == "x"


@pytest.mark.parametrize("name", list(registry.registered))
def test_each_namespace_converts_to_a_model_that_accepts_it(name):
    model = knobs.to_model(name)
    assert type(model).model_validate(dict(model)) == model
    assert type(model).model_json_schema()["properties"].keys() == dict(model).keys()


@pytest.mark.knobs({"redis.port": 1, "redis.url": "redis://:hunter2@host.invalid"})
def test_a_model_has_values_bounds_and_masked_secrets():
    model = knobs.to_model(knobs.redis)
    assert model.port == 1 and "hunter2" not in repr(model) + model.model_dump_json()
    assert type(model)().port == 6379
    with pytest.raises(pydantic.ValidationError):
        type(model)(port=70000)
