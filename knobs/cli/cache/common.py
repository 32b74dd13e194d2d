"""What the `knobs cache` commands share: options, going through a folder, and words."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import click

from knobs.backends.cache.local import cache_folders, inventory
from knobs.backends.cache.local.inventory import Item, Wanted
from knobs.backends.cache.local.store import Store
from knobs.backends.kernels import cards
from knobs.backends.kernels.targets import is_name
from knobs.cli import output

target_option = click.option(
    "--target", "targets", multiple=True, help="Only what this target or card uses: sm90, h100."
)
name_option = click.option("--name", "pattern", metavar="PATTERN", help="Only names that match, such as 'matmul*'.")
layers_option = click.option("--layers", is_flag=True, help="Also look at cache.layers. Nothing is written to them.")


def folders(layers: bool) -> list[Store]:
    """Return `cache.dir`, the folders to which programs have moved it, and the layers if asked."""
    stores = cache_folders.with_destinations()
    if not layers:
        return stores
    for layer in cache_folders.layers():
        if os.path.isdir(layer.root):
            stores.append(layer)
        else:
            output.warning(f"the layer {layer.root} (cache.layers) is not a folder.")
    return stores


def roots(stores: list[Store]) -> str:
    """Return the folders' paths as one text, for a message."""
    return ", ".join(store.root for store in stores)


def each_key(store: Store, description: str) -> Iterator[str]:
    """Yield the keys of a folder, with a progress bar."""
    names = list(inventory.keys(store.root))
    with output.progress(description, len(names)) as advance:
        for key in names:
            yield key
            advance()


def items_of(store: Store) -> Iterator[Item]:
    """Yield a folder's entries, with a progress bar."""
    for key in each_key(store, "Reading"):
        item = inventory.inspect(store.root, key)
        if item:
            yield item


class Row(NamedTuple):
    """One entry of a cache folder, as the commands list it."""

    key: str
    kind: str
    name: str
    target: str
    size: int
    last_use: float
    dir: str


def target_name(text: str) -> str:
    """Return the name of a target or of a card's. An unknown word stays, since it may be another backend's name."""
    return cards.target_of(text) if cards.is_card(text) or is_name(text) else text


def wanted(pattern: str | None, targets: tuple[str, ...]) -> Wanted:
    """Return what `--name` and `--target` select. A card stands for its target."""
    return Wanted(pattern, set(map(target_name, targets)))


def matching(stores: list[Store], pattern: str | None, targets: tuple[str, ...]) -> Iterator[Row]:
    """Yield the entries of these folders that match the pattern and the targets."""
    is_wanted = wanted(pattern, targets).has
    for store in stores:
        for item in items_of(store):
            label = inventory.describe(store, item)
            if is_wanted(label):
                yield Row(item.key, *label, item.size, item.last_use, store.root)


def one_for_each_key(rows: Iterable[Row]) -> list[Row]:
    """Return the finished entries. Of a key in several folders, the one used last counts, and a layer's least."""
    layers = {layer.root for layer in cache_folders.layers()}
    ordered = sorted(rows, key=lambda row: (row.dir not in layers, row.last_use))
    return list({row.key: row for row in ordered if row.kind != "unfinished"}.values())


def warn_of_missing_targets(targets: tuple[str, ...], found: Collection[str], location: str) -> None:
    """Warn of each target that no selected entry is for.

    Entries that serve any target are selected all the same, and would hide a mistyped target.
    """
    for target in sorted(set(map(target_name, targets)) - set(found)):
        output.warning(f"nothing selected in {location} is for the target {target!r}. Write it as sm90, gfx942 or cpu.")


def warn_of_skipped(skipped: Iterable[str]) -> None:
    """Print a warning for each cause among texts of the form "WHAT: CAUSE", such as a wrong signing key."""
    by_cause: dict[str, list[str]] = {}
    for what, _, cause in (each.partition(": ") for each in sorted(skipped)):
        by_cause.setdefault(cause, []).append(what)
    for cause, (first, *more) in by_cause.items():
        others = f" and {len(more)} more" if more else ""
        output.warning(f"skipped {first}{others}: {cause}")


def entries(count: int) -> str:
    """Return a count with its noun: `1 entry`, `2 entries`."""
    return f"{count} {'entry' if count == 1 else 'entries'}"


def ago(seconds: float) -> str:
    """Return an age as people read it: `just now`, `3.5 h ago`."""
    return "just now" if seconds < 1 else f"{output.duration(seconds)} ago"


@contextlib.contextmanager
def percent(description: str) -> Iterator[Callable[[int, int], None]]:
    """Show a progress bar in percent. Yield a function of the work done and the total."""
    with output.progress(description, 100) as advance:
        yield lambda done, total: advance(completed=100 * done // total)
