"""Keeps what the latest variants of each kernel were made of on the servers, for machines without a history.

It is one value for each kernel's name. Of two machines that add to it at once, one may go unheard, which only makes a
later explanation less exact.
"""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Mapping
from itertools import islice, product
from typing import TYPE_CHECKING

from knobs.backends.cache.entry import MAX_MANIFEST_SIZE, VERSION, check_version, key_of, parse_json
from knobs.backends.cache.storage import configured_servers
from knobs.backends.why.ingredients import Ingredients

if TYPE_CHECKING:
    from knobs.backends.cache.remote.server import Server

_KEPT = 64

Variants = dict[str, Ingredients]
"""By key, newest first."""


class VariantsItem:
    """The cache item that lists one kernel's variants."""

    name, max_size = "variants.json", MAX_MANIFEST_SIZE

    def __init__(self, kernel: str) -> None:
        self.key = key_of(hashlib.sha256(f"variants of {kernel!a}".encode()).hexdigest())

    def read(self, root: str) -> None:
        """Return `None`: a folder has its history instead of this item."""

    def pack(self, value: Variants) -> bytes:
        kept = [(key, each.to_json()) for key, each in islice(value.items(), _KEPT)]
        while True:
            data = json.dumps({"version": VERSION, "variants": dict(kept)}).encode()
            if len(data) < self.max_size:
                return data
            del kept[len(kept) // 2 :]

    def unpack(self, data: bytes) -> Variants:
        document = parse_json(data, self.name)
        check_version(document, self.name)
        listed = document.get("variants")
        if not isinstance(listed, dict):
            return {}
        parsed = {key: Ingredients.from_json(each) for key, each in listed.items()}
        return {key: made_of for key, made_of in parsed.items() if made_of}


def variants(kernel: str) -> Variants:
    """Return a kernel's variants from the farthest server that has any, since a nearer one may have been emptied."""
    item = VariantsItem(kernel)
    return next(filter(None, (server.get(item) for server in reversed(configured_servers()))), {})


def add(new: Mapping[str, Ingredients]) -> None:
    """Tell the servers what these keys were made of."""
    servers = [server for server in configured_servers() if server.writable()]
    if not servers:
        return
    by_kernel: dict[str, Variants] = {}
    for key, made_of in new.items():
        by_kernel.setdefault(made_of.kernel, {})[key] = made_of
    for (kernel, more), server in product(by_kernel.items(), servers):
        item = VariantsItem(kernel)
        server.later(item.key, functools.partial(_merge, server, item, more))


def _merge(server: Server, item: VariantsItem, more: Variants) -> None:
    known = server.get(item) or {}
    if not more.keys() <= known.keys():
        server.put(item, {**more, **known})
