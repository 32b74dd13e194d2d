"""`knobs diff`: two variants, or the variants of two caches."""

from __future__ import annotations

import os
import shlex
import tempfile
from collections import Counter
from typing import Any, NamedTuple

import click

from knobs.backends.cache import bundle
from knobs.backends.cache.entry import is_key
from knobs.backends.cache.local import cache_folders
from knobs.backends.cache.local.store import Store
from knobs.backends.kernels.cards import target_of
from knobs.backends.variants import finding, ir_diff, labels, pairing, stages
from knobs.backends.variants.finding import Listed
from knobs.backends.variants.pairing import RESOURCES, Pair
from knobs.backends.variants.variant import Variant
from knobs.cli import output, variants
from knobs.cli.output import Styled
from knobs.core.errors import KnobError

_LINE_STYLES = {"-": "bad", "+": "good", "@": "name"}
_GUESSED = (
    "Entries that were compiled without `knobs run` or knobs.install() do not name their constants, "
    "so they are matched by their arguments and the likeness of their IR."
)


class _Side(NamedTuple):
    """One argument of the command, with the entries that it names."""

    name: str
    entries: list[Listed]
    is_key: bool


@click.command()
@click.argument("a", type=click.Path())
@click.argument("b", type=click.Path())
@click.option("--fail-on", type=click.Choice(RESOURCES), multiple=True, help="Exit with 1 on a rise. May be repeated.")
@click.option("--stage", metavar="NAME", help="Of two keys, compare this stage, not the first that differs.")
@click.option("--target", "targets", multiple=True, help="Of two caches, only kernels for this target or card.")
@output.json_option
def command(
    a: str,
    b: str,
    fail_on: tuple[str, ...],
    stage: str | None,
    targets: tuple[str, ...],
    as_json: bool,
) -> None:
    """Compare two variants of a kernel, or two cache folders or bundles. No GPU is needed.

    A variant is named by the start of its key: KEY in cache.dir and its layers, or FOLDER/KEY, or BUNDLE/KEY.
    """
    old, new = _side(a), _side(b)
    if old.is_key != new.is_key:
        raise click.UsageError(f"Only one of {a!r} and {b!r} is a key. Give two keys, or two folders or bundles.")
    if stage is not None and not old.is_key:
        raise click.UsageError("--stage needs two keys, such as FOLDER/KEY.")
    if old.is_key:
        pair = Pair(finding.only(old.entries, a), finding.only(new.entries, b))
        _two_variants(pair, stage and stage.lower().lstrip("."), as_json)
        judged = {resource: [pair] for resource in RESOURCES}
    else:
        judged = _two_caches(old, new, set(map(target_of, targets)), fail_on, as_json)
    for resource in fail_on:
        if not any(None not in pair.amounts(resource) for pair in judged[resource]):
            why = "kernels for the CPU have no such figure" if judged[resource] else "no kernel is in both for one GPU"
            raise KnobError(f"--fail-on {resource} has nothing to judge: {why}. Warm one record into both, for a GPU.")
    risen = Counter(resource for resource in RESOURCES for pair in judged[resource] if resource in pair.rises(fail_on))
    if risen:
        raise KnobError(", ".join(f"{resource} rose in {_count(count)}" for resource, count in risen.items()) + ".")


def _side(name: str) -> _Side:
    """Find the entries that an argument names: all of a folder or bundle, or those whose key starts so."""
    path = os.path.expanduser(name).rstrip("/") or name
    parent, key = os.path.split(path)
    if os.path.exists(path) and not is_key(key):
        entries = finding.listing([_store(path)])
        if not entries:
            raise KnobError(f"{name} holds no compiled kernel. Name a folder that was cache.dir, or a bundle.")
        return _Side(name, entries, is_key=False)
    if os.path.exists(parent or path):
        stores = [_store(parent or os.curdir)]
    else:
        stores = [] if parent else [*cache_folders.with_destinations(), *cache_folders.layers()]
    entries = finding.listing(stores, key) if key else []
    if not entries:
        where = f" in {parent or ', '.join(store.root for store in stores)}" if stores else ""
        raise KnobError(f"{name!r} is no folder, no bundle, and no key of a kernel{where}. See `knobs cache show`.")
    return _Side(name, entries, is_key=True)


def _store(path: str) -> Store:
    """Open a cache folder, or unpack a bundle into a folder that lasts until the command ends."""
    if os.path.isdir(path):
        return Store(os.path.abspath(path))
    if not os.path.isfile(path):
        raise KnobError(f"{path} is not a regular file. Name a folder or a bundle.")
    return bundle.unpack(path, click.get_current_context().with_resource(tempfile.TemporaryDirectory(prefix="knobs-")))


def _count(number: int) -> str:
    """Return a count with its noun: `1 variant`, `2 variants`."""
    return output.counted(number, "variant")


def _amounts(pair: Pair, resource: str) -> Styled:
    """Return the cell that shows how much of a resource a pair uses, before and after."""
    before, after = map(variants.amount, pair.amounts(resource))
    rise = pair.rise(resource)
    text = before if before == after else f"{before} → {after}"
    if not rise:
        return Styled(text, "")
    return Styled(text, "bad" if rise > 0 else "good")


def _to_json(pair: Pair, stage: str | None) -> dict[str, Any]:
    return {
        "kernel": pair.after.kernel,
        "target": pair.after.target,
        "before": pair.before.to_json(),
        "after": pair.after.to_json(),
        "changes": [change._asdict() for change in pair.changes()],
        "rises": pair.rises(),
        "stage": stage,
    }


def _two_variants(pair: Pair, asked: str | None, as_json: bool) -> None:
    """Print how two variants differ, with a diff of the stage `asked` or of the first that differs."""
    differing = list(ir_diff.differing_stages(*pair))
    stage = asked or next(iter(differing), None)
    lines = []
    if asked in stages.BINARIES:
        raise KnobError(f"The stage {asked} is binary. Compare sass, amdgcn or c.")
    if stage and stage not in stages.BINARIES:
        lines = ir_diff.unified(stages.content(pair.before, stage), stages.content(pair.after, stage), stage)
    if as_json:
        output.print_json(_to_json(pair, stage) | {"stages": differing, "diff": lines})
        return
    for sign, each in zip(("---", "+++"), pair, strict=True):
        output.echo(Styled(f"{sign} {each.short_key}", _LINE_STYLES[sign[0]]), f"  {each.kernel}  {each.target}")
    unexplained = "the same" if pair.before.key == pair.after.key else "differs in what the entries do not record"
    reasons = [change.text for change in pair.changes()] or [unexplained]
    rows: list[tuple[str, object]] = [("" if index else "key", text) for index, text in enumerate(reasons)]
    rows += [(name, _amounts(pair, name)) for name in RESOURCES if pair.amounts(name) != (None, None)]
    output.table((), [*rows, ("code", f"differs in {', '.join(differing)}" if differing else "the same")])
    if lines:
        output.echo("\n", Styled(f"{stage}, without locations", "bold"))
    elif asked:
        output.echo(f"\nThe stage {asked} is the same.")
    for line in lines:
        output.echo(Styled(line, _LINE_STYLES.get(line[0], "")))


def _two_caches(
    old: _Side, new: _Side, targets: set[str], watched: tuple[str, ...], as_json: bool
) -> dict[str, list[Pair]]:
    """Pair the variants of two caches and print how they differ. Return, by resource, the pairs to judge."""
    before, after = variants.read(old.entries), variants.read(new.entries)
    unread = len(old.entries) + len(new.entries) - len(before) - len(after)
    before, after = ([each for each in side if not targets or each.target in targets] for side in (before, after))
    pairs, gone, added = pairing.pair_up(before, after)
    pairs.sort(key=lambda pair: pair.harm(watched), reverse=True)
    against = {each.key: pairing.with_worst(each, before) for each in added}
    rises = {key: {name: pair for name, pair in by.items() if pair.rise(name) > 0} for key, by in against.items()}
    first: dict[str, str | None] = {}  # by the key in `new`
    with output.progress("Comparing", len(pairs)) as advance:
        for pair in pairs:
            first[pair.after.key] = next(ir_diff.differing_stages(*pair), None)
            advance()
    if as_json:
        alone = {
            "only_before": [each.to_json() for each in gone],
            "only_after": [each.to_json() | {"rises": list(rises[each.key])} for each in added],
        }
        output.print_json({"pairs": [_to_json(pair, first[pair.after.key]) for pair in pairs], **alone})
    else:
        _print_pairs(pairs, first, _labels(after))
        _print_alone(old.name, gone, _labels(before), {})
        _print_alone(new.name, added, _labels(after), rises)
        if not all(each.noted for each in (*before, *after)):
            output.echo(Styled(_GUESSED, "dim"))
        worst = next((pair for pair in pairs if pair.rises() or first[pair.after.key]), None)
        if worst:
            keys = (os.path.join(side.name, each.short_key) for side, each in zip((old, new), worst, strict=True))
            output.echo(Styled(f"To see the IR: {shlex.join(['knobs', 'diff', *keys])}", "dim"))
    if unread and watched:
        raise KnobError(f"--fail-on cannot judge {_count(unread)} that could not be read. Warm again.")
    return {name: [*pairs, *(by[name] for by in against.values() if name in by)] for name in RESOURCES}


def _labels(everything: list[Variant]) -> dict[str, str]:
    """Return, by key, the text that tells a variant from the others of its kernel."""
    kernels: dict[str, list[Variant]] = {}
    for each in everything:
        kernels.setdefault(each.kernel, []).append(each)
    return {
        each.key: label
        for group in kernels.values()
        for each, label in zip(group, labels.tell_apart([each.made_of for each in group])[1], strict=True)
    }


def _print_pairs(pairs: list[Pair], first: dict[str, str | None], label: dict[str, str]) -> None:
    """Print the table of the pairs that differ, and the totals. By key, `first` has the first stage that differs."""
    reasons = Counter(
        each.text for pair in pairs for each in pair.changes() if each.kind in ("triton", "tools", "knob")
    )
    for text, count in reasons.most_common():
        output.echo(text, Styled(f"  ({_count(count)})" if count < len(pairs) else "", "dim"))
    listed = [pair for pair in pairs if first[pair.after.key] or any(map(pair.rise, RESOURCES))]
    if listed:
        rows = [
            (
                Styled(pair.after.kernel, "name"),
                pair.after.target,
                *(_amounts(pair, resource) for resource in RESOURCES),
                first[pair.after.key],
                f"{pair.before.short_key} {pair.after.short_key}",
                label[pair.after.key],
            )
            for pair in listed
        ]
        last_header = "variant" if any(row[-1] for row in rows) else ""
        headers = ("kernel", "target", *RESOURCES, "differs from", "keys", last_header)
        output.table(headers, rows, right=RESOURCES)
    worse = sum(bool(pair.rises()) for pair in pairs)
    better = sum(any(map(pair.rise, RESOURCES)) for pair in pairs) - worse
    output.echo(
        f"{_count(len(pairs))} in both: {worse} with a rise, {better} with only a fall, "
        f"{sum(map(bool, first.values()))} with other code."
    )


def _print_alone(name: str, alone: list[Variant], label: dict[str, str], rises: dict[str, dict[str, Pair]]) -> None:
    """Print the variants that only one side has. `rises` has, by key, where one exceeds its kernel's old ones."""
    rows = []
    for each in alone:
        risen = [f"{resource} {_amounts(pair, resource).text}" for resource, pair in rises.get(each.key, {}).items()]
        rows.append((each.kernel, each.target, each.short_key, label[each.key], Styled(", ".join(risen), "bad")))
    if rows:
        output.echo("\n", Styled(f"Only in {name}:", "warn"))
        output.table((), rows)
