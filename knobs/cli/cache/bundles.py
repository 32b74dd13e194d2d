"""`knobs cache export` and `knobs cache import`."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from knobs.backends.cache.entry import GROUP, is_kernel
from knobs.backends.cache.local import cache_folders, moves
from knobs.backends.cache.local.store import Store
from knobs.cli import output
from knobs.cli.cache.common import (
    entries,
    matching,
    name_option,
    one_for_each_key,
    percent,
    target_option,
    warn_of_missing_targets,
    warn_of_skipped,
)
from knobs.namespaces import release

if TYPE_CHECKING:
    from knobs.backends.autotune.results.model import Address
    from knobs.backends.cache.bundle import Summary


def _report(summary: Summary, as_json: bool, sentence: str, err: bool = False) -> None:
    """Print a summary as JSON, or as `sentence` with the counts in place of its `{}`."""
    if as_json:
        output.print_json({name: value for name, value in vars(summary).items() if name != "keys"})
        return
    warn_of_skipped(summary.skipped)
    others = f" and {summary.other_files} other file(s)" if summary.other_files else ""
    output.echo(sentence.replace("{}", entries(summary.entries) + others, 1), err=err)


@click.command()
@click.argument("file")
@name_option
@target_option
@click.option("--triton", "tritons", multiple=True, metavar="BUILD", help="Only what this Triton made.")
@click.option("--record", "records", multiple=True, metavar="FILE", help="Only the kernels that this record has.")
@click.option("--binary-only", is_flag=True, help="Leave out each kernel's IR and assembly.")
@output.json_option
def export(
    file: str,
    pattern: str | None,
    targets: tuple[str, ...],
    tritons: tuple[str, ...],
    records: tuple[str, ...],
    binary_only: bool,
    as_json: bool,
) -> None:
    """Write the cache to FILE, a tar archive; gzipped unless its name ends in .tar. `-` is standard output.

    It is signed if cache.signing_key is set. Damaged entries are left out. BUILD is `installed`, a version, or a digest
    that `knobs cache show --json` gives. A record is run as `knobs warm` would, so you must trust it.
    """
    from knobs.backends.autotune.results.store import BundleSection
    from knobs.backends.cache.bundle import STREAM, export_bundle
    from knobs.cli.cache.selection import Selection

    piped = file == STREAM
    if piped and (as_json or sys.stdout.isatty()):
        raise click.UsageError("With `-` the bundle is the standard output: send it to a file or pipe, without --json.")
    store = cache_folders.shared_store()
    rows = one_for_each_key(matching(cache_folders.with_destinations(), pattern, targets))
    selection = Selection(rows, tritons, records)
    chosen = {row.key: row.dir for row in rows if row.key not in selection.left_out}
    elsewhere = {key: Store(folder) for key, folder in chosen.items() if folder != store.root}
    results = BundleSection(lambda address: selection.has_result(address.kernel.name, address.configuration.triton))
    with percent("Exporting") as progress:
        summary = export_bundle(store, list(chosen), file, {"autotune": results}, progress, binary_only, elsewhere)
    name = "standard output" if piped else file
    if not summary.entries:
        wanted = " that match the options" if pattern or targets or tritons or records else ""
        output.warning(
            f"{store.root} (cache.dir) has no whole entries{wanted}, so {name} holds no kernel. `knobs cache ls` lists "
            "what it has. The job may have used another folder, or run without `knobs run` or `knobs.install()`."
        )
    else:
        warn_of_missing_targets(targets, {row.target for row in rows if row.key not in selection.left_out}, store.root)
    _report(summary, as_json, f"Exported {{}} to {name}, {'signed' if summary.signed else 'unsigned'}.", piped)
    if not as_json:
        for folder in sorted({each.root for each in elsewhere.values()}):
            output.echo(f"That includes {folder}, to which a program moved cache.dir.", err=piped)


@click.command(name="import")
@click.argument("file")
@output.json_option
def import_(file: str, as_json: bool) -> None:
    """Add the bundle FILE to the cache. `-` is standard input.

    Its files are code: import only what you trust, or set cache.signing_key.
    """
    from knobs.backends.autotune.results.store import BundleSection
    from knobs.backends.cache.bundle import STREAM, import_bundle

    if file == STREAM and sys.stdin.isatty():
        raise click.UsageError("With `-` the bundle is the standard input: send it from a file or pipe.")
    store = cache_folders.shared_store()
    results = BundleSection()
    with percent("Importing") as progress:
        summary = import_bundle(store, file, {"autotune": results}, progress)
    moves.mark_as_filled(store)
    if release.full_version() is not None:
        _warn_of_other_tritons(store, summary.keys, results.imported)
    present = f" ({summary.present} already there)" if summary.present else ""
    _report(summary, as_json, f"Imported {{}} into {store.root}{present}.")


def _warn_of_other_tritons(store: Store, keys: Iterable[str], results: Iterable[Address]) -> None:
    """Warn of imported kernels and tuning results that the installed Triton cannot use."""
    from knobs.backends.kernels.identity import triton_build
    from knobs.backends.variants import builds

    kernels = Counter(
        builds.of_kernel(store, key, manifest.removeprefix(GROUP).removesuffix(".json"))
        for key in keys
        for manifest in filter(is_kernel, store.manifest_names(key))
    )
    tuned = Counter(builds.Build.parse(address.configuration.triton) for address in results)
    for build in sorted(filter(None, {*kernels, *tuned})):
        if not build.is_installed():
            output.warning(
                f"{kernels[build]} kernel(s) and {tuned[build]} tuning result(s) are of Triton {build}, and the "
                f"installed {triton_build()} cannot use them. Fill the bundle with the wheel that runs the job."
            )
