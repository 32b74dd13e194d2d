"""`knobs cache export` and `knobs cache import`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from knobs.backends.cache.local import places
from knobs.cli import output
from knobs.cli.cache.common import (
    entries,
    matching,
    percent,
    target_option,
)

if TYPE_CHECKING:
    from knobs.backends.cache.bundle import Summary


def _report(summary: Summary, as_json: bool, sentence: str) -> None:
    if as_json:
        output.print_json(vars(summary))
        return
    for problem in summary.skipped:
        output.warning(f"skipped {problem}")
    others = f" and {summary.other_files} other file(s)" if summary.other_files else ""
    output.echo(sentence.replace("{}", entries(summary.entries) + others, 1))


@click.command()
@click.argument("file")
@click.option("--name", "pattern", metavar="PATTERN", help="Only entries whose name matches, such as 'matmul*'.")
@target_option
@output.json_option
def export(file: str, pattern: str | None, targets: tuple[str, ...], as_json: bool) -> None:
    """Write the cache to FILE, a tar archive; gzipped unless its name ends in .tar.

    It is signed if cache.signing_key is set. Damaged entries are left out.
    """
    from knobs.backends.autotune import store as results
    from knobs.backends.cache.bundle import export_bundle

    store = places.shared_store()
    keys = [row.key for row in matching([store], pattern, targets) if row.kind != "unfinished"]
    with percent("Exporting") as progress:
        summary = export_bundle(store, keys, file, {"autotune": results}, progress)
    if not summary.entries:
        wanted = " that match --name and --target" if pattern or targets else ""
        output.warning(
            f"{store.root} (cache.dir) has no whole entries{wanted}, so {file} holds no kernel. `knobs cache ls` lists "
            "what it has. A job may have used another folder: torch.compile picks its own unless cache.dir is set."
        )
    _report(summary, as_json, f"Exported {{}} to {file}, {'signed' if summary.signed else 'unsigned'}.")


@click.command(name="import")
@click.argument("file")
@output.json_option
def import_(file: str, as_json: bool) -> None:
    """Add the bundle FILE to the cache. Its files are code: import only what you trust, or set cache.signing_key."""
    from knobs.backends.autotune import store as results
    from knobs.backends.cache.bundle import import_bundle

    store = places.shared_store()
    with percent("Importing") as progress:
        summary = import_bundle(store, file, {"autotune": results}, progress)
    present = f" ({summary.present} already there)" if summary.present else ""
    _report(summary, as_json, f"Imported {{}} into {store.root}{present}.")
