"""A kernel and the functions that it uses as JSON, complete enough to make them again without their files."""

from __future__ import annotations

import hashlib
import json
import os
import sys
from typing import Any

from knobs.backends.adapters import triton
from knobs.backends.kernels import functions as uses
from knobs.backends.kernels.identity import digest, triton_build
from knobs.backends.kernels.sources import chains
from knobs.backends.warm.record import parts
from knobs.backends.warm.record.values import Encoder, reference
from knobs.core.digests import file_digest

Line = dict[str, Any]


def identity(data: object) -> str:
    """Return a short digest of JSON data."""
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()[:16]


def digest_of(path: str) -> str | None:
    """Return a short digest of a file, or `None` if there is none."""
    return file_digest(path)[:12] if os.path.isfile(path) else None


class Describer:
    """Collects a kernel, its helpers, and the functions among the values that `encoder` is given."""

    def __init__(self, kernel: Any) -> None:
        self.encoder = Encoder(self._index)
        self.functions = [] if kernel is None else [kernel]  # A file of IR has no function.

    def _index(self, function: triton.JITFunction) -> int:
        """Return a function's position in the definition. A new function is added."""
        for index, known in enumerate(self.functions):
            if known is function:
                return index
        self.functions.append(function)
        return len(self.functions) - 1

    def definition(self) -> Line:
        """Return the record's line that defines the collected functions."""
        given = list(self.functions)  # the kernel, and the functions among its arguments
        functions = [self._describe(function) for function in self.functions]  # The list grows meanwhile.
        roots = sorted(set(filter(None, map(_root, self.encoder.modules))))
        body = {
            "triton": triton_build(),
            "digests": [digest(uses.cache_key(each)) for each in given],
            "hashed_late": uses.hashed_late(given),
            "roots": roots,
            "functions": functions,
        }
        return {"definition": identity(body), **body}

    def _describe(self, function: triton.JITFunction) -> Line:
        """Return all that is needed to make one function again, as JSON. The helpers that it names are added."""
        plain, constant = function.fn, self.encoder.constant
        code, scope, closure = plain.__code__, plain.__globals__, uses.closure_of(plain)
        names = chains(function.src).keys() - {*code.co_varnames, *closure}
        parameters = getattr(function, "params", ())
        settings = {
            "do_not_specialize": [each.name for each in parameters if each.do_not_specialize],
            "do_not_specialize_on_alignment": [each.name for each in parameters if each.do_not_specialize_on_alignment],
            "debug": getattr(function, "debug", None),
            "noinline": getattr(function, "noinline", None),
        }
        raw = [line.lstrip() for line in getattr(function, "raw_src", ())]
        return {
            "name": plain.__qualname__,
            "module": plain.__module__,
            "import": self.encoder.reference(function),
            "file": code.co_filename,
            "file_digest": digest_of(code.co_filename),
            "line": function.starting_line_number,
            "decorator_lines": next((at for at, line in enumerate(raw) if line.startswith("def ")), 0),
            "class": next(filter(None, map(reference, type(function).__mro__))),
            "settings": {name: value for name, value in settings.items() if value not in (None, [])},
            "annotations": {each.name: each.annotation for each in parameters if each.annotation},
            "defaults": constant(plain.__defaults__),
            "keyword_defaults": self.encoder.table(plain.__kwdefaults__),
            "globals": self.variables(function, {name: scope[name] for name in sorted(names & scope.keys())}),
            "closure": self.variables(function, closure),
            "source": function.src,
        }

    def variables(self, function: triton.JITFunction, values: dict[str, Any]) -> Line:
        """Return the variables as JSON, with as much of each as `function` reads."""
        read = chains(function.src)
        return {name: parts.encode(self.encoder, value, read.get(name, [])) for name, value in values.items()}


def _root(module: str) -> str | None:
    """Return the folder that was on `sys.path` for a module, unless it is one of installed packages."""
    package = sys.modules.get(module.partition(".")[0])
    if package is None or package.__name__ in ("triton", "torch", *sys.stdlib_module_names):
        return None
    root = os.path.dirname(next(iter(getattr(package, "__path__", ())), None) or package.__file__ or "")
    return None if root.endswith(("site-packages", "dist-packages")) else os.path.abspath(root)
