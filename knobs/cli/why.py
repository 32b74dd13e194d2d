"""`knobs why`: what made each recent kernel compile or tune, and `torch.compile` compile again."""

from __future__ import annotations

import os
import time
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from knobs.cli import output
from knobs.cli.output import Styled
from knobs.core.errors import KnobError, did_you_mean
from knobs.namespaces import cache

if TYPE_CHECKING:
    from knobs.backends.why.changes import Change
    from knobs.backends.why.churn import Churn
    from knobs.backends.why.history import Event
    from knobs.backends.why.recompiles import Recompile
    from knobs.backends.why.tunings import Tuning


class _Entry(NamedTuple):
    """One compile, tuning or recompile, as the table shows it."""

    event: Event | Tuning | Recompile
    target: str
    changes: list[Change]


@click.command()
@click.argument("kernel", required=False)
@click.option("-n", "--last", type=click.IntRange(min=1), default=20, show_default=True, help="How many to show.")
@output.json_option
def command(kernel: str | None, last: int, as_json: bool) -> None:
    """Say why recent kernels were compiled or tuned, each against the nearest earlier time.

    KERNEL is a name, or a pattern such as 'attn_*'.
    """
    from knobs.backends.why import churn, history, recompiles, tunings

    names: set[str] = set()

    def is_asked_for(name: str) -> bool:
        spellings = name, _without_prefix(name)
        names.update(spellings)
        return kernel is None or any(fnmatchcase(spelling, kernel) for spelling in spellings)

    compiled = [each for each in history.of_all_processes() if is_asked_for(each.kernel)]
    tuned = [each for each in tunings.of_all_processes() if is_asked_for(each.tuning.kernel)]
    recompiled = [each for each in recompiles.of_all_processes() if is_asked_for(each.kernel)]
    entries = {
        "compiles": [_Entry(each, each.ingredients.system.get("target", ""), each.changes) for each in compiled],
        "tunings": [_Entry(each.tuning, each.tuning.system.get("target", ""), each.changes) for each in tuned],
        "recompiles": [_Entry(each, "", each.changes) for each in recompiled],
    }
    if kernel is not None and names and not any(entries.values()):
        hint = did_you_mean(kernel, names, "`knobs why` lists the recent ones.")
        raise KnobError(f"No compile or tuning of {kernel!r} is on record in {cache.dir}. {hint}")
    churning = [*churn.find(compiled), *tunings.churn(tuned), *recompiles.churn(recompiled)]
    churning.sort(key=lambda each: -each.seconds)
    if as_json:
        lists = {kind: [_as_json(entry) for entry in found[:last][::-1]] for kind, found in entries.items()}
        churns = [each._asdict() for each in churning]
        output.print_json({"version": 1, "total": len(compiled), **lists, "churn": churns})
    elif any(entries.values()):
        _print_table(entries, last)
        for each in churning:
            _print_churn(each)
    else:
        output.echo(
            f"No compile is on record in {cache.dir}. Run the program with `knobs run`, or call knobs.install()."
        )


def _without_prefix(name: str) -> str:
    """Return the kernel or function in a name such as `tuning:attend`."""
    return name.rpartition(":")[2]


def _print_table(entries: dict[str, list[_Entry]], last: int) -> None:
    """Print the `last` entries of all kinds, oldest first."""
    newest_first = sorted((entry for found in entries.values() for entry in found), key=lambda each: -each.event.time)
    rows = [row for entry in reversed(newest_first[:last]) for row in _rows(entry)]
    output.table(("when", "kernel", "target", "took", "why"), rows, right=("took",))
    if len(newest_first) > last:
        counts = ", ".join(
            f"{len(found)} {kind[:-1] if len(found) == 1 else kind}" for kind, found in entries.items() if found
        )
        output.echo(Styled(f"The last {last} of {counts}; -n shows more.", "dim"))


def _rows(entry: _Entry) -> list[tuple[object, ...]]:
    """Return the table's rows for one entry: one for each change, with the other columns filled in the first."""
    event = entry.event
    when = time.strftime("%b %d %H:%M:%S", time.localtime(event.time))
    unfinished = Styled(event.outcome, "dim" if event.outcome == "stopped" else "bad")
    took = output.duration(event.seconds) if event.outcome in ("compiled", "tuned") else unfinished
    first = (when, Styled(event.kernel, "name"), entry.target, took)
    texts = [change.text.replace(f"set at {os.getcwd()}/", "set at ") for change in entry.changes]
    blank = ("", "", "", "")
    return [(*blank, text) if index else (*first, text) for index, text in enumerate(texts)]


def _print_churn(churn: Churn) -> None:
    """Print why a kernel keeps compiling or tuning, and what to do about it."""
    name = churn.kernel if churn.verb == "compiled" else _without_prefix(churn.kernel)
    cost = f"{churn.compiles} times ({output.duration(churn.seconds)})"
    output.echo("\n", Styled("churn: ", "warn"), Styled(name, "name"), f" {churn.verb} {cost} because {churn.cause}.")
    output.echo(f"  {churn.advice}")


def _as_json(entry: _Entry) -> dict[str, Any]:
    fields = entry.event._asdict()
    fields["changes"] = [change._asdict() for change in entry.changes]
    if "ingredients" in fields:
        fields["ingredients"] = fields["ingredients"]._asdict()
    return fields
