"""Lists the packages and the two start-up files. All else is in pyproject.toml.

`backends/` is installed as `knobs.backends`. The link `knobs/backends` serves checkouts and type checkers, and the
build does without it: pip unpacks a zip of the repository with a small text file in the link's place.
"""

import os

from setuptools import find_namespace_packages, setup
from setuptools.command.build_py import build_py

STARTUP = {"knobs-startup.pth": "knobs-startup.pth", "sitecustomize.py": "_knobs_startup.py"}


class BuildWithStartup(build_py):
    """Python reads a .pth file only at the top of site-packages, where no package data can go."""

    def run(self) -> None:
        super().run()
        top = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        for source, name in STARTUP.items():
            self.copy_file(os.path.join("backends/bridge/startup", source), os.path.join(top, name))


setup(
    packages=[
        *find_namespace_packages(include=["knobs", "knobs.*"], exclude=["knobs.backends*"]),
        *(f"knobs.{name}" for name in find_namespace_packages(include=["backends", "backends.*"])),
    ],
    package_dir={"knobs": "knobs", "knobs.backends": "backends"},
    cmdclass={"build_py": BuildWithStartup},
)
