"""`knobs warm`: compile a record's kernels ahead of time."""

from __future__ import annotations

import time
from typing import Any

import click

from knobs.cli import output
from knobs.cli.output import Styled
from knobs.namespaces import cache

_MAX_MISFITS = 20


@click.command()
@click.argument("record", type=click.Path())
@click.option(
    "-t",
    "--target",
    "targets",
    multiple=True,
    metavar="NAME",
    help="A card such as h100, or sm90, gfx942 or cpu; may be repeated. By default, the recorded ones.",
)
@click.option("-j", "--jobs", type=click.IntRange(1, 256), help="Compiles at once. By default, compilation.jobs.")
@click.option("--winners", is_flag=True, help="Of autotuned kernels, compile only the configurations that won.")
@click.option(
    "--max-spills",
    type=click.IntRange(0),
    metavar="N",
    help="Fail for a kernel that has no candidate with at most this many spills.",
)
@click.option("--no-modules", is_flag=True, help="Do not build Triton's driver and launcher modules.")
@click.option(
    "--timeout",
    type=click.IntRange(1, 86400),
    default=900,
    show_default=True,
    metavar="SECONDS",
    help="Give up a variant after this long.",
)
@output.json_option
def command(
    record: str,
    targets: tuple[str, ...],
    jobs: int | None,
    winners: bool,
    max_spills: int | None,
    no_modules: bool,
    timeout: int,
    as_json: bool,
) -> None:
    """Compile the kernels in RECORD, from `knobs run --record`, into the cache. No GPU is needed.

    This imports the kernels' modules and runs code from the record: warm only a record that you trust.
    """
    from knobs.backends.cache.local import cache_folders, moves
    from knobs.backends.warm.record.plan import Plan
    from knobs.backends.workers import width

    started = time.monotonic()
    plan = Plan(record, targets, winners)
    with output.progress("Warming", plan.total) as advance:
        report = plan.run(jobs or width.jobs(), timeout, not no_modules, advance, max_spills)
    moves.mark_as_filled(cache_folders.shared_store())
    result = {**report.to_json(), "dir": cache.dir, "seconds": round(time.monotonic() - started, 2)}
    if as_json:
        output.print_json(result)
    else:
        _print(record, result)
    if not report.complete:
        raise SystemExit(1)


def _print(record: str, result: dict[str, Any]) -> None:
    """Print the report: the counts by target, then the problems, the notes and the variants that do not fit."""
    columns = ("compiled", "present", "rejected", "failed")
    rows = [(target, *(counts[column] for column in columns)) for target, counts in result["targets"].items()]
    output.table(("target", *columns), rows, right=columns)
    for each in result["problems"]:
        label = Styled(f"{each['status']}: ", "bad" if each["status"] == "failed" else "dim")
        more = f" and {each['variants'] - 1} more" if each["variants"] > 1 else ""
        where = f" for {each['target']} ({record}:{each['line']}{more}): "
        output.echo(label, Styled(each["kernel"], "name"), where, each["problem"])
    for line in result["damaged_lines"]:
        output.echo(
            Styled("failed: ", "bad"), f"{record}:{line} is damaged, or its definition is missing. Record again."
        )
    for each in result["notes"]:
        output.echo(Styled("note: ", "warn"), f"{', '.join(each['kernels'])}: {each['note']}")
    _print_misfits(result["misfits"])
    verb = "Warmed" if result["complete"] else "Partly warmed"
    output.echo(f"{verb} {result['dir']} in {output.duration(result['seconds'])}.")


def _print_misfits(misfits: list[dict[str, Any]]) -> None:
    """Print a short table of the variants that do not fit their card, or that spill too much."""
    rows = [
        (
            Styled(each["kernel"], "name"),
            each["card"],
            each["variants"],
            Styled(each["status"], "bad" if each["status"] == "failed" else "dim"),
            each["problem"],
        )
        for each in misfits[:_MAX_MISFITS]
    ]
    if rows:
        output.table(("does not fit", "card", "variants", "result", "the nearest"), rows, right=["variants"])
    if len(misfits) > len(rows):
        output.echo(Styled(f"and {len(misfits) - len(rows)} more, which --json lists", "dim"))
