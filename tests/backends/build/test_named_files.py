"""Files that flags name, and the compiler itself, count by content: for modules, and for a backend's hash."""

import os

import pytest

import knobs
from knobs.backends.build import compiler_identity, load_module
from tests.backends.build.sources import module_source, script

# The flags, the file that changes, its text, and other files.
ROUTES = {
    "include": ("-include site.h", "site.h", "#define N {}", {}),
    "computed include": ("-includesite.h", "n.inc", "#define N {}", {"site.h": '#define F "n.inc"\n#include F'}),
    "response file": ("@flags", "flags", "-DN={}", {}),
    "nested response file": ("@flags", "more flags", "-DN={}", {"flags": "'@more flags'"}),
    "header in a response file": ("@flags", "site.h", "#define N {}", {"flags": "-imacros site.h"}),
    "specs": ("-specs=site.specs", "site.specs", "*cc1:\n+ -DN={}\n", {}),
    "hidden system header": ("-I.", "stdint.h", "#define N {}", {}),
    "wrapper": ("-wrapper ./wrap", "wrap", '#!/bin/sh\ncase $1 in *cc1) exec "$@" -DN={};; esac\nexec "$@"', {}),
}


def rewrite(path, text):
    """With the same size and time, and executable, as every file is on some mounts."""
    path.write_text(text + "\n")
    path.chmod(0o755)
    os.utime(path, (1, 1))


@pytest.mark.parametrize("route", ROUTES)
def test_an_edit_reaches_the_module_and_the_identity(tmp_path, monkeypatch, route):
    knobs.build.cflags, name, text, others = ROUTES[route]
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    for other, content in others.items():
        rewrite(folder / other, content)
    identities = []
    for value in (1, 2, 1):
        rewrite(folder / name, text.format(value))
        assert load_module("probe", module_source("N", prelude="#include <stdint.h>")).value() == value
        identities.append(compiler_identity())
    assert identities[0] == identities[2] != identities[1]


def test_a_compiler_that_keeps_its_size_and_time(tmp_path):
    knobs.build.cc, identities = tmp_path / "cc", []
    for value in (1, 2, 1):
        rewrite(tmp_path / "cc", f'#!/bin/sh\nexec gcc -DN={value} "$@"')
        assert load_module("probe", module_source("N")).value() == value
        identities.append(compiler_identity())
    assert identities[0] == identities[2] != identities[1]


def test_only_flags_that_reach_files_cost_a_run_and_only_one(tmp_path, cc):
    (tmp_path / "out.map").touch()
    knobs.build.cflags = f"-O1 -DX=1 -Wl,-Map={tmp_path}/out.map"
    before = compiler_identity()
    (tmp_path / "out.map").write_text("an output")
    assert compiler_identity() == before and cc.runs == []
    knobs.build.cflags = f"-I{tmp_path}"
    assert compiler_identity() == compiler_identity() and len(cc.runs) == 1


@pytest.mark.parametrize(
    ("swap", "back"),
    [
        ("ln -sfn two include", "ln -sfn one include"),
        ("mv one old && mv two one", "mv one two && mv old one"),
        ("cp two/n.h first/", "rm first/n.h"),
        ("ln -sfn cc2 cc", "ln -sfn cc1 cc"),
    ],
)
def test_what_is_swapped_during_a_build_leaves_nothing_under_either_key(tmp_path, monkeypatch, swap, back):
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    assert os.system("mkdir first one two; echo '#define N 1' >one/n.h; echo '#define N 2' >two/n.h; touch once") == 0
    script(folder / "cc1", f'gcc "$@" && if [ -e once ]; then rm once; sleep 0.02; {swap}; fi')
    script(folder / "cc2", 'exec gcc -Itwo "$@"')
    os.symlink("one", "include"), os.symlink("cc1", "cc")
    knobs.build.cc = folder / "cc"

    def value():
        return load_module(
            "probe", module_source("N", prelude="#include <n.h>"), include_dirs=["first", "include"]
        ).value()

    assert (value(), value(), os.system(back), value()) == (1, 2, 0, 1)
