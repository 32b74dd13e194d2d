"""The line of progress, in a process that has a real terminal."""

import contextlib
import os
import pty
import subprocess
import sys

from tests.support import ROOT

PROGRAM = """
import fcntl, io, sys, termios, time
import knobs
from knobs.backends.autotune.search import progress
from tests.backends.autotune.kernels import Tuned

def tune(label):
    print(f"[{label}]", flush=True)
    Tuned(blocks=(16, 32), hook=lambda _: time.sleep(0.02))()

fcntl.ioctl(2, termios.TIOCSCTTY, 0)
progress._REDRAW_SECONDS, progress.QUIET_SECONDS = 0.01, 600
tune("brief")
progress.QUIET_SECONDS = 0
tune("long")
with knobs.autotuning.scope(progress=False):
    tune("off")
sys.stderr = open(sys.argv[1], "w")
tune("log")
"""


def test_only_long_tuning_on_a_terminal_shows_a_line_and_erases_it(tmp_path):
    reader, terminal = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-c", PROGRAM, tmp_path / "log"],
        stdout=terminal,
        stderr=terminal,
        start_new_session=True,
        cwd=ROOT,
        env={**os.environ, "TERM": "xterm"},
    )
    os.close(terminal)
    shown = b""
    with open(reader, "rb", buffering=0) as screen, contextlib.suppress(OSError):
        while more := screen.read(4096):
            shown += more
    assert process.wait() == 0, shown
    before, _, rest = shown.decode().partition("[long]\r\n")
    during, _, after = rest.partition("[off]\r\n")
    assert (before, after, (tmp_path / "log").read_text()) == ("[brief]\r\n", "[log]\r\n", "")
    assert "kernel 2: 2 of 2 compiled" in during and "double" in during
    assert "\n" not in during and during.endswith("\r\x1b[K")
