"""`knobs run`."""

from __future__ import annotations

import functools
import os
import signal
import sys
from typing import Any, NoReturn

import click

from knobs.cli import options, output, pretending
from knobs.core import environ, registry
from knobs.namespaces import cache


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--record", type=click.Path(), metavar="FILE", help="Add each kernel variant used to FILE, for `warm`.")
@click.option("--summary", is_flag=True, help="End with a few lines on where the start went, and what was compiled.")
@click.option("--trace", type=click.Path(), metavar="FILE", help="Write the job's timeline to FILE, for Perfetto.")
@pretending.options
@click.argument("argv", metavar="-- COMMAND [ARGS]...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(argv: tuple[str, ...], record: str | None, summary: bool, trace: str | None, **about_a_card: Any) -> None:
    """Run a program with these knobs, our cache and our builder.

    The program needs no change, and the processes that it starts get the same. It takes the place of this process, so
    its exit status, signals and streams are its own. The status is 127 if it is not found, 126 if it cannot be run.
    """
    if options.chosen("profile") or options.chosen("file"):
        from knobs.sources.checks import hidden

        for message in filter(None, map(hidden, registry.slots())):
            output.warning(message)
    if record is not None:
        registry.find("cache.record").knob.parse(record, source="the command line", variable="--record")
    start = pretending.around(functools.partial(_exec, argv), **about_a_card)
    if summary or trace is not None:
        from knobs.cli.summary import run_and_sum_up

        run_and_sum_up(start, environment(record), summary=summary, trace=trace)
    start(environment(record))


def environment(record: str | None = None) -> dict[str, str]:
    """Return the program's variables, without what Python's start-up changed for its own sake.

    If a record is to be taken, this also checks or creates its file.
    """
    from knobs.backends import start_dir
    from knobs.backends.bridge import children

    variables = environ.snapshot() | children.variables() | start_dir.for_a_new_job()
    if record is None:
        record = cache.record
    if record is not None:
        from knobs.backends.warm.record.record_file import start

        variables = start(record, variables)
    locale = environ.at_startup("LC_CTYPE")
    if locale is None:
        variables.pop("LC_CTYPE", None)
    else:
        variables["LC_CTYPE"] = locale
    return variables


def _exec(argv: tuple[str, ...], variables: dict[str, str]) -> NoReturn:
    """Replace this process by the program, with the signals that Python ignores back at their default."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], argv, variables)
    except (FileNotFoundError, ValueError):
        output.error(f"{argv[0]!r} was not found. Check its name and PATH.")
        raise SystemExit(127) from None
    except OSError as error:
        output.error(f"{argv[0]!r} cannot be run ({error.strerror}). For a script, put its interpreter in front.")
        raise SystemExit(126) from None
