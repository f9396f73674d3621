import os
import sys

import pytest

from cases.fixtures import TOOLS
from scale import servers
from systems import IS_WINDOWS
from toolweave import Engine

# These compare with a library that has no wheel for Python 3.15.
collect_ignore = ["servers/test_stems.py"] if sys.version_info >= (3, 15) else []
collect_ignore.append("windows/test_under_wine.py" if IS_WINDOWS else "windows/test_on_windows.py")


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session", autouse=True)
def own_folders(tmp_path_factory):
    """No test sees the user's servers or credentials."""
    with pytest.MonkeyPatch.context() as patch:
        for kind in ("CONFIG", "DATA", "STATE"):
            patch.setenv(f"XDG_{kind}_HOME", str(tmp_path_factory.mktemp(kind.lower())))
        # Windows has one folder for all of those.
        patch.setenv("WIN_PD_OVERRIDE_LOCAL_APPDATA", str(tmp_path_factory.mktemp("local")))
        for name in [name for name in os.environ if name.endswith(("_API_KEY", "_BASE_URL"))]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="module")
async def engine():
    async with Engine(tools=TOOLS) as opened:
        yield opened


@pytest.fixture(scope="session")
def postgres():
    # Each recovery would sync the files of a hundred databases, for minutes on a slow disk. No test cuts the power.
    with servers.postgres(syncs=False) as server:
        yield server


@pytest.fixture(scope="session")
def shared_database(postgres):
    return postgres.new_database()


@pytest.fixture(scope="session")
def pooled_database(postgres):
    with servers.pgbouncer(postgres, max_prepared_statements=0) as pooler:
        yield pooler.url_for(postgres.new_database())


@pytest.fixture(params=servers.PLACES)
def place(request, tmp_path):
    """The location and id of a session that does not exist yet, in each kind of lasting storage."""
    if request.param == "files":
        return tmp_path, "s"
    database = "pooled_database" if request.param == "pgbouncer" else "shared_database"
    return request.getfixturevalue(database), os.urandom(8).hex()
