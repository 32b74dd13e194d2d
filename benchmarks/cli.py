"""Start-up time of the command line, as a ratio to `python -c "import triton"`.

The commands take turns, and each keeps its fastest round.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 12
TARGET = 0.5
TARGET_WITH_FILE = 0.6
KNOBS = os.path.join(os.path.dirname(sys.executable), "knobs")
NOTHING = [sys.executable, "-c", "pass"]
SETTINGS = '[cache]\ndir = "cache"\nmax_size = "10GB"\n\n[profiles.ci]\nextends = "debug"\n'


def main() -> None:
    with tempfile.TemporaryDirectory() as bare, tempfile.TemporaryDirectory() as configured:
        Path(configured, "knobs.toml").write_text(SETTINGS)
        commands = {
            "triton": ([sys.executable, "-c", "import triton"], bare),
            "python": (NOTHING, bare),
            "show": ([KNOBS, "show"], bare),
            "run": ([KNOBS, "run", "--", *NOTHING], bare),
            "run, built-in profile": ([KNOBS, "run", "--profile", "debug", "--", *NOTHING], bare),
            "show, with a file": ([KNOBS, "show"], configured),
            "run, with a file": ([KNOBS, "run", "--", *NOTHING], configured),
        }
        best = dict.fromkeys(commands, float("inf"))
        for _ in range(ROUNDS):
            for name, (command, folder) in commands.items():
                start = time.perf_counter()
                subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
                best[name] = min(best[name], time.perf_counter() - start)

    peer, python = best.pop("triton"), best.pop("python")
    print(f"{'import triton':<38}{peer * 1000:6.0f} ms")
    for name, seconds in best.items():
        label, cost = (
            (f"knobs {name} (added)", seconds - python) if name.startswith("run") else (f"knobs {name}", seconds)
        )
        target = TARGET_WITH_FILE if "with a file" in name else TARGET
        verdict = f"target {target}: {'met' if cost / peer <= target else 'MISSED'}"
        print(f"{label:<38}{cost * 1000:6.0f} ms  {cost / peer:5.2f} x  {verdict}")


if __name__ == "__main__":
    main()
