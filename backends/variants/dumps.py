"""A dump folder for each variant. Triton's own is shared by all that differ only in options, knobs or target."""

from __future__ import annotations

import os
from typing import Any

from knobs.backends.cache.entry import key_of
from knobs.backends.disk import files
from knobs.backends.kernels.compiling import Compile
from knobs.backends.kernels.named_files import DUMPS_BY_KERNEL
from knobs.backends.variants.labels import folder_name
from knobs.backends.why.ingredients import gather
from knobs.core.errors import warn_once
from knobs.namespaces import cache


class AlsoByName:
    """Wraps a compile's dump manager, and writes each file a second time, to a folder named for the variant."""

    def __init__(self, manager: Any, call: Compile) -> None:
        self._manager, self._call, self._folder = manager, call, ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    def put(self, data: Any, filename: str, *args: Any, **kwargs: Any) -> Any:
        """Write a file through the dump manager, and return its path. A failure of the copy is only a warning."""
        data = data if isinstance(data, bytes) else str(data)
        path = self._manager.put(data, filename, *args, **kwargs)
        try:
            self._copy(data if isinstance(data, bytes) else data.encode(), filename)
        except Exception as error:  # A second copy is not worth a job.
            warn_once(
                "named-dumps",
                f"Cannot write to {os.path.join(cache.dump_dir, DUMPS_BY_KERNEL)} (cache.dump_dir): {error}. "
                "The dump is only in Triton's own folder.",
            )
        return path

    def _copy(self, data: bytes, filename: str) -> None:
        """Write a file to the variant's own folder, which is named at the first call."""
        if not self._folder:
            kernel = filename.rpartition(".")[0]
            variant = folder_name(gather(kernel, self._call), key_of(self._call.hash))
            self._folder = os.path.join(cache.dump_dir, DUMPS_BY_KERNEL, kernel, variant)
        files.write_file(os.path.join(self._folder, filename), data, scratch=self._folder)
