"""`crypto.subtle.digest`, against hashlib and Node."""

import hashlib
import json
import random
import subprocess

import pytest

from guest.levels import run_at_level_1
from npm.programs import node


@pytest.mark.parametrize("algorithm", ["SHA-1", "SHA-256", "SHA-384", "SHA-512"])
async def test_every_length_around_the_blocks_gives_what_hashlib_gives(engine, algorithm):
    data, lengths = random.Random(1).randbytes(70_001), [*range(400), 65_536, 70_000]
    code = """const bytes = Uint8Array.fromHex(inputs.data);
        return Promise.all(inputs.lengths.map(async length =>
          new Uint8Array(await crypto.subtle.digest(inputs.algorithm, bytes.subarray(1, 1 + length))).toHex()))"""
    result = await engine.run(code, inputs={"data": data.hex(), "lengths": lengths, "algorithm": algorithm})
    assert result.value == [hashlib.new(algorithm.replace("-", ""), data[1 : 1 + n]).hexdigest() for n in lengths]


CALLS = """
const bytes = () => Uint8Array.from({length: 16}, (_, n) => n), detached = bytes();
detached.buffer.transfer();
const algorithms = ["sha-1", "Sha-384", {name: "SHA-512"}, {name: "sha-256", other: 1}, {name: ["SHA-1"]}, "MD5",
  "SHA256", " SHA-1", "\u017fha-1", "constructor", {name: "AES-GCM"}, {}, [], null, undefined, 5];
const data = [bytes().buffer, new DataView(bytes().buffer, 3, 5), new Uint32Array(bytes().buffer, 4, 2), detached,
  detached.buffer, new Uint8Array(), new SharedArrayBuffer(2), new Uint8Array(new SharedArrayBuffer(2)), "abc", [1],
  null, undefined, 5];
const calls = [[], ["SHA-1"], ...algorithms.flatMap(algorithm => data.map(each => [algorithm, each]))];
const promises = calls.map(given => crypto.subtle.digest(...given));
const changed = bytes();
promises.push(crypto.subtle.digest("SHA-1", changed));
changed.fill(0);
return Promise.all(promises.map(promise => promise.then(
  digest => [digest.constructor.name, ...new Uint8Array(digest)].join(),
  error => error.constructor.name + error.name)));
"""


@pytest.mark.slow
async def test_it_takes_and_rejects_what_node_does(engine):
    program = f"(async () => {{{CALLS}}})().then(value => console.log(JSON.stringify(value)))"
    assert (await engine.run(CALLS)).value == json.loads(subprocess.check_output([node(), "-e", program]))


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [('"SHA-256", "abc"', "new TextEncoder().encode(text)"), ('"MD5", new Uint8Array()', "SHA-1, SHA-256, SHA-384")],
)
async def test_a_rejection_says_what_would_work(engine, arguments, advice):
    assert advice in (await engine.run(f"await crypto.subtle.digest({arguments})")).error.message


async def test_a_run_of_level_1_has_none(engine):
    assert await run_at_level_1(engine, "Reflect.ownKeys(crypto)") == ["getRandomValues", "randomUUID"]
