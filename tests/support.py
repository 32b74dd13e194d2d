"""Helpers that the tests share."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run_python(code, *, env=None, cwd=None, check=True, timeout=300):
    """Run `code` as a script file in a new process that can import `tests`. In `env`, `None` removes a variable."""
    variables = {name: str(text) for name, text in {**os.environ, **(env or {})}.items() if text is not None}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), str(ROOT)]))
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text(textwrap.dedent(code))
        done = subprocess.run(
            [sys.executable, script], env=variables, cwd=cwd or folder, capture_output=True, text=True, timeout=timeout
        )
    assert not check or done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def executable(path, body):
    """Write a shell script."""
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@contextlib.contextmanager
def handler_after(seconds, handler):
    """A signal comes once the block has run for `seconds`. It is not SIGALRM, which is pytest-timeout's."""
    before = signal.signal(signal.SIGUSR1, lambda *_: handler())
    timer = threading.Timer(seconds, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
    try:
        timer.start()
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGUSR1, before)
