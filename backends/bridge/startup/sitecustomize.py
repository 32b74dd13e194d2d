"""Installs knobs when this process imports Triton, and runs the `sitecustomize` that this file hides.

It also ships as `_knobs_startup`, which `knobs-startup.pth` imports while KNOBS_INSTALL is set. That way survives a
script that replaces PYTHONPATH; this one reaches a Python whose knobs lies outside its site-packages.

Any Python may find this file on its path, even an old one or one without knobs. So it imports nothing until Triton is
asked for, and keeps to syntax that every Python reads; its types are in comments.

PYTEST_DONT_REWRITE, or pytest warns that this module of a plugin's distribution was imported before it started.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any  # noqa: F401


class _Installer(object):  # noqa: UP004
    """A finder that makes `import triton` end by installing knobs; and `import torch` too, if a card is pretended.

    Its loader does that, not the finder: a finder runs under the import lock, and also for a mere `find_spec`.
    """

    def find_spec(self, name, path=None, target=None):
        # type: (str, object, object) -> object
        finders = list(sys.meta_path)  # type: list[Any]
        is_awaited = name == "triton" or (name == "torch" and os.environ.get("KNOBS_RUNTIME_PRETEND"))
        if not is_awaited or self not in finders:
            return None
        for finder in finders[finders.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader)
                return spec
        return None


class _Loader(object):  # noqa: UP004
    """Wraps a module's loader. Once the module's code has run, it removes the finder and installs knobs."""

    def __init__(self, loader):
        # type: (Any) -> None
        self._loader = loader

    def __getattr__(self, name):
        # type: (str) -> object
        return getattr(self._loader, name)

    def exec_module(self, module):
        # type: (Any) -> None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        sys.meta_path = [finder for finder in sys.meta_path if not isinstance(finder, _Installer)]
        _install()


def _install():
    # type: () -> None
    """Install knobs if KNOBS_INSTALL is 1. Do nothing if this Python has no knobs, or another package of that name."""
    if os.environ.get("KNOBS_INSTALL") != "1":
        return
    from importlib.util import find_spec

    try:
        folders = getattr(find_spec("knobs"), "submodule_search_locations", None) or ()
        # A program's own module may have our name, and must not be run.
        if not any(os.path.isdir(os.path.join(folder, "backends", "bridge")) for folder in folders):
            return
        from knobs.backends.bridge import install
    except (ImportError, ValueError):
        return
    install()


def _time_imports(path):
    # type: (str) -> None
    """Append a span to the job's timeline for each outermost import. `timeline/spans.py` has the format."""
    import _thread
    import time

    machinery = sys.modules["_frozen_importlib"]  # type: Any
    original = machinery._find_and_load
    if hasattr(original, "is_timed"):
        return

    def _find_and_load(name, *args, **kwargs):
        # type: (str, object, object) -> object
        if name in sys.modules:
            return original(name, *args, **kwargs)
        start = time.monotonic_ns()
        machinery._find_and_load = original  # The imports within this one cost nothing more.
        try:
            module = original(name, *args, **kwargs)
        finally:
            machinery._find_and_load = _find_and_load
        program = os.path.basename(str((getattr(sys, "argv", None) or [""])[0]))
        span = ("import", start, time.monotonic_ns(), os.getpid(), _thread.get_native_id(), "", program, name)
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
            try:
                os.write(descriptor, ("\n" + "\t".join(map(str, span))).encode("utf-8", "replace"))
            finally:
                os.close(descriptor)
        except OSError:
            pass
        return module

    # Warnings and tracebacks pass over the frames of the import machinery, and know them by this name.
    _find_and_load.__code__ = _find_and_load.__code__.replace(co_filename=original.__code__.co_filename)
    vars(_find_and_load)["is_timed"] = True
    machinery._find_and_load = _find_and_load


def _run_hidden():
    # type: () -> None
    """Import the `sitecustomize` that Python would have found without our folder on its path, if any."""
    here = os.path.dirname(os.path.abspath(__file__))
    paths, own = list(sys.path), sys.modules.pop("sitecustomize")
    own_paths = [path for path in paths if os.path.abspath(path) == here]
    sys.path[:] = [path for path in paths if path not in own_paths]
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.path[:0] = own_paths[:1]
        sys.modules.setdefault("sitecustomize", own)
        sys.modules.setdefault("_knobs_startup", own)


if __name__ in ("sitecustomize", "_knobs_startup") and sys.version_info >= (3, 10):
    if os.environ.get("KNOBS_JOB_FOLDER"):
        _time_imports(os.path.join(os.environ["KNOBS_JOB_FOLDER"], "timeline-v1"))
    if "triton" in sys.modules:  # a .pth file has imported it
        _install()
    elif __name__ == "_knobs_startup" or "_knobs_startup" not in sys.modules:
        sys.meta_path.insert(0, _Installer())  # type: ignore[arg-type]
if __name__ == "sitecustomize":
    _run_hidden()
