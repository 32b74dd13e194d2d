"""Text for keys and candidates that is the same in every process, and differs where they do."""

from __future__ import annotations

import dataclasses
import enum
import functools
import numbers
import re
import types
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from knobs.backends.adapters import triton
from knobs.backends.autotune.results.model import Kernel, Unwritable, digest
from knobs.backends.kernels import code_digest, functions
from knobs.backends.kernels.python_code import source_digest, unkeyed
from knobs.backends.kernels.values import is_library
from knobs.core.digests import content_digest
from knobs.core.printable import has_password

_DEEPEST = 16
_MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class Style(NamedTuple):
    """How a release of knobs names things."""

    source: Callable[[Any], str]
    """Gives the digest of a `@triton.jit` function."""
    masks: bool
    """Whether a text that may be a secret stands as its digest: one inside an object, or with a password."""
    has_paths: bool
    """Whether a candidate's text has the path of its `ir_override`, beside the digest of that file."""


PRESENT = Style(code_digest.of, masks=True, has_paths=False)
FORMER = Style(source_digest, masks=False, has_paths=True)
"""The style of knobs 0.1 and 0.2."""


def name_key(key: Iterable[object], style: Style = PRESENT) -> str:
    """Return the text of a tuning key."""
    return ", ".join(_name(value, style) for value in key)


def name_kernel(
    function: triton.JITFunction, keyed_by: Iterable[str], configs: Sequence[triton.Config], style: Style = PRESENT
) -> tuple[Kernel, list[Any]]:
    """Return the kernel, and `configs` in the order of its candidates. A pruner may return them in any order."""
    seen = Counter[str]()
    named = {}
    for config in configs:
        text = _name_config(config, style)
        seen[text] += 1
        named[text if seen[text] == 1 else f"{text} #{seen[text]}"] = config
    candidates = tuple(sorted(named))
    try:
        kernel = Kernel(function.__name__, style.source(function), tuple(keyed_by), candidates)
    except AttributeError as error:  # A candidate's hook may yet set it.
        raise Unwritable(f"Triton cannot hash it before its launch ({error})") from None
    return kernel, [named[text] for text in candidates]


def name_code(function: triton.JITFunction) -> str:
    """Return a digest of a kernel's text without line numbers. By it, a search draws on the results of knobs 0.2."""
    values = sorted(unkeyed(function).items())
    own = [each for each in functions.reachable([function]) if not functions.is_tritons(each)]
    texts = [(each.src, getattr(each, "noinline", None), functions.globals_of(each)) for each in own]
    return digest([texts, values])[:32]


def _name_config(config: triton.Config, style: Style) -> str:
    """Return the text of a candidate. A hook is only named: whoever reuses the result has the function itself."""
    values = {name: value for name, value in config.all_kwargs().items() if style.has_paths or name != "ir_override"}
    parts = [f"{name}={_name_choice(value, style)}" for name, value in values.items()]
    path = getattr(config, "ir_override", None)
    if path:
        parts.append(f"holding {content_digest(str(path))[:16]}")
    hook = config.pre_hook
    if hook is not None:
        parts.append(f"pre_hook={getattr(hook, '__qualname__', type(hook).__qualname__)}")
    return ", ".join(parts)


def _name_choice(value: Any, style: Style) -> str:
    """Return the text of one of a candidate's values. People compare those, so only one with a password is masked."""
    text = _name(value, style._replace(masks=False))
    return _masked(text) if style.masks and has_password(text) else text


def _name(value: Any, style: Style, depth: int = 0, *, is_field: bool = False) -> str:
    """Return the text of a value in a key or candidate. Raises `Unwritable` if it has no lasting one."""
    kind = type(value)
    if depth > _DEEPEST:
        raise Unwritable(f"a value in its key or candidates is nested more than {_DEEPEST} deep. Flatten it")
    has_fields = hasattr(value, "_fields") or dataclasses.is_dataclass(value)
    inner = functools.partial(_name, style=style, depth=depth + 1, is_field=is_field or has_fields)
    if style.masks and kind in (str, bytes) and (is_field or has_password(value)):
        return _masked(repr(value))
    if value is None or kind in (bool, int, float, str, bytes):
        return repr(value)
    if isinstance(value, enum.Enum):
        return f"{kind.__qualname__}.{value.name or inner(value.value)}"
    if isinstance(value, numbers.Real):
        return repr(int(value) if isinstance(value, numbers.Integral) else float(value))
    if isinstance(value, tuple | list):
        return f"({', '.join(map(inner, value))})"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(inner, value)))}}}"
    if isinstance(value, type | types.BuiltinFunctionType) or _is_named_function(value):
        return f"{value.__module__}.{value.__qualname__}"
    if kind.__module__.startswith("triton.") and kind.__name__ == "constexpr":
        return inner(value.value)
    if hasattr(kind, "cache_key") and hasattr(value, "fn"):  # a @triton.jit function
        return f"{value.fn.__name__}@{style.source(value)[:16]}"
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value) if field.compare]
        return f"{kind.__qualname__}({', '.join(f'{name}={inner(getattr(value, name))}' for name in fields)})"
    # The repr of a tensor is its data, which belongs in no file.
    text = None if hasattr(value, "data_ptr") else repr(value)
    if text is not None and not _MEMORY_ADDRESS.search(text):
        may_hold_anything = isinstance(value, Mapping | types.SimpleNamespace) or not is_library(kind)
        return f"{kind.__qualname__}({_masked(text)})" if style.masks and may_hold_anything else text
    raise Unwritable(
        f"its key or candidates hold a {kind.__qualname__}, which has no name that lasts beyond this process. "
        "Use numbers, text or dtypes there, or give the class a __repr__ that tells its values apart"
    )


def _masked(text: str) -> str:
    return f"text:{digest(text)[:12]}"


def _is_named_function(value: object) -> bool:
    return isinstance(value, types.FunctionType) and "<" not in value.__qualname__
