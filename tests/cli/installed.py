"""Runs the installed `knobs` command."""

import json
import os
import subprocess
import sys

KNOBS = os.path.join(os.path.dirname(sys.executable), "knobs")


def knobs_command(*args, cwd, env=None, status=0, **more):
    variables = {name: str(text) for name, text in {**os.environ, **(env or {})}.items() if text is not None}
    done = subprocess.run([KNOBS, *map(str, args)], cwd=cwd, env=variables, capture_output=True, text=True, **more)
    assert done.returncode == status, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    assert "Traceback" not in done.stderr, done.stderr
    return done


def knobs_json(command, *args, **more):
    return json.loads(knobs_command(command, "--json", *args, **more).stdout)
