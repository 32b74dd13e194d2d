"""Helpers that the tests share."""

import os
import subprocess
import sys
import tempfile
import textwrap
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
