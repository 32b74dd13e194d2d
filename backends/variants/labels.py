"""Words that tell a kernel's variants apart, such as `BLOCK=64 num_warps=8`."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from knobs.backends.kernels.identity import digest
from knobs.backends.variants.variant import SHORT_KEY
from knobs.backends.why.ingredients import Ingredients

_HINTS = {"tt.divisibility=16": "%16", "tt.pointer_range=32": "<2GiB"}
_MAX_NAME = 150

Words = dict[tuple[str, str], str]
"""A variant's words, by the kind of ingredient and its name."""


def _settings(made_of: Ingredients, options: Collection[str]) -> Words:
    """Return the words for a variant's constants, its knobs, and the named options."""
    tables = {
        "constant": made_of.constants,
        "option": {name: text for name, text in made_of.options.items() if name in options},
        "knob": made_of.knobs | made_of.variables,
    }
    return {(kind, name): f"{name}={text}" for kind, table in tables.items() for name, text in table.items()}


def _circumstances(made_of: Ingredients) -> Words:
    """Return the words that are worth showing only where variants differ in them."""
    words = {("global", name): f"{name}={text}" for name, text in made_of.globals.items()}
    for name, kind in made_of.signature.items():
        words["argument", name] = name + (kind if kind.startswith("=") else f":{kind}")
    for name, hints in made_of.hints.items():
        words |= {(hint, name): name + _HINTS.get(hint, f":{hint}") for hint in hints.split()}
    words["system", "triton"] = f"triton={made_of.system.get('triton', '').partition(' ')[0]}"
    if made_of.functions:
        words["system", "source"] = f"source={next(iter(made_of.functions.values()))[:6]}"
    return words


def _last_resort(made_of: Ingredients) -> Words:
    """Return the words that tell apart variants which have the same label otherwise."""
    words = {("digest", name): f"{name}={text[:6]}" for name, text in made_of.digests.items() if name != "order"}
    words |= {("system", name): f"{name}={digest(text, 6)}" for name, text in made_of.system.items()}
    options = {("option", name): f"{name}={text}" for name, text in made_of.options.items()}
    return words | options


def tell_apart(variants: Sequence[Ingredients]) -> tuple[str, list[str]]:
    """Return the constants, chosen options and knobs that all variants share; and for each, what it does not."""
    options = {name for each in variants for name in each.chosen}
    settings = [_settings(each, options) for each in variants]
    labels = _unshared([words | _circumstances(each) for words, each in zip(settings, variants, strict=True)], variants)
    alike: dict[tuple[str, str | None], list[int]] = {}
    for index, (label, each) in enumerate(zip(labels, variants, strict=True)):
        alike.setdefault((label, each.system.get("target")), []).append(index)
    for indices in alike.values():
        lookalikes = [variants[index] for index in indices]
        for index, more in zip(indices, _unshared(list(map(_last_resort, lookalikes)), lookalikes), strict=True):
            labels[index] = f"{labels[index]} {more}".strip()
    common = [word for name, word in settings[0].items() if all(words.get(name) == word for words in settings)]
    return " ".join(common), labels


def _unshared(tables: list[Words], variants: Sequence[Ingredients]) -> list[str]:
    """Return for each variant the words that not all have. A hint counts within a target, as only AMD's have some."""
    seen: dict[object, set[str | None]] = {}
    names = {name for words in tables for name in words}

    def among(name: tuple[str, str], made_of: Ingredients) -> object:
        return (name, made_of.system.get("target")) if name[0] in _HINTS else name

    for words, made_of in zip(tables, variants, strict=True):
        for name in names:
            seen.setdefault(among(name, made_of), set()).add(words.get(name))
    return [
        " ".join(word for name, word in words.items() if len(seen[among(name, made_of)]) > 1)
        for words, made_of in zip(tables, variants, strict=True)
    ]


def arguments(made_of: Ingredients) -> str:
    """Return a variant's arguments with their types and hints, such as `x:*fp16%16 n=1`."""
    words = _circumstances(made_of)
    return " ".join(
        words["argument", name] + "".join(_HINTS.get(hint, f":{hint}") for hint in made_of.hints.get(name, "").split())
        for name in made_of.signature
    )


def folder_name(made_of: Ingredients, key: str) -> str:
    """Return a name such as `sm90,num_warps=8,BLOCK=64,JPC756XO`. It is safe in a shell, and unique even when cut."""
    settings = _settings(made_of, made_of.chosen)
    settings.pop(("knob", "compilation.dump_ir"), None)  # every dump has it
    words = sorted(settings.items(), key=lambda each: each[0][0] == "constant")
    name = ",".join([made_of.system["target"], *(word for _, word in words)])
    return f"{re.sub(r'[^A-Za-z0-9_.,=+-]+', '_', name)[:_MAX_NAME]},{key[:SHORT_KEY]}"
