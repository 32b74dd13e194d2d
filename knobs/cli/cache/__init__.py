"""`knobs cache`: look into the compile cache, check it, trim it and move it."""

import click

from knobs.cli.cache import bundles, listing, prune, remote, stats, verify


@click.group(
    name="cache",
    commands=[
        *(listing.ls, listing.show, stats.stats, verify.verify, prune.prune),
        *(bundles.export, bundles.import_, remote.push, remote.pull),
    ],
)
def command() -> None:
    """Inspect, check, trim, export, import, push and pull the compile cache in cache.dir."""
