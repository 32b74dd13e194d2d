"""`knobs doctor`: why Triton does not work here."""

from __future__ import annotations

import click

from knobs.cli import options, output
from knobs.core.errors import KnobError

_STYLES = {"ok": "good", "note": "dim", "warn": "warn", "fail": "bad"}
_OUTPUT_LINES = 8


@options.loads_itself
@click.command("doctor")
@click.option(
    "--launch", is_flag=True, help="Also run a kernel on the GPU, and wait for a torch that is slow to import."
)
@click.option("--card", is_flag=True, help="Only print the file that describes this GPU, for `knobs run --pretend`.")
@output.json_option
def command(launch: bool, card: bool, as_json: bool) -> None:
    """Check Python, Triton, torch, our patches to them, the GPU, the tools, the cache and the settings.

    Each failure comes with its fix, and makes the exit status 1. The report holds no secrets.
    """
    from knobs.backends.doctor import FORMAT, diagnose
    from knobs.sources.checks import findings

    if card:
        from knobs.backends.doctor.card import of_this_gpu

        options.apply_settings(runs_code=True)
        return click.echo(of_this_gpu().text())
    problems = []
    try:
        options.apply_settings(runs_code=launch)
    except (KnobError, OSError) as error:
        problems.append((str(error), True))
    problems += [(finding.message, finding.fault) for finding in findings()]
    problems += [(message, False) for message in options.untried_knobs().values()]
    options.withdraw_untried()
    checks = diagnose(problems, launch, "knobs.backends.bridge.catalog:try_all")
    failures = sum(check.status == "fail" for check in checks)
    if as_json:
        output.print_json({"format": FORMAT, "ok": not failures, "checks": [check._asdict() for check in checks]})
    else:
        width = max(len(check.name) for check in checks)
        indent = " " * (width + 8)
        for check in checks:
            status = output.Styled(f"{check.status:<6}", _STYLES[check.status])
            output.echo(status, f"{check.name:<{width}}  ", check.summary.replace("\n", f"\n{indent}"))
            for line in check.output.splitlines()[:_OUTPUT_LINES]:
                output.echo(indent, output.Styled(line, "dim"))
            if check.fix:
                output.echo(indent, output.Styled("fix: ", "bold"), check.fix)
        output.echo(f"\n{failures} failed." if failures else "\nNothing failed.")
    if failures:
        raise SystemExit(1)
