"""Finding which journals of a database have changed. It only reads, and needs no index that writers would pay for."""

from collections.abc import Mapping, Sequence

from toolweave._storage.interface import RunKey, Storage
from toolweave._storage.postgres.database import database_at
from toolweave._storage.postgres.storage import PostgresStorage
from toolweave._storage.urls import DatabaseUrl

_GROUP_SIZE = 256
_STAMPS = f"""
    SELECT key / {_GROUP_SIZE}, concat_ws(' ', count(*), sum(size), extract(epoch FROM max(modified)))
    FROM toolweave.journals WHERE strpos(name, '.') = 0 GROUP BY 1 ORDER BY 1 DESC
"""
_VERSIONS = f"""
    SELECT s.id, j.name, concat_ws(' ', j.size, extract(epoch FROM j.modified))
    FROM toolweave.journals j JOIN toolweave.sessions s ON s.key = j.session
    WHERE j.key >= $1::bigint * {_GROUP_SIZE} AND j.key < ($1::bigint + 1) * {_GROUP_SIZE} AND strpos(j.name, '.') = 0
"""


class DatabaseSurvey:
    """The `Survey` of a database. A group is a range of the journals' keys, so new runs all fall into the last."""

    def __init__(self, url: DatabaseUrl) -> None:
        self.location = url.shown
        self.shared = PostgresStorage(url, "")
        self._url = url

    async def stamps(self, open_runs: Mapping[str, Sequence[str]]) -> dict[str, str]:
        return {str(group): stamp for group, stamp in await database_at(self._url).fetch(_STAMPS)}

    async def versions(self, group: str) -> dict[RunKey, str]:
        rows = await database_at(self._url).fetch(_VERSIONS, int(group))
        return {RunKey(session, run): version for session, run, version in rows}

    async def storage_of(self, session: str) -> Storage:
        storage = PostgresStorage(self._url, session)
        if "\0" not in session:
            await storage.locate()
        return storage
