import json

import pytest

from tests.released.support import history_is_here

# A download of the sources or a shallow clone has no released code to run. The stored files stand in for it there.
collect_ignore = [] if history_is_here() else ["test_upgrade.py"]


@pytest.fixture
def said(machine):
    """What the released code said of the files on this machine."""
    return json.loads((machine.folder / "said.json").read_text())
