"""`knobs cache`: look into the compile cache, check it, trim it and move it."""

from __future__ import annotations

import contextlib
import fnmatch
import json
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from knobs.backends.cache.local import counters, inventory, limits, places
from knobs.backends.cache.local import prune as pruning
from knobs.backends.cache.local import verify as checks
from knobs.backends.cache.local.inventory import Item
from knobs.backends.cache.local.store import Store
from knobs.backends.kernels.targets import canonical
from knobs.cli import output
from knobs.cli.output import Styled
from knobs.core.errors import KnobValueError
from knobs.core.quantities import parse_duration, parse_size
from knobs.namespaces import cache

if TYPE_CHECKING:
    from knobs.backends.cache.bundle import Summary

_target_option = click.option("--target", "targets", multiple=True, help="Only kernels for this target, such as sm90.")
_layers_option = click.option("--layers", is_flag=True, help="Also look at cache.layers. Nothing is written to them.")


@click.group(name="cache")
def command() -> None:
    """Inspect, check, trim, export and import the compile cache in cache.dir."""


def _stores(layers: bool) -> list[Store]:
    stores = [places.shared_store(), *(places.layers() if layers else ())]
    for layer in stores[1:]:
        if not os.path.isdir(layer.root):
            output.warning(f"the layer {layer.root} (cache.layers) is not a folder.")
    return [stores[0], *(layer for layer in stores[1:] if os.path.isdir(layer.root))]


def _roots(stores: list[Store]) -> str:
    return ", ".join(store.root for store in stores)


def _each_key(store: Store, description: str) -> Iterator[str]:
    names = list(inventory.keys(store.root))
    with output.progress(description, len(names)) as advance:
        for key in names:
            yield key
            advance()


def _items(store: Store) -> Iterator[Item]:
    return (item for key in _each_key(store, "Reading") if (item := inventory.inspect(store.root, key)))


class _Row(NamedTuple):
    key: str
    kind: str
    name: str
    target: str
    size: int
    last_use: float
    dir: str


def _target_name(text: str) -> str:
    """Any other backend's kernels are listed under that backend's name, so an unknown word is no error."""
    with contextlib.suppress(KnobValueError):
        return canonical(text)
    return text


def _matching(stores: list[Store], pattern: str | None, targets: tuple[str, ...]) -> Iterator[_Row]:
    wanted = {_target_name(text) for text in targets}
    for store in stores:
        for item in _items(store):
            row = _Row(item.key, *inventory.describe(store, item), item.size, item.last_use, store.root)
            if (pattern is None or fnmatch.fnmatchcase(row.name, pattern)) and (not wanted or row.target in wanted):
                yield row


def _entries(count: int) -> str:
    return f"{count} {'entry' if count == 1 else 'entries'}"


def _print_json_list(rows: Iterable[dict[str, object]]) -> None:
    """A row at a time, so that a large cache is never one string in memory."""
    separator = "["
    for row in rows:
        print(separator, json.dumps(row), sep="\n  ", end="")
        separator = ","
    print("[]" if separator == "[" else "\n]")


@command.command()
@click.argument("pattern", required=False)
@_target_option
@click.option("--sort", type=click.Choice(["used", "size", "name"]), default="used", show_default=True)
@_layers_option
@output.json_option
def ls(pattern: str | None, targets: tuple[str, ...], sort: str, layers: bool, as_json: bool) -> None:
    """List entries, or those whose name matches PATTERN, such as 'matmul*'."""
    stores = _stores(layers)
    orders: dict[str, Callable[[_Row], Any]] = {
        "used": lambda row: -row.last_use,
        "size": lambda row: -row.size,
        "name": lambda row: (row.name, row.target),
    }
    rows, now = sorted(_matching(stores, pattern, targets), key=orders[sort]), time.time()
    if as_json:
        fields = _Row._fields if layers else _Row._fields[:-1]
        _print_json_list({field: getattr(row, field) for field in fields} for row in rows)
    elif rows:
        cells = (
            (name or f"({kind})", target, output.size(size), _ago(now - last_use), key, *[folder] * layers)
            for key, kind, name, target, size, last_use, folder in rows
        )
        output.table(
            ("name", "target", "size", "last use", "key", *["folder"] * layers), cells, right=("size", "last use")
        )
    else:
        output.echo(f"No {'matching ' if pattern or targets else ''}entries in {_roots(stores)}.")


@command.command()
@click.argument("kernel", required=False)
@click.option("--stage", metavar="NAME", help="Print this stage of one variant: ttir, ttgir, llir, ptx, sass, amdgcn.")
@_target_option
@_layers_option
@output.json_option
def show(kernel: str | None, stage: str | None, targets: tuple[str, ...], layers: bool, as_json: bool) -> None:
    """List each kernel's variants with their registers, spills and shared memory. No GPU is needed.

    KERNEL is a name, a pattern such as 'attn_*', or the start of one variant's key.
    """
    from knobs.cli import variants

    if stage is not None and kernel is None:
        raise click.UsageError("--stage needs a variant's key, which `knobs cache show` lists.")
    variants.show(_stores(layers), kernel, set(map(_target_name, targets)), stage, as_json)


def _ago(seconds: float) -> str:
    return "just now" if seconds < 1 else f"{output.duration(seconds)} ago"


@command.command()
@click.option("--zero", is_flag=True, help="Set the counters to zero after showing them.")
@output.json_option
def stats(zero: bool, as_json: bool) -> None:
    """Show the cache's size, and its kernel hits, misses and time saved."""
    store = places.shared_store()
    sizes = [item.size for item in _items(store)]
    by_tier, by_reason, saved = counters.read(store)
    hits, misses = sum(by_tier.values()), sum(by_reason.values())
    if zero:
        counters.reset(store)
    if as_json:
        output.print_json(
            {
                "dir": store.root,
                "entries": len(sizes),
                "size": sum(sizes),
                "max_entries": cache.max_entries,
                "max_size": cache.max_size,
                "hits": hits,
                "hits_by_tier": by_tier,
                "misses": misses,
                "misses_by_reason": by_reason,
                "seconds_saved": round(saved, 3),
            }
        )
        return
    output.table(
        (),
        [
            ("folder", store.root),
            ("entries", f"{len(sizes)}" + ("" if cache.max_entries is None else f" of {cache.max_entries}")),
            (
                "size",
                output.size(sum(sizes)) + ("" if cache.max_size is None else f" of {output.size(cache.max_size)}"),
            ),
            ("hits", f"{hits} ({hits / (hits + misses):.0%})" if hits else "0"),
            *((f"  {tier}", count) for tier, count in by_tier.items()),
            ("misses", misses),
            *((f"  {reason}", count) for reason, count in by_reason.items()),
            ("time saved", output.duration(saved)),
        ],
    )


@command.command()
@click.option("--repair", is_flag=True, help="Set damaged entries aside, and add digests where they are missing.")
@_layers_option
@output.json_option
def verify(repair: bool, layers: bool, as_json: bool) -> None:
    """Check every file against its digest. Exits with 1 if an entry is still damaged or unreadable."""
    stores = _stores(layers)
    states: Counter[str] = Counter()
    problems = []
    for store in stores:
        for key in _each_key(store, "Verifying"):
            verdict = checks.verify(store, key, repair=repair and store is stores[0])
            states[verdict.state] += 1
            if verdict.detail:
                problems.append(verdict._asdict() | ({"dir": store.root} if layers else {}))
    failed = bool(states["damaged"] or states["unreadable"])
    if as_json:
        output.print_json({"ok": not failed, "counts": states, "problems": problems})
    else:
        rows = ((each["state"], os.path.join(each.get("dir", ""), each["key"]), each["detail"]) for each in problems)
        output.table((), ((Styled(state, "bad"), *rest) for state, *rest in rows))
        counts = ", ".join(f"{count} {state}" for state, count in states.most_common())
        output.echo(f"{_entries(states.total())} in {_roots(stores)}" + (f": {counts}." if counts else "."))
        in_layers = [
            each.get("dir", stores[0].root) != stores[0].root for each in problems if each["state"] == "damaged"
        ]
        if not repair and not all(in_layers):
            output.echo("Run `knobs cache verify --repair` to set the damaged ones aside.")
        if any(in_layers):
            output.echo("A layer is never repaired: jobs pass over its damaged entries. Build it again.")
    if failed:
        raise SystemExit(1)


def _amount(parse: Callable[[str], float]) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            return parse(text)
        except ValueError as error:
            raise click.BadParameter(f"{text!r} {error}") from None

    return convert


@command.command()
@click.option("--max-size", metavar="SIZE", type=_amount(parse_size), help="Such as 10GB. Default: cache.max_size.")
@click.option("--max-entries", metavar="N", type=click.IntRange(min=0), help="Default: cache.max_entries.")
@click.option("--older-than", metavar="TIME", type=_amount(parse_duration), help="Also evict all unused for, say, 30d.")
@click.option("--dry-run", is_flag=True, help="Say what would go, and change nothing.")
@output.json_option
def prune(
    max_size: int | None, max_entries: int | None, older_than: float | None, dry_run: bool, as_json: bool
) -> None:
    """Evict the least recently used entries down to the limits, and clear what dead processes left.

    Safe while jobs run. With no limit, no entry is evicted.
    """
    store = places.shared_store()
    size_limit = cache.max_size if max_size is None else max_size
    count_limit = cache.max_entries if max_entries is None else max_entries
    items = list(_items(store))
    dead = pruning.dead_process_stores(store)
    evicted = []
    with output.progress("Pruning") as advance:
        for item in pruning.evict(
            store, items, max_size=size_limit, max_entries=count_limit, older_than=older_than, dry_run=dry_run
        ):
            evicted.append(item)
            advance()
        if not dry_run:
            pruning.sweep_everything(store)
            limits.forget_tally(store)
            for other in dead:
                pruning.remove_store(other)
    freed = sum(item.size for item in evicted)
    left, size = len(items) - len(evicted), sum(item.size for item in items) - freed
    if limits.is_over(size, left, places.config(store)._replace(max_size=size_limit, max_entries=count_limit)):
        output.warning(f"{store.root} is still over the limit: the rest is in use, or this user cannot remove it.")
    if as_json:
        keys, folders = [item.key for item in evicted], [other.root for other in dead]
        output.print_json(
            {"dry_run": dry_run, "evicted": keys, "freed": freed, "entries": left, "size": size, "folders": folders}
        )
        return
    verb = "Would remove" if dry_run else "Removed"
    for item in evicted if dry_run else ():
        output.echo(f"{item.key}  {output.size(item.size):>9}  {_ago(time.time() - item.last_use)}")
    for other in dead:
        output.echo(f"{verb} {other.root}, the folder of a process that has ended.")
    output.echo(f"{verb} {_entries(len(evicted))} ({output.size(freed)}), leaving {left} ({output.size(size)}).")


@contextlib.contextmanager
def _percent(description: str) -> Iterator[Callable[[int, int], None]]:
    with output.progress(description, 100) as advance:
        yield lambda done, total: advance(completed=100 * done // total)


def _report(summary: Summary, as_json: bool, sentence: str) -> None:
    if as_json:
        output.print_json(vars(summary))
        return
    for problem in summary.skipped:
        output.warning(f"skipped {problem}")
    others = f" and {summary.other_files} other file(s)" if summary.other_files else ""
    output.echo(sentence.replace("{}", _entries(summary.entries) + others, 1))


@command.command()
@click.argument("file")
@click.option("--name", "pattern", metavar="PATTERN", help="Only entries whose name matches, such as 'matmul*'.")
@_target_option
@output.json_option
def export(file: str, pattern: str | None, targets: tuple[str, ...], as_json: bool) -> None:
    """Write the cache to FILE, a tar archive; gzipped unless its name ends in .tar.

    It is signed if cache.signing_key is set. Damaged entries are left out.
    """
    from knobs.backends.autotune import store as results
    from knobs.backends.cache.bundle import export_bundle

    store = places.shared_store()
    keys = [row.key for row in _matching([store], pattern, targets) if row.kind != "unfinished"]
    with _percent("Exporting") as progress:
        summary = export_bundle(store, keys, file, {"autotune": results}, progress)
    if not summary.entries:
        wanted = " that match --name and --target" if pattern or targets else ""
        output.warning(
            f"{store.root} (cache.dir) has no whole entries{wanted}, so {file} holds no kernel. `knobs cache ls` lists "
            "what it has. A job may have used another folder: torch.compile picks its own unless cache.dir is set."
        )
    _report(summary, as_json, f"Exported {{}} to {file}, {'signed' if summary.signed else 'unsigned'}.")


@command.command(name="import")
@click.argument("file")
@output.json_option
def import_(file: str, as_json: bool) -> None:
    """Add the bundle FILE to the cache. Its files are code: import only what you trust, or set cache.signing_key."""
    from knobs.backends.autotune import store as results
    from knobs.backends.cache.bundle import import_bundle

    store = places.shared_store()
    with _percent("Importing") as progress:
        summary = import_bundle(store, file, {"autotune": results}, progress)
    present = f" ({summary.present} already there)" if summary.present else ""
    _report(summary, as_json, f"Imported {{}} into {store.root}{present}.")
