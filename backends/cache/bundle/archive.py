"""Reads a tar file that may be hostile: plain files only, inside its own tree, and within stated limits."""

from __future__ import annotations

import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from knobs.backends.cache.entry import MANIFEST_PREFIXES, MAX_MANIFEST_SIZE, Damaged, is_plain_name
from knobs.backends.disk.files import MAX_FILE_SIZE

MAX_MEMBERS = 2_000_000
MAX_DEPTH = 8
_MAX_HEADER_SIZE = 16 << 10
_EXTENDED_HEADERS = (tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)
_FAULTS = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, RecursionError, MemoryError, ValueError, OSError)
_PLAIN = (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.DIRTYPE)


class _Header(tarfile.TarInfo):
    """A tar header that refuses links, special files and huge extensions before tarfile reads them."""

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        # tarfile reads extended headers and sparse maps whole, before its caller sees the member.
        if self.type in _EXTENDED_HEADERS:
            if self.size > _MAX_HEADER_SIZE:
                raise Damaged(f"it has a header of more than {_MAX_HEADER_SIZE} bytes")
        elif self.type not in _PLAIN:
            raise Damaged(f"{self.name!r} is a link or special file")
        return super()._proc_member(archive)  # type: ignore[misc]

    def _proc_gnusparse_10(self, *_: object) -> None:
        raise Damaged("it has a sparse file")


def members(file: IO[bytes], max_size: int, progress: Callable[[int], None]) -> Iterator[tuple[str, bytes]]:
    """Yield each file's path and bytes. `progress` gets the position in `file`. Raises `Damaged` at the first fault."""
    file.seek(0)
    total = count = 0
    try:
        with tarfile.open(fileobj=file, mode="r:*", tarinfo=_Header) as archive:
            for member in iter(archive.next, None):
                archive.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header
                total, count = total + member.size, count + 1
                path = _checked_path(member)
                # A bundle's own files lie at its top. Like the manifests, they are small JSON.
                small = "/" not in path or path.rpartition("/")[2].startswith(MANIFEST_PREFIXES)
                limit = MAX_MANIFEST_SIZE if small else MAX_FILE_SIZE
                if not 0 <= member.size <= limit:
                    raise Damaged(f"{path!r} is larger than the limit of {limit >> 20} MiB for such a file")
                if total > max_size:
                    raise Damaged(f"it unpacks to more than {max_size} bytes (cache.max_bundle_size)")
                if count > MAX_MEMBERS:
                    raise Damaged(f"it has more than {MAX_MEMBERS} members")
                content = archive.extractfile(member)  # None for a folder
                if content is not None:
                    yield path, content.read()
                progress(file.tell())
    except _FAULTS as error:
        raise Damaged(f"it is cut or corrupt ({error})" if count else "it is not a tar archive") from None


def _checked_path(member: tarfile.TarInfo) -> str:
    """Return a member's path. Raise `Damaged` if it leaves the bundle, is too deep, or the file is sparse."""
    if member.issparse():
        raise Damaged("it has a sparse file")
    path = member.name.removeprefix("./")
    if not (member.isdir() and path == ".") and not is_plain_path(path):
        raise Damaged(f"the path {member.name!r} leads outside the bundle, or is more than {MAX_DEPTH} folders deep")
    return path


def is_plain_path(path: str) -> bool:
    """Return whether a path stays inside the bundle, and is at most `MAX_DEPTH` names long."""
    parts = path.split("/")
    return len(parts) <= MAX_DEPTH and all(map(is_plain_name, parts))
