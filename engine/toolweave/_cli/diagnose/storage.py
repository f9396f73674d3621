"""The checks of where sessions lie: the folder or the database, and one session."""

import asyncio
import os
from pathlib import Path
from typing import Any

from toolweave._cli.address import Address
from toolweave._cli.diagnose.checks import Check, cause_of, counted
from toolweave._core.stored_sessions import verify
from toolweave._extras import require_extra
from toolweave._storage.urls import read_url
from toolweave_bridge.errors import StorageError, UsageError

# By the start of an SQLSTATE.
_DATABASE_FAULTS = {
    "28": ("It refused the user or the password.", "Correct them in the URL, PGPASSWORD or ~/.pgpass."),
    "3D": ("The server has no such database.", "Correct its name in the URL, or run CREATE DATABASE."),
    "42501": ("This user may not use the schema.", "Grant it USAGE on the schema toolweave, and its tables."),
    "42P01": ("The schema lacks a table.", "Restore the database from a backup."),
    "53300": ("It takes no more connections.", "Raise max_connections, or lower `pool_size` in each host's URL."),
    "": ("It refused the connection or a query.", "Correct the URL, or see the server's log."),
}
_WRITE_REFUSED = "25006"
_DATABASE_FACTS = """
    SELECT split_part(current_setting('server_version'), ' ', 1), to_regclass('toolweave.version') IS NOT NULL,
        current_setting('transaction_read_only') = 'on',
        coalesce(has_schema_privilege(to_regnamespace('toolweave')::oid, 'CREATE'),
            has_database_privilege(current_database(), 'CREATE'))
"""
_MAY_WRITE = """
    SELECT bool_and(has_table_privilege('toolweave.' || name, privilege))
    FROM unnest(ARRAY['sessions', 'lines', 'journals', 'chunks']) name, unnest(ARRAY['SELECT', 'INSERT']) privilege
"""


async def check_storage(address: Address | None, seconds: float) -> tuple[list[Check], bool]:
    """Check the database or folder of an address, and its session. Also say whether reading one is safe."""
    if address is None:
        return [Check("database", "ok", "None was named. To check one, pass --session URL.")], False
    if address.is_database:
        place, is_readable = await _check_database(address.parts[0], seconds)
    else:
        place, is_readable = _check_folder(address), True
    if address.is_many:
        return [place], False
    if not is_readable:
        # Opening a session would make the tables.
        return [place, Check("session", "failed", "It cannot be read.", "See to the database first.")], False
    return [place, await _check_session(address, seconds)], True


def _check_folder(address: Address) -> Check:
    location, session_id = address.parts
    path = Path(location).expanduser().absolute()
    folder = path if session_id or address.is_many else path.parent
    # A folder that is missing is made with its first session.
    nearest = next(one for one in (folder, *folder.parents) if os.path.lexists(one))
    if not (nearest.is_dir() and os.access(nearest, os.R_OK | os.W_OK | os.X_OK)):
        remedy = "Give this user the right to write there, or name another folder."
        return Check("folder", "failed", "Sessions cannot be written there.", remedy, str(nearest))
    return Check("folder", "ok", "Sessions can be written there.")


async def _check_session(address: Address, seconds: float) -> Check:
    try:
        async with asyncio.timeout(seconds):
            if not (session := await address.read_if_there()):
                return Check("session", "failed", "There is no such session.", "`toolweave session list` names them.")
            findings = await verify(session)
    except TimeoutError:
        return Check("session", "warning", f"It was not verified within {seconds:g} s.", "Raise --timeout.")
    except (StorageError, UsageError) as error:
        remedy = "Correct --session, or restore the session from a backup."
        return Check("session", "failed", "It cannot be read.", remedy, str(error))
    if faults := [finding.detail for finding in findings if not finding.ok]:
        remedy = "Restore it from a backup, or go on in a copy that `toolweave session fork` makes."
        return Check("session", "failed", f"It has {counted(len(faults), 'fault')}.", remedy, "\n".join(faults))
    return Check("session", "ok", f"It is intact, with {counted(len(findings), 'run')}.")


async def _check_database(location: str, seconds: float) -> tuple[Check, bool]:
    """Check a database, and write nothing. Also say whether its tables are ready."""

    def failed(summary: str, remedy: str, error: Exception | None = None) -> tuple[Check, bool]:
        return Check("database", "failed", summary, remedy, cause_of(error) if error else ""), False

    try:
        url = read_url(location)
    except UsageError as error:
        return failed("Its URL is malformed.", "Correct the URL.", error)
    try:
        require_extra("postgres")
    except UsageError:
        return failed("Its driver is not installed.", "Run: pip install 'toolweave[postgres]'")
    from toolweave._storage.postgres.connections import Pool

    pool = Pool(url)
    try:
        async with asyncio.timeout(seconds), pool.borrow() as connection:
            return await _inspect_database(connection)
    except TimeoutError:
        return failed("It did not answer in time.", "Check its host and port, and any firewall on the way.")
    except OSError as error:
        return failed("It cannot be reached.", "Start it, or correct the URL's host, port and certificates.", error)
    except Exception as error:
        if state := _sqlstate_of(error):
            return failed(*next(words for start, words in _DATABASE_FAULTS.items() if state.startswith(start)), error)
        return failed("No connection can be made with these settings.", "Correct the URL or the PG variables.", error)
    finally:
        pool.close()


def _sqlstate_of(error: Exception) -> str:
    """Give the code of an error that PostgreSQL itself reported, or else no text."""
    return getattr(error, "sqlstate", "")


async def _inspect_database(connection: Any) -> tuple[Check, bool]:
    from toolweave._storage.postgres.schema import set_up

    ((version, has_tables, is_read_only, may_create),) = await connection.run(_DATABASE_FACTS)
    server, is_ready = f"PostgreSQL {version}", False
    if has_tables:
        try:
            # What each host does first, where it cannot change anything.
            async with connection.transaction(isolation="read_committed", readonly=True):
                await set_up(connection, "Its database")
            is_ready = True
        except StorageError as error:
            remedy = "Run: pip install --upgrade toolweave"
            return Check("database", "failed", "A newer release made its schema.", remedy, str(error)), False
        except Exception as error:
            # It is refused only if it has something to bring up to date.
            if _sqlstate_of(error) != _WRITE_REFUSED:
                raise
    if is_read_only:
        check = Check("database", "failed", f"{server} is read-only.", "Name the primary server in the URL.")
    elif not (is_ready or may_create):
        remedy = "Grant it CREATE on the database, or use the database once as its owner."
        check = Check("database", "failed", "This user may not make the tables.", remedy)
    elif not is_ready:
        check = Check("database", "ok", f"{server} answers. Its first use sets up the tables.")
    elif not (await connection.run(_MAY_WRITE))[0][0]:
        remedy = "Grant it SELECT, INSERT, UPDATE and DELETE on the tables of the schema toolweave."
        check = Check("database", "failed", "This user may not write sessions.", remedy)
    else:
        check = Check("database", "ok", f"{server} answers, and its tables are ready.")
    return check, is_ready
