"""The files that a compile's knobs and options name."""

from __future__ import annotations

import glob
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from knobs.backends.kernels.snapshot import Snapshot
from knobs.core.digests import file_digest, stamp
from knobs.core.errors import warn_once
from knobs.namespaces import cache

DUMPS_BY_KERNEL = "by-kernel"  # in the dump folder, and so in an override folder that is a copy of it
_MAY_NAME_FILES = ("ir_override", "_options", "_flags", "_file", "_path")


def options_that_may_name_files(options: dict[str, Any]) -> dict[str, Any]:
    """Return the compile options whose name and value could be those of a file."""
    named = {name: text for name, text in options.items() if text and name.endswith(_MAY_NAME_FILES)}
    return {name: text for name, text in named.items() if isinstance(text, str | os.PathLike)}


def overrides(kernel: str) -> list[str]:
    """Return the files in the override folder that are named after this kernel."""
    pattern = os.path.join(glob.escape(cache.override_dir), "**", f"{glob.escape(kernel[:150])}.*")
    return sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))


def override_key(kernel: str) -> str:
    """Return a digest of a kernel's override files. It is empty if there are none: the binary is then the usual one."""
    listed = [(os.path.relpath(path, cache.override_dir), file_digest(path)) for path in overrides(kernel)]
    return hashlib.sha256(ascii(listed).encode()).hexdigest() if listed else ""


def files_in(text: str | os.PathLike[str]) -> list[str]:
    """Return the files that a text names: as a path, or among a tool's arguments, as in `--options-file=flags.txt`."""
    whole = os.fspath(text)
    return [word for word in dict.fromkeys([whole, *re.split(r"[\s,=@]+", whole)]) if os.path.isfile(word)]


def stamps(snapshot: Snapshot, options: dict[str, Any]) -> dict[str, object]:
    """Return a stamp for each file that goes into the binary. It changes even if the file is replaced and put back."""
    in_options = [path for text in options_that_may_name_files(options).values() for path in files_in(text)]
    found: dict[str, object] = {}
    for path in (*in_options, *_by_knobs(snapshot), *dict(options.get("extern_libs") or ()).values()):
        try:
            found[path] = stamp(path), os.lstat(path).st_ctime_ns
        except (OSError, TypeError):
            continue
    return found


def _by_knobs(snapshot: Snapshot) -> Iterator[str]:
    """Yield the files that the knobs in the key name, and all those below the folders that they name."""
    for name, _, source, _ in snapshot.key:
        paths: Any = ()
        if name == "compilation.override":
            paths = [cache.override_dir]
        elif name == "nvidia.ptxas_options":
            paths = files_in(source.value() or "")
        elif source.slot.knob.kind in ("path", "tool", "list of paths") and not source.slot.knob.recompiles:
            value = source.value()
            paths = getattr(value, "path", value) or ()
        for path in [paths] if isinstance(paths, str) else paths:
            yield from (os.path.join(top, each) for top, _, names in os.walk(path) for each in names)
            if not os.path.isdir(path):
                yield path


def warn_of_misplaced_override(kernel: str, folder: str) -> None:
    """Warn if a file was meant to override this variant of a kernel, but does not lie in the variant's `folder`."""
    path = _passed_over(overrides(kernel), folder)
    if path:
        warn_once(
            ("override", folder, path),
            f"{path} does not override this variant of {kernel} (compilation.override), whose files must be "
            f"in {folder}. Move it there. That folder's name changes with the kernel's source and arguments.",
        )


def _passed_over(paths: list[str], folder: str) -> str | None:
    """Return one of `paths` that was meant to count, though only those in `folder` do."""
    if not os.path.isdir(folder) or not any(os.path.samefile(os.path.dirname(path), folder) for path in paths):
        return next(iter(paths), None)
    # A whole dump has each file twice. A second copy was edited if it is the newest of its name, and like no first.
    # One whose first has been deleted says nothing: that is how a user leaves a stage to the compiler.
    copies = os.path.join(cache.override_dir, DUMPS_BY_KERNEL, "")
    with suppress(OSError):
        firsts = {file_digest(path): os.path.basename(path) for path in paths if not path.startswith(copies)}
        newest = {os.path.basename(path): path for path in sorted(paths, key=os.path.getmtime)}
        return next((newest[name] for name in firsts.values() if file_digest(newest[name]) not in firsts), None)
    return None
