"""`knobs cache ls` and `knobs cache show`."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterable
from typing import Any

import click

from knobs.cli import output
from knobs.cli.cache import remote
from knobs.cli.cache.common import (
    Row,
    ago,
    folders,
    layers_option,
    matching,
    roots,
    target_name,
    target_option,
)


def _print_json_list(rows: Iterable[dict[str, object]]) -> None:
    """Print a JSON list a row at a time, so that a large cache is never one string in memory."""
    separator = "["
    for row in rows:
        print(separator, json.dumps(row), sep="\n  ", end="")
        separator = ","
    print("[]" if separator == "[" else "\n]")


@click.command()
@click.argument("pattern", required=False)
@target_option
@click.option("--sort", type=click.Choice(["used", "size", "name"]), default="used", show_default=True)
@layers_option
@remote.option
@output.json_option
def ls(pattern: str | None, targets: tuple[str, ...], sort: str, layers: bool, on_remote: bool, as_json: bool) -> None:
    """List entries, or those whose name matches PATTERN, such as 'matmul*'."""
    if on_remote:
        return remote.ls(pattern, targets, sort, layers, as_json)
    stores = folders(layers)
    orders: dict[str, Callable[[Row], Any]] = {
        "used": lambda row: -row.last_use,
        "size": lambda row: -row.size,
        "name": lambda row: (row.name, row.target),
    }
    rows = sorted(matching(stores, pattern, targets), key=orders[sort])
    now = time.time()
    several = layers or len(stores) > 1
    if as_json:
        fields = Row._fields if several else Row._fields[:-1]
        _print_json_list({field: getattr(row, field) for field in fields} for row in rows)
    elif rows:
        headers = ["name", "target", "size", "last use", "key"]
        if several:
            headers.append("folder")
        cells = (
            (name or f"({kind})", target, output.size(size), ago(now - last_use), key, folder)
            for key, kind, name, target, size, last_use, folder in rows
        )
        output.table(headers, (row[: len(headers)] for row in cells), right=("size", "last use"))
    else:
        output.echo(f"No {'matching ' if pattern or targets else ''}entries in {roots(stores)}.")


@click.command()
@click.argument("kernel", required=False)
@click.option("--stage", metavar="NAME", help="Print this stage of one variant: ttir, ttgir, llir, ptx, sass, amdgcn.")
@target_option
@layers_option
@output.json_option
def show(kernel: str | None, stage: str | None, targets: tuple[str, ...], layers: bool, as_json: bool) -> None:
    """List each kernel's variants with their registers, spills and shared memory. No GPU is needed.

    KERNEL is a name, a pattern such as 'attn_*', or the start of one variant's key.
    """
    from knobs.cli import variants

    if stage is not None and kernel is None:
        raise click.UsageError("--stage needs a variant's key, which `knobs cache show` lists.")
    variants.show(folders(layers), kernel, set(map(target_name, targets)), stage, as_json)
