"""Real PostgreSQL, PgBouncer and Temporal servers, each on a free port of its own."""

import re
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import psutil

import conda
from ports import free_port, wait_until
from slow_tests import report_missing
from systems import IS_WINDOWS
from toolweave_system.files import is_root

PASSWORD, QUOTED_PASSWORD = "s3cret/#@word", "s3cret%2F%23%40word"
# The kinds of storage that the `place` fixture gives.
PLACES = ("files",) if IS_WINDOWS else ("files", "postgres")
# PostgreSQL and PgBouncer refuse to run as root.
USER = "nobody" if is_root() else None


class Postgres:
    def __init__(self, folder, syncs):
        self._syncs = syncs
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        self._programs = Path(debian[-1] if debian else conda.program("initdb", "postgresql")).resolve().parent
        self.data, self.port, self._numbers = folder / "data", free_port(), count()
        (secret := folder / "password").write_text(PASSWORD)
        if USER:
            shutil.chown(folder, USER)
        self._run("initdb", "-D", self.data, "-U", "app", "--pwfile", secret, "-A", "scram-sha-256", "--no-sync")

    def offer_tls(self, certificates):
        """From its next start, present `server.crt` of that folder, and trust its `client.crt`."""
        for name in ("server.crt", "server.key", "client.crt"):
            shutil.copy(certificates / name, self.data)
            if USER:
                shutil.chown(self.data / name, USER)
        (self.data / "postgresql.auto.conf").write_text("ssl = on\nssl_ca_file = 'client.crt'\n")

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories={self.data}"
        options += f" -c fsync={self._syncs}"
        self._run("pg_ctl", "start", "-w", "-D", self.data, "-o", options, "-l", self.data / "log")

    def stop(self):
        """As in a crash, so that the next start recovers from its log."""
        self._run("pg_ctl", "stop", "-w", "-D", self.data, "-m", "immediate")

    @contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self):
        """Its connections stay open and say nothing, as in a network partition."""
        processes = [server := psutil.Process(self.pid), *server.children()]
        for process in processes:
            process.suspend()
        try:
            yield
        finally:
            for process in processes:
                process.resume()

    @property
    def pid(self):
        return int((self.data / "postmaster.pid").read_text().split()[0])

    def new_database(self, **parameters):
        name = f"db{next(self._numbers)}"
        self._run("psql", self._url("postgres"), "-c", f"CREATE DATABASE {name}")
        return self._url(name) + "?" * bool(parameters) + "&".join(f"{k}={v}" for k, v in parameters.items())

    @contextmanager
    def temporary_database(self):
        """A new one, dropped afterwards: an engine keeps its connections to each, and the server has only so many."""
        url = self.new_database()
        try:
            yield url
        finally:
            self.query(self._url("postgres"), f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def query(self, url, statement):
        return self._run("psql", url.partition("?")[0], "-Atc", statement).strip()

    def _url(self, database):
        return f"postgresql://app:{QUOTED_PASSWORD}@127.0.0.1:{self.port}/{database}"

    def _run(self, program, *arguments):
        return subprocess.check_output([self._programs / program, *arguments], user=USER, cwd="/", text=True)


@contextmanager
def postgres(certificates=None, *, syncs=True):
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(Path(folder), syncs)
        if certificates:
            server.offer_tls(certificates)
        server.start()
        try:
            yield server
        finally:
            server.stop()


class PgBouncer:
    """In transaction mode, with fewer connections to each database than a host has to the pooler."""

    def __init__(self, folder, postgres, **settings):
        self._program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
        if not self._program:
            report_missing("pgbouncer")
        self._folder, self._postgres, self.port = folder, postgres, free_port()
        settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "auth_file": "users",
            "pool_mode": "transaction",
            "default_pool_size": 2,
            # Otherwise a client mostly gets its last connection back, and finds what it left there.
            "server_round_robin": 1,
            **settings,
        }
        version = re.search(r"(\d+)\.(\d+)", subprocess.check_output([self._program, "--version"], text=True))
        # Earlier versions lack the setting, and behave as if it were 0.
        if (int(version[1]), int(version[2])) < (1, 21):
            settings.pop("max_prepared_statements", None)
        lines = ["[databases]", f"* = host=127.0.0.1 port={postgres.port}", "[pgbouncer]"]
        (folder / "pgbouncer.ini").write_text("\n".join([*lines, *(f"{k} = {v}" for k, v in settings.items()), ""]))
        (folder / "users").write_text(f'"app" "{PASSWORD}"\n')
        if USER:
            shutil.chown(folder, USER)

    def start(self):
        self._process = subprocess.Popen([self._program, "-q", "pgbouncer.ini"], user=USER, cwd=self._folder)
        wait_until(self._is_listening)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def url_for(self, direct_url):
        return direct_url.replace(f":{self._postgres.port}/", f":{self.port}/")

    def _is_listening(self):
        assert self._process.poll() is None, "PgBouncer did not start"
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False


@contextmanager
def pgbouncer(postgres, **settings):
    with tempfile.TemporaryDirectory() as folder:
        (server := PgBouncer(Path(folder), postgres, **settings)).start()
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def temporal(*options):
    """Give its process, with its `address`."""
    program, port = conda.program("temporal", "temporalio-cli"), free_port()
    command = [program, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen([*command, *options, "--log-level", "never"], stdout=subprocess.DEVNULL) as server:
        server.address = f"127.0.0.1:{port}"
        check = [program, "workflow", "count", "--address", server.address]
        try:
            wait_until(lambda: subprocess.run(check, capture_output=True).returncode == 0)
            yield server
        finally:
            server.kill()
