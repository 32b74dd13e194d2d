"""Choosing and running the compiler."""

import os
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest

import knobs
from knobs.backends.build import (
    BuildError,
    LoadError,
    build_for_backend,
    compiler_identity,
    compilers,
    load_module,
    python,
)
from tests.backends.build.sources import WITH_PYTHON_H, module_source, script, shared_library

IS_CLANG = module_source("CLANG", prelude="#ifdef __clang__\n#define CLANG 1\n#else\n#define CLANG 0\n#endif")


def test_a_module_builds_against_this_python():
    assert load_module("probe", WITH_PYTHON_H).__doc__ == sys.version.split()[0]


@pytest.mark.parametrize(
    ("value", "clang"), [("gcc", 0), ("clang", 1), ("  ", 0), (" clang  -O1 ", 1), ("ccache clang", 1)]
)
def test_cc_is_read_as_make_reads_it(monkeypatch, value, clang):
    monkeypatch.setenv("CC", value)
    assert load_module("probe", IS_CLANG).value() == clang


@pytest.mark.parametrize(("present", "chosen"), [("cc clang gcc", "gcc"), ("cc clang", "clang"), ("cc", "cc")])
def test_default_order(tmp_path, monkeypatch, present, chosen):
    for name in present.split():
        script(tmp_path / name, "")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert compilers.find_compiler().command == (str(tmp_path / chosen),)


def test_arguments_and_variables_in_cc(tmp_path):
    (tmp_path / "n.h").write_text("#define N 30\n")
    knobs.build.cc = f"CPATH={tmp_path} gcc '-DM=1 + 2'"
    assert load_module("probe", module_source("N + M", prelude="#include <n.h>")).value() == 33


def test_optimisation_level_in_cc_wins():
    source = module_source(
        "OPTIMISED", prelude="#ifdef __OPTIMIZE__\n#define OPTIMISED 1\n#else\n#define OPTIMISED 0\n#endif"
    )
    assert load_module("probe", source).value() == 1
    knobs.build.cc = "gcc -O0"
    assert load_module("probe", source).value() == 0


@pytest.mark.parametrize("quote", ["", '"'])
def test_path_with_spaces(tmp_path, quote):
    knobs.build.cc = quote + script(tmp_path / "my tools" / "cc", 'exec gcc -DN=5 "$@"') + quote
    assert load_module("probe", module_source("N")).value() == 5


@pytest.mark.parametrize("template", ["gcc; touch {}", "gcc $(touch {})", "gcc `touch {}`", "gcc > {}"])
def test_no_shell_runs_cc(tmp_path, template):
    knobs.build.cc = template.format(tmp_path / "made")
    with pytest.raises(BuildError):
        load_module("probe", module_source())
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("cxx", [None, "clang++"])
def test_cxx(cxx):
    knobs.build.cxx = cxx
    knobs.build.cxxflags = "-DN=6"
    source = module_source("twice<N>", prelude="template <auto n> inline constexpr long twice = 2 * n;")
    assert load_module("probe", source, language="c++").value() == 12


def test_the_users_flags_come_after_the_callers():
    knobs.build.cflags = "-UN -DN=2"
    assert load_module("probe", module_source("N"), flags=["-DN=1"]).value() == 2


def test_backend_dirs_are_searched(tmp_path):
    (tmp_path / "crt.h").write_text("#define N 9\n")
    knobs.build.cudacrt_path = tmp_path
    assert load_module("probe", module_source("N", prelude="#include <crt.h>")).value() == 9


def test_a_shared_library_is_found_at_load_time(tmp_path):
    folder = shared_library(tmp_path / "a, b" / "libanswer.so.2", "long answer(void) { return 42; }").parent
    source = module_source("answer()", prelude="long answer(void);")
    assert load_module("probe", source, library_dirs=[folder], libraries=["libanswer.so.2"]).value() == 42


def test_build_for_backend(tmp_path):
    (tmp_path / "n.h").write_text("#define N 4\n")
    (tmp_path / "probe.c").write_text(module_source("N", prelude="#include <n.h>"))
    path = build_for_backend("probe", tmp_path / "probe.c", tmp_path)
    assert path == str(tmp_path / f"probe{sysconfig.get_config_var('EXT_SUFFIX')}")
    assert (
        subprocess.check_output([sys.executable, "-Sc", "import probe; print(probe.value())"], cwd=tmp_path) == b"4\n"
    )
    assert not list(tmp_path.glob(".*.d"))


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_a_failure_has_the_command_and_the_compilers_words(compiler):
    knobs.build.cc = compiler
    with pytest.raises(BuildError, match="no_such_name") as caught:
        load_module("probe", module_source("no_such_name"))
    assert caught.value.command[0] == shutil.which(compiler)
    assert f"$ {shutil.which(compiler)} -O3" in str(caught.value)
    assert "undeclared" in caught.value.output


@pytest.mark.parametrize(("language", "package", "variable"), [("c", "gcc", "CC"), ("c++", r"(g\+\+|gcc)", "CXX")])
def test_no_compiler_names_the_package(tmp_path, monkeypatch, language, package, variable):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BuildError, match=rf"Failed to find C.*(install|add|-S) {package}.*\({variable}\)"):
        load_module("probe", module_source(), language=language)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("gcc-none -O2", "'gcc-none' is not on PATH"),
        ("ccache gcc-none", "'gcc-none' is not on PATH"),
        ("/etc/passwd", "not an executable file"),
        ("gcc 'open", "Fix its quotes"),
        ("true", "wrote no file"),
    ],
)
def test_a_bad_cc_is_explained(value, message):
    knobs.build.cc = value
    with pytest.raises(knobs.KnobError, match=message):
        load_module("probe", module_source())


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_no_python_h_names_the_package(tmp_path, monkeypatch, compiler):
    knobs.build.cc = compiler
    monkeypatch.setattr(python, "header_folders", lambda: [str(tmp_path)])
    with pytest.raises(BuildError, match=rf"Python.h is not in {tmp_path}.*python[\d.]*(-dev)?"):
        load_module("probe", WITH_PYTHON_H)
    knobs.build.cflags = f"-I{sysconfig.get_config_var('INCLUDEPY')}"
    assert load_module("probe", WITH_PYTHON_H).__name__ == "probe"


@pytest.mark.parametrize("kind", ["system", "venv"])
def test_python_h_is_found_for_other_installs(tmp_path, kind):
    """/usr/bin/python3 has the posix_local scheme on Debian."""
    interpreter = "/usr/bin/python3"
    if kind == "venv":
        subprocess.run([interpreter, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
        interpreter = tmp_path / "venv/bin/python"
    code = "from knobs.backends.build import python; print(python.header_folders()[0])"
    folder = subprocess.check_output([interpreter, "-Bc", code], cwd=Path(knobs.__file__).parents[1], text=True)
    assert folder.startswith("/usr/include/python3")


def test_python_h_is_found_in_a_moved_install(tmp_path, monkeypatch):
    """As in conda and standalone builds, whose recorded paths are those of the machine that built them."""
    folder = tmp_path / "include" / os.path.basename(python.find_headers())
    folder.mkdir(parents=True)
    (folder / "Python.h").touch()
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: "/gone")
    monkeypatch.setattr(sysconfig, "get_config_var", lambda _: "/gone")
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert python.find_headers() == str(folder)


def test_the_time_limit_ends_the_compiler_and_its_children(tmp_path):
    knobs.build.cc = script(tmp_path / "slow", f"sleep 500 & echo $! > {tmp_path}/pid; wait")
    knobs.build.timeout = 0.5
    with pytest.raises(BuildError, match=r"stopped after 0\.5 s.*KNOBS_BUILD_TIMEOUT"):
        load_module("probe", module_source())
    status = Path("/proc", (tmp_path / "pid").read_text().strip(), "stat")
    for _ in range(1000):
        try:
            if status.read_text().split()[2] == "Z":
                return
        except OSError:
            return
        time.sleep(0.01)
    pytest.fail("the compiler's child lives on")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (module_source(name="other"), "must define PyInit_probe"),
        (module_source("gone", prelude="extern long gone;"), "undefined symbol: gone.*`libraries`"),
    ],
    ids=["name", "symbol"],
)
def test_a_module_that_cannot_load(source, message):
    with pytest.raises(LoadError, match=message):
        load_module("probe", source)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "../probe"}, "C identifier"),
        ({"name": "p" * 500}, "at most 128"),
        ({"source": Path("probe.c")}, "must be its text"),
        ({"language": "rust"}, r"Use 'c' or 'c\+\+'"),
        ({"flags": "-O2"}, "must be a list"),
        ({"include_dirs": Path("/usr/include")}, "must be a list"),
        ({"libraries": [3]}, "libraries holds 3"),
        ({"flags": ["-D\0"]}, "flags holds"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(knobs.KnobError, match=message):
        load_module(**{"name": "probe", "source": "", **arguments})


def test_bad_arguments_to_build_for_backend(tmp_path):
    (tmp_path / "a.c").touch()
    for src, srcdir, message in [
        ("b.c", ".", "cannot be read"),
        ("a.rs", ".", "End its name"),
        ("a.c", "no", "srcdir"),
    ]:
        with pytest.raises(knobs.KnobError, match=message):
            build_for_backend("probe", tmp_path / src, tmp_path / srcdir)


def test_identity_covers_the_processor_only_for_native(monkeypatch):
    before = compiler_identity(flags=["-march=native"]), compiler_identity(flags=["-O2"])
    assert any(field in compilers._this_cpu() for field in ("flags", "Features"))
    monkeypatch.setattr(compilers, "_this_cpu", lambda: "another processor")
    assert compiler_identity(flags=["-march=native"]) != before[0]
    assert compiler_identity(flags=["-O2"]) == before[1]


@pytest.mark.parametrize("value", ["ccache gcc", "gcc"])
def test_identity_sees_through_ccache(tmp_path, monkeypatch, value):
    (tmp_path / "front").mkdir()
    for name in ("gcc", "ccache"):
        (tmp_path / "front" / name).symlink_to(shutil.which("ccache"))
    script(tmp_path / "real" / "gcc", "echo 12")
    monkeypatch.setenv("PATH", f"{tmp_path}/front:{tmp_path}/real")
    knobs.build.cc = value
    before = compiler_identity()
    script(tmp_path / "real" / "gcc", "echo 13.1")
    assert compiler_identity() != before
