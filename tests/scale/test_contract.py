"""What every kind of lasting storage must do."""

import asyncio
from functools import partial

import pytest

from scale import servers
from toolweave import StorageError, UsageError
from toolweave._storage.locations import storage_at

ODD = b'{"a":"\x00 \xff \r"}'

pytestmark = pytest.mark.parametrize(
    "place", [*servers.PLACES, pytest.param("pgbouncer", marks=pytest.mark.slow)], indirect=True
)


@pytest.fixture
async def opened(place):
    """Gives the session as another host would open it, with the lines that this host has been given."""

    async def open_again():
        storage, lines = storage_at(*place), []
        await storage.append(lines.extend, lambda: [] if lines else [b"{}"])
        return storage, lines

    return open_again


async def test_a_session_that_does_not_exist_has_no_lines(place):
    await storage_at(*place).read((lines := []).extend)
    assert lines == []


async def test_each_line_is_passed_on_once_and_exactly(opened):
    (one, ones), (other, others) = await opened(), await opened()
    await one.append(ones.extend, lambda: [ODD, b""])
    await other.append(others.extend, lambda: [b"%d" % len(others)], durable=True)
    for _ in range(2):
        await one.read(ones.extend)
    assert ones == others == [b"{}", ODD, b"", b"3"]


async def test_lines_that_were_refused_are_offered_again(opened):
    (one, ones), (other, others) = await opened(), await opened()
    await one.append(ones.extend, lambda: [b"1"])
    with pytest.raises(ZeroDivisionError):
        await other.read(lambda lines: 1 / 0)
    await other.read(others.extend)
    assert others == ones


async def test_each_append_builds_on_all_before_it(opened):
    hosts = await asyncio.gather(*(opened() for _ in range(8)))

    async def count(storage, lines):
        for _ in range(20):
            await storage.append(lines.extend, lambda: [b'{"n":%d,"by":%d}' % (len(lines), id(lines))])

    await asyncio.gather(*(count(*host) for host in hosts))
    assert [int(line[5:].partition(b",")[0]) for line in (await opened())[1][1:]] == list(range(1, 161))


async def test_one_host_at_a_time_has_a_journal(opened):
    (one, _), (other, _) = await opened(), await opened()
    assert (await one.read_journal("r"), await one.is_claimed("r")) == (None, False)
    [log] = filter(None, await asyncio.gather(one.claim("r"), other.claim("r"), other.claim("r")))
    log.append([ODD, b"\n"])
    log.append([b"x" * (9 << 20), b"\n"])
    await log.sync()
    log.check_claim()
    log.append([b"last\n"])
    assert await other.is_claimed("r")
    await log.close()

    log = await other.claim("r")
    whole = ODD + b"\n" + b"x" * (9 << 20) + b"\nlast\n"
    assert (log.size, await one.read_journal("r")) == (len(whole), whole)
    for start in (0, 3, len(ODD) + 1, 1 << 20, len(whole) - 7, len(whole), len(whole) + 1):
        for size in (1, 20, 10 << 20):
            assert await one.read_journal("r", start, size) == whole[start : start + size]
    await log.close()
    assert {name: extent.size for name, extent in (await one.journals()).items()} == {"r": len(whole)}
    await one.remove_journal("r")
    assert await other.journals() == {}


async def test_a_deleted_session_takes_its_journals_and_tells_who_had_it_open(opened):
    (one, _), (other, others) = await opened(), await opened()
    await (await one.claim("r")).close()
    await one.delete()
    with pytest.raises(StorageError):
        await other.append(others.extend, lambda: [b"1"])
    assert await (await opened())[0].journals() == {}


async def test_values_are_exact(engine, place):
    value = {"nul": "a\0b", "\0": [2**80 + 1, -(2**63) - 1, 0.1, 1e300], "lines": "\u2028\r\n😀"}
    open_session = partial(engine.session, place[0], id=place[1], principal={"id": 2**70, "name": "\0"})
    code = 'store("k", await tools.echo({value: inputs})); return inputs'
    result = await engine.run(code, session=await open_session(), inputs=value, run_id="r")
    assert result.value == (await (again := await open_session()).store())["k"] == value
    assert (await engine.replay("r", session=again)).value == value
    with pytest.raises(UsageError, match="another principal"):
        await engine.session(place[0], id=place[1])
