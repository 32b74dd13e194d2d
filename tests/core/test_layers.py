import copy
import os
import sys

import pytest

import knobs
from knobs.core.blocks import set_from_files
from tests.core.sample import app_knobs
from tests.support import run_python


def from_file(name, text):
    set_from_files({knobs.core.registry.find(name): (text, "team.toml:3")})


def test_the_order_of_the_layers(app):
    def seen():
        found = knobs.explain("app.workers")
        assert found.value == app.workers
        return found.value, found.origin, os.environ.get("APP_WORKERS")

    assert seen() == (4, "default", None)
    from_file("app.workers", "5")
    assert seen() == (5, "file", "5")
    os.environ["APP_WORKERS"] = "6"
    assert seen() == (6, "env", "6")
    app.workers = 7
    line = sys._getframe().f_lineno - 1
    assert seen() == (7, "assigned", "7")
    assert knobs.explain("APP_WORKERS").where == f"{__file__}:{line}"
    with app.local(workers=8):
        assert seen() == (8, "local", "7")
        hidden = [(layer.origin, layer.value) for layer in knobs.explain("app.workers").hides]
        assert hidden == [("assigned", 7), ("env", 6), ("file", 5), ("default", 4)]
    del app.workers
    assert seen() == (6, "env", "6")
    del os.environ["APP_WORKERS"]
    assert app.workers == 5
    knobs.refresh_knobs()
    assert seen() == (5, "file", "5")


def test_the_environment_does_not_outrank_an_assignment_and_del_leaves_its_text(app):
    app.title = "ours"
    os.environ["APP_TITLE"] = "theirs"
    assert app.title == "ours"
    app.title = knobs.env
    assert app.title == os.environ["APP_TITLE"] == "theirs"


def test_none_removes_the_variable_until_it_is_withdrawn(app):
    os.environ["APP_NOTE"] = "outer"
    app.note = None
    assert (app.note, os.environ.get("APP_NOTE")) == (None, None)
    del app.note
    assert app.note == os.environ["APP_NOTE"] == "outer"


def test_a_default_follows_its_source_and_is_never_exported(app, tmp_path):
    assert app.logs == os.path.expanduser("~/app/logs")
    app.root = tmp_path
    assert app.logs == f"{tmp_path}/logs"
    with knobs.cache.local(home_dir="/elsewhere"):
        assert knobs.cache.dir == knobs.cache.get_triton_dir("cache") == "/elsewhere/.triton/cache"
    assert knobs.cache.dir == os.environ["TRITON_HOME"] + "/.triton/cache"
    assert not {"APP_LOGS", "TRITON_CACHE_DIR"} & os.environ.keys()


def test_without_propagation_the_environment_stays(app):
    knobs.propagate_env = False
    app.workers = 9
    knobs.setenv("APP_NOTE", "x")
    assert app.workers == 9
    assert not {"APP_WORKERS", "APP_NOTE"} & os.environ.keys()


@pytest.mark.parametrize("duplicate", [knobs.cache_knobs.copy, copy.copy, copy.deepcopy])
def test_writing_to_a_copy_changes_nothing_else(duplicate):
    knobs.cache.dump_dir = "/dumps"
    environment, values = dict(os.environ), knobs.cache.knobs
    twin = duplicate(knobs.cache)
    assert twin.knobs == values
    twin.home_dir = "/twin"
    assert (twin.dir, twin.dump_dir) == ("/twin/.triton/cache", "/dumps")
    assert twin.reset().dump_dir == os.environ["TRITON_HOME"] + "/.triton/dump"
    assert (dict(os.environ), knobs.cache.knobs) == (environment, values)


def test_a_copy_has_its_own_hook_chains():
    knobs.runtime.launch_enter_hook.add(print)
    twin = knobs.runtime.copy()
    twin.launch_enter_hook.add(repr)
    assert (knobs.runtime.launch_enter_hook.calls, twin.launch_enter_hook.calls) == ([print], [print, repr])


def test_reset_withdraws_assignments_and_hooks():
    knobs.runtime.debug = True
    knobs.runtime.jit_cache_hook = print
    knobs.runtime.launch_exit_hook.add(print)
    assert knobs.runtime.reset() is knobs.runtime
    assert (knobs.runtime.debug, knobs.runtime.jit_cache_hook, knobs.runtime.launch_exit_hook.calls) == (
        False,
        None,
        [],
    )
    assert "TRITON_DEBUG" not in os.environ


def test_a_subclass_inherits_knobs():
    class more_knobs(app_knobs):
        extra = knobs.env_int("APP_EXTRA", 1)
        workers = knobs.env_int("APP_WORKERS", 2)

    more = more_knobs()
    assert more.knob_descriptors.keys() == app_knobs().knob_descriptors.keys() | {"extra"}
    assert (more.knobs["extra"], more.workers, more.title) == (1, 2, "plain")


def test_a_child_explains_a_files_value_as_such_unless_it_was_changed():
    from_file("redis.port", "7000")
    from_file("redis.host", "far")
    code = (
        "import knobs; print(*[(e.value, e.origin, e.where) for e in map(knobs.explain, ['redis.port', 'redis.host'])])"
    )
    assert run_python(code, env={"TRITON_REDIS_HOST": "near"}).stdout.strip() == (
        "(7000, 'file', 'team.toml:3') ('near', 'env', 'TRITON_REDIS_HOST')"
    )


def test_explain_reports_a_bad_value_and_an_overwritten_variable():
    code = """
        import os, knobs
        assert "not a boolean" in knobs.explain("runtime.debug").error
        knobs.cache.dir = "/assigned"
        assert knobs.explain("cache.dir").overwritten is None
        os.environ["TRITON_CACHE_DIR"] = "/framework"
        print(knobs.explain("cache.dir").overwritten)
    """
    assert run_python(code, env={"TRITON_CACHE_DIR": "/mine", "TRITON_DEBUG": "ture"}).stdout == "/mine\n"


def test_the_fingerprint_follows_only_what_changes_code(app):
    class kernel_knobs(knobs.base_knobs, in_key=True):
        unroll = knobs.env_int("KERNEL_UNROLL", 2)

    plain = knobs.fingerprint()
    mine = knobs.register("kernel", kernel_knobs())
    own = knobs.fingerprint("kernel")
    os.environ["TRITON_DISABLE_LINE_INFO"] = "off"
    with knobs.scope({"cache.dir": "/x", "runtime.jit_cache_hook": print, "kernel.unroll": 2, "app.flag": True}):
        assert knobs.fingerprint() == plain
    with knobs.runtime.local(debug=True):
        assert (knobs.fingerprint() != plain, knobs.fingerprint(mine)) == (True, own)
    mine.unroll = 3
    assert knobs.fingerprint() != plain
    assert knobs.fingerprint("kernel") != own


@pytest.mark.parametrize(("name", "namespace"), [("cache", app_knobs()), ("a.b", app_knobs()), ("app", app_knobs)])
def test_register_refuses_a_taken_or_odd_name_and_a_class(name, namespace):
    with pytest.raises(knobs.KnobError, match=name):
        knobs.register(name, namespace)


def test_our_namespaces_are_there_before_anything_has_loaded_them():
    taken = "import knobs; knobs.register('cache', knobs.base_knobs())"
    assert "belongs to knobs.namespaces" in run_python(taken, check=False).stderr
