"""Pretending on the command line: the options of `knobs run`, and the report at the job's end."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import click

from knobs.cli import parent
from knobs.core.blocks import Scope
from knobs.core.errors import KnobValueError
from knobs.namespaces import runtime


def options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options for pretending. It gets them as `pretend`, `skip_launches` and `max_spills`."""
    for option in (
        click.option(
            "--max-spills",
            type=click.IntRange(0),
            metavar="N",
            help="With --pretend: exit with 1 if a call has no candidate that spills at most N registers.",
        ),
        click.option("--skip-launches", is_flag=True, help="With --pretend: compile every kernel, and run none."),
        click.option("--pretend", metavar="CARD", help="Pretend to have this GPU: a name such as h100, or a file."),
    ):
        command = option(command)
    return command


def around(start: parent.Start, pretend: str | None, skip_launches: bool, max_spills: int | None) -> parent.Start:
    """Set the knobs that the options stand for. Return `start`, with a report at its end if a card is pretended."""
    name = (runtime.pretend or None) if pretend is None else pretend
    if name is None:
        if skip_launches or max_spills is not None:
            option = "--skip-launches" if skip_launches else "--max-spills"
            raise click.UsageError(f"{option} needs a card. Add --pretend CARD, as in --pretend h100.")
        return start
    from knobs.backends.kernels import cards

    card = cards.load(name)
    values: dict[str, Any] = {"runtime.pretend": cards.from_anywhere(name)}
    if skip_launches:
        values["runtime.skip_launches"] = True
    click.get_current_context().with_resource(Scope(None, values, "--pretend"))
    return functools.partial(_run_and_report, start, card, max_spills)


def fault() -> str | None:
    """Return why `runtime.pretend` names no card, for `knobs check`; or `None` if it does, or is unset."""
    if not runtime.pretend:
        return None
    from knobs.backends.kernels import cards

    try:
        cards.load(runtime.pretend)
    except KnobValueError as error:
        return f"runtime.pretend (KNOBS_RUNTIME_PRETEND): {error}"
    return None


def _run_and_report(start: parent.Start, card: Any, max_spills: int | None, variables: dict[str, str]) -> NoReturn:
    """Run the program in a child, print the report on the card, and exit as it did; with 1 if a kernel failed."""
    from knobs.backends.pretend import findings, pretence

    parent.say(pretence.announcement(card, runtime.skip_launches))
    with findings.new_job_file() as path:
        status = parent.run_in_a_child(start, variables | {findings.VARIABLE: path})
        report = findings.Report(findings.read(path), max_spills)
    if status not in (126, 127):
        for line in report.lines(card.name):
            parent.say(line)
    parent.exit_with(status or int(bool(report.failures)))
