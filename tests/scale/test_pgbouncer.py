"""Behind PgBouncer in transaction mode. test_contract.py also runs through it."""

import asyncio

import pytest

from scale import servers
from scale.test_postgres import Till
from toolweave import StorageError
from toolweave._storage.locations import storage_at
from toolweave._storage.postgres.database import database_at
from toolweave._storage.urls import read_url


def database_with(postgres, setting):
    url = postgres.new_database()
    postgres.query(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET {setting}")
    return url


async def append_at_once(urls, times):
    """Have a host for each URL append to one session, and give the numbers that its lines hold."""

    async def count(url):
        storage, lines = storage_at(url, "s"), []
        for _ in range(times):
            await storage.append(lines.extend, lambda: [b"%d %d" % (len(lines), id(lines))])

    await asyncio.gather(*map(count, urls))
    await storage_at(urls[0], "s").read((lines := []).extend)
    return [int(line.split()[0]) for line in lines]


@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
@pytest.mark.parametrize(
    "settings",
    [{"max_prepared_statements": 0}, {"max_prepared_statements": 200}, {"pool_mode": "statement"}],
    ids=["no prepared statements", "prepared statements", "statement mode"],
)
async def test_hosts_that_start_at_once_make_one_schema_and_lose_no_line(postgres, settings, isolation):
    direct = database_with(postgres, f"default_transaction_isolation = '{isolation}'")
    with servers.pgbouncer(postgres, **settings) as pooler:
        # Each URL has a pool of its own.
        urls = [f"{pooler.url_for(direct)}?pool_size={n}" for n in range(1, 7)]
        assert await append_at_once(urls, 8) == list(range(48))


async def test_nothing_is_left_for_the_poolers_other_clients(engine, postgres):
    direct = database_with(postgres, "log_statement = 'all'")
    with servers.pgbouncer(postgres, default_pool_size=1) as pooler:
        url = pooler.url_for(direct)
        left = """
            SELECT pg_backend_pid(), (SELECT count(*) FROM pg_prepared_statements),
            (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'), (SELECT count(*) FROM pg_listening_channels()),
            (SELECT string_agg(name || setting, ',' ORDER BY name) FROM pg_settings
                WHERE name <> 'client_encoding' AND name NOT LIKE 'plpgsql.%')
        """
        before = postgres.query(url, left)
        assert (await engine.run('store("k", 1)', session=await engine.session(url, id="s"))).ok
        assert postgres.query(url, left).split(",") == before.split(",")
    # The driver turns `jit` off to look up a type, and may turn it on again in another server process.
    assert "set_config('jit'" not in (postgres.data / "log").read_text()


async def test_only_a_direct_connection_prepares_statements(postgres):
    async def prepared(url):
        return (await database_at(read_url(url)).fetch("SELECT count(*) FROM pg_prepared_statements"))[0][0]

    direct = postgres.new_database()
    assert (await prepared(direct), await prepared(f"{direct}?pgbouncer=true")) == (1, 0)


async def test_a_lease_is_renewed_and_outlasts_a_restart_of_the_pooler(postgres):
    with servers.pgbouncer(postgres) as pooler:
        direct = postgres.new_database(lease=6)
        async with (till := Till()).engine() as engine:
            running = await till.begin(engine, await engine.session(pooler.url_for(direct), id="s"))
            renewed = "SELECT leased_until > modified + interval '7 seconds' FROM toolweave.journals WHERE name = 'r'"
            while await asyncio.to_thread(postgres.query, direct, renewed) != "t":
                assert not running.done()
                await asyncio.sleep(0.2)
            pooler.stop()
            till.may_go.set()
            await asyncio.sleep(0.3)
            assert till.paid == ["ann"]
            pooler.start()
            assert ((await running).ok, till.paid) == (True, ["ann", "bo"])


async def test_a_pooler_that_takes_fewer_clients_than_a_host_has_only_slows_it(postgres):
    with servers.pgbouncer(postgres, max_client_conn=3) as pooler:
        assert await append_at_once([pooler.url_for(postgres.new_database())] * 8, 3) == list(range(24))


async def test_a_parameter_that_the_pooler_refuses_is_named_and_not_dropped(engine, postgres):
    with servers.pgbouncer(postgres) as pooler:
        url = pooler.url_for(postgres.new_database())
        with pytest.raises(StorageError, match=r"startup parameter: lock_timeout\. The pooler refuses it"):
            await engine.session(f"{url}?lock_timeout=5000", id="s")
        with pytest.raises(StorageError, match=r"startup parameter.*options.*ALTER ROLE"):
            await engine.session(f"{url}?options=-c%20role%3Dapp", id="s")
