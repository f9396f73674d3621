"""A real PostgreSQL server and a real Temporal server, each on a free port of its own."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import psutil

import conda
from ports import free_port, wait_until

PASSWORD, QUOTED_PASSWORD = "s3cret/#@word", "s3cret%2F%23%40word"


class Postgres:
    def __init__(self, folder):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        self._programs = Path(debian[-1] if debian else conda.program("initdb", "postgresql")).resolve().parent
        self.data, self.port, self._numbers = folder / "data", free_port(), count()
        # It refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        (secret := folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(folder, self._user)
        self._run("initdb", "-D", self.data, "-U", "app", "--pwfile", secret, "-A", "scram-sha-256", "--no-sync")

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories="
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

    def query(self, url, statement):
        return self._run("psql", url.partition("?")[0], "-Atc", statement).strip()

    def _url(self, database):
        return f"postgresql://app:{QUOTED_PASSWORD}@127.0.0.1:{self.port}/{database}"

    def _run(self, program, *arguments):
        return subprocess.check_output([self._programs / program, *arguments], user=self._user, cwd="/", text=True)


@contextmanager
def postgres():
    with tempfile.TemporaryDirectory() as folder:
        (server := Postgres(Path(folder))).start()
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def temporal():
    """Give its process, with its `address`."""
    program, port = conda.program("temporal", "temporalio-cli"), free_port()
    command = [program, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen([*command, "--log-level", "never"], stdout=subprocess.DEVNULL) as server:
        server.address = f"127.0.0.1:{port}"
        check = [program, "workflow", "count", "--address", server.address]
        try:
            wait_until(lambda: subprocess.run(check, capture_output=True).returncode == 0)
            yield server
        finally:
            server.kill()
