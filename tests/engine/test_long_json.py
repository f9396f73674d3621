"""JSON that is decoded in pieces gives what it gives whole."""

import json
import random

import pytest

from toolweave_bridge.values import long_json
from toolweave_bridge.values.encoding import decode

TOOLS = []
TEXTS = ["", "a", ",", '",', "\\", '\\",[', "]}", "é😀", "\\\\\\" * 5]


def generate(rng, depth=0):
    if depth > 4 or rng.random() < depth / 6:
        return rng.choice([*TEXTS, 0, -1.5, 2**70, None, True])
    members = [generate(rng, depth + 1) for _ in range(rng.randrange(5))]
    return members if rng.random() < 0.5 else {rng.choice(TEXTS): member for member in members}


@pytest.mark.parametrize("size", [1, 2, 3, 7, 40])
def test_any_cut_gives_the_same_value_in_the_same_order(monkeypatch, size):
    monkeypatch.setattr(long_json, "_CHUNK_BYTES", size)
    rng = random.Random(size)
    for _ in range(150):
        text = json.dumps(generate(rng), ensure_ascii=rng.random() < 0.5).encode()
        assert repr(long_json.decode_in_pieces(text)) == repr(decode(text))


def test_damaged_text_is_refused_unless_it_is_still_json(monkeypatch):
    monkeypatch.setattr(long_json, "_CHUNK_BYTES", 5)
    rng, refused = random.Random(0), 0
    for _ in range(1500):
        text = bytearray(json.dumps(generate(rng, 2)).encode())
        text[(at := rng.randrange(len(text))) : at + rng.randrange(3)] = rng.choice(
            [b"", b",", b"]", b"{", b'"', b"\\"]
        )
        try:
            value = long_json.decode_in_pieces(text)
        except ValueError:
            refused += 1
        else:
            assert value == decode(text)
    assert refused > 500


def test_a_repeated_key_never_gives_another_value(monkeypatch):
    monkeypatch.setattr(long_json, "_CHUNK_BYTES", 4)
    with pytest.raises(ValueError):
        long_json.decode_in_pieces(b'{"a":[1],"b":[2],"a":[3,4,5,6]}')


async def test_a_script_returns_a_value_of_many_members_whole(engine):
    result = await engine.run("return {rows: Array.from({length: 5e4}, (_, id) => ({id, tags: ['a,\"', [id]]}))}")
    assert result.value == {"rows": [{"id": n, "tags": ['a,"', [n]]} for n in range(50_000)]}
