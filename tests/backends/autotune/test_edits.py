"""A result holds across an edit that changes no code, and across no other."""

import importlib.util
import itertools

import pytest
from click.testing import CliRunner

import knobs
from knobs.backends import autotune
from knobs.backends.autotune.results import configuration, naming, session, store
from knobs.backends.kernels import code_digest
from knobs.cli import tune
from tests import process_state
from tests.backends.autotune.kernels import Tuned

SOURCE = """\
import enum, types
import triton
import triton.language as tl

class Mode(enum.Enum):
    ONE = 1
    TWO = 2

def choose(first=1, second=2):
    if first > second:
        return dict(a=first, b=second)["a"]
    return second

FACTOR = tl.constexpr(2)
MODE = tl.constexpr(Mode.ONE)
USUAL = tl.constexpr(Mode.ONE)
DTYPE = tl.float32
POLICY = tl.constexpr("evict_first")
settings = types.ModuleType("settings")
settings.offset = tl.constexpr(0)
settings.unread = 1
rounded = tl.floor
SIZE = int

@triton.jit
def scaled(value, more=FACTOR - 2):
    return value * FACTOR + more + settings.offset

@triton.jit
def edited(source, out, block, count, KIND: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(source + index, index < count, eviction_policy=POLICY).to(DTYPE)
    if MODE == USUAL:
        value = rounded(value)
    tl.store(out + index, scaled(value), index < count)
    tl.store(block, BLOCK)

@triton.jit
def with_python(out, size: SIZE):
    tl.store(out, settings.table["choose"]())

settings.table = dict(choose=choose)
"""
HELPER = SOURCE[SOURCE.index("@triton.jit") : SOURCE.index("@triton.jit\ndef edited")]

HARMLESS = {
    HELPER: "",
    "settings.table = dict(choose=choose)\n": f"settings.table = dict(choose=choose)\n{HELPER}",
    "import enum": "# Copyright\n\n\nimport enum",
    "    index =": '    """What it does."""\n\n    # A remark.\n    index =',
    "value * FACTOR + more": "(value*FACTOR)  +  (  # why\n more)",
    "(source, out, block, count,": "(\n    source,\n    out,\n    block,\n    count,\n",
    "    if first > second:": '    """A docstring."""\n    if (\n first\n > second\n):',
    '"evict_first"': "'evict_first'",
    "unread = 1": "unread = 2",
}
REAL = [
    ("edited", "index < count)", "index <= count)"),
    ("edited", "+ more", "- more"),
    ("edited", "FACTOR - 2", "FACTOR - 2.0"),
    ("edited", "constexpr(2)", "constexpr(3)"),
    ("edited", "constexpr(2)", "constexpr(2.0)"),
    ("edited", "constexpr(Mode.ONE)", "constexpr(Mode.TWO)"),
    ("edited", "tl.float32", "tl.float64"),
    ("edited", "evict_first", "evict_last"),
    ("edited", "constexpr(0)", "constexpr(1)"),
    ("edited", "tl.floor", "tl.ceil"),
    ("edited", "    tl.store(out + index", "        tl.store(out + index"),
    ("edited", "jit\ndef scaled", "jit(noinline=True)\ndef scaled"),
    ("edited", "jit\ndef edited", "jit(do_not_specialize=['count'])\ndef edited"),
    ("with_python", "SIZE = int", "SIZE = tl.constexpr"),
    ("with_python", "first > second", "first < second"),
    ("with_python", "first=1", "first=3"),
    ("with_python", "a=first, b=second", "b=first, a=second"),
]


@pytest.fixture
def load(tmp_path):
    """Imports a text as a module, from a new folder each time."""
    numbers = itertools.count()

    def load(text):
        path = tmp_path / f"site{next(numbers)}" / "edited_kernels.py"
        path.parent.mkdir()
        path.write_text(text)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return load


def reformatted(text):
    for old, new in HARMLESS.items():
        assert old in text
        text = text.replace(old, new, 1)
    return text


@pytest.mark.contract
def test_only_a_change_of_code_or_of_a_value_changes_the_digest(load):
    original, same = load(SOURCE), load(reformatted(SOURCE))
    for name in ("edited", "with_python"):
        assert code_digest.of(getattr(same, name)) == code_digest.of(getattr(original, name))
    for name, old, new in REAL:
        changed = load(SOURCE.replace(old, new, 1))
        assert code_digest.of(getattr(changed, name)) != code_digest.of(getattr(original, name)), new


@pytest.mark.contract
def test_the_digest_is_the_same_in_every_python_and_triton(load):
    """Presets hold it, so a change here would have them all checked again."""
    assert code_digest.of(load(SOURCE).edited) == "f8a6348274d28e8a94070ff58003a969"


def test_after_an_edit_that_changes_no_code_only_the_winner_is_compiled(caching, load):
    assert Tuned(32, blocks=(16, 32), function=load(SOURCE).edited)() == 32
    process_state.forget_tuning()
    compiled = []
    knobs.compilation.listener = lambda src, cache_hit, **_: compiled.append((src.constants[5,], cache_hit))
    kernel = Tuned(16, blocks=(16, 32), function=load(reformatted(SOURCE)).edited)
    assert (kernel(), kernel.timed, compiled) == (32, [], [(32, False)])
    assert Tuned(16, blocks=(16, 32), function=load(SOURCE.replace("tl.floor", "tl.ceil")).edited)() == 16


def as_former(kernel):
    """Tune it, and return the result as knobs 0.2 named it."""
    kernel()
    ((address, result),) = session.known.items()
    named, _ = naming.name_kernel(kernel.kernel.fn, address.kernel.keyed_by, kernel.kernel.configs, naming.FORMER)
    process_state.forget_tuning()
    return {address._replace(kernel=named): result}


def test_a_former_result_serves_its_unchanged_kernel_and_from_then_on_outlasts_edits(load):
    store.write(as_former(Tuned(32, blocks=(16, 32), function=load(SOURCE).edited)))
    knobs.autotuning.cache = True
    knobs.autotuning.on_miss = "error"
    with pytest.raises(knobs.KnobError, match=r"tuned only for \(96"):
        Tuned(blocks=(16, 32), function=load(SOURCE).edited)(112)
    for text in (SOURCE, reformatted(SOURCE)):
        process_state.forget_tuning()
        assert Tuned(16, blocks=(16, 32), function=load(text).edited)() == 32
    assert CliRunner().invoke(tune.command, ["ls"]).output.count("edited") == 1


def test_a_result_of_the_first_release_feeds_a_guess_for_its_unchanged_kernel(load):
    ((address, result),) = as_former(Tuned(32, blocks=(16, 32), function=load(SOURCE).edited)).items()
    address = address._replace(configuration=configuration.as_first_released(address.configuration))
    store.write({address: result._replace(code="")})
    with knobs.autotuning.scope(cache=True, on_miss="nearest"):
        assert Tuned(blocks=(16, 32), function=load(SOURCE).edited)(112) == 32
        assert Tuned(blocks=(16, 32), function=load(SOURCE.replace("tl.floor", "tl.ceil")).edited)(112) == 16


def test_loading_a_former_result_replaces_a_pick():
    store.write(as_former(Tuned(32, blocks=(16, 32))))
    kernel = Tuned(16, blocks=(16, 32))
    assert (kernel(), autotune.load(), kernel()) == (16, 1, 32)
