import pytest

import knobs
from knobs.backends.cache.entry import key_of
from knobs.backends.variants.labels import folder_name
from knobs.backends.why.ingredients import Ingredients
from tests.kernels import compile_for


@pytest.mark.contract
@pytest.mark.parametrize("installed", [False, True])
def test_variants_that_share_tritons_folder_have_one_each(installed, tmp_path):
    if installed:
        knobs.install()
    with knobs.scope({"compilation.dump_ir": True, "cache.dump_dir": tmp_path}):
        kernels = {warps: compile_for("gfx942", num_warps=warps) for warps in (2, 8)}
    (tritons,) = tmp_path.glob("*/add.ttgir")
    for warps, kernel in kernels.items():
        # On Triton 3.4 the tests choose a linker, and that knob stands in the name too.
        (folder,) = tmp_path.glob(f"by-kernel/add/gfx942,num_warps={warps},*BLOCK=32,{key_of(kernel.hash)[:8]}")
        assert (folder / "add.ttgir").read_text() == kernel.asm["ttgir"]
        assert {path.name for path in folder.iterdir()} == {path.name for path in tritons.parent.iterdir()}


def test_a_folder_that_cannot_be_made_stops_no_compile(tmp_path):
    (tmp_path / "by-kernel").touch()
    with (
        knobs.scope({"compilation.dump_ir": True, "cache.dump_dir": tmp_path}),
        pytest.warns(knobs.KnobWarning, match="only in Triton's own folder"),
    ):
        compile_for("gfx942")
    assert list(tmp_path.glob("*/add.hsaco"))


def test_any_constant_gives_one_plain_name():
    empty = Ingredients("add", "", *({} for _ in Ingredients._fields[2:]))
    made_of = empty._replace(system={"target": "sm90"}, constants={"MODE": "../$(a b)", "LONG": "é9" * 200})
    name = folder_name(made_of, "A" * 52)
    assert name.startswith("sm90,MODE=.._a_b_,LONG=_9") and name.endswith(",AAAAAAAA") and len(name.encode()) < 200
