"""`knobs cache prune`."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

import click

from knobs.backends.cache.local import cache_folders, limits
from knobs.backends.cache.local import prune as pruning
from knobs.cli import output
from knobs.cli.cache.common import (
    ago,
    entries,
    items_of,
    matching,
)
from knobs.core.quantities import parse_age, parse_size_limit
from knobs.namespaces import cache


def _amount(parse: Callable[[str], float]) -> Callable[[str], float]:
    """Turn a parser of sizes or ages into the type of a click option."""

    def convert(text: str) -> float:
        try:
            return parse(text)
        except ValueError as error:
            raise click.BadParameter(f"{text!r} {error}") from None

    return convert


_size = _amount(parse_size_limit)
_age = _amount(functools.partial(parse_age, needs_unit=True))


@click.command()
@click.option("--max-size", metavar="SIZE", type=_size, help="Such as 10GB. Default: cache.max_size.")
@click.option("--max-entries", metavar="N", type=click.IntRange(min=0), help="Default: cache.max_entries.")
@click.option("--older-than", metavar="TIME", type=_age, help="Also evict all unused for, say, 30d.")
@click.option("--keep-triton", "tritons", multiple=True, metavar="BUILD", help="Also evict other Tritons' kernels.")
@click.option("--keep-record", "records", multiple=True, metavar="FILE", help="Also evict kernels that FILE lacks.")
@click.option("--dry-run", is_flag=True, help="Say what would go, and change nothing.")
@output.json_option
def prune(
    max_size: int | None,
    max_entries: int | None,
    older_than: float | None,
    tritons: tuple[str, ...],
    records: tuple[str, ...],
    dry_run: bool,
    as_json: bool,
) -> None:
    """Evict the least recently used entries down to the limits, and clear what dead processes left.

    Safe while jobs run. With no limit, no entry is evicted. BUILD is `installed`, a version, or a
    digest that `knobs cache show --json` gives. FILE is a record that you trust: it is run as by `knobs warm`.
    """
    store = cache_folders.shared_store()
    size_limit = cache.max_size if max_size is None else max_size
    count_limit = cache.max_entries if max_entries is None else max_entries
    items = list(items_of(store))
    unwanted: set[str] = set()
    if tritons or records:
        from knobs.cli.cache.selection import Selection

        unwanted = Selection(list(matching([store], None, ())), tritons, records).left_out
    dead = pruning.dead_process_stores(store)
    evicted = []
    with output.progress("Pruning") as advance:
        for item in pruning.evict(
            store,
            items,
            max_size=size_limit,
            max_entries=count_limit,
            older_than=older_than,
            unwanted=unwanted,
            dry_run=dry_run,
        ):
            evicted.append(item)
            advance()
        if not dry_run:
            pruning.sweep_everything(store)
            limits.forget_tally(store)
            for other in dead:
                pruning.remove_store(other)
    freed = sum(item.size for item in evicted)
    left = len(items) - len(evicted)
    size = sum(item.size for item in items) - freed
    if limits.is_over(size, left, cache_folders.config(store)._replace(max_size=size_limit, max_entries=count_limit)):
        output.warning(f"{store.root} is still over the limit: the rest is in use, or this user cannot remove it.")
    if as_json:
        keys = [item.key for item in evicted]
        folders = [other.root for other in dead]
        output.print_json(
            {"dry_run": dry_run, "evicted": keys, "freed": freed, "entries": left, "size": size, "folders": folders}
        )
        return
    verb = "Would remove" if dry_run else "Removed"
    if dry_run:
        for item in evicted:
            output.echo(f"{item.key}  {output.size(item.size):>9}  {ago(time.time() - item.last_use)}")
    for other in dead:
        output.echo(f"{verb} {other.root}, the folder of a process that has ended.")
    output.echo(f"{verb} {entries(len(evicted))} ({output.size(freed)}), leaving {left} ({output.size(size)}).")
