"""Installs knobs when this process imports Triton, and runs the `sitecustomize` that this file hides.

Any Python may find this file on its path, even an old one or one without knobs. So it imports nothing until Triton is
asked for, and keeps to syntax that every Python reads; its types are in comments.
"""

import os
import sys


class _Installer(object):  # noqa: UP004
    def find_spec(self, name, path=None, target=None):
        # type: (str, object, object) -> object
        if name != "triton" or not os.environ.get("KNOBS_INSTALL"):
            return None
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]  # type: ignore[comparison-overlap]
        try:
            from knobs.backends.bridge import install
        except ImportError:
            return None
        install()
        for finder in sys.meta_path:
            spec = finder.find_spec(name, None) if hasattr(finder, "find_spec") else None
            if spec is not None:
                return spec
        return None


def _run_hidden():
    # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    paths, own = list(sys.path), sys.modules.pop("sitecustomize")
    ours = [path for path in paths if os.path.abspath(path) == here]
    sys.path[:] = [path for path in paths if path not in ours]
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.path[:0] = ours[:1]
        sys.modules.setdefault("sitecustomize", own)
        sys.modules["_knobs_startup"] = own


if __name__ == "sitecustomize":
    if sys.version_info >= (3, 10):  # noqa: UP036
        sys.meta_path.insert(0, _Installer())  # type: ignore[arg-type]
    _run_hidden()
