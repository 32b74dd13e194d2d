"""`knobs check`."""

from __future__ import annotations

import warnings

import click

from knobs.cli import options, output, pretending
from knobs.cli.output import Styled
from knobs.core import registry
from knobs.core.errors import KnobError
from knobs.sources.checks import Finding, findings, misspelt_in
from knobs.sources.text import FileError


@options.loads_itself
@click.command()
@click.option("--strict", is_flag=True, help="Fail on notes too.")
@output.json_option
def command(strict: bool, as_json: bool) -> None:
    """Look for mistakes in the settings. Exits with 1 on a fault.

    It finds invalid values, misspelt variables, knobs that the installed Triton lacks, and contradictions.
    """
    found: list[Finding] = []
    files: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        registry.discover()
        try:
            files = options.apply_settings(strict=True)
            found += [finding for file in files for finding in misspelt_in(file)]
        except FileError as error:
            files = list(dict.fromkeys(problem.file for problem in error.problems))
            found += [Finding("invalid", problem.file, str(problem)) for problem in error.problems]
        except KnobError as error:
            found.append(Finding("invalid", "--set", str(error)))
    file = files[-1] if files else None
    found += findings()
    about_the_card = pretending.fault()
    if about_the_card and not any(finding.message == about_the_card for finding in found):
        found.append(Finding("invalid", "runtime.pretend", about_the_card))
    for message, category in dict.fromkeys((str(each.message), each.category) for each in caught):
        if not any(finding.kind == "unsupported" and message.startswith(f"{finding.name} ") for finding in found):
            kind = "deprecated" if issubclass(category, FutureWarning | DeprecationWarning) else "warning"
            found.append(Finding(kind, file or "settings", message, fault=False))

    faults = sum(finding.fault for finding in found)
    ok = not (found if strict else faults)
    for slot, message in options.untried_knobs().items():  # Nothing is wrong with them, even to --strict.
        if slot.knob.kind in ("tool", "class"):
            found.append(Finding("untried", slot.name, message, fault=False))
    if as_json:
        output.print_json({"ok": ok, "file": file, "files": files, "findings": [each._asdict() for each in found]})
    else:
        for finding in sorted(found, key=lambda finding: not finding.fault):
            output.echo(Styled(finding.kind, "bad") if finding.fault else Styled("note", "warn"), ": ", finding.message)
        count = output.counted(faults, "fault") if faults else "No faults"
        summary = f"{count} in {' and '.join(['the environment', *files])}."
        output.echo(Styled(summary, "good" if ok else "bad"))
    if not ok:
        raise SystemExit(1)
