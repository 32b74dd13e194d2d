"""Settings for some kernels, as `explain` sees them. tests/backends/bridge/test_rules.py has their effect."""

import json
import os
import threading

import pytest

import knobs
from knobs.core import registry, rules
from knobs.namespaces.base import why_unsupported
from tests.support import run_python


def seen(kernel, name="nvidia.ptxas_options"):
    found = knobs.explain(name, kernel=kernel)
    return found.value, found.origin


def test_a_rule_holds_for_its_kernels_in_every_thread_until_its_block_ends():
    with knobs.for_kernels("attn_?wd*", {"nvidia.ptxas_options": "-O2"}):
        others = []
        thread = threading.Thread(target=lambda: others.append(seen("attn_bwd_dq")))
        thread.start()
        thread.join()
        assert [seen("attn_fwd"), *others] == [("-O2", "assigned")] * 2
        assert seen("Attn_fwd") == seen("my_attn_fwd") == (None, "default")
        assert knobs.nvidia.ptxas_options is None and "PTXAS_OPTIONS" not in os.environ
        assert f"{__file__}:" in (where := knobs.explain("PTXAS_OPTIONS", kernel="attn_fwd").where)
        assert where.endswith("for the kernels attn_?wd*")
    assert seen("attn_fwd") == (None, "default") and rules.VARIABLE not in os.environ


def test_the_order_of_rules_and_plain_values(tmp_path):
    path = tmp_path / "knobs.toml"
    path.write_text(
        '[kernels."*".nvidia]\nptxas_options = "-O0"\n[kernels."a*".nvidia]\nptxas_options = "-O1"\n'
        '[nvidia]\nptxas_options = "-v"\n'
    )
    knobs.load(path)
    assert [seen("a"), seen("b")] == [("-O1", "file"), ("-O0", "file")]
    os.environ["PTXAS_OPTIONS"] = "-g"
    assert seen("a") == ("-g", "env")
    with knobs.for_kernels("a", {"PTXAS_OPTIONS": "-O2"}):
        knobs.nvidia.ptxas_options = "-w"
        assert [seen("a"), seen("b")] == [("-O2", "assigned"), ("-w", "assigned")]
        with knobs.for_kernels("*", {"nvidia.ptxas_options": "-O3"}):
            assert seen("a") == ("-O3", "assigned")
        with knobs.nvidia.local(ptxas_options="-e"):
            assert seen("a") == ("-e", "local")
        hidden = knobs.explain("nvidia.ptxas_options", kernel="a").hides
        assert [layer.value for layer in hidden] == ["-w", "-g", "-O1", "-O0", "-v", None]
    assert seen("a") == ("-w", "assigned")


def test_a_scope_undoes_a_files_rules_and_a_second_load_replaces_them(tmp_path):
    path = tmp_path / "knobs.toml"
    with knobs.scope():
        path.write_text("[profiles.p.kernels.a.runtime]\ndebug = true\n")
        knobs.load(path, profile="p")
        assert seen("a", "runtime.debug") == (True, "file")
        path.write_text("kernels.b = {Runtime = {DEBUG = 'yes'}}\r\n")
        knobs.load(path)
        assert [seen(name, "runtime.debug")[0] for name in "ab"] == [False, True]
    assert seen("b", "runtime.debug") == (False, "default")


def test_a_scope_brings_back_the_rules_that_a_second_load_replaced(tmp_path):
    (path := tmp_path / "knobs.toml").write_text("kernels.a.runtime.debug = true")
    knobs.load(path)
    for_children = os.environ[rules.VARIABLE]
    with knobs.scope():
        path.write_text("")
        knobs.load(path)
        assert not seen("a", "runtime.debug")[0] and rules.VARIABLE not in os.environ
    assert seen("a", "runtime.debug")[0] and os.environ[rules.VARIABLE] == for_children


def test_a_load_in_a_child_replaces_the_rules_that_it_inherited_from_that_file(tmp_path):
    (path := tmp_path / "knobs.toml").write_text("profiles.p.kernels.a.runtime.debug = true")
    os.environ[rules.VARIABLE] = json.dumps({"version": 1, "rules": [["a", "runtime.debug", "1", "file", f"{path}:1"]]})
    assert seen("a", "runtime.debug") == (True, "file")
    knobs.load(path)
    assert seen("a", "runtime.debug") == (False, "default") and rules.VARIABLE not in os.environ


def test_a_files_rule_for_a_knob_that_this_triton_lacks_warns(tmp_path):
    slot = next(
        each for each in registry.slots() if each.in_key and each.knob.kind == "boolean" and why_unsupported(each)
    )
    (tmp_path / "knobs.toml").write_text(f"kernels.a.{slot.name} = true")
    with pytest.warns(knobs.KnobWarning, match="has no effect in Triton"):
        knobs.load(tmp_path / "knobs.toml")


def test_a_rule_decorates_a_function():
    @knobs.for_kernels("a", {"runtime.debug": True})
    def inside():
        return seen("a", "runtime.debug")[0]

    assert inside() and inside() and not seen("a", "runtime.debug")[0]


@pytest.mark.parametrize(
    "pattern, values, message",
    [
        ("a", {"redis.port": 1}, "redis.port cannot be set for one kernel"),
        ("a", {"runtime.interpret": True}, "runtime.interpret cannot be set for one kernel"),
        ("a", {"runtime.debug": True, "runtime.debgu": True}, "Did you mean"),
        ("a", {"runtime.debug": "maybe"}, "runtime.debug"),
        ("a", {"runtime.debug": knobs.env}, "needs a value"),
        (" ", {"runtime.debug": True}, "no pattern"),
        (len, {"runtime.debug": True}, "no pattern"),
        ("a", {"nvidia.ptxas_options": "x" * 99_999}, "more than 100000 bytes"),
    ],
)
def test_a_bad_rule_is_refused_whole(pattern, values, message):
    with pytest.raises(knobs.KnobError, match=message), knobs.for_kernels(pattern, values):
        pass
    assert not rules.everything()


@pytest.mark.parametrize(
    "text, message",
    [
        ("[kernels.a.redis]\nport = 1", "2: redis.port cannot be set for one kernel"),
        ("[kernels.a.runtime]\n\ndebgu = 1", "3: .*Did you mean"),
        ("[kernels]\na = 1", "2: settings for some kernels go in a table"),
    ],
)
def test_a_bad_rule_in_a_file_is_named_by_its_line(tmp_path, text, message):
    (tmp_path / "knobs.toml").write_text(text)
    with pytest.raises(knobs.KnobError, match=rf"knobs\.toml:{message}"):
        knobs.load(tmp_path / "knobs.toml")


def test_a_namespace_called_kernels_keeps_its_table(tmp_path):
    class mine(knobs.base_knobs):
        tile = knobs.env_int("MY_TILE", 1)

    own = mine()
    knobs.register("kernels", own)
    (tmp_path / "knobs.toml").write_text('[kernels]\ntile = 4\n[kernels."a*".runtime]\ndebug = true\n')
    knobs.load(tmp_path / "knobs.toml")
    assert own.tile == 4 and seen("ab", "runtime.debug") == (True, "file")


def test_children_get_the_rules_in_their_order(tmp_path):
    (tmp_path / "knobs.toml").write_text("[kernels.b.nvidia]\nptxas_options = '-O1'\n")
    knobs.load(tmp_path / "knobs.toml")
    code = "import knobs; print(*(knobs.explain('PTXAS_OPTIONS', kernel=name).value for name in 'abc'))"
    with knobs.for_kernels("a", {"PTXAS_OPTIONS": "-O2"}):
        assert run_python(code).stdout.split() == ["-O2", "-O1", "None"]
        assert run_python(code, env={"PTXAS_OPTIONS": "-g"}).stdout.split() == ["-O2", "-g", "-g"]


@pytest.mark.parametrize("text", ["[", '{"version": 2}', '{"version": 1, "rules": [1]}'])
def test_a_damaged_variable_is_passed_over_with_a_warning(text):
    with pytest.warns(knobs.KnobWarning, match="KNOBS_KERNELS is passed over"):
        os.environ[rules.VARIABLE] = text
        assert rules.everything() == []
