import contextlib
import functools
import sys
from unittest import mock

from knobs.backends.bridge.triton.run import path
from knobs.backends.launch.known import RUNS


@contextlib.contextmanager
def slow_runs():
    """A list that gets the class of each `run` of Triton's own that is entered."""
    entered = []

    def noting(name, stock):
        return functools.wraps(stock)(lambda *args, **kwargs: entered.append(name) or stock(*args, **kwargs))

    with contextlib.ExitStack() as stack:
        for name, method in zip(RUNS, path.methods, strict=True):
            stack.enter_context(mock.patch.object(method, "original", noting(name, method.original)))
        yield entered


def called_by(launch):
    """The names of the Python functions that run during it."""
    called = set()
    sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_name))
    launch()
    sys.setprofile(None)
    return called


def shortened(launch):
    """Launch until the short path has taken over. Returns the kernel."""
    launch()
    with slow_runs() as entered:
        kernel = launch()
    assert not entered
    return kernel
