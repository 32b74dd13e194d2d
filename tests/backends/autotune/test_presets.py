"""Presets: their file, when one answers a call, and a library that ships them."""

import importlib.util
import json
import os
import subprocess
import sys
import warnings

import pytest
import triton
from click.testing import CliRunner

import knobs
from knobs.backends import autotune
from knobs.backends.autotune.presets import matching, preset_file
from knobs.backends.autotune.results import session, store
from knobs.backends.autotune.results.model import Origin
from knobs.cli.main import cli
from knobs.core import registry
from tests import process_state
from tests.backends.autotune.kernels import Tuned, Vector, made_up
from tests.backends.autotune.test_checking import Faulty
from tests.cli.test_diff import RELEASES
from tests.support import run_python
from tests.test_installing import OFFLINE, PIP


def on_triton(address, release):
    return address._replace(configuration=address.configuration._replace(triton=f"{release} 0123"))


def export(path, *words, status=0):
    done = CliRunner().invoke(cli, ["tune", "export", "--preset", str(path), *words], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.output


@pytest.fixture
def preset(tmp_path):
    """Turns what the test has tuned into a preset with these changes, and starts again with only that."""

    def make(name="preset.json", **changes):
        path = tmp_path / name
        preset_file.add(str(path), session.known)
        content = json.loads(path.read_text())
        for kernel in content["kernels"]:
            kernel.update(changes)
        path.write_text(json.dumps(content))
        process_state.forget_tuning()
        knobs.autotuning.presets = [*knobs.autotuning.presets, path]
        return path

    return make


@pytest.fixture
def compiled_blocks():
    blocks = set()
    knobs.compilation.listener = lambda src, **_: blocks.add(src.constants[5,])
    return blocks


def untimed(kernel, *arguments):
    block = kernel(*arguments)
    assert kernel.timed == []
    return block


def fresh(favourite=16, **options):
    """A kernel with nothing in memory, so that each candidate that it loads shows as a compile."""
    kernel = Tuned(favourite, **options)
    kernel.kernel.fn = triton.jit(kernel.kernel.fn.fn)
    return kernel


def test_the_file_has_a_sorted_line_for_each_winner_and_an_export_merges(tmp_path):
    path = tmp_path / "new/preset.json"
    store.write(made_up(1024) | made_up(512, winner=1) | made_up(64, name="add", device="MI300X (hip gfx942)"))
    assert "Exported 2 winners" in export(path, "--kernel", "mat*")
    assert path.read_text().splitlines()[-6:-4] == ['        "512": "BLOCK=32",', '        "1024": "BLOCK=16"']
    knobs.autotuning.dir = tmp_path / "another"
    store.write(made_up(512) | made_up(512, winner=1, device="A100 (cuda 80)") | made_up(8, name="add"))
    assert json.loads(export(path, "--json"))["results"] == 3
    assert [(each.name, each.device[:4], each.winners) for each in preset_file.read(str(path))] == [
        ("add", "NVID", {"8": "BLOCK=16"}),
        ("matmul", "A100", {"512": "BLOCK=32"}),
        ("matmul", "NVID", {"512": "BLOCK=16", "1024": "BLOCK=16"}),
    ]
    assert os.listdir(path.parent) == ["preset.json"]


def test_an_export_fills_a_blank_file_leaves_out_a_stored_password_and_refuses_a_folder(tmp_path):
    store.write(made_up(512) | made_up("'redis://me:hunter2@localhost'"))
    ((address, result),) = made_up(8).items()
    candidates = tuple(f"{each}, URL='redis://me:hunter2@localhost'" for each in address.kernel.candidates)
    store.write({address._replace(kernel=address.kernel._replace(candidates=candidates)): result})
    path = tmp_path / "preset.json"
    path.write_text("\r\n")
    assert "Exported 1 winner" in export(path) and "hunter2" not in path.read_text()
    assert "names a folder" in export(f"{tmp_path}/new/", status=1) and not (tmp_path / "new").exists()


@pytest.mark.parametrize("latest", [0, 1])
def test_of_two_versions_of_a_kernel_the_one_that_was_tuned_last_is_exported(tmp_path, latest):
    for winner in (0, 1):
        ((address, result),) = made_up(512, winner).items()
        address = address._replace(kernel=address.kernel._replace(source=str(winner) * 32))
        store.write({address: result._replace(origin=Origin("library", 2.0 if winner == latest else 1.0))})
    export(tmp_path / "preset.json")
    (found,) = preset_file.read(str(tmp_path / "preset.json"))
    assert (found.module, found.code, found.winners) == ("library", str(latest) * 32, {"512": f"BLOCK={16 << latest}"})


def test_a_preset_times_nothing_compiles_only_its_winner_and_is_no_result(preset, compiled_blocks, launch_path):
    Tuned(64)()
    preset()
    compiled_blocks.clear()
    with knobs.autotuning.scope(on_miss="error", cache=True, tag="any"):
        kernel = fresh()
        assert (untimed(kernel), untimed(kernel), compiled_blocks) == (64, 64, {64})
        assert autotune.save() == 0 and store.everything() == {}
        with pytest.raises(knobs.KnobError, match="its presets are for other keys"):
            kernel(112)
    with knobs.autotuning.scope(presets_enabled=False):
        assert Tuned(16)() == 16


def test_a_result_that_was_tuned_here_beats_a_preset_and_the_first_file_beats_the_second(preset):
    for favourite in (64, 128):
        with knobs.autotuning.scope(presets_enabled=False):
            Tuned(favourite)()
        preset(f"{favourite}.json")
    assert untimed(Tuned()) == 64
    knobs.autotuning.cache = True
    with knobs.autotuning.scope(presets_enabled=False):
        Tuned(16)()
    assert untimed(Tuned()) == 16


@pytest.mark.parametrize("change", [{"code": "edited"}, {"triton": "3.0.0"}, {"knobs": "others"}], ids=str)
def test_under_other_code_two_more_candidates_are_compiled_unless_that_is_forbidden(preset, compiled_blocks, change):
    Tuned(64)()
    preset(**change)
    for settings, count in (({}, 3), ({"cache.on_miss": "error"}, 1), ({"autotuning.check": False}, 1)):
        compiled_blocks.clear()
        with knobs.scope(settings):
            assert (untimed(fresh()), len(compiled_blocks)) == (64, count)


def test_a_winner_that_has_become_wrong_is_not_used_and_the_check_changes_no_data(preset):
    errors = (0.5, 0.0, 1e-6, 2e-6)
    with knobs.autotuning.scope(check=False):
        Faulty(*errors)()
    preset()
    assert Faulty(*errors)() == (0, 0.5)  # The same code is trusted.
    with knobs.autotuning.scope(check=True), pytest.warns(knobs.KnobWarning, match="against 3 of 4"):
        assert Faulty(*errors)() == (1, 0)
    knobs.autotuning.presets = []
    process_state.forget_tuning()
    with knobs.autotuning.scope(check=False):
        Faulty(*errors)()
    preset("older.json", triton="3.0.0")
    with pytest.warns(knobs.KnobWarning, match="error=0.5.*against 2 of 3") as caught:
        assert Faulty(*errors)() == (1, 0)
    assert len(caught) == 1


def test_with_the_cache_on_a_passed_check_is_not_repeated_and_makes_no_result(preset):
    def launches(*errors):
        process_state.forget_tuning()
        launched = []
        kernel = Faulty(*errors, post_hook=lambda *_, **__: launched.append(1))
        assert kernel()[1] < 1e-5 and not kernel.timed
        return len(launched)

    errors = (0.0, 1e-6, 2e-6)
    Faulty(*errors)()
    path = preset(triton="3.0.0")
    assert launches(*errors) == launches(*errors) > 0
    knobs.autotuning.cache = True
    assert launches(*errors) > 0 and launches(*errors) == 0 and store.everything() == {}
    with knobs.autotuning.scope(tag="another"):
        assert launches(*errors) > 0
    path.write_text(path.read_text().replace("error=0.0", "error=1e-06").replace("num_stages=1", "num_stages=2"))
    assert launches(*errors) > 0


def test_a_winner_is_known_with_its_constants_in_another_order_but_not_with_their_values_mixed():
    candidates = ["A=(1, 4), B=(3, 2)", "A=(1, 2), B=(3, 4)"]
    assert matching.index_of("B=(3, 4), A=(1, 2)", candidates) == 1
    assert matching.index_of(candidates[1], candidates[:1]) is None


def test_a_password_in_a_key_reaches_neither_the_store_nor_a_preset(caching, preset):
    url = "redis://me:hunter2@localhost"
    Tuned(32, blocks=(16, 32))(96, url)
    assert "hunter2" not in repr(store.everything()) + preset().read_text()
    knobs.autotuning.cache = False
    assert untimed(Tuned(16, blocks=(16, 32)), 96, url) == 32


def test_a_preset_chooses_only_among_the_candidates_that_are_left_and_fit(preset):
    Tuned(64)()
    path = preset()
    assert untimed(Tuned(blocks=(128, 64))) == 64
    pruning = {"early_config_prune": lambda configs, *_, **__: configs[:2]}
    assert Tuned(32, prune_configs_by=pruning)() == 32
    path.write_text(path.read_text().replace("BLOCK=64", "BLOCK=1024"))
    assert Tuned(32, blocks=(16, 32, 1024))() == 32


@pytest.mark.parametrize(
    ("changes", "block"),
    [({"device": "another"}, 16), ({"module": "moved"}, 64), ({"module": "namesake", "code": "other"}, 16)],
    ids=str,
)
def test_a_preset_is_for_one_kernel_and_device_model(preset, changes, block):
    Tuned(64)()
    preset(**changes)
    assert Tuned(16)() == block


def test_nearest_draws_on_presets_also_of_the_nearest_card_of_the_architecture(preset):
    def tuned(favourite, count):
        with knobs.autotuning.scope(presets_enabled=False):
            Tuned(favourite)(count)
        return next(iter(session.known)).configuration.device.rpartition(" (")

    name, _, architecture = tuned(128, 1000)
    preset("near.json", device=f"{name}, 2 SMs ({architecture}")
    tuned(32, 1000)
    preset("far.json", device=f"{name}, 90 SMs ({architecture}")
    tuned(32, 2000)
    preset("other.json", device=f"{name} (cuda 80)")
    tuned(64, 100)
    preset("own.json")
    Tuned(16)(10)
    knobs.autotuning.on_miss = "nearest"
    assert [untimed(Tuned(), count) for count in (12, 96, 1000, 2000)] == [16, 64, 128, 128]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[:-9], "cut short"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2.*Upgrade"),
        (lambda text: text.replace('"winners"', '"winers"'), '"winners" is missing'),
        (lambda text: text.replace("presets", "autotune results"), "whole results"),
    ],
)
def test_a_bad_file_costs_one_warning_and_is_never_overwritten(preset, tmp_path, spoil, cause):
    Tuned(64)()
    autotune.save()
    good, bad = preset("good.json"), tmp_path / "bad.json"
    spoilt = spoil(good.read_text())
    bad.write_text(spoilt)
    good.write_bytes(b"\xef\xbb\xbf" + good.read_bytes().replace(b', "', b',\r\n"'))
    (tmp_path / "other.json").write_text("{}")
    knobs.autotuning.presets = [tmp_path]
    with pytest.warns(knobs.KnobWarning, match=f"bad.json: .*{cause}") as caught:
        assert untimed(Tuned()) == untimed(Tuned()) == 64
    assert len(caught) == 1
    assert "bad.json" in export(bad, status=1) and bad.read_text() == spoilt


def test_a_missing_file_is_named(tmp_path):
    knobs.autotuning.presets = [tmp_path / "absent.json"]
    with pytest.warns(knobs.KnobWarning, match="absent.json: No such file.*autotuning.presets"):
        assert Tuned(blocks=(16, 32))() == 32


def test_only_the_presets_of_the_kernels_own_library_are_read(preset, tmp_path, monkeypatch):
    Tuned(64)()
    text = preset().read_text()
    knobs.autotuning.presets = []
    for name, package, content in (("tests", "for_tests", text), ("stranger", "stranger", "damaged")):
        (tmp_path / package / "presets").mkdir(parents=True)
        (tmp_path / package / "presets/all.json").write_text(content)
        (tmp_path / package / "__init__.py").write_text("raise SystemExit('imported')")
        (tmp_path / f"{package}-1.dist-info").mkdir()
        (tmp_path / f"{package}-1.dist-info/entry_points.txt").write_text(f"[knobs.presets]\n{name} = {package}\n")
    monkeypatch.syspath_prepend(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert untimed(Tuned()) == 64


LIBRARY = """\
import triton
import triton.language as tl

timed = []

def bench(launch, quantiles):
    timed.append(launch)
    return [1.0 if len(timed) == 3 else 2.0] * 3

@triton.autotune([triton.Config({"BLOCK": block}) for block in (8, 16, 32, 64)], ["count"], do_bench=bench)
@triton.jit
def fill(out, count, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(out + index, 1.5, index < count)
"""
PROJECT = """\
[project]
name = "quick-kernels"
version = "1"

[project.entry-points."knobs.presets"]
quick_kernels = "quick_kernels.presets"

[tool.setuptools.package-data]
"quick_kernels.presets" = ["*.json"]
"""
JOB = """
    import knobs, triton, quick_kernels
    from tests.backends.autotune.kernels import Vector
    knobs.runtime.backend, knobs.runtime.fast_launch, knobs.compilation.jobs = "cpu", False, 1
    compiled, out = [], Vector([0] * 8)
    knobs.compilation.listener = lambda **_: compiled.append(1)
    quick_kernels.fill[(1,)](out, 8)
    assert (out.values == 1.5).all()
    print(triton.__version__, quick_kernels.fill.best_config.kwargs["BLOCK"], len(quick_kernels.timed), len(compiled))
"""


def test_a_wheel_ships_presets_that_serve_an_edited_kernel_on_another_triton(caching, tmp_path):
    package = tmp_path / "project/quick_kernels"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(LIBRARY)
    (package.parent / "pyproject.toml").write_text(PROJECT)
    spec = importlib.util.spec_from_file_location(package.name, package / "__init__.py")
    library = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(library)
    library.fill[(1,)](Vector([0] * 8), 8)
    assert (library.fill.best_config.kwargs["BLOCK"], len(library.timed)) == (32, 4)
    export(package / "presets/cpu.json")
    (package / "__init__.py").write_text(LIBRARY.replace("1.5", "0.5 + 1"))
    run_python("from setuptools import build_meta; build_meta.build_wheel('dist')", cwd=package.parent)
    (wheel,) = package.parent.glob("dist/*.whl")
    subprocess.run([*PIP, "install", "-q", "--no-compile", *OFFLINE, "--target", tmp_path / "site", wheel], check=True)
    other_triton = RELEASES / f"3.6.0-{sys.implementation.cache_tag}"
    user = {"PYTHONPATH": f"{tmp_path / 'site'}:{other_triton}", "KNOBS_AUTOTUNING_DIR": tmp_path / "empty"}
    done = run_python(JOB, env=user | {"KNOBS_AUTOTUNING_ON_MISS": "error"})
    assert triton.__version__ != "3.6.0"
    assert done.stdout.split() == ["3.6.0", "32", "0", "3"] and "Warning" not in done.stderr


@pytest.mark.parametrize("odd", [None, b"/bytes", ["a list"], "a\0b"], ids=repr)
def test_an_odd_entry_of_the_search_path_stops_neither_presets_nor_namespaces(monkeypatch, odd):
    monkeypatch.setattr(sys, "path", [odd, *sys.path])
    monkeypatch.setattr(registry, "_discovered", False)
    registry.discover()
    assert Tuned()() == 32
