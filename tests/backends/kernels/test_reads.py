"""Whatever route a value takes into a kernel, the cache never serves the binary for another value."""

import importlib
import itertools
import linecache
import random
import sys

import pytest
import triton
from triton.compiler import ASTSource

import knobs
from knobs.backends.bridge.triton.compile import listeners
from knobs.backends.kernels import python_code
from knobs.backends.kernels.source_key import SourceKey
from knobs.backends.why import history
from knobs.namespaces import release
from tests import kernels

pytestmark = [pytest.mark.contract, pytest.mark.filterwarnings("error::knobs.KnobWarning")]

HEAD = """\
import dataclasses, enum, math, os, types, typing
import triton, triton.language as tl
from triton.language.extra import libdevice
folded = getattr(triton, "constexpr_function", None) or tl.constexpr_function
"""
HELPER = "@triton.jit\ndef {name}({parameters}):\n    return {result}\n"
CHOICES = HELPER.format(name="two", parameters="", result=2) + HELPER.format(name="three", parameters="", result=3)
SHAPE = "class Shape:\n    def __repr__(self): return 'shape'\n"

# name: (what the module `site` has for the value V, 2 or 3; what the kernel's own module has; what the kernel reads)
ROUTES = {
    "an attribute of a module": ("A = tl.constexpr(V)", "", "site.A"),
    "a plain attribute": ("B = V", "", "site.B"),
    "an attribute of an object": ("C = types.SimpleNamespace(inner=types.SimpleNamespace(v=V))", "", "site.C.inner.v"),
    "an attribute of a class": ("class D: v = V", "", "site.D.v"),
    "a property": ("class E_:\n    v = property(lambda self: V)\nE = E_()", "", "site.E.v"),
    "getattr": ("F = V", "", "getattr(site, 'F')"),
    "a method": ("class G_:\n    def v(self): return V\nG = G_()\n@folded\ndef g(o=G): return o.v()", "", "site.g()"),
    "a helper's default": (HELPER.format(name="h", parameters="v: tl.constexpr = V", result="v"), "", "site.h()"),
    "what a helper reads": ("", HELPER.format(name="i", parameters="", result="tl.full((), site.V, tl.int32)"), "i()"),
    "a constexpr_function's global": ("@folded\ndef j(): return V", "", "site.j()"),
    "a constexpr_function's source": ("@folded\ndef k(): return @V", "", "site.k()"),
    "a constexpr_function's closure": (
        "def make(v):\n    @folded\n    def inner(): return v\n    return inner\nl = make(V)",
        "",
        "site.l()",
    ),
    "an item of a table": ("M = {'v': V, 'token': os.urandom(4)}\n@folded\ndef m(): return M['v']", "", "site.m()"),
    "a table read whole": ("N = [V]\n@folded\ndef n(at): return N[at]", "", "site.n(0)"),
    "a variable": ("os.environ['SITE_V'] = str(V)\n@folded\ndef o(): return int(os.environ['SITE_V'])", "", "site.o()"),
    "a constexpr global": ("", "P = tl.constexpr(site.V)", "P"),
    "an object in a constexpr": (SHAPE + "Q = Shape(); Q.v = V", "Q = tl.constexpr(site.Q)", "Q.value.v"),
    "a dtype": ("", "R = (tl.int16, tl.int64)[site.V - 2]", "R.primitive_bitwidth"),
    "one of Triton's functions": ("", "s = (tl.minimum, tl.maximum)[site.V - 2]", "s(tl.load(out), 1)"),
    "one of Triton's builtins": ("", "t = (tl.floor, tl.ceil)[site.V - 2]", "t(tl.load(out))"),
    "a helper in a constexpr": (CHOICES + "u = tl.constexpr((two, three)[V - 2])", "", "site.u()"),
    "a computed name": ("W_rows = V\n@folded\ndef w(first): return globals()[first + '_rows']", "", "site.w('W')"),
    "a file": (
        "open(__file__ + 'v', 'w').write(str(V))\n@folded\ndef x(): return int(open(__file__ + 'v').read())",
        "",
        "site.x()",
    ),
    "an import in a function": (
        "@folded\ndef y():\n    import sys\n    return sys.modules[__name__].V",
        "",
        "site.y()",
    ),
    "a constant argument": (SHAPE + "ARGUMENT = Shape(); ARGUMENT.v = V", "", "GIVEN.v"),
}


class Program:
    """Two files that are edited and imported afresh, as a later run would."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.cache = folder, itertools.count()
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        self._monkeypatch = monkeypatch

    def load(self, values, more="", body=None):
        """`values` has a V for each route. Each gets a module of its own, so that an edit of one moves no line."""
        own, terms, given = [], [], None
        for name, value in values.items():
            module, (there, here, expression) = f"site_{list(ROUTES).index(name)}", ROUTES[name]
            self._write(module, f"{HEAD}V = {value}\n{there.replace('@V', str(value))}\n")
            own.append(f"import {module}\n{here.replace('site', module)}")
            terms.append(expression.replace("site", module))
            given = getattr(importlib.import_module(module), "ARGUMENT", given)
        body = body or "\n".join(f"    tl.store(out + {at + 1}, {term})" for at, term in enumerate(terms))
        self._write(
            "program", "\n".join([HEAD, *own, more, "@triton.jit\ndef kernel(out, GIVEN: tl.constexpr):", body])
        )
        return ASTSource(
            importlib.import_module("program").kernel, {"out": "*fp32", "GIVEN": "constexpr"}, {"GIVEN": given}
        )

    def _write(self, module, text):
        (self.folder / f"{module}.py").write_text(text + "\n")
        self._monkeypatch.delitem(sys.modules, module, raising=False)
        importlib.invalidate_caches()
        linecache.clearcache()

    def close(self):
        for name in [name for name in sys.modules if name == "program" or name.startswith("site_")]:
            del sys.modules[name]


@pytest.fixture
def program(tmp_path, monkeypatch):
    knobs.install()
    knobs.compilation.disable_line_info = True
    yield (made := Program(tmp_path, monkeypatch))
    made.close()


def compiled(src):
    return triton.compile(src, target=kernels.TARGETS["sm80"])


def key(src):
    return SourceKey(src, kernels.TARGETS["sm80"], None)


def test_each_route_is_in_the_key_and_only_while_it_differs(program):
    for name in ROUTES:
        keys = [key(program.load({name: value})).hash for value in (2, 3, 2)]
        assert keys[0] == keys[2] != keys[1], name


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_after_any_edit_a_warm_cache_gives_what_an_empty_one_does(program, tmp_path, seed, compile_counter):
    chance = random.Random(seed)
    names = sorted(ROUTES)[seed::2]
    chance.shuffle(names)
    for group in (names[:4], names[4:8], names[8:]):
        values, binaries = dict.fromkeys(group, 2), {}
        for edited in (None, *group, *chance.choices(group, k=2)):
            if edited:
                values[edited] = 5 - values[edited]
            src, before, state = program.load(values), compile_counter.count, tuple(values.items())
            warm = compiled(src).kernel
            assert compile_counter.count - before == (state not in binaries), edited
            if state not in binaries:
                with knobs.cache.scope(dir=tmp_path / f"empty{next(program.cache)}"):
                    binaries[state] = compiled(src).kernel
            assert warm == binaries[state], edited
        assert len(set(binaries.values())) == len(binaries)  # Each edit did change the code.


def test_why_names_the_value_and_shows_no_text(program):
    more = "SETTINGS = tl.constexpr(types.SimpleNamespace(token={!r}, f=len))"
    for value, token in ((2, "hunter2"), (3, "hunter3")):
        body = "    tl.store(out, site_0.A + (SETTINGS.value.token == 'a'))"
        compiled(program.load({"an attribute of a module": value}, more.format(token), body))
    event = next(history.events("kernel"))
    assert "global site_0.A 2 → 3" in [change.text for change in event.changes]
    assert "hunter" not in event.ingredients.globals["SETTINGS.value.token"]


def test_a_change_within_a_process_poisons_no_entry(program):
    src = program.load({}, CHOICES + "helper, A = two, tl.constexpr(2)", "    tl.store(out, helper() + A)")
    module, keys = sys.modules["program"], [key(src).hash]
    module.A = triton.language.constexpr(3)
    keys.append(key(src).hash)
    module.A, module.helper = triton.language.constexpr(2), module.three
    assert len({*keys, key(src).hash}) == 3


def test_a_global_that_a_local_hides_only_sometimes_is_in_the_key(program):
    body = "    if GIVEN:\n        A: tl.constexpr = 1\n    tl.store(out, A)"
    keys = {key(program.load({}, f"A = tl.constexpr({value})", body)).hash for value in (2, 3)}
    assert len(keys) == 2


def test_texts_that_look_like_other_constants_have_keys_of_their_own():
    assert key(kernels.source(block=32)).hash != key(kernels.source(block="32")).hash


COMPLETE = f"""
from triton.language import exp, PropagateNan
from triton.language.extra.libdevice import tanh
SIZE, PAIR, hidden = tl.constexpr(4), tl.constexpr((1, "relu")), object()
{HELPER.format(name="helper", parameters="x, a: tl.constexpr = -1.5, b: tl.constexpr = tl.float32", result="x * SIZE")}
"""


def test_where_tritons_key_is_complete_it_is_ours(program):
    body = """\
    hidden = tl.load(out + tl.arange(0, SIZE))
    value = tl.maximum(helper(exp(hidden)), math.pi, PropagateNan.ALL) + tl.math.rsqrt(libdevice.erf(tanh(hidden)))
    tl.store(out, tl.sum(value) + PAIR[0] + tl.float32.primitive_bitwidth)"""
    src = program.load({}, COMPLETE, body)
    module = sys.modules["program"]
    for given in (None, 1.5, "relu", (1, 2.5), triton.language.float16, module.helper):
        found = key(given_to := ASTSource(src.fn, src.signature, {"GIVEN": given}))
        assert (found.reads.doubt, found.reads.unkeyed) == ("", {}), given
        assert release.has("3.4") or found.hash == given_to.hash()
    assert release.has("3.4") or python_code.source_digest(src.fn) == src.fn.cache_key


def test_only_plain_data_and_jit_functions_give_a_direct_key_and_it_is_the_one_that_was_released(program):
    found = {name: key(program.load({name: 2})) for name in ROUTES}
    assert {name for name, each in found.items() if each.is_direct} == {
        *("an attribute of a module", "a plain attribute", "an attribute of an object", "an attribute of a class"),
        *("a helper's default", "what a helper reads", "a constexpr global", "a dtype"),
        *("one of Triton's functions", "one of Triton's builtins"),
    }
    for name in ROUTES:
        if (each := key(src := program.load({name: 2}))).is_direct:
            assert each.reads.unkeyed == python_code.unkeyed_in(src), name


def test_a_helper_that_was_replaced_after_another_library_hashed_the_kernel(program):
    src = program.load({}, CHOICES + "helper = two", "    tl.store(out, helper())")
    stale, module = src.fn.cache_key, sys.modules["program"]
    module.helper = module.three
    assert "arith.constant 3" in compiled(src).asm["ttir"] and src.fn.cache_key == stale
    assert (
        "arith.constant 2"
        in compiled(program.load({}, CHOICES + "helper = two", "    tl.store(out, helper())")).asm["ttir"]
    )


def test_a_value_that_changes_between_the_key_and_the_front_end_poisons_no_entry(program, monkeypatch):
    src = program.load({"a plain attribute": 2})

    def meanwhile(*_):
        sys.modules["site_1"].B = 3

    monkeypatch.setattr(listeners, "compile_observers", [meanwhile])
    assert "3.0" in compiled(src).asm["ttir"]
    monkeypatch.setattr(listeners, "compile_observers", [])
    assert "2.0" in compiled(program.load({"a plain attribute": 2})).asm["ttir"]


def test_why_names_a_field_and_otherwise_points_at_the_ir(program):
    for value in (2, 3):
        compiled(program.load({"a constant argument": value}))
    assert [change.text for change in next(history.events("kernel")).changes] == ["global GIVEN.v 2 → 3"]
    for value in (4, 5):
        compiled(program.load({"a computed name": value}))
    (change,) = next(history.events("kernel")).changes
    assert change.kind == "front end" and "kernel.source" in change.text, change
    assert " 4 " in change.before and " 5 " in change.after
