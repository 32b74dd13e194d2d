"""Makes `poisoned.tar.xz` with knobs 0.2: a cache and two bundles that hold wrong binaries beside right ones."""

import json
import shutil
import tarfile

from tests.released.make import TRITONS, WORK, in_the_work_folder, without_owner
from tests.released.support import HERE, RELEASED_0_2, Machine, unpack_released_code

# Its workers must see the same digest of Triton as the program does.
FOR_WORKERS = "import machine; machine.fix_tritons_digest()\n"


def main():
    code, stored = unpack_released_code(WORK / "code", RELEASED_0_2), WORK / "stored"
    with open(code / "backends/workers/server.py", "a") as server:
        server.write(FOR_WORKERS)
    stored.mkdir()
    (WORK / "triton").symlink_to(TRITONS["3.9.0"])
    machine = Machine(stored, code, WORK / "triton", app=shutil.copytree(HERE / "app", WORK / "app"))
    said = machine.run("poison.py", "--spoil")
    machine.knobs("cache", "export", "bundle.tar")
    machine.knobs("cache", "export", "binaries.tar", "--binary-only")
    shutil.rmtree(stored / "cache/.knobs")
    (stored / "said.json").write_text(json.dumps(said))
    with tarfile.open(HERE / "poisoned.tar.xz", "w:xz") as archive:
        for name in ("cache", "bundle.tar", "binaries.tar", "said.json"):
            archive.add(stored / name, name, filter=without_owner)


if __name__ == "__main__":
    in_the_work_folder(main)
