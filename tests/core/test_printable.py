"""No password and no control character reaches any output."""

import logging
import os
import warnings

import pydantic
import pytest
from click.testing import CliRunner

import knobs
from knobs.backends import log
from knobs.cli.main import cli
from knobs.core.errors import warn
from knobs.core.printable import printable
from tests.support import run_python

URL = "redis://me:hunter2@host.invalid/\x1b[2J"


def assert_is_clean(text):
    assert "hunter2" not in text and "\x1b" not in text


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("unix://:pw@/run/s", "unix://:*@/run/s"),
        ("see 'https://me@corp:p@w/#?d@host/a' now", "see 'https://me@corp:*@host/a' now"),
        ("a://u:1@h,b://u:2@i", "a://u:*@h,b://u:*@i"),
        ("unix:///s?db=1&Password=pw&x=2", "unix:///s?db=1&Password=*&x=2"),
        ("https://host:8080/@me ssh://git@host:22", "https://host:8080/@me ssh://git@host:22"),
        ("unix://me:open sesame@/run/s", "unix://me:*@/run/s"),
        ("at unix://me:123/sesame@/run/s, or me@b c@d", "at unix://me:*@d"),
        ("redis://me:12 p@ss 'word@host failed", "redis://me:*@host failed"),
        (
            "['http://host:80', 'me@host'] http://[::1]:80 me@host",
            "['http://host:80', 'me@host'] http://[::1]:80 me@host",
        ),
        ("at redis://host:6379 is no @triton.jit", "at redis://host:6379 is no @triton.jit"),
        ("https://ghp_0123456789abcdefghij@host/a", "https://*@host/a"),
        ("'redis://host/0?token=open se'same&db=1' is wrong", "'redis://host/0?token=*&db=1' is wrong"),
        (
            "get az://a/b?sv=1&sig=x%3D failed, as s3://a?sort_key=1",
            "get az://a/b?sv=1&sig=* failed, as s3://a?sort_key=1",
        ),
        ("é\x1b[2J\r\x9b\u202e\n\t", "é\\x1b[2J\\r\\x9b\\u202e\n\t"),
    ],
)
def test_what_is_masked_and_escaped(text, shown):
    assert printable(text) == shown.replace("*", "********") == printable(printable(text))


def test_errors_warnings_and_the_log(caplog):
    with pytest.raises(knobs.KnobError) as caught:
        knobs.redis.port = URL.replace("@", "2" * 300 + "@")  # so long that the message cuts it
    with pytest.warns(knobs.KnobWarning) as said:
        warn(URL)
    with caplog.at_level(logging.INFO, "knobs"):
        log.info("cannot reach %s", f"{URL}\nforged")
    for text in (str(caught.value), repr(knobs.KnobError(URL)), str(said[0].message), *caplog.messages):
        assert_is_clean(text)
        assert "host.invalid" in text and "\n" not in text
    assert caplog.records[0].funcName == "test_errors_warnings_and_the_log"


@pytest.fixture
def own():
    class own_knobs(knobs.base_knobs):
        server = knobs.env_str("OWN_SERVER", URL)
        mirrors = knobs.env_list("OWN_MIRRORS")
        database = knobs.env_typed("OWN_DATABASE", dict[str, pydantic.AnyUrl], {})

    os.environ.update(TRITON_REDIS_HOST=URL, OWN_MIRRORS=f"a,{URL}", OWN_DATABASE='{"a": "db://u:hunter2@h"}')
    return knobs.register("own", own_knobs())


def test_commands_and_reprs(own):
    names = ("redis.host", "own.server", "own.mirrors", "own.database")
    reports = [["show"], ["check", "--set", f"redis.port={URL}"], *(["explain", name] for name in names)]
    exports = [["show", "--format", form] for form in ("env", "toml", "json")]
    for args in (*reports, *([*each, "--json"] for each in reports), *exports, ["schema"], ["show", "redis", URL]):
        output = CliRunner().invoke(cli, [*args, "--no-file"]).output
        assert_is_clean(output)
        assert ":********@" in output, args
    for told in map(knobs.explain, names):
        assert_is_clean(f"{told!r} {told.value!r}")
    assert_is_clean(repr(knobs.to_model(own)) + knobs.reference(own))
    assert knobs.redis.host == URL


@pytest.mark.parametrize("form", ["env", "toml", "json"])
def test_a_masked_url_is_not_replayed(own, form, tmp_path):
    (path := tmp_path / f"a.{form}").write_text(CliRunner().invoke(cli, ["show", "--no-file", "--format", form]).stdout)
    del os.environ["TRITON_REDIS_HOST"], os.environ["OWN_MIRRORS"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        knobs.load(path)
    assert (knobs.redis.host, own.mirrors) == ("localhost", [])


def test_the_history_and_a_record_hold_no_password(tmp_path):
    code = """
        import knobs, triton
        from tests import kernels

        class own_knobs(knobs.base_knobs, in_key=True):
            server = knobs.env_str("OWN_SERVER")

        knobs.register("own", own_knobs())
        knobs.install()
        triton.runtime.driver.set_active(kernels.AbsentGPU("sm80"))
        kernels.warm_up()
    """
    run_python(code, env={"OWN_SERVER": URL, "TRITON_CACHE_DIR": tmp_path, "KNOBS_CACHE_RECORD": tmp_path / "record"})
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert (tmp_path / "record").stat().st_size and b"own.server" in stored and b"hunter2" not in stored
