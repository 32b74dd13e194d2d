"""Running a command with a file system of the test's choosing."""

import os
import subprocess


def run_with_mount(folder, options, *command):
    """Run `command` with a tmpfs on `folder`. The mount is private to the command, and ends with it."""
    folder.mkdir(parents=True, exist_ok=True)
    unshare = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    shell = 'mount -t tmpfs -o "$1" tmpfs "$0" && shift && exec "$@"'
    done = subprocess.run([*unshare, "sh", "-c", shell, folder, options, *command], capture_output=True, text=True)
    assert done.stdout, done.stderr
    return done
