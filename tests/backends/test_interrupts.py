"""Ctrl-C, or a timeout's signal handler, ends each of our waits with its own exception and is taken for no fault."""

import contextlib
import fcntl
import threading
import types
import warnings

import pytest

import knobs
from knobs.backends import autotune, build
from knobs.backends.cache import FileCacheManager
from tests import kernels
from tests.backends.cache.servers import redis_server
from tests.backends.cache.support import key, wait_until
from tests.backends.workers.support import is_alive, until
from tests.support import executable, handler_after

# Each sets a wait up, and gives the call that runs into it.


@contextlib.contextmanager
def anothers_compile(folder):
    with FileCacheManager(key()) as holder:
        thread = threading.Thread(target=holder.get_group, args=["k.json"])
        thread.start()
        thread.join()
        yield lambda: FileCacheManager(key()).get_group("k.json")


@contextlib.contextmanager
def anothers_build(folder):
    pause = f'touch "{folder}/on"; for i in $(seq 150); do [ -e "{folder}/on" ] && sleep 0.02; done'
    knobs.build.cc = executable(folder / "cc", f'{pause}; exec cc "$@"')
    thread = threading.Thread(target=build.build_library, args=["slow", "int x;"])
    thread.start()
    wait_until((folder / "on").exists)
    try:
        yield lambda: build.build_library("slow", "int x;")
    finally:
        (folder / "on").unlink()
        thread.join()


@contextlib.contextmanager
def hung_program(folder):
    yield executable(folder / "hung", f'echo $$ > "{folder}/pid"; exec sleep 100')
    pids = [pid for file in folder.glob("pid") for pid in file.read_text().split()]
    until(lambda: not any(map(is_alive, pids)), seconds=20)


@contextlib.contextmanager
def the_c_compiler(folder):
    with hung_program(folder) as knobs.build.cc:
        yield lambda: build.build_library("slow", "int x;")


@contextlib.contextmanager
def a_tools_version(folder):
    with hung_program(folder) as program:
        yield lambda: setattr(knobs.nvidia, "ptxas", program)


@contextlib.contextmanager
def redis(folder):
    with redis_server() as server:
        knobs.redis.url, knobs.redis.timeout, knobs.cache.signing_key = server.url, 3, "key"
        FileCacheManager(key()).get_file("k")
        server.stall()
        yield lambda: FileCacheManager(key()).get_file("k")


@contextlib.contextmanager
def other_ranks(folder):
    knobs.runtime.backend, arrived = "cpu", threading.Event()
    group = types.SimpleNamespace(rank_in_group=1, world_size=2, broadcast_object=lambda *_, **__: arrived.wait(30))
    autotune.path()
    try:
        yield lambda: autotune.sync(group)
    finally:
        arrived.set()


@contextlib.contextmanager
def the_record(folder):
    knobs.install()
    knobs.cache.record = folder / "record"
    kernels.compile_for(block=32)
    with knobs.cache.scope(record=None):
        kernels.compile_for(block=64)
    with open(folder / "record") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield lambda: kernels.compile_for(block=64)


@pytest.mark.parametrize(
    "wait", [anothers_compile, anothers_build, the_c_compiler, a_tools_version, redis, other_ranks, the_record]
)
@pytest.mark.parametrize("error", [KeyboardInterrupt("Ctrl-C"), TimeoutError("the handler's")], ids=str)
def test_a_wait_for(wait, error, tmp_path):
    def handler():
        raise error

    knobs.cache.lock_timeout = 3
    with wait(tmp_path) as call, warnings.catch_warnings():
        warnings.simplefilter("error", knobs.KnobWarning)
        with pytest.raises(type(error)) as caught, handler_after(0.25, handler):
            call()
    assert caught.value is error
