"""Digests and signatures for what travels between machines."""

from __future__ import annotations

import hashlib
import hmac
import zlib

from knobs.backends.cache.entry import VERSION, Damaged
from knobs.backends.disk import formats
from knobs.namespaces import cache

_MAGIC = b"KNOBS"
_UNSIGNED = bytes(32)
_HEADER_SIZE = len(_MAGIC) + 1 + 32 + 32


def sign(purpose: str, digest: bytes) -> bytes | None:
    """Return the HMAC-SHA256 of a digest under `cache.signing_key`, or None without a key."""
    key = cache.signing_key
    if not key:
        return None
    return hmac.digest(key.encode(errors="surrogateescape"), purpose.encode() + b"\0" + digest, "sha256")


def check_signature(purpose: str, digest: bytes, signature: bytes | None) -> None:
    """Raise `Damaged` if `cache.signing_key` is set and did not make `signature`."""
    expected = sign(purpose, digest)
    if expected is None:
        return
    if signature is None:
        raise Damaged("it is not signed, and cache.signing_key is set")
    if not hmac.compare_digest(expected, signature):
        raise Damaged("its signature was not made with cache.signing_key")


def _digest(key: str, name: str, body: bytes) -> bytes:
    # The address is part of the digest, so that a genuine blob cannot stand in for another.
    return hashlib.sha256(f"{key}\0{name}\0".encode() + body).digest()


def seal(key: str, name: str, data: bytes) -> bytes:
    """Return `data` compressed, behind a header with its digest and signature."""
    body = zlib.compress(data, 1)
    digest = _digest(key, name, body)
    return _MAGIC + bytes([VERSION]) + digest + (sign("blob", digest) or _UNSIGNED) + body


def unseal(key: str, name: str, blob: object, limit: int) -> bytes:
    """Return the data in a sealed blob. Nothing is unpacked before digest and signature have passed.

    Raises `Damaged` or `NewerFormat`.
    """
    if isinstance(blob, bytearray | memoryview):
        blob = bytes(blob)
    if not isinstance(blob, bytes) or not blob.startswith(_MAGIC) or len(blob) < _HEADER_SIZE:
        raise Damaged("it is not in the format of triton-knobs")
    if len(blob) > limit + limit // 64:
        raise Damaged(f"it has more than {limit >> 20} MiB")
    version, digest, signature, body = blob[5], blob[6:38], blob[38:_HEADER_SIZE], blob[_HEADER_SIZE:]
    formats.refuse_newer("it", version, VERSION)
    if version != VERSION or digest != _digest(key, name, body):
        raise Damaged("it does not match its digest")
    check_signature("blob", digest, None if signature == _UNSIGNED else signature)
    unpacker = zlib.decompressobj()
    try:
        data = unpacker.decompress(body, limit)
    except zlib.error:
        raise Damaged("it cannot be unpacked") from None
    if not unpacker.eof:
        raise Damaged(f"it is cut, or unpacks to more than {limit >> 20} MiB")
    return data
