"""The dump and override folders. People read and edit these, so they hold the files and nothing else."""

from __future__ import annotations

import json
import os

from knobs.backends.cache.entry import Damaged, Manifest
from knobs.backends.cache.local import cache_folders
from knobs.backends.cache.local.store import Store
from knobs.backends.disk import files
from knobs.namespaces import cache


class PlainFolder:
    """One key's folder under `cache.dump_dir` or `cache.override_dir`."""

    def __init__(self, knob: str, key: str) -> None:
        self._knob, self._key = f"cache.{knob}", key
        self._root = cache_folders.absolute(getattr(cache, knob))
        self.folder = os.path.join(self._root, key)

    def get_file(self, name: str) -> str | None:
        """Return the path of a file in the folder, or `None` if it is not there. Nothing is checked."""
        path = os.path.join(self.folder, name)
        return path if os.path.exists(path) else None

    def put(self, data: bytes, name: str) -> str:
        """Write a file and return its path. If the folder fails, a private one takes its place, with a warning."""

        def write(spare: Store | None = None) -> None:
            self.folder = spare.state(f"{self._knob}/{self._key}") if spare else self.folder
            files.write_file(os.path.join(self.folder, name), data, scratch=self.folder)

        try:
            write()
        except OSError as error:
            cache_folders.write_to_spare(self._knob, self._root, error, write)
        return os.path.join(self.folder, name)

    def get_group(self, manifest: str) -> dict[str, str] | None:
        """Return the paths of a group's files, or `None` unless its manifest and all of them are there."""
        try:
            names = Manifest(self._key, manifest, files.read_file(os.path.join(self.folder, manifest))).digests
        except (Damaged, OSError):
            return None
        paths = {name: os.path.join(self.folder, name) for name in names}
        return paths if all(map(os.path.exists, paths.values())) else None

    def put_group(self, manifest: str, group: dict[str, str]) -> str:
        """Write a group's manifest as stock Triton would, and return its path."""
        return self.put(json.dumps({"child_paths": group}).encode(), manifest)
