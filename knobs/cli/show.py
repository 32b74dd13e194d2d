"""`knobs show`."""

from __future__ import annotations

import os
import sys

import click

from knobs.cli import output
from knobs.cli.output import Styled
from knobs.core import registry, rules
from knobs.core.explaining import ShownSource
from knobs.core.printable import printable
from knobs.core.slots import Slot
from knobs.sources import report


def _complete_namespace(ctx: click.Context, param: click.Parameter, start: str) -> list[str]:
    registry.discover()
    return [name for name in registry.by_name() if name.startswith(start)]


@click.command()
@click.argument("namespace", required=False, shell_complete=_complete_namespace)
@click.option("--changed", is_flag=True, help="Only the knobs that something sets.")
@click.option("--format", "form", type=click.Choice(["env", "toml", "json"]), help="Write a settings file to replay.")
@output.json_option
def command(namespace: str | None, changed: bool, form: str | None, as_json: bool) -> None:
    """List the knobs with their values, origins and variables."""
    if form and as_json:
        raise click.UsageError("--json prints a report and --format a settings file. Give one.")
    if namespace is None:
        registry.discover()
    slots = registry.slots(None if namespace is None else registry.namespace(namespace))
    for_kernels = rules.sources(slots)
    slots = tuple(slot for slot in slots if not changed or slot.top().origin != "default" or slot.knob.found_in())
    if form:
        from knobs.sources.export import export

        text = export(slots, form, for_kernels)
        # No escapes are common to all shells, so in a pipe the `env` form keeps its bytes.
        click.echo((printable(text) if sys.stdout.isatty() else text).encode("utf-8", "surrogateescape"), nl=False)
        return
    found = [(slot.name, slot, report.current(slot)) for slot in slots]
    found += [(f"{rule.pattern}:{rule.slot.name}", rule.slot, report.shown(rule)) for rule in for_kernels]
    if as_json:
        output.print_json({name: {**vars(top), "variable": slot.knob.key or None} for name, slot, top in found})
        return
    output.table(["knob", "value", "origin", "variable"], [_row(*each) for each in found])
    for *_, top in found:
        if top.error:
            output.warning(top.error)


def _row(name: str, slot: Slot, top: ShownSource) -> list[object]:
    """Return a knob's cells: its name, value, origin and variable."""
    value = Styled("invalid", "bad") if top.error else report.as_text(slot.knob, top.value) or Styled("-", "dim")
    origin = top.origin
    if origin == "file" and top.where:
        origin = f"file ({top.where.rpartition(os.sep)[2]}{', locked' if slot.top().locked_at else ''})"
    style = "dim" if top.origin == "default" else "good"
    return [Styled(name, "name"), value, Styled(origin, style), Styled(slot.knob.key, "dim")]
