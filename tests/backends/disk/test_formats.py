import pytest

from knobs.backends.disk import formats


def test_only_a_greater_whole_number_is_a_newer_format():
    versions = [0, 1, 2, 10**30, "2", 2.0, True, None, [2]]
    assert [version for version in versions if formats.is_newer(version, 1)] == [2, 10**30]
    formats.refuse_newer("the file", 1, 1)
    with pytest.raises(
        formats.NewerFormat, match=r"^the file has format version 2, and this release reads 1\. Upgrade"
    ):
        formats.refuse_newer("the file", 2, 1)
