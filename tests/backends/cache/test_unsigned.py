"""Without a signing key, no code comes from a server unless the user allows it."""

import os

import pytest
from click.testing import CliRunner

import knobs
from knobs.backends.cache.redis_backend import RedisBackend
from knobs.cli.main import cli
from tests.backends.cache.servers import redis_server
from tests.backends.cache.support import contents, fetch, finish, key, one_warning, read, store
from tests.backends.cache.test_remote import backend_with


@pytest.fixture(params=["redis", "bucket", "class"])
def server(request):
    knobs.redis.timeout = 30
    if request.param == "redis":
        with redis_server() as server:
            knobs.redis.url = server.url
            yield
        return
    if request.param == "bucket":
        request.getfixturevalue("bucket")
    else:
        knobs.cache.remote_manager_class = backend_with()
    yield


def test_a_server_is_neither_read_nor_written(server, new_machine):
    store(0)
    new_machine()
    with knobs.cache.scope(allow_unsigned=False), one_warning("is not used.*signing_key.*allow_unsigned"):
        assert fetch(0) is None and read(store(1)) == contents(1)
        for command in ("check", "cache push"):
            done = CliRunner().invoke(cli, [*command.split(), "--no-file"])
            assert done.exit_code == 1 and "KNOBS_CACHE_SIGNING_KEY" in done.output
    new_machine()
    assert fetch(0) == contents(0) and fetch(1) is None


def test_a_key_is_enough_and_is_never_waived(server, new_machine):
    store(0)
    knobs.cache.signing_key = "key"
    with knobs.cache.scope(allow_unsigned=False):
        store(1)
        new_machine()
        assert fetch(1) == contents(1) and CliRunner().invoke(cli, ["check", "--no-file"]).exit_code == 0
    new_machine()
    with one_warning("not signed"):
        assert fetch(0) is None


def test_a_folder_needs_no_key_even_behind_a_redis_that_does(tmp_path, new_machine):
    knobs.cache.allow_unsigned, knobs.cache.remote = False, (tmp_path / "bucket").as_uri()
    store()
    new_machine()
    knobs.redis.url = f"unix://{tmp_path}/no-redis"
    with one_warning(r"\(redis.url\) is not used"):
        assert fetch() == contents()


def test_a_blank_key_stops_even_a_hit():
    store()
    os.environ["KNOBS_CACHE_SIGNING_KEY"] = ""
    with pytest.raises(knobs.KnobError, match="is set but blank"):
        fetch()


@pytest.mark.contract
@pytest.mark.parametrize("backend", [RedisBackend, backend_with()])
def test_the_same_holds_behind_tritons_own_remote_manager(installed, new_machine, backend):
    from triton.runtime.cache import RemoteCacheManager

    def served(number):
        new_machine()
        return read(RemoteCacheManager(key(number)).get_group("k.json"))

    with redis_server() as server:
        knobs.redis.url, knobs.redis.timeout, knobs.cache.remote_manager_class = server.url, 30, backend
        finish(RemoteCacheManager(key(0)), contents(0))
        assert served(0) == contents(0)
        knobs.cache.allow_unsigned = False
        with one_warning("is not used"):
            assert served(0) is None and read(finish(RemoteCacheManager(key(1)), contents(1))) == contents(1)
        knobs.cache.signing_key = "key"
        finish(RemoteCacheManager(key(2)), contents(2))
        assert served(2) == contents(2)
        knobs.cache.signing_key = "another"
        with one_warning("signature"):
            assert served(2) is served(0) is None
