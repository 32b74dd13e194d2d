import json

import pytest

from knobs.backends.kernels import cards
from knobs.core.errors import KnobValueError


def test_every_card_loads_and_is_written_back_as_it_was_read(tmp_path):
    assert cards.names() == ["a100", "b200", "h100", "h200", "l4", "mi300x", "rtx4090", "t4"]
    for name in cards.names():
        card, path = cards.load(name), tmp_path / "card.json"
        path.write_text(card.text().replace("\n", "\r\n"), encoding="utf-16")
        assert cards.load(str(path)) == card
    assert cards.load(" RTX 4090").capability == (8, 9)
    assert cards.load("MI300X").capability == (9, 4)
    assert [card.name for card in cards.for_target("sm100")] == ["NVIDIA B200"]
    assert cards.is_card("H100") and cards.is_card("./mine.json") and not cards.is_card("sm90")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format": 2}, "Upgrade triton-knobs"),
        ({"threads": "many"}, "'many' for 'threads'"),
        ({"thread": 1}, "unknown field 'thread'"),
        ({"target": "cpu"}, "must be a GPU's"),
        ({"name": " " * cards.MAX_BYTES}, "larger than the limit"),
    ],
)
def test_a_faulty_file_is_refused(tmp_path, change, words):
    path = tmp_path / "card.json"
    path.write_text(json.dumps({**json.loads(cards.load("l4").text()), **change}))
    with pytest.raises(KnobValueError, match=words):
        cards.load(str(path))


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(KnobValueError, match="Did you mean 'mi300x'"):
        cards.load("mi300")


def test_what_does_not_fit():
    h100, b200 = cards.load("h100"), cards.load("b200")
    assert cards.misfit(h100, {"shared": 232448, "num_warps": 32}, registers=64) is None
    too_large = cards.misfit(h100, {"shared": 393216, "num_warps": 4})
    assert str(too_large) == "needs 393,216 bytes of shared memory, and the card has 232,448"
    assert cards.misfit(h100, {"num_warps": 64}) == (2048, 1024, "threads")
    assert cards.misfit(h100, {"num_warps": 16}, registers=255) == (512, 256, "threads")
    assert cards.misfit(b200, {"tmem_size": 1024}) == (1024, 512, "tensor memory")
