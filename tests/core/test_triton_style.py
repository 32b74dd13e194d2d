"""Code that was written for `triton.knobs`, with only its import changed."""

import os
import pickle
from typing import Generic, TypeVar
from unittest import mock

import pytest

import knobs

T = TypeVar("T")


class env_words(knobs.env_base[str, list[str]]):
    """In the form of Triton 3.4."""

    def from_env(self, val):
        return val.lower()

    def transform(self, val):
        return val.split() or self.default().split()


class env_pair(Generic[T], knobs.env_opt_base[T, T]):
    def from_env(self, val):
        first, second = val.split("x")
        return int(first), int(second)


class env_loud(knobs.env_str):
    @property
    def env_val(self):
        return (knobs.getenv(self.key) or self.default()).upper()


class env_half(knobs.env_base[float, float]):
    """In the later form."""

    def __init__(self, key, default):
        super().__init__(key)
        self.default = default

    def get(self):
        return float(knobs.getenv(self.key, self.default)) / 2


class their_knobs(knobs.base_knobs):
    words: env_words = env_words("THEIR_WORDS", lambda: "a b")
    pair = env_pair("THEIR_PAIR")
    loud = env_loud("THEIR_LOUD", "quiet")
    half = env_half("THEIR_HALF", "3")
    made = knobs.env_str_callable_default("THEIR_MADE", lambda: "made")
    callback = None

    def __init__(self):
        self.count = 0


def test_descriptors_of_both_forms():
    theirs = their_knobs()
    assert theirs.knobs == {"words": ["a", "b"], "pair": None, "loud": "QUIET", "half": 1.5, "made": "made"}
    os.environ.update(THEIR_WORDS="X Y", THEIR_PAIR="2x3", THEIR_LOUD="hey", THEIR_HALF="8")
    assert theirs.knobs == {"words": ["x", "y"], "pair": (2, 3), "loud": "HEY", "half": 4.0, "made": "made"}
    with theirs.scope():
        theirs.words, theirs.half, theirs.pair = "P Q", 5.0, (4, 5)
        assert (theirs.words, theirs.half, theirs.pair) == (["P", "Q"], 5.0, (4, 5))
        assert (os.environ["THEIR_WORDS"], os.environ["THEIR_PAIR"]) == ("P Q", "2x3")
    assert (theirs.words, theirs.half) == (["x", "y"], 4.0)
    os.environ["THEIR_PAIR"] = "2by3"
    with pytest.raises(knobs.KnobError, match="THEIR_PAIR='2by3'"):
        _ = theirs.pair


def test_a_scope_undoes_ordinary_attributes():
    theirs = their_knobs()
    with theirs.scope():
        theirs.callback, theirs.count = print, 1
    assert (theirs.callback, theirs.count) == (None, 0)


def test_a_descriptor_works_alone_and_in_any_class():
    class Plain:
        flag = knobs.env_bool("THEIR_FLAG", True)

    os.environ["THEIR_FLAG"] = "no"
    assert knobs.env_bool("THEIR_FLAG", True).get() is Plain().flag is knobs.getenv_bool("THEIR_FLAG", True) is False


def test_toenv():
    assert [knobs.toenv(value) for value in (None, True, 3, "x", [])] == [(None,), ("1",), ("3",), ("x",), None]


def test_a_chain_calls_in_order():
    calls = []
    for chain in (knobs.HookChain(), knobs.HookChain(reversed=True)):
        chain.add(lambda word: calls.append(word + "1"))
        chain.add(lambda word: calls.append(word + "2"))
        chain("x")
    assert calls == ["x1", "x2", "x2", "x1"]


def test_mock_puts_back_what_it_found(app):
    app.workers, app.hook = 7, print
    with mock.patch.multiple(app, workers=9, hook=repr, title="patched"):
        assert (app.workers, app.hook, app.title) == (9, repr, "patched")
    assert (app.workers, app.hook, knobs.explain("app.title").origin) == (7, print, "default")


def test_a_namespace_pickles_as_a_copy():
    knobs.runtime.override_arch = "sm86"
    knobs.runtime.launch_enter_hook.add(print)
    knobs.runtime.launch_exit_hook = knobs.HookChain()
    data = pickle.dumps(knobs.runtime)
    knobs.runtime.reset().debug = True
    twin = pickle.loads(data)
    assert (twin.override_arch, twin.debug, twin.launch_enter_hook.calls) == ("sm86", False, [print])
    twin.launch_exit_hook.add(print)
    assert (knobs.runtime.override_arch, knobs.runtime.launch_exit_hook.calls) == (None, [])


def test_a_copy_may_stand_in_for_a_namespace_of_the_package(monkeypatch):
    knobs.redis.port = 1
    fresh = knobs.redis.copy().reset()
    fresh.host = "far"
    with monkeypatch.context() as patched:
        patched.setattr(knobs, "redis", fresh)
        knobs.redis.key_format = "{key}"
        exported = [os.environ.get(f"TRITON_REDIS_{name}") for name in ("PORT", "HOST", "KEY_FORMAT")]
        assert exported == [None, "far", "{key}"]
    assert (knobs.redis.port, knobs.redis.host, os.environ.get("TRITON_REDIS_KEY_FORMAT")) == (1, "localhost", None)


def test_a_blank_assignment_has_the_key_that_children_will_have():
    before = knobs.fingerprint()
    knobs.runtime.override_arch = ""
    assert knobs.fingerprint() == before


def test_a_descriptor_alone_knows_a_default_that_follows_another_knob():
    assert knobs.cache.knob_descriptors["dir"].get() == knobs.cache.dir
