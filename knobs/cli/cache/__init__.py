"""`knobs cache`: look into the compile cache, check it, trim it and move it."""

import click

from knobs.cli.cache import bundles, listing, prune, stats, verify


@click.group(
    name="cache",
    commands=[listing.ls, listing.show, stats.stats, verify.verify, prune.prune, bundles.export, bundles.import_],
)
def command() -> None:
    """Inspect, check, trim, export and import the compile cache in cache.dir."""
