"""`knobs check`."""

from __future__ import annotations

import warnings

import click

from knobs.cli import options, output
from knobs.cli.output import Styled
from knobs.core import registry
from knobs.core.errors import KnobError
from knobs.sources.checks import Finding, findings, misspelt_in


@options.loads_itself
@click.command()
@click.option("--strict", is_flag=True, help="Fail on notes too.")
@output.json_option
def command(strict: bool, as_json: bool) -> None:
    """Look for mistakes in the settings. Exits with 1 on a fault.

    It finds invalid values, misspelt variables, knobs that the installed Triton lacks, and contradictions.
    """
    found: list[Finding] = []
    file = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        registry.discover()
        try:
            file = options.apply_settings(strict=True)
            found += misspelt_in(file) if file else ()
        except KnobError as error:
            problems = getattr(error, "problems", None)
            file = problems[0].file if problems else None
            found += [Finding("invalid", file or "--set", str(problem)) for problem in problems or [error]]
    found += findings()
    for message, category in dict.fromkeys((str(each.message), each.category) for each in caught):
        if not any(finding.kind == "unsupported" and message.startswith(f"{finding.name} ") for finding in found):
            kind = "deprecated" if issubclass(category, FutureWarning | DeprecationWarning) else "warning"
            found.append(Finding(kind, file or "settings", message, fault=False))

    faults = sum(finding.fault for finding in found)
    ok = not (found if strict else faults)
    if as_json:
        output.print_json({"ok": ok, "file": file, "findings": [finding._asdict() for finding in found]})
    else:
        for finding in sorted(found, key=lambda finding: not finding.fault):
            output.echo(Styled(finding.kind, "bad") if finding.fault else Styled("note", "warn"), ": ", finding.message)
        summary = f"{faults or 'No'} fault{'s' * (faults != 1)} in the environment{f' and {file}' if file else ''}."
        output.echo(Styled(summary, "good" if ok else "bad"))
    if not ok:
        raise SystemExit(1)
