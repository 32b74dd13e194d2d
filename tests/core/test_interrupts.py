"""A signal's handler can raise anywhere, also within a block's own entry or exit."""

import contextlib
import ctypes
import itertools
import os
import sys

import pytest

import knobs
from knobs.core import state

getenv = ctypes.CDLL(None).getenv
getenv.restype = ctypes.c_char_p


@contextlib.contextmanager
def interrupting(step):
    """Raise at the `step`th place in our code where Python looks for signals: a function's start, or a C call's end."""
    steps, fired = itertools.count(), []

    def profile(frame, event, called):
        ours = frame.f_globals["__name__"].startswith("knobs.") and getattr(called, "__name__", "") != "__enter__"
        if event in ("call", "c_return") and ours and next(steps) == step:
            fired.append(frame.f_code.co_name)
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield fired
    except KeyboardInterrupt:
        assert fired
    finally:
        sys.setprofile(None)


def seen():
    import triton

    values = (knobs.runtime.debug, triton.knobs.runtime.debug, triton.knobs.runtime.jit_cache_hook)
    return values, dict(os.environ), getenv(b"TRITON_DEBUG"), list(state.scopes), state.blocks.get()


@pytest.mark.parametrize("verb", ["scope", "local"])
@pytest.mark.parametrize("variable", [None, "0"])
def test_a_block_that_is_interrupted_anywhere_leaves_nothing_behind(verb, variable):
    if variable:
        os.environ["TRITON_DEBUG"] = variable
    before, places = seen(), set()
    for step in itertools.count():
        with interrupting(step) as fired, getattr(knobs.runtime, verb)(debug=True):
            knobs.runtime.jit_cache_hook = print if verb == "scope" else None
            assert knobs.runtime.debug
        assert seen() == before, fired
        if not fired:
            break
        places.update(fired)
    assert {"__enter__", "_exit", "_close"} <= places
