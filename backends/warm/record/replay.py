"""Compiles recorded variants for one target by the JIT's own path, so that the keys are the ones it will ask for."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NoReturn

from knobs.backends.adapters import triton
from knobs.backends.cache import FileCacheManager
from knobs.backends.cache.local import cache_folders
from knobs.backends.cache.remote import uploads
from knobs.backends.kernels import front_end, targets
from knobs.backends.kernels.compiling import Busy, Compile
from knobs.backends.kernels.identity import triton_build
from knobs.backends.kernels.snapshot import Snapshot
from knobs.backends.kernels.source_key import hash_of_output
from knobs.backends.warm.record import modules, tuners
from knobs.backends.warm.record.rebuilding import Functions, forms_of, is_edited, unchanged
from knobs.backends.warm.record.record_file import Line
from knobs.backends.warm.record.report import (
    BUSY,
    COMPILED,
    FAILED,
    PRESENT,
    REJECTED,
    Compiled,
    Interface,
    Needs,
    Outcome,
)
from knobs.backends.warm.record.values import Irreproducible, decode, resolve
from knobs.backends.workers.absent_device import AbsentDevice
from knobs.core import blocks, registry, rules, transfer
from knobs.core.errors import KnobError, KnobWarning
from knobs.namespaces import cache, release, runtime

_REJECTIONS = ("CompileTimeAssertionFailure", "OutOfResources", "PTXASError")  # what Triton's autotuner passes over
SET_HERE = ("cache.on_miss", "cache.manager_class", "runtime.backend")
"""The knobs that a `Replayer` sets for its own work."""

Purpose = Literal["kernels", "kernels and modules", "keys", "preload"]


class _Asked(BaseException):
    """Ends a compile at its look-up. Its argument is the key."""


class _AskingOnly(FileCacheManager):
    """A cache manager that ends each compile at its look-up, to show the key."""

    def get_group(self, filename: str) -> NoReturn:
        raise _Asked(self.key)


class Replayer:
    """Compiles variants for one target. It takes over the process: modules that it imports see that as their device."""

    def __init__(self, target: str, purpose: Purpose) -> None:
        self._target, self._backend, self._purpose = target, targets.backend_of(target), purpose
        self._fixed = {slot.name: slot.default().setting() for slot in transfer.not_for_workers()}
        if purpose != "preload":
            self._fixed["cache.on_miss"] = "compile"
        self._callers = {slot.name for slot in registry.slots() if slot.top().origin != "default"}
        self._last: tuple[str, list[Functions], list[str]] = ("", [], [])
        cache.record, runtime.interpret, runtime.backend = None, False, "cpu" if target == "cpu" else "auto"
        Compile.is_live = False
        self._driver = triton.driver() if target == "cpu" else AbsentDevice(target)

    def warm(self, definition: Line, variant: Line, waits: bool) -> Outcome:
        """Bring one variant into the cache, and return how that went. It does not raise.

        Unless it `waits`, the outcome is `BUSY` if another process is compiling the variant.
        """
        notes: list[str] = []
        found: list[Compiled] = []
        needs, problem = None, ""
        Compile.waits_for_others = waits
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", KnobWarning)
            try:
                status, needs = self._warm(definition, variant, notes, found)
            except Busy:
                status = BUSY
            except tuners.Outdated as error:
                status, problem = FAILED, str(error)
            except Irreproducible as error:
                status, problem = FAILED, f"cannot be reproduced: {error}"
            except Exception as error:
                refused = self._purpose == "preload" and isinstance(error, KnobError) and cache.on_miss == "error"
                rejected = variant.get("autotune") == "candidate" and (refused or type(error).__name__ in _REJECTIONS)
                status, problem = REJECTED if rejected else FAILED, f"{type(error).__name__}: {_gist(error)}"
            uploads.finish()  # They may warn too, and an idle worker is simply killed.
        if self._purpose == "preload":  # This is the machine that launches, so it may differ from the record's.
            notes.clear()
        notes += [str(warning.message) for warning in caught if issubclass(warning.category, KnobWarning)]
        return Outcome(status, problem, notes, kernels=() if problem else tuple(found), needs=needs)

    def keys(self, definition: Line, variant: Line) -> Outcome:
        """Return the keys that `warm` would fill, without compiling."""
        found, problem = [], ""
        try:
            forms = self._forms(definition, variant)[0]
            with self._knobs(variant, [], None), cache.scope(manager_class=_AskingOnly):
                for functions in forms:
                    try:
                        self._compile_or_explain(functions, variant)
                    except _Asked as asked:
                        found.append(str(asked))
        except Exception as error:
            problem = _gist(error)
        return Outcome(PRESENT if found else FAILED, problem, [], tuple(found))

    def _forms(self, definition: Line, variant: Line) -> tuple[Sequence[Functions | None], list[str]]:
        """Return the kernel's forms to compile, and notes. `None` stands for the front end's output in the variant."""
        self._select_device()
        if self._can_use_output(definition, variant):
            return [None], []
        try:
            return self._rebuilt_forms(definition)
        except Irreproducible as error:
            raise _with_advice(error, variant) from None

    def _can_use_output(self, definition: Line, variant: Line) -> bool:
        """Return whether the variant holds its front end's output, and that may be compiled here.

        A direct key claims what the front end makes under this Triton and these knobs, so both must be the record's.
        Any other key is the output's own digest, and is never wrong.
        """
        if "output" not in variant or variant["target"] != self._target or is_edited(definition):
            return False
        if not variant["output"]["hash"]:
            return True
        is_same_release = definition["triton"].partition(" ")[0] == release.full_version()
        with self._knobs(variant, [], None) as as_recorded:
            return as_recorded and is_same_release

    def _rebuilt_forms(self, definition: Line) -> tuple[list[Functions], list[str]]:
        """Return a definition's forms and notes. The latest are remembered, since variants come in runs."""
        if self._last[0] != definition["definition"]:
            quick = unchanged(definition) if self._purpose == "preload" else None
            forms, remarks = ([quick], []) if quick else forms_of(definition)
            self._last = (definition["definition"], forms, remarks)
        self._select_device()  # again, since a module may have chosen one
        return self._last[1:]

    def _warm(self, definition: Line, variant: Line, notes: list[str], found: list[Compiled]) -> tuple[str, Needs]:
        """Compile a variant, and return its status and what it needs of a card. Add to `notes` and `found`."""
        self._check_origin(definition, variant, notes)
        if self._purpose != "preload":
            self._select_device()
            notes += tuners.check(definition, variant.get("tuner", {}))
        forms, remarks = self._forms(definition, variant)
        hits: list[bool] = []

        def listen(
            *, src: triton.Source, metadata: Any, metadata_group: dict[str, str], cache_hit: bool, **_: object
        ) -> None:
            hits.append(cache_hit)
            found.append(Compiled(metadata["hash"], dict(metadata_group), Interface.of(src)))

        with self._knobs(variant, notes, listen) as as_recorded:
            kernel = self._compile_or_explain(forms[0], variant)
            hashes = [kernel.hash]
            if self._purpose == "kernels and modules":
                notes += modules.build_for(kernel, self._driver)
            for functions in forms[1:]:
                with contextlib.suppress(Exception):  # The form that the program used is in the cache.
                    hashes.append(self._compile(functions, variant).hash)
        notes += [*remarks, *(forms[0].notes if forms[0] else ())]
        if cache_folders.private_stores():
            raise KnobError(f"{cache.dir} (cache.dir) cannot be written to, so the kernel was not kept.")
        expected = variant.get("hash", hashes[0])
        if definition["triton"] != triton_build():
            notes.append(
                f"The record was taken with Triton {definition['triton']}, and this is {triton_build()}. "
                "The cache serves only this one; wheels for different Pythons are different builds."
            )
        elif variant["target"] == self._target and as_recorded and not is_edited(definition):
            _check_front_end(kernel, variant)
            if not remarks and expected not in hashes:
                notes.append(
                    "The key is not the one that the recorded program asked for. A tool, the processor, a hook or "
                    "(for AMD before Triton 3.9) Triton's folder differs; `knobs why` on that machine says which."
                )
        return PRESENT if all(hits) else COMPILED, Needs.of(kernel)

    def _select_device(self) -> None:
        """Make our driver the active one again. An imported module may have set another."""
        triton.drivers().set_active(self._driver)

    def _check_origin(self, definition: Line, variant: Line, notes: list[str]) -> None:
        """Note a direct compile that was recorded for another target. Refuse Inductor's for another backend."""
        if "source" not in variant or variant["target"] == self._target:
            return
        generated = any(each["module"].startswith("torch._inductor") for each in definition["functions"][:1])
        if generated and targets.backend_of(variant["target"]) != self._backend:
            raise Irreproducible(f"Inductor wrote it for {variant['target']}, and writes other kernels for this target")
        notes.append(
            f"A direct triton.compile for {variant['target']} (such as Inductor's) was repeated as it was; "
            f"for {self._target} its caller may choose otherwise."
        )

    @contextlib.contextmanager
    def _knobs(self, variant: Line, notes: list[str], listener: Any) -> Iterator[bool]:
        """Apply the variant's knobs where the caller set none. Yield whether they are then all as recorded."""
        values: dict[str, Any] = {
            entry.name: entry.source.slot.default().setting()  # An imported module has set it.
            for entry in Snapshot().key
            if entry.name not in self._callers and entry.source.origin != "default"
        }
        recorded, for_kernel = {}, rules.applied(variant["variant"], used=False)
        with for_kernel:
            callers = self._callers | {slot.name for slot in registry.slots() if slot.top().pattern is not None}
        for name, text in variant["knobs"].items():
            try:
                slot = registry.find(name)
                if not (slot.in_key and slot.backend in (None, self._backend)):
                    continue
                recorded[slot] = text
                if slot.name not in callers:
                    if text is None:
                        raise KnobError("Its value has no text, or holds a password.")
                    text = _relocated(text) if name in variant.get("contents", ()) else text
                    values[name] = slot.parse(text, "the record") if text else slot.knob.accept(None, name)
            except KnobError as error:
                raise Irreproducible(f"the recorded knob {name} cannot be applied; set it yourself. {error}") from None
        with blocks.scope({**values, **self._fixed, "compilation.listener": listener}):
            with for_kernel:
                now = {entry.source.slot: entry.text for entry in Snapshot(self._backend).key}
                differing = [slot.name for slot in {*now, *recorded} if not _same(slot, now, recorded, variant)]
            notes += [f"{name} is not as it was recorded, so the keys are not either." for name in sorted(differing)]
            yield not differing

    def _compile_or_explain(self, functions: Functions | None, variant: Line) -> Any:
        """Compile one form. If that fails for what the record lacks, raise `Irreproducible` and say so."""
        try:
            return self._compile(functions, variant)
        except Exception as error:
            if functions is None:
                raise
            if functions.gaps:
                raise _with_advice(Irreproducible(functions.gaps[0]), variant) from None
            if isinstance(error, Irreproducible):
                raise _with_advice(error, variant) from None
            raise

    def _compile_output(self, variant: Line) -> Any:
        """Compile the front end's output that the variant holds."""
        held = variant["output"]
        source_hash = held["hash"] or hash_of_output(held["interface"]["name"], front_end.digest_of(held["text"]))
        source = front_end.source_from(held["text"], held["interface"], source_hash)
        options = {name: decode(data, [].__getitem__) for name, data in held["options"].items()}
        return triton.compiler().compile(source, target=self._driver.get_current_target(), options=options)

    def _compile(self, functions: Functions | None, variant: Line) -> Any:
        """Compile one form of a variant as it was recorded, and return the kernel. Raises `Irreproducible`."""
        if functions is None:
            return self._compile_output(variant)

        def values(table: dict[Any, Any], what: str) -> dict[str, Any]:
            made = {}
            for name, data in table.items():
                try:
                    made[name] = decode(data, functions)
                except Irreproducible as error:
                    raise Irreproducible(f"{what} {name}: {error}") from None
            return made

        options, target = values(variant["options"], "option"), self._driver.get_current_target()
        match variant:
            case {"arguments": dict(arguments)}:
                return _warm_up(functions(0), values(arguments, "argument"), options)
            case {"source": {"file": str(name), "text": str(text)}}:
                with tempfile.TemporaryDirectory() as folder:
                    path = os.path.join(folder, os.path.basename(name))
                    with open(path, "w", encoding="utf-8") as file:
                        file.write(text)
                    return triton.compiler().compile(path, target=target, options=options)
            case {"source": {"class": str(name), **fields}}:
                given = values(fields, "its")
                source = resolve(name)(functions(0), given["signature"], given["constants"], given["attrs"])
                return triton.compiler().compile(source, target=target, options=options)
        raise Irreproducible("the line has neither arguments nor a source")


def _with_advice(error: Irreproducible, variant: Line) -> Irreproducible:
    """Return the error, with a sentence on what can still be warmed if the variant holds its front end's output."""
    if "output" not in variant:
        return error
    return Irreproducible(f"{error}. So it can be warmed only for {variant['target']}, and as it was recorded")


def _check_front_end(kernel: Any, variant: Line) -> None:
    """Raise unless the kernel was made of the IR that the recorded program's front end made."""
    source = kernel.asm.get("source")
    if source is not None and "front_end" in variant and front_end.digest_of(source) != variant["front_end"]:
        raise Irreproducible(
            "Triton's front end makes other IR of it here than in the recorded program, which would not use this "
            "binary. Something that it reads differs, such as a variable, a file or a module's setting"
        )


def _relocated(path: str) -> str:
    """Find a file of an installed package here, such as the ptxas of torch that Inductor selects."""
    _, found, inner = path.rpartition("-packages/")
    candidates = [os.path.join(root, inner) for root in sys.path] if found else []
    return next(filter(os.path.exists, [path, *candidates]), path)


def _same(slot: Any, now: dict[Any, str], recorded: dict[Any, str | None], variant: Line) -> bool:
    """Return whether a knob is now as it was recorded."""
    if slot.name in variant.get("contents", ()):
        return bool(now.get(slot) == variant["contents"][slot.name])
    if slot not in recorded:
        return bool(slot.top().origin == "default")
    return (slot.knob.to_env(slot.top().setting()) or (None,))[0] == (recorded[slot] or None)


def _warm_up(function: Any, arguments: dict[str, Any], options: dict[str, Any]) -> Any:
    """Compile a function for these arguments as a launch would, without launching it."""
    unknown = arguments.keys() - function.signature.parameters.keys()
    if unknown:
        raise Irreproducible(f"the kernel no longer has the argument {min(unknown)}")
    bound = inspect.BoundArguments(function.signature, arguments)
    function.pre_run_hooks.clear()  # They expect real tensors.
    try:
        return function.run(*bound.args, grid=(1,), warmup=True, **bound.kwargs, **options)
    finally:
        function.device_caches.clear()


def _gist(error: BaseException) -> str:
    """Return an error's point in a few lines.

    A compile error has that after a long quote of source, or in its cause.
    """
    while error.__cause__ is not None and type(error).__name__ == "CompilationError":
        error = error.__cause__
    lines = [line.strip() for line in str(getattr(error, "error_message", None) or error).splitlines() if line.strip()]
    return " ".join(lines[:4])[:400]
