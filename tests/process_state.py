"""Resets what knobs remembers for the length of a process. No other test file touches that private state."""

from knobs.backends.autotune.results import session
from knobs.backends.bridge.triton.run import path
from knobs.backends.cache import remote
from knobs.core import errors


def forget_warnings():
    """Let each warning that is given once be given again."""
    errors._warned.clear()


def forget_tuning():
    """Forget all tuning results, as a new process would. Kernels keep their picks."""
    session.forget()


def forget_servers():
    """Drop the connections to Redis and buckets, and what is known of their outages."""
    remote._servers.clear()


def load_the_short_path():
    """Have it from the first launch on, where a program would not wait for it."""
    path.load()
    assert path.run is not None
