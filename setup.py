"""Lists the packages. All else is in pyproject.toml.

`backends/` is installed as `knobs.backends`. The link `knobs/backends` serves checkouts and type checkers, and the
build does without it: pip unpacks a zip of the repository with a small text file in the link's place.
"""

from setuptools import find_namespace_packages, setup

setup(
    packages=[
        *find_namespace_packages(include=["knobs", "knobs.*"], exclude=["knobs.backends*"]),
        *(f"knobs.{name}" for name in find_namespace_packages(include=["backends", "backends.*"])),
    ],
    package_dir={"knobs": "knobs", "knobs.backends": "backends"},
)
