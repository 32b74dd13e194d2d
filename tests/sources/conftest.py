import pytest

import knobs


@pytest.fixture
def load(tmp_path):
    """Writes text or bytes to a file, loads it, and returns its path."""

    def load(content, name="knobs.toml", profile=None):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        knobs.load(path, profile=profile)
        return path

    return load


@pytest.fixture
def refused(load):
    """The message with which such a file is refused."""

    def refused(*args, **kwargs):
        with pytest.raises(knobs.KnobError) as caught:
            load(*args, **kwargs)
        return str(caught.value)

    return refused
