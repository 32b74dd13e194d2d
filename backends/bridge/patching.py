"""Declares patches. Each names its target, what it expects there and, through its group, what is lost without it.

    launches = Group("launch hooks", lost="a launch takes a few percent longer")

    @launches.wrap("triton.knobs:HookChain.__call__", when=triton.has_hook_chains)
    def _skip_if_empty(original, chain, *args): ...

Declaring changes nothing. `catalog` lists the modules that declare, and the bridge activates their groups.
"""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

from knobs.backends.bridge.importing import when_imported
from knobs.backends.bridge.replacing import Changes, under_wrappers
from knobs.core.errors import KnobError, warn_after, warn_once
from knobs.namespaces import release

F = TypeVar("F", bound=Callable[..., Any])
Capability = Callable[[], bool]

_ABSENT = object()

groups: list[Group] = []
"""All declared groups, in the order in which they are activated and their listeners hear of a compile."""


class Misfit(KnobError):
    """The error for a patch whose target is not as the patch expects."""


class Stage(enum.Enum):
    """The times at which a group can be active."""

    ATTACHED = "from the first use of a knob"
    INSTALLED = "after `install()`"
    ON_DEMAND = "while it is needed"


class Patch(NamedTuple):
    """One declared change to an attribute of Triton's or torch's."""

    target: str
    """`module:name`, or `module:Class.name`."""
    apply: Callable[[Changes, Any, str], None]
    """The function that makes the change. It gets the `Changes`, the module or class, and the name in that."""
    params: Sequence[str] = ()
    """The parameters that the target must begin with, after `self`."""
    when: Capability | None = None
    """For a patch that only some releases need, the function that tells whether the installed one does."""
    is_new: bool = False
    """Whether the patch adds an attribute, so that the target need not exist."""

    def locate(self) -> tuple[Any, str]:
        """Return the owner and the name of the target. Raises `Misfit` if that is not as expected."""
        module, _, path = self.target.partition(":")
        *classes, name = path.split(".")
        try:
            owner = functools.reduce(getattr, classes, import_module(module))
        except (ImportError, AttributeError):
            owner = None
        if owner is None or (not self.is_new and inspect.getattr_static(owner, name, _ABSENT) is _ABSENT):
            raise Misfit(f"there is no {self.target}")
        if self.params:
            found = [each for each in inspect.signature(under_wrappers(owner, name)).parameters if each != "self"]
            if found[: len(self.params)] != list(self.params):
                raise Misfit(f"{self.target} takes ({', '.join(found)}), not ({', '.join(self.params)})")
        return owner, name


class Group:
    """Patches that work only together. If one does not fit, none is applied, and a warning says what is `lost`.

    An active group is applied once the program has imported the module `after`, by default that of its first patch.
    `when` tells whether the installed release has that module at all.
    """

    def __init__(
        self, name: str, *, lost: str, stage: Stage = Stage.ATTACHED, after: str = "", when: Capability | None = None
    ) -> None:
        self.name, self.lost, self.stage, self.when = name, lost, stage, when
        self.patches: list[Patch] = []
        self.is_active = False
        self.is_applied = False
        self.fault = ""
        """The reason why the group could not be applied, or empty."""
        self._after = after
        self._setups: list[Callable[[Changes], None]] = []
        self._changes = Changes()
        groups.append(self)

    @property
    def after(self) -> str:
        """The module whose import the group waits for."""
        return self._after or (self.patches[0].target.partition(":")[0] if self.patches else "triton")

    def wrap(self, target: str, params: Sequence[str] = (), when: Capability | None = None) -> Callable[[F], F]:
        """Declare a function that is called in place of the target, with the original and then the arguments."""

        def declare(wrapper: F) -> F:
            self.replace(target, params, when)(lambda original: _calling(wrapper, original))
            return wrapper

        return declare

    def replace(self, target: str, params: Sequence[str] = (), when: Capability | None = None) -> Callable[[F], F]:
        """Declare a function that gets the original and returns its replacement. That saves a call, unlike `wrap`."""

        def declare(make: F) -> F:
            def apply(changes: Changes, owner: Any, name: str) -> None:
                changes.replace(owner, name, make)

            self.patches.append(Patch(target, apply, params, when))
            return make

        return declare

    def assign(self, target: str, make: Callable[[Any], Any], *, is_new: bool = False) -> None:
        """Declare that an attribute gets the value `make(original)`. Code that has imported it by name keeps that."""

        def apply(changes: Changes, owner: Any, name: str) -> None:
            changes.assign(owner, name, make(inspect.getattr_static(owner, name, None)))

        self.patches.append(Patch(target, apply, is_new=is_new))

    def custom(self, target: str, when: Capability | None = None) -> Callable[[F], F]:
        """Declare a function that changes the target in a way of its own. It is the `apply` of a `Patch`."""

        def declare(apply: F) -> F:
            self.patches.append(Patch(target, apply, when=when))
            return apply

        return declare

    def setup(self, function: F) -> F:
        """Declare a function that runs after the patches, to add listeners and the like. It gets the `Changes`."""
        self._setups.append(function)
        return function

    def set_active(self, is_active: bool) -> None:
        """Apply the group, now or once its module is imported; or put back all that it has changed."""
        if is_active == self.is_active:
            return
        self.is_active = is_active
        if is_active and self.after == "triton":  # The bridge attaches as that import ends: no later mark would come.
            warn_after(self._apply)
        elif is_active:
            self._changes.on_undo(when_imported(self.after, lambda: warn_after(self._apply)))
        else:
            self.is_applied = False
            self._changes.undo()

    def _apply(self) -> None:
        """Apply the patches and run the setups. If one fails, undo them all, set `fault` and warn once."""
        try:
            for patch in self.patches:
                if patch.when is None or patch.when():
                    patch.apply(self._changes, *patch.locate())
            for setup in self._setups:
                setup(self._changes)
        except Exception as error:
            self._changes.undo()
            self.fault = str(error) if isinstance(error, Misfit) else f"{type(error).__name__}: {error}"
            what = f"A part of knobs does not fit Triton {release.full_version()} or this torch"
            warn_once(("misfit", self.name), f"{what}, so {self.lost} ({self.fault}).")
        else:
            self.is_applied = True


def _calling(wrapper: Callable[..., Any], original: Any) -> Callable[..., Any]:
    """Return a function that calls `wrapper` with `original` in front of its own arguments."""

    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return replacement
