"""Knobs that hold functions. They have no variable, and scopes undo them like any other knob."""

from __future__ import annotations

from knobs.core import observers, state
from knobs.core.declaration import GetType, SetType
from knobs.core.descriptor import env_base
from knobs.core.errors import Invalid, KnobValueError
from knobs.core.lean import TYPE_CHECKING, Generic, TypeVar
from knobs.core.slots import caller, slot_of
from knobs.core.state import Write

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from typing_extensions import Unpack

    from knobs.core.declaration import Options
    from knobs.core.slots import Slot

F = TypeVar("F", bound="Callable[..., Any]")


def function_name(function: Any) -> str:
    """Return the module and name of a function, or of a callable object's class."""
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}.{named.__qualname__}"


class HookChain(Generic[F]):
    """Functions that are called one after the other; last first if `reversed`."""

    # The `__dict__` holds what any program may see, so that a proxy of another class can share it.
    __slots__ = ("__dict__", "__weakref__", "_base", "_log", "_proxy", "_slot")

    def __init__(self, reversed: bool = False) -> None:
        self.calls: list[F] = []
        self.reversed = reversed
        self._slot: Slot | None = None  # the knob whose scopes own the changes
        self._base: list[F] = []
        self._log: list[tuple[state.Block, F, bool]] = []
        self._proxy: Any = None

    def add(self, func: F) -> None:
        """Add a function, unless the chain has it. The enclosing scope or `local` undoes that."""
        if not callable(func):
            raise KnobValueError(f"{func!r} cannot be added to a hook chain: it is not callable. Add a function.")
        self._change(func, True)

    def remove(self, func: F) -> None:
        """Remove a function, if the chain has it. The enclosing scope or `local` undoes that."""
        self._change(func, False)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        for call in self.calls[:: -1 if self.reversed else 1]:
            call(*args, **kwargs)

    def __repr__(self) -> str:
        return f"HookChain({self.calls})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("add", "remove")}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        HookChain.__init__(self)
        vars(self).update(attributes)

    def _change(self, func: F, present: bool) -> None:
        """Add or remove `func`, and log the change with the block that must undo it."""
        slot = self._slot
        if slot is not None and slot._attaches:
            state.using()
        block = None if slot is None else slot._owning_local()
        if slot is not None and block is not None:
            present_chain = slot.read()
            if isinstance(present_chain, HookChain) and self in (present_chain, slot._chain):
                self._local(slot, block, present_chain, func, present)
                return
        with state.lock:
            owner = None if slot is None else slot._owning_scope()
            if owner is not None:
                if not self._log:
                    self._base = list(self.calls)
                self._log.append((owner, func, present))
                owner.written[self] = None
            _apply(self.calls, func, present)
        if slot is not None:
            observers.notify(slot)

    @staticmethod
    def _local(slot: Slot, block: state.Block, chain: HookChain[F], func: F, present: bool) -> None:
        """Make a change inside a `local` that names the knob, on a chain of that block's own."""
        source = slot.top()
        if source.origin != "local" or source._write is None or source._write.owner is not block:
            chain = chain._copy(slot)
            slot._commit_local(Write(chain, caller()), block)
        _apply(chain.calls, func, present)
        observers.notify(slot)

    def _drop(self, owner: state.Block) -> Slot | None:
        """Undo the changes that the scope `owner` made. Return the chain's slot."""
        self._log = [entry for entry in self._log if entry[0] is not owner]
        calls = list(self._base)
        for _, func, present in self._log:
            _apply(calls, func, present)
        self.calls[:] = calls
        return self._slot

    def _copy(self, slot: Slot) -> HookChain[F]:
        """Return a new chain with the same functions, which belongs to `slot`."""
        copy: HookChain[F] = HookChain(self.reversed)
        copy.calls = list(self.calls)
        copy._slot = slot
        return copy


def proxy_of(chain: HookChain[Any], make: Callable[[], Any] | None = None) -> Any:
    """Return the object of another class that shares its attributes with `chain`. `make` builds it at first."""
    if chain._proxy is None and make is not None:
        proxy = make()
        chain.calls[:0] = [call for call in proxy.calls if call not in chain.calls]
        vars(chain).update(add=chain.add, remove=chain.remove)
        proxy.__dict__, chain._proxy = vars(chain), proxy
    return chain._proxy


def _apply(calls: list[F], func: F, present: bool) -> None:
    """Add `func` to the list or remove it, so that it is there exactly if `present`."""
    if present and func not in calls:
        calls.append(func)
    elif not present and func in calls:
        calls.remove(func)


class _hook(env_base[SetType, GetType]):
    """The base of knobs that hold a function, and so have no variable."""

    kind = "hook"
    optional = True

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__("", **options)

    def check(self, val: Any) -> Any:
        if not callable(val):
            raise Invalid("is not callable", "Assign a function, or None.")
        return val


class env_hook(_hook["F | None", "F | None"]):
    """A function, or `None`."""


class env_hook_chain(_hook["F | HookChain[F] | None", "HookChain[F]"]):
    """A `HookChain` to `add` functions to. Assigning a function or `None` replaces the chain."""

    kind = "hook chain"

    def __init__(self, reversed: bool = False, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self.reversed = reversed

    def default_for(self, holder: Any) -> Any:
        """Return the namespace's own chain, which is made at the first need."""
        slot = slot_of(holder, self)
        with state.lock:
            if slot._chain is None:
                slot._chain = HookChain(self.reversed)._copy(slot)
        return slot._chain

    def kept(self, value: Any, slot: Slot) -> None:
        if isinstance(value, HookChain) and value._slot is None:
            value._slot = slot
