"""The dump and override folders. People read and edit these, so they hold the files and nothing else."""

from __future__ import annotations

import json
import os

from knobs.backends.cache import files, places
from knobs.backends.cache.entry import Damaged, Record
from knobs.core.errors import KnobError
from knobs.namespaces import cache


class PlainFolder:
    """One key's folder under `cache.dump_dir` or `cache.override_dir`."""

    def __init__(self, knob: str, key: str) -> None:
        self._knob, self._key = f"cache.{knob}", key
        self._root = places.absolute(getattr(cache, knob))
        self.folder = os.path.join(self._root, key)

    def get_file(self, name: str) -> str | None:
        path = os.path.join(self.folder, name)
        return path if os.path.exists(path) else None

    def put(self, data: bytes, name: str) -> str:
        try:
            return self._write(data, name)
        except OSError as error:
            for store in places.spare_stores():
                self.folder = store.state(f"{self._knob}/{self._key}")
                try:
                    path = self._write(data, name)
                except OSError:
                    continue
                places.warn_unusable(self._knob, self._root, error)
                return path
            raise KnobError(f"Cannot write to {self._root} ({self._knob}) or any temporary folder: {error}") from error

    def _write(self, data: bytes, name: str) -> str:
        path = os.path.join(self.folder, name)
        files.write_file(path, data, scratch=self.folder)
        return path

    def get_group(self, record: str) -> dict[str, str] | None:
        try:
            names = Record(self._key, record, files.read_file(os.path.join(self.folder, record))).digests
        except (Damaged, OSError):
            return None
        paths = {name: os.path.join(self.folder, name) for name in names}
        return paths if all(map(os.path.exists, paths.values())) else None

    def put_group(self, record: str, group: dict[str, str]) -> str:
        return self.put(json.dumps({"child_paths": group}).encode(), record)
