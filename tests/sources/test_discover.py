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


def test_a_file_of_another_user_is_passed_over(inner, monkeypatch):
    (inner / "knobs.toml").touch()
    if os.geteuid() == 0:
        os.chown(inner / "knobs.toml", 12345, 12345)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)  # only root can give a file away
    with pytest.warns(knobs.KnobWarning, match="another user owns it"):
        assert nearest() != str(inner / "knobs.toml")


def test_a_file_that_anyone_can_write_is_passed_over(inner):
    (inner / "knobs.toml").touch()
    (inner / "knobs.toml").chmod(0o666)
    with pytest.warns(knobs.KnobWarning, match="every user may write"):
        assert nearest() == str(inner.parent / "knobs.toml")
