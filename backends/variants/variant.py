"""One compiled variant of a kernel, read from its cache entry."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from typing import Any, NamedTuple

from knobs.backends.cache.entry import GROUP, Damaged, Entry, parse_json
from knobs.backends.cache.local.store import Store
from knobs.backends.kernels import resources, targets
from knobs.backends.kernels.resources import Resources
from knobs.backends.why.ingredients import Ingredients, Table
from knobs.backends.why.nearest import NOTE

SHORT_KEY = 8

# An entry without a note does not say which options its caller chose. These are the ones that callers tune.
_TUNED = ("num_warps", "num_stages", "num_ctas", "maxnreg", "waves_per_eu", "matrix_instr_nonkdim", "kpack")
_RESULTS = ("hash", "name", "target", "triton_version", "shared", "tensordesc_meta", "extern_libs")


class Variant(NamedTuple):
    """A cached kernel: what its key was made of, what it uses of a GPU, and where it lies."""

    kernel: str
    key: str
    target: str
    made_of: Ingredients
    plain: Ingredients
    """What Triton's metadata tells: the options, the variables and the release. Stock's entries have no more."""
    resources: Resources
    seconds: float | None
    stages: tuple[str, ...]
    """The names of its stages, in the order in which they were made."""
    store: Store
    written: float

    @property
    def noted(self) -> bool:
        """Whether the entry has our note of its ingredients."""
        return self.made_of is not self.plain

    @property
    def short_key(self) -> str:
        return self.key[:SHORT_KEY]

    def files(self) -> dict[str, bytes]:
        """Return the variant's files by stage. They are read again, so that a list of variants stays small."""
        return _by_stage(_load(self.store, self.key, self.kernel))

    def to_json(self) -> dict[str, Any]:
        made_of = self.made_of
        return {
            "kernel": self.kernel,
            "key": self.key,
            "target": self.target,
            "constants": _typed(made_of.constants),
            "signature": made_of.signature,
            "hints": made_of.hints,
            "options": _typed(made_of.options),
            "knobs": made_of.knobs | made_of.variables,
            **self.resources._asdict(),
            "seconds": self.seconds,
            "stages": self.stages,
            "triton": made_of.system.get("triton"),
            "defined_at": made_of.places.get("kernel"),
            "noted": self.noted,
            "dir": self.store.root,
        }


def read(store: Store, key: str, kernel: str) -> Variant:
    """Read a variant from its entry. Raises `Damaged` or `OSError`."""
    entry, name = _load(store, key, kernel), f"{kernel}.json"
    try:
        metadata = parse_json(entry.files[name], name)
        target = targets.name_of(metadata["target"]["backend"], metadata["target"]["arch"])
    except (KeyError, TypeError):
        raise Damaged(f"{name} is not a kernel's metadata") from None
    noted = None
    with suppress(KeyError, Damaged):
        noted = Ingredients.from_json(parse_json(entry.notes[NOTE], NOTE))
    stages, shared = _by_stage(entry), metadata.get("shared")
    used = resources.of_kernel(stages, shared if isinstance(shared, int) and target != "cpu" else None)
    plain, written = _from_metadata(kernel, target, metadata), os.path.getmtime(store.path(key, name))
    return Variant(
        kernel, key, target, noted or plain, plain, used, entry.seconds or None, tuple(stages), store, written
    )


def _load(store: Store, key: str, kernel: str) -> Entry:
    """Return a kernel's checked entry with its notes. Raises `FileNotFoundError` if it is gone, or `Damaged`."""
    entry = store.load(key, f"{GROUP}{kernel}.json", notes=True)
    if entry is None:
        raise FileNotFoundError(f"{store.folder(key)} was removed while it was being read.")
    return entry


def _by_stage(entry: Entry) -> dict[str, bytes]:
    """Return an entry's files by their suffix, without the metadata."""
    return {name.rpartition(".")[2]: data for name, data in entry.files.items() if not name.endswith(".json")}


def _from_metadata(kernel: str, target: str, metadata: dict[str, Any]) -> Ingredients:
    """Return the few ingredients that Triton's own metadata tells."""
    texts = {name: str(value) for name, value in metadata.items() if name not in _RESULTS}
    return Ingredients(kernel, "", *({} for _ in Ingredients._fields[2:]))._replace(
        options={name: text for name, text in texts.items() if not name.isupper()},
        chosen={name: texts[name] for name in _TUNED if metadata.get(name) is not None},
        variables={name: text for name, text in texts.items() if name.isupper()},
        system={"target": target, "triton": str(metadata.get("triton_version"))},
    )


def _typed(table: Table) -> dict[str, Any]:
    """Return a table with each text that spells a number, a boolean or `None` turned into that."""
    return {name: _value(text) for name, text in table.items()}


def _value(text: str) -> Any:
    """Return the number, boolean or `None` that the text spells, or else the text."""
    with suppress(ValueError, RecursionError):
        number = json.loads(text, parse_constant=str)
        if type(number) in (int, float) and str(number) == text:
            return number
    return {"True": True, "False": False, "None": None}.get(text, text)
