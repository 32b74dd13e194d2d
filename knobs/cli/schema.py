"""`knobs schema`."""

from __future__ import annotations

import click

from knobs.cli import options, output


@options.loads_itself  # the schema helps to mend a broken file, so it reads none
@click.command()
@output.json_option
def command(as_json: bool) -> None:
    """Print the JSON Schema of knobs.toml, for editors."""
    from knobs.sources.schema import schema

    for option in filter(options.chosen, ("file", "profile", "set")):
        output.warning(f"--{option} has no effect here: the schema does not depend on the settings.")
    output.print_json(schema())
