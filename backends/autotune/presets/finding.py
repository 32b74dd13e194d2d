"""Finds the presets of a kernel: in `autotuning.presets`, and then in the folder that the kernel's library ships."""

from __future__ import annotations

import functools
import importlib.util
import os

from knobs.backends import log, python_child
from knobs.backends.autotune.presets import preset_file
from knobs.backends.autotune.presets.preset_file import OtherFormat, Preset
from knobs.backends.autotune.results.document import Unreadable
from knobs.backends.cache.local import cache_folders
from knobs.backends.disk.deadlines import reraise_interruption
from knobs.core.digests import Stamp, while_unchanged
from knobs.core.errors import warn_once
from knobs.namespaces import autotuning

GROUP = "knobs.presets"

ByName = dict[str, list[Preset]]

_read: dict[str, tuple[Stamp, ByName]] = {}  # by file or folder


def of_kernel(module: str, name: str) -> list[Preset]:
    """Return the presets for kernels of this name, the first to count first. What cannot be read costs a warning."""
    if not autotuning.presets_enabled:
        return []
    paths = [(cache_folders.absolute(path), "autotuning.presets") for path in autotuning.presets]
    paths += _shipped_for(module.partition(".")[0], tuple(python_child.search_path()))
    return [preset for path, named_by in paths for preset in _by_name(path, named_by).get(name, ())]


def _by_name(path: str, named_by: str) -> ByName:
    try:
        return while_unchanged(_read, path, lambda _: _read_all(path, named_by))
    except OSError as error:
        reraise_interruption(error)
        _warn(path, f"{error.strerror or error}. Check {named_by}")
        return {}


def _read_all(path: str, named_by: str) -> ByName:
    """Return the presets in a file, or in the `.json` files of a folder."""
    is_folder = os.path.isdir(path)
    names = sorted(os.listdir(path)) if is_folder else []
    listed = [os.path.join(path, name) for name in names if name.lower().endswith(".json") and name[0] != "."]
    found: ByName = {}
    others = 0
    for file in listed if is_folder else [path]:
        try:
            for preset in preset_file.read(file):
                found.setdefault(preset.name, []).append(preset)
        except Unreadable as error:
            if is_folder and isinstance(error, OtherFormat):
                others += 1
            else:
                _warn(file, f"{error}. Write it with `knobs tune export --preset`")
        except OSError as error:
            reraise_interruption(error)
            _warn(file, str(error.strerror or error))
    if is_folder and others == len(listed):
        _warn(path, f"none of its .json files holds any. Check {named_by}")
    log.info("read the presets of %d kernels in %s", len(found), path)
    return found


def _warn(path: str, cause: str) -> None:
    warn_once(("presets", path), f"Going on without the presets in {path}: {cause}.")


@functools.lru_cache(64)
def _shipped_for(library: str, search_path: tuple[str, ...]) -> list[tuple[str, str]]:
    """Return each folder of presets for the kernels of a top-level package, with the entry point that names it.

    An entry point serves the library in which its package lies, and the library that it is named after.
    """
    found = []
    for name, package in _entry_points(search_path):
        if library in (name.replace("-", "_"), package.partition(".")[0]):
            named_by = f"the entry point {name} = {package!r} in the group {GROUP}"
            folders = _folders_of(package)
            if not folders:
                _warn(package, f"that is no folder of an installed package. Check {named_by}")
            found += [(folder, named_by) for folder in folders]
    return found


@functools.lru_cache(1)
def _entry_points(search_path: tuple[str, ...]) -> list[tuple[str, str]]:
    """Return the name and the package of each entry point in the group, on this search path."""
    from importlib import metadata

    found = []
    for distribution in metadata.distributions(path=list(search_path)):
        try:
            if GROUP in (distribution.read_text("entry_points.txt") or ""):  # far quicker than parsing each
                found += [(each.name, each.module) for each in distribution.entry_points if each.group == GROUP]
        except Exception as error:  # A package's damaged metadata may raise anything.
            reraise_interruption(error)
            log.info("cannot read the entry points of a package (%s: %s)", type(error).__name__, error)
    return list(dict.fromkeys(found))


def _folders_of(package: str) -> list[str]:
    """Return the folders of a package, or the `presets` in each that has one. Nothing is imported."""
    top, *below = package.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return []
    found = []
    for location in getattr(spec, "submodule_search_locations", None) or ():
        folder = os.path.join(location, *below)
        found += [each for each in (os.path.join(folder, "presets"), folder) if os.path.isdir(each)][:1]
    return found
