"""`knobs explain`."""

from __future__ import annotations

from typing import Any

import click

from knobs.cli import options, output
from knobs.cli.output import Styled
from knobs.core import registry, rules
from knobs.core.declaration import Declaration
from knobs.core.explaining import Explanation, ShownSource
from knobs.namespaces.base import why_unsupported
from knobs.sources import report


@click.command()
@click.argument("name", shell_complete=options.complete_knob)
@click.option("--kernel", metavar="NAME", help="As this kernel sees it, with the settings that are for it.")
@output.json_option
def command(name: str, kernel: str | None, as_json: bool) -> None:
    """Say what a knob does and why it has its value.

    NAME is a knob, such as cache.dir, or a variable, such as TRITON_CACHE_DIR.
    """
    from knobs.sources.reference import notes

    slot = registry.find(name)
    with rules.applied(kernel, used=False):
        knob = slot.knob
        sources = report.sources(slot)
    overwritten = Explanation(slot).overwritten
    if as_json:
        default = sources[-1].value if sources[-1].origin == "default" else None
        about = {"name": slot.name, "variable": knob.key or None, "help": knob.help, "type": report.type_name(knob)}
        facts = {"default": default, "in_key": slot.in_key, "releases": knob.releases, "overwritten": overwritten}
        output.print_json({**about, **vars(sources[0]), **facts, "layers": list(map(vars, sources))})
        return

    output.echo(Styled(slot.name, "name"), " = ", _value(knob, sources[0]))
    output.echo(" ".join([knob.help, *notes(slot)]).strip(), "\n")
    if slot.in_key:
        in_key = "yes"
    elif isinstance(knob.in_key, str):
        in_key = f"no: {knob.in_key}"
    else:
        in_key = "no"
    output.table([], [["variable", knob.key or "none"], ["type", report.type_name(knob)], ["in cache key", in_key]])
    output.echo()
    rows = [[each.origin, _value(knob, each), each.where, Styled("hidden", "dim")] for each in sources]
    rows[0][-1] = Styled("in force", "good")
    output.table(["layer", "value", "set at", ""], rows)
    changed = overwritten and f"{knob.key} was {overwritten!r} at start-up; something in this process has changed it."
    for message in filter(None, [*(each.error for each in sources), why_unsupported(slot), changed]):
        output.warning(message)


def _value(knob: Declaration[Any, Any], source: ShownSource) -> Styled:
    """Return the cell that shows a source's value: its text, `-` or `invalid`."""
    return Styled("invalid", "bad") if source.error else Styled(report.as_text(knob, source.value) or "-", "bold")
