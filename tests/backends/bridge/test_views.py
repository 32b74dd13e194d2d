"""`triton.knobs` and `knobs` are one set of values."""

import copy
import os
import pickle
from unittest import mock

import pytest
import triton

import knobs
from knobs.core import registry
from knobs.namespaces import release
from tests.kernels import warm_up
from tests.support import run_python

pytestmark = pytest.mark.contract


def test_a_write_to_triton_knobs_is_an_assignment(tmp_path):
    with knobs.scope():
        triton.knobs.cache.dir = str(tmp_path)
        triton.knobs.runtime.debug = 1
        triton.knobs.compilation.listener = print
        os.environ["TRITON_CACHE_DIR"] = "/framework"
        knobs.refresh_knobs()
        assert (knobs.cache.dir, knobs.runtime.debug, knobs.compilation.listener) == (str(tmp_path), True, print)
        assert knobs.explain("cache.dir").where.startswith(__file__)
        assert triton.knobs.cache.copy().dir == str(tmp_path)
        del triton.knobs.cache.dir
        assert triton.knobs.cache.dir == knobs.cache.dir == "/framework"
    assert (triton.knobs.runtime.debug, triton.knobs.compilation.listener) == (False, None)


def test_tritons_own_scope_copy_and_reset_still_work():
    with triton.knobs.redis.scope():
        knobs.redis.port = 1
        triton.knobs.redis.host = "far"
        assert triton.knobs.redis.knobs == {"host": "far", "port": 1, "key_format": knobs.redis.key_format}
    assert (knobs.redis.host, knobs.redis.port) == ("localhost", 6379)
    knobs.redis.port = 2
    assert triton.knobs.redis.reset().port == knobs.redis.port == 6379


def test_a_launch_hook_stays_none_or_tritons_own_chain():
    def theirs():
        return triton.knobs.runtime.launch_enter_hook

    idle, seen = theirs(), []
    assert idle is None if release.has("3.4") else type(idle) is triton.knobs.HookChain
    with knobs.runtime.scope():
        knobs.runtime.launch_enter_hook.add(seen.append)
        theirs().add(print)
        theirs()("launched")
        assert (seen, knobs.runtime.launch_enter_hook.calls) == (["launched"], [seen.append, print])
    with knobs.runtime.local(launch_enter_hook=print):
        assert theirs() is print
    assert theirs() is idle
    assert not knobs.runtime.launch_enter_hook.calls


def test_hooks_fire_and_install_occupies_none(absent_gpu):
    knobs.install()
    assert not [
        slot.name for slot in registry.slots() if not slot.knob.key and getattr(slot.read(), "calls", slot.read())
    ]
    absent_gpu()
    seen = []
    knobs.runtime.jit_post_compile_hook = lambda *, fn, **_: seen.append(fn.name)
    knobs.compilation.listener = lambda *, times, **_: seen.append(isinstance(times, knobs.CompileTimes))
    warm_up()
    assert seen == [True, "add"]


def test_what_was_done_before_the_bridge_attached_stays_in_force():
    run_python("""
        import triton, knobs
        from triton import compile as imported_earlier
        from tests.kernels import *

        triton.runtime.driver.set_active(AbsentGPU("sm80"))
        before = warm_up()
        triton.knobs.compilation.listener = listener = lambda **_: None
        with triton.knobs.runtime.scope():
            triton.knobs.runtime.override_arch = "sm86"
            assert knobs.explain("runtime.override_arch").origin == "assigned"
        assert (knobs.runtime.override_arch, knobs.compilation.listener) == (None, listener)
        with knobs.runtime.local(debug=True):
            assert imported_earlier(source(), TARGETS["sm80"]).metadata.debug
        assert warm_up().kernel == before.kernel
    """)


@pytest.mark.slow
def test_interpret_works_after_import_and_says_when_it_is_too_late():
    code = """
        import warnings, torch, triton, triton.language as tl, knobs

        warnings.simplefilter("error", knobs.KnobWarning)
        knobs.runtime.interpret = True

        @triton.jit
        def total(values):
            tl.store(values, tl.sum(tl.load(values + tl.arange(0, 4)) + tl.zeros((4,), tl.float32), 0))

        values = torch.arange(4.0)
        total[(1,)](values)
        print(values[0].item())
        try:
            knobs.runtime.interpret = False
        except knobs.KnobWarning as warning:
            print(warning, knobs.runtime.interpret)
    """
    lines = run_python(code).stdout.splitlines()
    assert lines[0] == "6.0"
    assert "already defined (__main__.total" in lines[1]
    with pytest.warns(knobs.KnobWarning, match=r"interpret = True does not reach the kernels that are already defined"):
        knobs.runtime.interpret = True


def test_tritons_namespaces_can_still_be_mocked_pickled_and_copied():
    triton.knobs.redis.port = 1
    triton.knobs.language.fp32_default = "IEEE"
    with mock.patch.multiple(triton.knobs.redis, port=2, host="far"):
        assert (knobs.redis.port, knobs.redis.host) == (2, "far")
    assert (knobs.redis.port, knobs.explain("redis.host").origin, knobs.language.fp32_default) == (1, "default", "ieee")
    runtime = triton.knobs.runtime
    for twin in (copy.copy(runtime), copy.deepcopy(runtime), pickle.loads(pickle.dumps(runtime)), type(runtime)()):
        twin.jit_cache_hook = print
        assert (twin.jit_cache_hook, knobs.runtime.jit_cache_hook) == (print, None)


def test_a_local_hook_does_not_outlive_its_block_in_tritons_namespace():
    knobs.runtime.jit_cache_hook = repr
    with knobs.runtime.local(jit_cache_hook=print):
        assert triton.knobs.runtime.jit_cache_hook is print
    assert triton.knobs.runtime.jit_cache_hook is triton.knobs.runtime.copy().jit_cache_hook is repr


def test_a_chain_stays_shared_when_its_list_is_replaced():
    knobs.runtime.launch_enter_hook.add(repr)
    chain = triton.knobs.runtime.launch_enter_hook
    chain.calls = []
    chain.add(print)
    assert chain.calls == knobs.runtime.launch_enter_hook.calls == [print]
