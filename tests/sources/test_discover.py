import functools
import os

import pytest

import knobs
from knobs.sources.discover import nearest


@pytest.fixture
def inner(tmp_path, monkeypatch):
    (tmp_path / "knobs.toml").touch()
    (inner := tmp_path / "inner").mkdir()
    monkeypatch.chdir(inner)
    return inner


def test_a_pyproject_counts_only_with_our_table(inner):
    (inner / "pyproject.toml").write_text("[project]\ndependencies = ['triton-knobs']\n# [tool.knobs]\n")
    assert nearest() == str(inner.parent / "knobs.toml")
    (inner / "pyproject.toml").write_text("[tool]\nknobs.runtime.debug = true\n")
    assert nearest() == str(inner / "pyproject.toml")
    (inner / "knobs.toml").touch()
    assert nearest() == str(inner / "knobs.toml")


def give(path, owner, monkeypatch):
    """Let `owner` have the file while we are the user 1000. Only root could really give it away."""

    def with_owner(real, asked, **options):
        status = real(asked, **options)
        return os.stat_result((*status[:4], owner, *status[5:])) if asked == str(path) else status

    for name in ("stat", "lstat"):
        monkeypatch.setattr(os, name, functools.partial(with_owner, getattr(os, name)))
    monkeypatch.setattr(os, "geteuid", lambda: 1000)


@pytest.mark.parametrize("owner", [0, 1000])
def test_a_file_of_ours_or_of_roots_is_read(inner, monkeypatch, owner):
    (inner / "knobs.toml").touch()
    give(inner / "knobs.toml", owner, monkeypatch)
    assert nearest() == str(inner / "knobs.toml")


def test_a_file_of_another_user_is_not(inner, monkeypatch):
    (inner / "knobs.toml").touch()
    give(inner / "knobs.toml", 12345, monkeypatch)
    with pytest.raises(knobs.KnobError, match=r"another user owns it.*--file.*--no-file"):
        nearest()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.touch() or path.chmod(0o666), "every user may write"),
        (lambda path: path.symlink_to("gone"), "it is no file"),
        (lambda path: path.mkdir(), "it is no file"),
    ],
)
def test_one_that_cannot_be_trusted_is_an_error_or_is_passed_over(inner, make, cause):
    make(inner / "knobs.toml")
    with pytest.raises(knobs.KnobError, match=cause):
        nearest()
    with pytest.warns(knobs.KnobWarning, match=cause):
        assert nearest(pass_over=True) == str(inner.parent / "knobs.toml")
