import json

import jsonschema
import pytest
import tomli

from tests.cli.installed import knobs_command


@pytest.fixture(scope="module")
def validator(tmp_path_factory):
    folder = tmp_path_factory.mktemp("schema")
    (folder / "knobs.toml").write_text("broken [")
    text = knobs_command("schema", cwd=folder, env={"TRITON_HOME": "/somewhere", "HOME": folder}).stdout
    assert "/somewhere" not in text and str(folder) not in text and "site-packages" not in text
    jsonschema.Draft202012Validator.check_schema(json.loads(text))
    return jsonschema.Draft202012Validator(json.loads(text))


def test_help_and_defaults(validator):
    folder = validator.schema["$defs"]["cache"]["properties"]["dir"]
    assert folder["default"] == "~/.triton/cache" and "TRITON_CACHE_DIR" in folder["description"]


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ("version = 1\n[cache]\nmax_size = '512 MiB'\nmax_entries = ''\nlock_timeout = '1h30m'\nlayers = ['a']", True),
        ("[profiles.ci]\nextends = 'debug'\nruntime.debug = true\ncache.max_size = 5000000", True),
        ("[cache]\ndri = 'x'", False),
        ("[cache]\nmax_size = 'big'", False),
        ("[redis]\nport = 70000", False),
        ("[language]\nfp32_default = 'fast'", False),
        ("[profiles.ci.runtime]\ndebug = 3", False),
        ("[runtime]\njit_cache_hook = 'f'", False),
        ("version = 2", False),
    ],
)
def test_it_checks_files(validator, text, valid):
    assert validator.is_valid(tomli.loads(text)) == valid
