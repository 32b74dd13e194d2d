"""`knobs tune`: look into the saved results of autotuning, and move them."""

from __future__ import annotations

import fnmatch
import os
from typing import TYPE_CHECKING, Any

import click

from knobs.cli import output
from knobs.cli.output import Styled
from knobs.core.errors import KnobError

if TYPE_CHECKING:
    from knobs.backends.autotune.results.model import Address, Result, Results

_kernel_option = click.option("--kernel", "pattern", help="Only kernels whose name matches this, such as 'matmul*'.")


@click.group(name="tune")
def command() -> None:
    """List, export and import the saved results of autotuning."""


def _matching(results: Results, pattern: str | None) -> Results:
    """Return the results of the kernels whose name matches the pattern; without one, all."""
    return {at: result for at, result in results.items() if fnmatch.fnmatchcase(at.kernel.name, pattern or "*")}


def _without_copies(results: Results) -> Results:
    """Return the results, less those of an earlier release that this one has stored again under its own address."""
    present = {
        (at.kernel.name, at.key, repr(each.timings)) for at, each in results.items() if not at.kernel.has_former_source
    }
    return {
        at: each
        for at, each in results.items()
        if not (at.kernel.has_former_source and (at.kernel.name, at.key, repr(each.timings)) in present)
    }


def _row(address: Address, result: Result) -> dict[str, Any]:
    """Return one result as `knobs tune ls --json` prints it."""
    from knobs.backends.autotune.results.model import described

    kernel = address.kernel
    return {
        "kernel": kernel.name,
        "source": kernel.source,
        "keyed_by": kernel.keyed_by,
        "key": address.key,
        "winner": kernel.candidates[result.winner],
        "time_ms": result.time(),
        "lead": result.lead(),
        "timings": dict(zip(kernel.candidates, result.timings, strict=True)),
        "skipped": dict(result.skipped),
        "wrong": dict(result.wrong),
        "check": result.check or None,
        "configuration": address.configuration.digest(),
        **address.configuration._asdict(),
        "settings": described.get(address.configuration.knobs),
    }


@command.command()
@click.argument("pattern", required=False)
@output.json_option
def ls(pattern: str | None, as_json: bool) -> None:
    """List each kernel and key with its winner, and how much slower the runner-up was, and any wrong candidates.

    PATTERN selects kernels by name, such as 'matmul*'.
    """
    from knobs.backends.autotune.results import store
    from knobs.backends.autotune.results.model import PASSED

    rows = [_row(*item) for item in sorted(_without_copies(_matching(store.everything(layers=True), pattern)).items())]
    if as_json:
        output.print_json(rows)
        return
    if not rows:
        hint = f" match {pattern!r}." if pattern else ". Run your program with autotuning.cache on to save some."
        output.echo(f"No autotune results in {store.root()}{hint}")
    groups: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        groups.setdefault(row["configuration"], []).append(row)
    for number, (digest, group) in enumerate(groups.items()):
        first = group[0]
        tag = f", tag {first['tag']!r}" if first["tag"] else ""
        settings = "".join(f", {name}={text}" for name, text in (first["settings"] or {}).items())
        title = f"{first['device']}, Triton {first['triton'].partition(' ')[0]}{settings}{tag}"
        output.echo("\n" if number else "", Styled(title, "bold"), Styled(f"  {digest}", "dim"))
        cells = [
            (
                Styled(row["kernel"], "name"),
                row["key"],
                row["winner"],
                f"{row['time_ms']:.4g} ms",
                "-" if row["lead"] is None else f"{row['lead']:.1%}",
            )
            for row in group
        ]
        output.table(("kernel", "key", "winner", "time", "lead"), cells, right=("time", "lead"))
        for row in group:
            for candidate, error in row["wrong"].items():
                output.echo(Styled("wrong: ", "bad"), f"{row['kernel']} ({row['key']}) with {candidate}: {error}")
            if row["check"] not in (None, PASSED):
                output.echo(Styled("in doubt: ", "bold"), f"{row['kernel']} ({row['key']}): {row['check']}")


@command.command()
@click.argument("file", type=click.Path(dir_okay=False))
@click.option("--preset", is_flag=True, help="Write only the winners, which hold across edits and Triton releases.")
@_kernel_option
@output.json_option
def export(file: str, preset: bool, pattern: str | None, as_json: bool) -> None:
    """Write the results for every device model to FILE, beside those that it already holds."""
    from knobs.backends.autotune import manual
    from knobs.backends.autotune.results import store

    results = _matching(store.everything(layers=True), pattern)
    if not results:
        fix = f" match {pattern!r}" if pattern else ". Run your program with autotuning.cache on first"
        raise KnobError(f"Nothing to export: no autotune results in {store.root()}{fix}.")
    count = len(results)
    if preset:
        count = _write_presets(os.path.expanduser(file), results)
    else:
        manual.write_file(os.path.expanduser(file), results)
    if as_json:
        output.print_json({"file": file, "results": count})
    else:
        output.echo(f"Exported {output.counted(count, 'winner' if preset else 'result')} to {file}.")


def _write_presets(file: str, results: Results) -> int:
    """Add the results' winners to a preset file, and return how many were written."""
    from knobs.backends.autotune.presets import preset_file
    from knobs.backends.autotune.results import document, store

    with store.reporting("save presets to", file):
        try:
            return preset_file.add(file, results)
        except document.Unreadable as error:
            raise KnobError(f"Cannot add presets to {file}: {error}. Mend it, or name another file.") from None


@command.command(name="import")
@click.argument("file", type=click.Path(dir_okay=False))
@_kernel_option
@output.json_option
def import_(file: str, pattern: str | None, as_json: bool) -> None:
    """Add the results in FILE to the store. They replace those for the same kernel and key."""
    from knobs.backends.autotune import manual
    from knobs.backends.autotune.results import store
    from knobs.backends.cache.local import cache_folders, moves

    results = _matching(manual.read_file(os.path.expanduser(file)), pattern)
    before = store.everything(moved=False)
    store.write(results)
    moves.mark_as_filled(cache_folders.shared_store())
    replaced = sum(before.get(address, result) != result for address, result in results.items())
    if as_json:
        output.print_json({"file": file, "results": len(results), "replaced": replaced, "dir": store.root()})
    else:
        note = f", replacing {replaced}" if replaced else ""
        output.echo(f"Imported {output.counted(len(results), 'result')} into {store.root()}{note}.")
