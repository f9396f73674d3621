"""The tables, which set themselves up. docs/formats.md describes them."""

from typing import Any

import asyncpg

from toolweave_bridge.errors import StorageError

# Migration N leads from version N - 1 to N. One that has been released never changes.
_MIGRATIONS = (
    """
    CREATE TABLE toolweave.sessions (
        key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        id text NOT NULL UNIQUE,
        lines bigint NOT NULL,
        modified timestamptz NOT NULL DEFAULT now()
    );
    CREATE TABLE toolweave.lines (
        session bigint REFERENCES toolweave.sessions ON DELETE CASCADE,
        number bigint,
        line bytea NOT NULL,
        PRIMARY KEY (session, number)
    );
    CREATE SEQUENCE toolweave.tokens;
    CREATE TABLE toolweave.journals (
        key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        session bigint NOT NULL REFERENCES toolweave.sessions ON DELETE CASCADE,
        name text NOT NULL,
        size bigint NOT NULL DEFAULT 0,
        modified timestamptz NOT NULL DEFAULT now(),
        finished boolean NOT NULL DEFAULT false,
        token bigint NOT NULL,
        holder uuid,
        leased_until timestamptz,
        UNIQUE (session, name)
    );
    CREATE INDEX ON toolweave.journals (session) WHERE NOT finished;
    CREATE TABLE toolweave.chunks (
        journal bigint REFERENCES toolweave.journals ON DELETE CASCADE,
        start bigint,
        data bytea NOT NULL,
        PRIMARY KEY (journal, start)
    );
    """,
)
# Any number would do that other programs are unlikely to lock.
_LOCK = 0x746F6F6C77656176
# Under a stricter isolation, whoever had waited for the lock would not see what its holder made.
_TAKE_LOCK = f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock({_LOCK});"
_BASE = """
    DO $$ BEGIN IF to_regnamespace('toolweave') IS NULL THEN CREATE SCHEMA toolweave; END IF; END $$;
    CREATE TABLE IF NOT EXISTS toolweave.version (version integer PRIMARY KEY);
"""


async def set_up(connection: Any, location: str) -> None:
    """Make the tables, or bring them up to date. A host that finds them ready needs no right to make them."""
    if (found := await _version(connection)) > len(_MIGRATIONS):
        raise StorageError(f"{location} has schema version {found}, not {len(_MIGRATIONS)}. Upgrade Toolweave")
    if found < len(_MIGRATIONS):
        migrations = [
            f"DO $$ BEGIN IF NOT EXISTS (SELECT FROM toolweave.version WHERE version = {number}) THEN"
            f" {migration} INSERT INTO toolweave.version VALUES ({number}); END IF; END $$;"
            for number, migration in enumerate(_MIGRATIONS, 1)
        ]
        # One message is one transaction, so a host that freezes cannot keep the lock, and a pooler cannot split it.
        await connection.execute(f"{_TAKE_LOCK} {_BASE} {' '.join(migrations)}")


async def _version(connection: Any) -> int:
    try:
        return int(await connection.fetchval("SELECT max(version) FROM toolweave.version") or 0)
    except asyncpg.UndefinedTableError:
        return 0
