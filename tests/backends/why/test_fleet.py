"""The reasons that a machine without a history gives."""

import shutil

import pytest
from click.testing import CliRunner

import knobs
from knobs.backends.cache import stats
from knobs.backends.cache.remote import uploads
from knobs.backends.why import history, shared
from knobs.cli.main import cli
from knobs.core.errors import KnobWarning
from tests import process_state
from tests.backends.cache.conftest import installed as installed
from tests.backends.cache.conftest import new_machine as new_machine
from tests.backends.cache.servers import redis_server
from tests.backends.why.support import latest, launch, reasons

pytestmark = pytest.mark.usefixtures("installed", "absent_gpu")


@pytest.fixture(autouse=True)
def folder(tmp_path):
    knobs.cache.remote, knobs.redis.timeout = (tmp_path / "bucket").as_uri(), 30
    yield tmp_path / "bucket"
    uploads.finish()
    process_state.forget_servers()


def refusal(tmp_path, **changes):
    with knobs.cache.scope(on_miss="error"), pytest.raises(knobs.KnobError) as caught:
        launch(tmp_path, **changes)
    return str(caught.value)


def test_a_new_machine_compares_with_what_the_fleet_compiled(tmp_path, folder, new_machine):
    launch(tmp_path)
    assert reasons() == ["first compile"]
    first = latest().key
    new_machine()
    launch(tmp_path)
    assert not list(history.events())
    new_machine()
    launch(tmp_path, BLOCK=128)
    assert reasons() == ["BLOCK 64 → 128"] and latest().against == first
    new_machine()
    assert "cache: target sm80 → sm90. " in refusal(tmp_path, target="sm90")
    new_machine()
    with knobs.cache.scope(signing_key="key"), pytest.warns(KnobWarning, match="not signed"):
        assert "cache: the remote copy was refused" in refusal(tmp_path)
    process_state.forget_servers()
    shutil.rmtree(folder / "entries" / first)
    new_machine()
    assert "cache: another machine compiled it, but the remote cache does not have it" in refusal(tmp_path)


def test_a_push_brings_the_reasons_and_an_outage_is_one(tmp_path, new_machine):
    del knobs.cache.remote
    launch(tmp_path)
    with redis_server() as server:
        knobs.redis.url, knobs.cache.signing_key = server.url, "key"
        assert CliRunner().invoke(cli, ["cache", "push"]).exit_code == 0
        home = knobs.cache.dir
        new_machine()
        assert "cache: BLOCK 64 → 32. " in refusal(tmp_path, BLOCK=32)
    new_machine()
    before = stats().misses.get("remote down", 0)
    with pytest.warns(KnobWarning, match="failed"):
        assert "cache: the remote cache was down. " in refusal(tmp_path)
    assert stats().misses["remote down"] == before + 1
    knobs.cache.dir = home
    assert "cache: the remote cache was down; BLOCK 64 → 32. " in refusal(tmp_path, BLOCK=32)


def test_the_list_of_a_kernel_keeps_its_latest_variants(tmp_path):
    launch(tmp_path)
    for number in range(70):
        shared.add({str(number): latest().ingredients})
    uploads.finish()
    assert list(shared.variants("step")) == [str(number) for number in range(69, 5, -1)]
