"""Our table against the installed Triton's. A knob that a new release adds fails here."""

import json
import mmap
import re

import pytest

import knobs
from knobs.core import registry
from knobs.namespaces import release
from tests.support import run_python

pytestmark = pytest.mark.contract

STOCK = """
    import json, os, sys, triton.knobs as stock
    from triton._C.libtriton import get_cache_invalidating_env_vars

    table = {}
    for space, holder in vars(stock).items():
        if isinstance(holder, stock.base_knobs):
            for name, member in vars(type(holder)).items():
                if isinstance(member, stock.env_base):
                    value = getattr(holder, name)
                    table[f"{space}.{name}"] = [member.key, getattr(value, "path", value)]
                elif name in type(holder).__annotations__:
                    table[f"{space}.{name}"] = [None, member if isinstance(member, (bool, str)) else None]
    methods = [f"{space}.{name}" for space, holder in vars(stock).items() if isinstance(holder, stock.base_knobs)
               for name in dir(holder) if name[0] != "_"]
    exported = [name for name, value in vars(stock).items() if getattr(value, "__module__", "") == "triton.knobs"
                and type(value).__name__ != "TypeVar"]
    os.environ.update(dict.fromkeys(CANDIDATES, "1"))
    print(json.dumps([table, methods, exported, list(get_cache_invalidating_env_vars())]))
"""


def names_in_the_library():
    """Whatever looks like a variable's name among the library's constants; they lie around this known one."""
    with (
        open(release.bundled("_C", "libtriton.so"), "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library,
    ):
        at = library.find(b"MLIR_ENABLE_DUMP\0")
        near = library[max(at - (8 << 20), 0) : at + (8 << 20)]
    return sorted({name.decode() for name in re.findall(rb"[A-Z][A-Z0-9]+_[A-Z0-9_]{3,}(?=\0)", near)})[:5000]


@pytest.fixture(scope="module")
def stock():
    candidates = names_in_the_library() + [slot.knob.key for slot in registry.slots() if slot.knob.key]
    return json.loads(run_python(STOCK.replace("CANDIDATES", repr(candidates)), env={"TRITON_HOME": "/h"}).stdout)


def test_every_knob_of_tritons_is_ours_with_its_variable_and_default(stock):
    """In a new process: once the bridge has attached, the declarations follow whatever Triton is there."""
    code = f"""
        import knobs
        from knobs.core import registry
        from knobs.namespaces import release

        for name, (variable, default) in {stock[0]!r}.items():
            slot = registry.find(name)
            value = slot.read()
            assert slot.knob.releases and release.has(slot.knob.releases), name
            assert variable in (None, slot.knob.key), name
            assert (None if isinstance(value, knobs.HookChain) else getattr(value, "path", value)) == default, name
    """
    run_python(code, env={"TRITON_HOME": "/h"})


def test_we_claim_no_knob_that_this_triton_lacks(stock):
    theirs = {registry.find(name) for name in stock[0]}
    claimed = [slot for slot in registry.slots() if slot.knob.releases and release.has(slot.knob.releases)]
    unlisted = {"TRITON_REPRODUCER_PATH", "TRITON_ENABLE_PYTHON_STACKTRACE"}  # read by C++, but in no key
    unlisted |= {"TRITON_DEFAULT_BACKEND", "TRITON_BACKENDS_IN_TREE"}  # read by Python without a knob
    assert {slot.knob.key for slot in claimed if slot not in theirs} - unlisted <= set(stock[3])


def test_every_variable_that_cpp_keys_has_a_knob(stock):
    assert len(stock[3]) > 25
    assert set(stock[3]) <= {slot.knob.key for slot in registry.slots()}


def test_every_public_name_of_tritons_is_ours(stock):
    for name in stock[1]:
        space, member = name.split(".")
        assert hasattr(getattr(knobs, space), member), name
    assert set(stock[2]) <= set(knobs.__all__)


def test_a_knob_that_this_triton_lacks_warns_and_is_kept():
    name, releases = ("lld_path", "3.4") if release.version() > (3, 4) else ("swap_mir", "3.7 and later")
    plain = knobs.fingerprint()
    with pytest.warns(knobs.KnobWarning, match=f"amd.{name}.*no effect.*exists in Triton {releases}") as caught:
        setattr(knobs.amd, name, "/x")
    assert (getattr(knobs.amd, name), knobs.fingerprint(), caught[0].filename) == ("/x", plain, __file__)


@pytest.mark.filterwarnings("error")
def test_a_renamed_knob_answers_to_both_names():
    import triton

    knobs.proton.cupti_dir = "/cupti"
    theirs = "cupti_lib_dir" if release.has("3.6+") else "cupti_dir"
    assert knobs.proton.cupti_lib_dir == knobs.proton.cupti_dir == getattr(triton.knobs.proton, theirs) == "/cupti"


def test_our_own_knobs_have_help_and_a_regular_variable():
    for slot in registry.slots():
        assert slot.knob.help.endswith("."), slot.name
        if slot.knob.key and slot.knob.releases is None and slot.knob.key not in ("CXX", "KNOBS_LOG"):
            assert slot.knob.key == "KNOBS_" + slot.name.upper().replace(".", "_")
