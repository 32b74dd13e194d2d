"""The first things that a new user types."""

import pickle
import subprocess
import sys
from pathlib import Path
from typing import ClassVar, Optional
from unittest import mock

import pytest

import knobs
from knobs.core import package


@pytest.mark.parametrize(
    ("name", "value", "hint"),
    [
        ("debug", True, "knobs.runtime.debug"),
        ("TRITON_CACHE_DIR", "/data", "knobs.cache.dir"),
        ("cache_dir", "/data", "cache.dir"),
        ("propogate_env", False, "propagate_env"),
        ("propagate_env", "0", "True or False"),
        ("cache", "/data", "knobs.cache.dir"),
        ("cache", knobs.runtime, "knobs.cache.dir"),
        ("load", "knobs.toml", "Call it"),
    ],
)
def test_a_slip_on_the_package_is_refused(name, value, hint):
    before = getattr(knobs, name, None)
    with pytest.raises(knobs.KnobError, match=hint):
        setattr(knobs, name, value)
    assert getattr(knobs, name, None) is before


def test_the_package_can_still_be_patched_and_pickled(monkeypatch):
    with mock.patch("knobs.install") as install:
        assert knobs.install is install
    fresh = knobs.redis.copy()
    fresh.port = 1
    monkeypatch.delitem(vars(knobs), "redis")  # as before its first use
    with mock.patch("knobs.redis", fresh):
        assert knobs.redis.port == 1
    assert knobs.redis.port == 6379 and pickle.loads(pickle.dumps(knobs)) is knobs


def test_the_list_of_subpackages_is_whole():
    assert set(package.SUBPACKAGES) == {path.parent.name for path in Path(knobs.__path__[0]).glob("*/__init__.py")}


def test_the_command_gives_the_packages_version():
    assert (
        subprocess.check_output([sys.executable, "-m", "knobs", "--version"], text=True).split()[-1]
        == knobs.__version__
    )


class shop_knobs(knobs.base_knobs):
    size = knobs.env_int("SHOP_SIZE", 4)
    token = knobs.env_secret("SHOP_TOKEN")
    url = knobs.env_str("SHOP_URL")
    hook = knobs.env_hook()

    def method(self):
        pass


def test_a_registered_namespace_is_an_attribute_unless_the_name_is_taken():
    for _ in range(2):
        shop = knobs.register("shop", shop_knobs())
        assert knobs.shop is shop
    knobs.register("scope", shop_knobs())
    assert callable(knobs.scope) and knobs.explain("scope.size").value == 4


def test_a_namespace_prints_its_values_but_no_secret(monkeypatch):
    shop = shop_knobs()
    shop.token, shop.url, shop.hook = "hunter2", "redis://:hunter2@host", shop.method
    monkeypatch.setenv("SHOP_SIZE", "5")
    assert str(shop).splitlines()[0] == "shop.size = 5 (env, SHOP_SIZE)" and repr(shop).startswith(
        "shop_knobs(size=5, "
    )
    assert "hunter2" not in f"{shop} {shop!r}" and "shop_knobs.method" in repr(shop)
    monkeypatch.setenv("SHOP_SIZE", "many")
    assert "is not an integer" in str(shop)


@pytest.mark.parametrize(
    "line",
    [
        "block: int = 64",
        "block = 64",
        "BLOCK: 'int' = 64",
        "block: int | None = None",
        "block: Optional[str] = None",
        "block = knobs.env_int('BLOCK'),",
    ],
)
def test_plain_data_in_a_namespace_is_refused(line):
    with pytest.raises(knobs.KnobError, match=r"(?i)own_knobs\.block is a plain .* = knobs\.env_"):
        exec(f"class own_knobs(knobs.base_knobs):\n    {line}", {"knobs": knobs, "Optional": Optional})


def test_hooks_and_constants_may_stand_in_a_namespace():
    class own_knobs(knobs.base_knobs):
        LIMIT = 64
        _count = 0
        names: ClassVar[list[str]] = ["a"]
        listener: knobs.CompilationListener | None = None
        chain: knobs.HookChain = knobs.HookChain()

    assert own_knobs().knobs == {}
