"""A database's URL means what it means to libpq."""

import socket
import subprocess
from urllib.parse import quote

import pytest

from ports import free_port
from scale import servers
from scale.servers import PASSWORD, QUOTED_PASSWORD
from toolweave import StorageError, UsageError
from toolweave._storage.postgres.connections import Pool
from toolweave._storage.postgres.database import database_at
from toolweave._storage.urls import read_url

LOGIN = f"app:{QUOTED_PASSWORD}"
HAS_TLS = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"


async def ask(url, statement="SELECT current_user::text"):
    return (await database_at(read_url(url)).fetch(statement))[0][0]


@pytest.fixture
def fill(postgres, shared_database):
    """Fills in a URL's template. `at` is the server and its database."""
    name = shared_database.rpartition("/")[2]
    names = {"login": LOGIN, "password": QUOTED_PASSWORD, "port": postgres.port, "db": name, "closed": free_port()}
    names |= {"at": f"127.0.0.1:{postgres.port}/{name}", "folder": quote(str(postgres.data), safe="")}
    return lambda template: template.format(**names)


@pytest.mark.parametrize(
    "template",
    [
        "postgresql+asyncpg://{login}@{at}?ssl=prefer&prepared_statement_cache_size=0",
        "postgresql+psycopg2://{login}@/{db}?host=127.0.0.1:{port}&host=127.0.0.1:{closed}",
        "postgres://{login}@{at}?pgbouncer=true&connection_limit=1&pool_timeout=20&schema=public&supa=base-pooler.x",
        "postgresql://{login}@{at}?gssencmode=disable&channel_binding=prefer&sslsni=1&sslcompression=0&sslcert=&",
        "postgresql://{login}@127.0.0.1:{closed},127.0.0.1:{port}/{db}?target_session_attrs=read-write",
        "postgresql://{login}@/{db}?host=127.0.0.1,127.0.0.1&port={closed},{port}&load_balance_hosts=random",
        "postgresql://{login}@{at}?target_session_attrs=prefer-standby",
        "postgresql://{login}@{folder}:{port}/{db}",
        "postgresql://{login}@localhost:{closed}/{db}?host={folder}&port={port}&keepalives_idle=5",
        "postgresql://{login}@{at}?keepalives_idle=99999999",
        "postgresql://{login}@localhost:{port}/{db}?hostaddr=127.0.0.1",
        "postgresql://other:wrong@127.0.0.1:{port}/other?user=app&password={password}&dbname={db}",
    ],
)
async def test_a_url_connects(fill, template):
    assert await ask(fill(template)) == "app"


@pytest.mark.parametrize(
    ("query", "variables", "setting", "value"),
    [
        ("", {}, "application_name", "toolweave"),
        ("application_name=shop", {"PGAPPNAME": "other"}, "application_name", "shop"),
        ("fallback_application_name=other", {"PGAPPNAME": "shop"}, "application_name", "shop"),
        ("options=-c%20lock_timeout%3D7s", {}, "lock_timeout", "7s"),
        ("options=-c+lock_timeout=7s", {}, "lock_timeout", "7s"),
        ("", {"PGOPTIONS": "-c lock_timeout=7s"}, "lock_timeout", "7s"),
        ("lock_timeout=7s", {}, "lock_timeout", "7s"),
        ("default_transaction_isolation=serializable", {}, "transaction_isolation", "read committed"),
    ],
)
async def test_a_setting_reaches_the_server(fill, monkeypatch, query, variables, setting, value):
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    # A URL that no other case has, and so a connection of its own.
    url = fill(f"postgresql://{{login}}@{{at}}?{query}&lease={free_port()}")
    assert await ask(url, f"SELECT current_setting('{setting}')") == value


async def test_keepalives_are_set_on_the_socket(fill):
    async def option_of(query, *option):
        pool = Pool(read_url(fill("postgresql://{login}@{at}?") + query))
        async with pool.borrow() as connection:
            value = connection.socket.getsockopt(*option)
        pool.close()
        return value

    assert await option_of("", socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert not await option_of("keepalives=0", socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert await option_of("keepalives_interval=17", socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == 17


@pytest.mark.parametrize("query", ["connect_timeout=1&lease=9000", "lease=2"])
async def test_a_silent_host_is_passed_over(fill, query):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert await ask(fill(f"postgresql://{{login}}@127.0.0.1:{silent.getsockname()[1]},{{at}}?{query}")) == "app"


async def test_a_service_gives_defaults_and_none_of_it_is_dropped(fill, tmp_path, monkeypatch):
    services = f"[shop]\nhost=127.0.0.1\nport={{port}}\ndbname={{db}}\nuser=app\npassword={PASSWORD}\n"
    (tmp_path / "services").write_text(fill(services) + "[strict]\ngssencmode=require\n")
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    assert await ask("postgresql://?service=shop") == "app"
    with pytest.raises(StorageError, match="cannot honour `gssencmode`"):
        await ask(fill("postgresql://{login}@{at}?service=strict"))


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("gssencmode=require", "cannot honour `gssencmode` other than disable or prefer"),
        ("require_auth=scram-sha-256", "cannot honour `require_auth`"),
        ("requirepeer=postgres", "cannot honour `requirepeer`"),
        ("sslcrldir=/crl", "cannot honour `sslcrldir`"),
        ("schema=shop", "cannot honour `schema`"),
        ("sslMode=require", "does not know the parameter `sslMode`"),
        ("sslmode=required", "`sslmode` must be one of"),
        ("channel_binding=required", "`channel_binding` must be one of"),
        ("channel_binding=require&sslmode=disable", "needs a connection with TLS"),
        ("channel_binding=require&host={folder}", "needs a connection with TLS"),
        ("sslrootcert=system&sslmode=require", "needs `sslmode=verify-full`"),
        ("sslmode=verify-full&hostaddr=127.0.0.1", "cannot verify the name"),
        ("sslmode=verify-ca&sslrootcert=/absent.pem", "the file that `sslrootcert` names"),
        ("sslmode=require", "rejected SSL"),
        ("ssl=true", "rejected SSL"),
        ("requiressl=1", "rejected SSL"),
        ("port=1,2", "2 ports for 1 hosts"),
        ("target_session_attrs=standby", "None of the hosts match"),
        ("service=absent", "No service file"),
        ("colour=blue", 'parameter "colour". A URL takes libpq'),
        ("Pwd=hunter2", 'parameter "Pwd"'),
    ],
)
async def test_a_parameter_that_does_not_hold_is_an_error(fill, query, cause):
    with pytest.raises(StorageError, match=cause) as failure:
        await ask(fill("postgresql://{login}@{at}?" + query))
    assert not any(secret in str(failure.value) for secret in ("s3cret", "hunter2"))


@pytest.mark.parametrize(("name", "value"), [("connect_timeout", "10s"), ("keepalives", "true")])
async def test_a_tuning_parameter_that_is_no_number_is_ignored_with_a_warning(fill, name, value):
    with pytest.warns(UserWarning, match=f"`{name}` must be a number"):
        assert await ask(fill(f"postgresql://{{login}}@{{at}}?{name}={value}")) == "app"


async def test_a_variable_that_guards_the_connection_is_not_dropped(fill, monkeypatch):
    monkeypatch.setenv("PGREQUIREAUTH", "scram-sha-256")
    with pytest.raises(StorageError, match=r"`require_auth` \(PGREQUIREAUTH\)"):
        await ask(fill("postgresql://{login}@{at}?application_name=guarded"))


@pytest.mark.parametrize(
    "password", ["a#b", "a?b", "a@b", "a/b+c==", "1/a", "a:b", "[a]", "100%", "a b", "ü", "1?a=b", "a@b?c=d#e", "a#/b"]
)
def test_a_password_needs_no_encoding_where_its_end_is_plain(password):
    for typed in (password, quote(password, safe="")):
        url = read_url(f"postgresql://me@shop:{typed}@[::1]:6432,b.example/db?application_name=x@y")
        assert url.shown == "postgresql://me%40shop@[::1]:6432,b.example/db?application_name=x%40y"
        assert dict(url.parameters) == {
            "user": "me@shop",
            "password": password,
            "host": "::1,b.example",
            "port": "6432,",
            "dbname": "db",
            "application_name": "x@y",
        }
        assert read_url(f"postgresql://me:{typed}@a.example/db").shown == "postgresql://me@a.example/db"


@pytest.mark.parametrize("rest", ["me:a@b/c@host/db", "me:a/b?c@host/db", "me:a#b@host", "host/db?password=a@b/c&d"])
def test_a_password_whose_end_is_in_doubt_is_refused(rest):
    with pytest.raises(UsageError, match="Percent-encode"):
        read_url(f"postgresql://{rest}")


@pytest.mark.parametrize("password", ["a+b", "a b"])
async def test_a_plus_in_the_password_parameter_may_be_itself_or_a_space(postgres, fill, password):
    role = f"role{ord(password[1])}"
    postgres.query(fill("postgresql://{login}@{at}"), f"CREATE ROLE {role} SUPERUSER LOGIN PASSWORD '{password}'")
    assert await ask(fill(f"postgresql://{role}@{{at}}?password=a+b")) == role


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """A folder with two self-signed certificates for the name localhost, and their keys."""
    folder = tmp_path_factory.mktemp("certificates")
    for name in ("server", "client"):
        command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -days 2"
        command += f" -subj /CN=app/O={name} -addext subjectAltName=DNS:localhost -keyout {name}.key -out {name}.crt"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def tls_port(certificates):
    """The port of a server that offers TLS, and asks for a client's certificate."""
    with servers.postgres(certificates) as server:
        yield server.port


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The database's driver has no channel binding")
@pytest.mark.parametrize(
    ("host", "query", "system_trusts", "cause"),
    [
        ("127.0.0.1", "sslmode=require", "client", None),
        ("127.0.0.1", "sslmode=require&sslrootcert={folder}/client.crt", "server", "self.signed"),
        ("127.0.0.1", "sslmode=verify-ca&sslrootcert={folder}/server.crt", "client", None),
        ("127.0.0.1", "sslmode=verify-full&sslrootcert={folder}/server.crt", "client", "mismatch"),
        ("localhost", "sslmode=verify-full&sslrootcert=system", "server", None),
        ("localhost", "sslrootcert=system", "client", "self.signed"),
        ("127.0.0.1", "sslrootcert=system", "server", "mismatch"),
        ("localhost", "sslmode=require&channel_binding=require", "server", None),
        ("localhost", "channel_binding=require&sslrootcert={folder}/server.crt", "client", None),
        ("localhost", "sslmode=prefer&channel_binding=require", "client", "self.signed"),
        ("127.0.0.1", "sslmode=require&channel_binding=require", "server", "mismatch"),
    ],
)
async def test_the_server_is_verified_as_asked(tls_port, certificates, monkeypatch, host, query, system_trusts, cause):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates / f"{system_trusts}.crt"))
    url = f"postgresql://{LOGIN}@{host}:{tls_port}/postgres?{query.format(folder=certificates)}"
    if cause:
        with pytest.raises(StorageError, match=cause):
            await ask(url)
    else:
        assert await ask(url, HAS_TLS) is True


@pytest.mark.slow
async def test_the_other_tls_parameters_hold_beside_channel_binding(tls_port, certificates, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates / "server.crt"))
    url = f"postgresql://{LOGIN}@localhost:{tls_port}/postgres?channel_binding=require&ssl_max_protocol_version=TLSv1.2"
    url += f"&sslcert={certificates}/client.crt&sslkey={certificates}/client.key"
    with pytest.warns(UserWarning, match="no channel binding, so the server's certificate and name are verified"):
        found = await ask(url, HAS_TLS.replace("ssl FROM", "version || client_dn FROM"))
    assert found == "TLSv1.2/CN=app/O=client"
