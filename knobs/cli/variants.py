"""What `knobs cache show` finds and prints."""

from __future__ import annotations

import itertools
import os
import re
import sys
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from knobs.backends.cache.local.store import Store
from knobs.backends.variants import finding, labels, stages
from knobs.backends.variants.finding import Listed
from knobs.backends.variants.variant import Variant
from knobs.cli import output
from knobs.cli.output import Styled
from knobs.core.errors import KnobError, did_you_mean

_NUMBERS = ("registers", "spills", "shared", "compile")
UNNOTED = "Entries that were compiled without `knobs run` or knobs.install() do not say what their constants were."


def show(stores: list[Store], asked: str | None, targets: Collection[str], stage: str | None, as_json: bool) -> None:
    """Carry out `knobs cache show`. `asked` is a kernel's name, a pattern or the start of a key."""
    roots = ", ".join(store.root for store in stores)
    everything = finding.listing(stores)
    named = [each for each in everything if asked is None or fnmatchcase(each.kernel, asked)]
    entries = named or (finding.listing(stores, asked) if asked else [])
    if asked is not None and not entries:
        hint = did_you_mean(asked, {each.kernel for each in everything}, "`knobs cache show` lists them all.")
        raise KnobError(f"No kernel is named {asked!r} in {roots}, and no kernel's key starts so. {hint}")
    variants = read(entries) if named or not entries else [finding.only(entries, asked or "")]
    variants = [each for each in variants if not targets or each.target in targets]
    if stage is not None:
        if not variants:
            for_target = " for that target" if targets else ""
            raise KnobError(f"{roots} has no readable variant of {asked!r}{for_target}.")
        chosen = finding.only([Listed(each.store, each.key, each.kernel) for each in variants], asked or "")
        _print_stage(chosen, stage.lower().lstrip("."), as_json)
    elif as_json:
        output.print_json([each.to_json() for each in variants])
    elif not variants:
        output.echo(f"No {'matching ' if entries else ''}kernels in {roots}.")
    elif named:
        _print_kernels(variants)
    else:
        _print_one(variants[0])


def read(entries: Sequence[Listed]) -> list[Variant]:
    """Read the variants of these entries, with a progress bar."""
    with output.progress("Reading", len(entries)) as advance:
        return finding.read_all(entries, advance)


def amount(number: int | None) -> str:
    """Return a number as text, or `-` if it is not known."""
    return "-" if number is None else str(number)


def _numbers(variant: Variant) -> tuple[object, ...]:
    """Return a variant's cells for the columns in `_NUMBERS`."""
    used = variant.resources
    spills = Styled(amount(used.spills), "warn" if used.spills else "")
    return amount(used.registers), spills, amount(used.shared), variant.seconds and output.duration(variant.seconds)


def _location(variant: Variant) -> str:
    """Return the file and line that define a variant's kernel, from the working folder."""
    return variant.made_of.places.get("kernel", "").removeprefix(f"{os.getcwd()}/")


def _in_natural_order(text: str) -> list[object]:
    """Return a sort key by which `BLOCK=32` comes before `BLOCK=128`."""
    return [(len(part), part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", text))]


def _print_kernels(variants: list[Variant]) -> None:
    """Print a table of variants for each kernel."""

    def kernel(variant: Variant) -> tuple[str, str]:
        return variant.kernel, variant.made_of.module

    for index, (_, members) in enumerate(itertools.groupby(sorted(variants, key=kernel), kernel)):
        group = list(members)
        common, own = labels.tell_apart([each.made_of for each in group])
        newest = max(group, key=lambda each: each.written)
        output.echo(
            "\n" if index else "", Styled(newest.kernel, "name"), Styled(f"  {_location(newest)}".rstrip(), "dim")
        )
        if common:
            output.echo(f"all with {common}")
        rows = sorted(zip(group, own, strict=True), key=lambda row: _in_natural_order(f"{row[0].target} {row[1]}"))
        output.table(
            ("key", "target", *_NUMBERS, "variant" if any(own) else ""),
            [(each.short_key, each.target, *_numbers(each), label) for each, label in rows],
            right=_NUMBERS,
        )
    if not all(each.noted for each in variants):
        output.echo("\n", Styled(UNNOTED, "dim"))


def _print_one(variant: Variant) -> None:
    """Print all that is known of one variant."""
    made_of = variant.made_of
    options = {name: text for name, text in made_of.options.items() if name in ("num_warps", "num_stages")}
    tables = {"constants": made_of.constants, "options": options | made_of.chosen}
    tables["knobs"] = made_of.knobs | made_of.variables
    rows = [
        ("kernel", Styled(variant.kernel, "name")),
        ("defined at", _location(variant)),
        ("folder", variant.store.folder(variant.key)),
        *made_of.system.items(),
        ("arguments", labels.arguments(made_of)),
        *((title, " ".join(map("=".join, table.items()))) for title, table in tables.items()),
        *zip(_NUMBERS, _numbers(variant), strict=True),
        ("stages", " ".join(stages.names(variant))),
    ]
    output.table((), [row for row in rows if row[1]])
    if not variant.noted:
        output.echo(Styled(UNNOTED, "dim"))


def _print_stage(variant: Variant, stage: str, as_json: bool) -> None:
    """Print one stage of a variant. A binary stage raises `KnobError`, unless it goes to a file or pipe."""
    data = stages.content(variant, stage)
    if stage in stages.BINARIES and (as_json or sys.stdout.isatty()):
        raise KnobError(f"The stage {stage} is binary. Send it to a file, without --json: > {variant.kernel}.{stage}")
    if as_json:
        output.print_json([variant.to_json() | {"stage": stage, "text": data.decode(errors="replace")}])
    elif sys.stdout.isatty():
        output.echo(data.decode(errors="replace").expandtabs().removesuffix("\n"))
    else:  # The very bytes, so that the copy can override the kernel.
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
