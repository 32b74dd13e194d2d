import fcntl
import os

import pytest

import knobs
from knobs.backends.warm.record import record_file


@pytest.fixture
def path(tmp_path):
    record_file.Writer(str(tmp_path / "record")).add()
    return tmp_path / "record"


@pytest.mark.parametrize(
    ("more", "cause"),
    [(b"junk\n" * 1002, "1000 damaged lines"), (b"\n" * 1_000_001, "1000000 lines"), (None, "1 GiB")],
    ids=["damage", "lines", "size"],
)
def test_a_record_past_a_limit_is_refused(path, more, cause):
    path.write_bytes(path.read_bytes() + more) if more else os.truncate(path, 2 << 30)
    with pytest.raises(knobs.KnobError, match=f"record has more than {cause}"):
        list(record_file.read(str(path)))


def test_a_stopped_writer_costs_the_others_one_wait(path, monkeypatch):
    knobs.cache.lock_timeout = 0.02
    writer = record_file.Writer(str(path))
    with path.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        writer.add({"line": 1})
        monkeypatch.setattr("time.sleep", lambda _: pytest.fail("it waited again"))
        writer.add({"line": 2})
    assert path.read_text().splitlines()[1:] == ['{"line": 1}', '{"line": 2}']
