import gzip
import io
import json
import random
import subprocess
import tarfile
import types

import pytest

import knobs
from knobs.backends.cache import FileCacheManager, bundle
from knobs.backends.cache.local import cache_folders, inventory
from knobs.backends.cache.local.cache_folders import read_note
from tests.backends.cache.support import contents, fetch, key, key_folders, miss_listeners, root, store


def export(path, **sections):
    return bundle.export_bundle(
        cache_folders.shared_store(), list(inventory.keys(str(root()))), str(path), sections, lambda *_: None
    )


def load(path, **sections):
    return bundle.import_bundle(cache_folders.shared_store(), str(path), sections, lambda *_: None)


@pytest.fixture
def exported(tmp_path):
    """A bundle of two entries, and an empty cache."""
    miss_listeners.append(lambda miss: miss.notes.update(why=b"note"))
    store(0)
    FileCacheManager(key(1)).put(b"launcher", "x.so")
    export(tmp_path / "bundle.tar.gz")
    knobs.cache.dir = tmp_path / "new"
    return tmp_path / "bundle.tar.gz"


def repack(path, change=lambda members: None):
    with tarfile.open(path) as tar:
        members = [(member, tar.extractfile(member).read()) for member in tar]
    change(members)
    with tarfile.open(path, "w") as tar:
        for member, data in members:
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))


def refused(path, cause):
    with pytest.raises(knobs.KnobError, match=cause) as caught:
        load(path)
    assert str(path) in str(caught.value) and not root().exists()


def test_a_round_trip_keeps_entries_and_notes_and_gives_the_same_bytes(exported, tmp_path):
    assert load(exported) == bundle.Summary(entries=2)
    assert fetch(0) == contents(0) and read_note(key(0), "why") == b"note"
    assert FileCacheManager(key(1)).get_file("x.so")
    paths = json.loads((root() / key(0) / "__grp__k.json").read_text())["child_paths"]
    assert paths["k.cubin"] == str(root() / key(0) / "k.cubin")
    export(tmp_path / "again.tgz")
    assert (tmp_path / "again.tgz").read_bytes() == exported.read_bytes()
    assert list((root() / ".knobs/tmp").iterdir()) == []


def test_import_keeps_whole_entries_mends_damaged_ones_and_obeys_limits(exported):
    store(0, binary=b"local")
    FileCacheManager(key(1)).put(b"launcher", "x.so")
    (root() / key(1) / "x.so").write_bytes(b"cut")
    assert load(exported) == bundle.Summary(entries=1, present=1)
    assert fetch(0) == contents(binary=b"local") and (root() / key(1) / "x.so").read_bytes() == b"launcher"
    knobs.cache.max_entries = 1
    load(exported)
    assert len(key_folders()) == 1


def test_export_leaves_out_damage_and_says_so(tmp_path):
    store(0), store(1)
    (root() / key(1) / "k.cubin").write_bytes(b"")
    assert export(tmp_path / "b.tar") == bundle.Summary(entries=1, skipped=[f"{key(1)}: k.cubin is empty"])


def test_tar_unpacks_a_bundle_to_a_layer_and_packs_it_again(exported, tmp_path):
    (tmp_path / "unpacked").mkdir()
    subprocess.run(["tar", "xf", exported, "-C", tmp_path / "unpacked"], check=True)
    with knobs.cache.scope(layers=[tmp_path / "unpacked/entries"]):
        assert fetch(0) == contents(0)
    subprocess.run(["tar", "czf", exported, "-C", tmp_path / "unpacked", "."], check=True)
    assert load(exported).entries == 2


@pytest.mark.parametrize(
    ("name", "kind", "cause"),
    [
        ("../escaped", tarfile.REGTYPE, "leads outside"),
        ("/escaped", tarfile.REGTYPE, "leads outside"),
        (f"entries/{key()}/../../../escaped", tarfile.REGTYPE, "leads outside"),
        ("a/" * 20 + "deep", tarfile.REGTYPE, "folders deep"),
        ("x" * 20_000, tarfile.REGTYPE, "a header of more than"),
        ("entries/.knobs/owner", tarfile.REGTYPE, "not a file of a cache entry"),
        (f"entries/{key()}/extra", tarfile.REGTYPE, "changed after"),
        (f"entries/{key()}/link", tarfile.SYMTYPE, "link or special"),
        (f"entries/{key()}/link", tarfile.LNKTYPE, "link or special"),
        (f"entries/{key()}/pipe", tarfile.FIFOTYPE, "link or special"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_last_member_is_refused_before_anything_is_written(exported, name, kind, cause):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, "../outside"
    repack(exported, lambda members: members.append((member, b"")))
    refused(exported, cause)


def test_sizes_past_the_limits_are_refused_unread(exported):
    with knobs.cache.scope(max_bundle_size=200):
        refused(exported, "more than 200 bytes .cache.max_bundle_size")
    member = tarfile.TarInfo("section/huge")
    member.size = 1 << 32
    exported.write_bytes(member.tobuf())
    refused(exported, "larger than the limit of 256 MiB")
    for name in (bundle.HEADER, bundle.SEAL, f"entries/{key()}/__grp__k.json"):
        member.name, member.size = name, 2 << 20
        exported.write_bytes(member.tobuf())
        refused(exported, "larger than the limit of 1 MiB")


def test_what_is_no_bundle_is_refused(exported, tmp_path):
    refused(tmp_path / "absent", "no such regular file")
    repack(exported, lambda members: members.pop(0))
    refused(exported, "no knobs-bundle.json")
    for data in (b"", b"text" * 1000, gzip.compress(b"text")):
        exported.write_bytes(data)
        refused(exported, "not a tar archive")


def test_a_newer_bundle_is_neither_read_nor_replaced(exported):
    repack(exported, lambda members: members.__setitem__(0, (members[0][0], b'{"version": 2}')))
    refused(exported, "has format version 2")
    with pytest.raises(knobs.KnobError, match="Will not replace"):
        export(exported)


@pytest.mark.parametrize("compressed", [True, False])
def test_a_cut_or_flipped_bundle_is_refused_or_still_right(exported, tmp_path, compressed):
    good = exported.read_bytes() if compressed else gzip.decompress(exported.read_bytes())
    rng, refusals = random.Random(3), 0
    for turn in range(100):
        at = rng.randrange(len(good))
        exported.write_bytes(good[:at] if turn % 2 else good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :])
        knobs.cache.dir = tmp_path / str(turn)
        try:
            load(exported)
        except knobs.KnobError:
            refusals += 1
            assert not root().exists()
        else:
            assert fetch(0) == contents(0)
    assert refusals > 30


def test_signatures(exported, tmp_path):
    load(exported)
    knobs.cache.signing_key = "s3cret" * 6
    assert export(tmp_path / "signed.tar").signed
    assert b"s3cret" not in (tmp_path / "signed.tar").read_bytes()
    knobs.cache.dir = tmp_path / "third"
    refused(exported, "not signed")
    with knobs.cache.scope(signing_key="other" * 7):
        refused(tmp_path / "signed.tar", "signature was not made")
    assert load(tmp_path / "signed.tar") == bundle.Summary(entries=2, signed=True)


def test_sections_travel_and_an_unknown_one_is_named(tmp_path):
    received = {}

    def import_file(path, data):
        if path == "bad":
            raise knobs.KnobError("no use")
        received[path] = data

    section = types.SimpleNamespace(export_files=lambda: [("a/b.json", b"1"), ("bad", b"")], import_file=import_file)
    assert export(tmp_path / "b.tar", extra=section).other_files == 2
    assert load(tmp_path / "b.tar", extra=section) == bundle.Summary(other_files=1, skipped=["extra/bad: no use"])
    assert received == {"a/b.json": b"1"}
    assert load(tmp_path / "b.tar").skipped == ["extra: this triton-knobs does not know the section"]
