"""The running Python's headers and ABI."""

from __future__ import annotations

import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES

from knobs.backends.build.errors import BuildError, install_hint

SUFFIX = EXTENSION_SUFFIXES[0]
# The suffix names the implementation, its version, its build flags and the platform.
ABI = (SUFFIX, sys.hexversion, sys.base_prefix)


def header_folders() -> list[str]:
    """Return the folders where this Python's headers may be, best first."""
    import sysconfig

    name = f"python{sys.version_info.major}.{sys.version_info.minor}{sys.abiflags}"
    # The default scheme will not do: Debian's points into /usr/local, and a venv has no headers of its own.
    folders = [
        sysconfig.get_path("include", "posix_prefix"),
        sysconfig.get_config_var("INCLUDEPY"),
        os.path.join(sys.prefix, "include", name),
        os.path.join(os.path.dirname(os.path.dirname(os.path.realpath(sys.executable))), "include", name),
    ]
    return list(dict.fromkeys(filter(None, folders)))


def find_headers() -> str | None:
    """Return the folder that holds `Python.h`, or None."""
    return next((folder for folder in header_folders() if os.path.isfile(os.path.join(folder, "Python.h"))), None)


def missing_headers() -> BuildError:
    """Return the error for a Python without `Python.h`."""
    return BuildError(
        f"Python.h is not in {' or '.join(header_folders())}. Install Python's headers with {install_hint('python')}, "
        "or add -I and their folder to build.cflags (KNOBS_BUILD_CFLAGS)."
    )
