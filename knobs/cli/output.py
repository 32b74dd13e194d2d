"""What commands print with: colour on a terminal, plain text in a pipe, JSON on request."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TextIO

import click

from knobs.core.environ import getenv
from knobs.core.printable import printable, without_passwords

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

_STYLES: dict[str, dict[str, Any]] = {
    "good": {"fg": "green"},
    "warn": {"fg": "yellow"},
    "bad": {"fg": "red", "bold": True},
    "name": {"fg": "cyan"},
    "bold": {"bold": True},
    "dim": {"dim": True},
}


class Styled(NamedTuple):
    """Text with a style: good, warn, bad, name, bold or dim."""

    text: str
    style: str


def _has_colour(stream: TextIO) -> bool:
    """Return whether to print colour: on a terminal, unless NO_COLOR or FORCE_COLOR decides."""
    if getenv("NO_COLOR"):
        return False
    return bool(getenv("FORCE_COLOR")) or (stream.isatty() and getenv("TERM") != "dumb")


def echo(*parts: object, err: bool = False) -> None:
    """Print the parts, plain or `Styled`, as one line with nothing between them."""
    stream = sys.stderr if err else sys.stdout
    colour = _has_colour(stream)
    pieces = []
    for part in parts:
        text, style = part if isinstance(part, Styled) else (str(part), "")
        text = printable(text)
        pieces.append(click.style(text, **_STYLES[style]) if style and colour else text)
    encoding = stream.encoding or "utf-8"
    click.echo("".join(pieces).encode(encoding, "backslashreplace").decode(encoding), file=stream, color=colour)


def warning(message: str) -> None:
    """Print a warning on standard error."""
    echo(Styled("warning: ", "warn"), message, err=True)


def error(message: str) -> None:
    """Print an error on standard error."""
    echo(Styled("error: ", "bad"), message, err=True)


def print_json(data: object) -> None:
    """Print one JSON document. What JSON has no type for, such as a path, becomes its text."""
    import json

    click.echo(json.dumps(without_passwords(json.loads(json.dumps(data, default=str))), indent=2))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, right: Collection[str] = ()) -> None:
    """Print aligned columns, one line a row, never cut or wrapped. `right` names the columns of numbers.

    With no headers, only the rows are printed. A cell of unusual length pushes its own row aside and no other.
    """
    lines = [[_cell(cell) for cell in row] for row in rows]
    if headers:
        lines.insert(0, [Styled(header, "bold") for header in headers])
    widths = [max((len(c.text) for c in column if len(c.text) <= 60), default=0) for column in zip(*lines, strict=True)]
    for line in lines:
        while line and not line[-1].text:
            line.pop()
        parts: list[object] = []
        for index, cell in enumerate(line):
            padding = " " * (widths[index] - len(cell.text))
            if headers and headers[index] in right:
                parts += [padding, cell, "", "  "]
            else:
                parts += ["", cell, padding, "  "]
        echo(*parts[:-2])


def _cell(value: object) -> Styled:
    """Return a value as a table's cell, on one line and safe to show. `None` is blank."""
    if not isinstance(value, Styled):
        value = Styled("" if value is None else str(value), "")
    return Styled(printable(value.text, keep=""), value.style)


@contextlib.contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Show a progress bar on standard error, if that is a terminal. Yield `advance(steps=1, total=, completed=)`."""
    if not sys.stderr.isatty():
        yield lambda *_, **__: None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda steps=1, **more: bar.update(task, advance=steps, **more)


def counted(count: int, noun: str) -> str:
    """Return a number with its noun, which takes an s in the plural: `1 result`, `2 results`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def size(count: float) -> str:
    """Return a number of bytes as people read it: `1.5 MB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def duration(seconds: float) -> str:
    """Return a span of time as people read it: `12 ms`, `3.5 h`."""
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds * 1000:.3g} ms"
