"""`knobs why`: what made each recent kernel compile."""

from __future__ import annotations

import os
import time
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import click

from knobs.cli import output
from knobs.cli.output import Styled
from knobs.core.errors import KnobError, did_you_mean
from knobs.namespaces import cache

if TYPE_CHECKING:
    from knobs.backends.why.history import Event


@click.command()
@click.argument("kernel", required=False)
@click.option("-n", "--last", type=click.IntRange(min=1), default=20, show_default=True, help="How many compiles.")
@output.json_option
def command(kernel: str | None, last: int, as_json: bool) -> None:
    """Say why recent kernels compiled, each against the nearest earlier entry.

    KERNEL is a name, or a pattern such as 'attn_*'.
    """
    from knobs.backends.why import churn, history

    everything = history.of_all_processes()
    events = [event for event in everything if kernel is None or fnmatchcase(event.kernel, kernel)]
    if kernel is not None and everything and not events:
        hint = did_you_mean(kernel, {event.kernel for event in everything}, "`knobs why` lists the recent ones.")
        raise KnobError(f"No compile of {kernel!r} is on record in {cache.dir}. {hint}")
    shown = events[:last][::-1]
    churning = churn.find(events)
    if as_json:
        compiles = list(map(_as_json, shown))
        churns = [each._asdict() for each in churning]
        output.print_json({"version": 1, "total": len(events), "compiles": compiles, "churn": churns})
        return
    if not events:
        output.echo(
            f"No compile is on record in {cache.dir}. Run the program with `knobs run`, or call knobs.install()."
        )
        return
    output.table(
        ("when", "kernel", "target", "took", "why"), [row for event in shown for row in _rows(event)], right=("took",)
    )
    if len(events) > len(shown):
        output.echo(Styled(f"The last {len(shown)} of {len(events)} compiles; -n shows more.", "dim"))
    for each in churning:
        cost = f"{each.compiles} times ({output.duration(each.seconds)})"
        output.echo(
            "\n", Styled("churn: ", "warn"), Styled(each.kernel, "name"), f" compiled {cost} because {each.cause}."
        )
        output.echo(f"  {each.advice}")


def _rows(event: Event) -> list[tuple[object, ...]]:
    """Return the table's rows for one compile: one for each change, with the other columns filled in the first."""
    when = time.strftime("%b %d %H:%M:%S", time.localtime(event.time))
    took = output.duration(event.seconds) if event.outcome == "compiled" else Styled(event.outcome, "bad")
    first = (when, Styled(event.kernel, "name"), event.ingredients.system.get("target"), took)
    texts = [change.text.replace(f"set at {os.getcwd()}/", "set at ") for change in event.changes]
    blank = ("", "", "", "")
    return [(*blank, text) if index else (*first, text) for index, text in enumerate(texts)]


def _as_json(event: Event) -> dict[str, Any]:
    changes = [change._asdict() for change in event.changes]
    return {**event._asdict(), "changes": changes, "ingredients": event.ingredients._asdict()}
