import collections
import enum
import json
import signal
import types

import pytest
import torch
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.experimental.gluon.language import BlockedLayout
from triton.runtime.jit import mangle_type

from knobs.backends.kernels import sources
from knobs.backends.warm.record import parts, values

LOCAL = [enum.IntEnum("Unnamed", "A B").B]
RICH = [tl.float16, tl.pointer_type(tl.int8), torch.bfloat16, torch.Size([2]), signal.SIGINT, tl.sum, tl.exp, *LOCAL]
plain = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
constants = st.recursive(
    plain | plain.map(tl.constexpr) | st.sampled_from([*RICH, BlockedLayout([1], [32], [4], [0])]),
    lambda inner: st.tuples(inner, inner) | st.lists(inner, max_size=2),
    max_leaves=4,
)
encoder = values.Encoder(None)


def through_json(data):
    return values.decode(json.loads(json.dumps(data, allow_nan=False)), None)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(constants)
def test_a_constant_keeps_the_text_that_triton_keys_on(value):
    assert str(through_json(encoder.constant(value))) == str(value)


@pytest.mark.parametrize("edge", [-(1 << 40), -(1 << 31), 0, 1 << 31, 1 << 63])
def test_an_integer_keeps_its_type_and_divisibility(edge):
    for value in (edge - 16, edge - 1, edge, edge + 1):
        stand_in = through_json(encoder.argument(value))
        assert (mangle_type(stand_in, True), stand_in % 16 == 0) == (mangle_type(value, True), value % 16 == 0)


def test_a_view_is_as_large_as_its_storage():
    view = torch.empty(1 << 31, dtype=torch.int8, device="meta")[:4]
    assert values.is_large(view) and not values.is_large(torch.empty(4))


def test_what_cannot_be_kept_is_named_and_its_content_left_out():
    endless = []
    endless.append(endless)
    for value, what in [(torch.tensor([12345]), "an object of type Tensor"), (endless, "nesting deeper")]:
        data = encoder.constant(value)
        assert "12345" not in json.dumps(data)
        with pytest.raises(values.Irreproducible, match=what):
            through_json(data)


@pytest.mark.parametrize(
    ("expression", "whole"),
    [("A['rows'] + A['inner'].rows", False), ("A.get('rows')", True), ("A['rows'] + len(A)", True), ("A[KEY]", True)],
)
def test_a_global_is_left_out_if_more_than_named_parts_may_be_read(expression, whole):
    value = {"rows": 4, "inner": types.SimpleNamespace(rows=8, token="swordfish"), "token": "swordfish"}
    data = parts.encode(encoder, value, sources.chains(expression)["A"])
    assert "swordfish" not in json.dumps(data) and ("opaque" in data) == whole
    if not whole:
        assert eval(expression, {"A": through_json(data)}) == 12


def test_dtypes_and_enum_members_come_back_as_the_objects_that_they_are_compared_with():
    mask = enum.Enum("Mask", "NONE CAUSAL")
    assert through_json(encoder.constant(tl.float16)) is tl.float16
    assert (
        through_json(encoder.constant(mask.CAUSAL)) is through_json(encoder.constant(tl.constexpr(mask.CAUSAL))).value
    )


def test_a_named_tuple_keeps_only_the_fields_that_are_read():
    value = collections.namedtuple("Settings", "rows token")(4, "swordfish")
    assert through_json(parts.encode(encoder, value, sources.chains("A.rows")["A"])) == (4, None)
