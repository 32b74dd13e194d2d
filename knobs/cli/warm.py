"""`knobs warm`: compile a record's kernels ahead of time."""

from __future__ import annotations

import time
from typing import Any

import click

from knobs.cli import output
from knobs.cli.output import Styled
from knobs.namespaces import cache


@click.command()
@click.argument("record", type=click.Path())
@click.option(
    "-t",
    "--target",
    "targets",
    multiple=True,
    metavar="NAME",
    help="Such as sm90, gfx942 or cpu; may be repeated. By default, the recorded ones.",
)
@click.option("-j", "--jobs", type=click.IntRange(1, 256), help="Compiles at once. By default, compilation.jobs.")
@click.option("--winners", is_flag=True, help="Of autotuned kernels, compile only the configurations that won.")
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
    no_modules: bool,
    timeout: int,
    as_json: bool,
) -> None:
    """Compile the kernels in RECORD, from `knobs run --record`, into the cache. No GPU is needed.

    This imports the kernels' modules and runs code from the record: warm only a record that you trust.
    """
    from knobs.backends.cache.local import moves, places
    from knobs.backends.warm.record.plan import Plan
    from knobs.backends.workers import width

    started = time.monotonic()
    plan = Plan(record, targets, winners)
    with output.progress("Warming", plan.total) as advance:
        report = plan.run(jobs or width.jobs(), timeout, not no_modules, advance)
    moves.mark_as_filled(places.shared_store())
    result = {**report.to_json(), "dir": cache.dir, "seconds": round(time.monotonic() - started, 2)}
    if as_json:
        output.print_json(result)
    else:
        _print(record, result)
    if not report.complete:
        raise SystemExit(1)


def _print(record: str, result: dict[str, Any]) -> None:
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
    verb = "Warmed" if result["complete"] else "Partly warmed"
    output.echo(f"{verb} {result['dir']} in {output.duration(result['seconds'])}.")
