"""Entries for the servers that the tests use."""

import json
import socket
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

from npm import programs

HERE = Path(__file__).parent


def config(**servers):
    return {"mcpServers": servers}


def reference(name, *arguments, **settings):
    program = programs.MODULES / "@modelcontextprotocol" / f"server-{name}" / "dist" / "index.js"
    return {"command": programs.node(), "args": [str(program), *map(str, arguments)], **settings}


def plain(folder, tools=("act",), entry=None, **settings):
    listed = [{"name": tool, "inputSchema": {"type": "object"}} if isinstance(tool, str) else tool for tool in tools]
    (file := Path(folder, f"{uuid.uuid4().hex}.json")).write_text(json.dumps({"tools": listed, **settings}))
    return {"command": sys.executable, "args": ["-IS", str(HERE / "plain_server.py"), str(file)], **(entry or {})}


def over_stdio(**settings):
    return {"command": sys.executable, "args": [str(HERE / "sdk_server.py"), "stdio"], **settings}


class HttpServer:
    """It keeps its port when it is started again."""

    def __init__(self, kind, listener):
        self._kind, self._listener = kind, listener
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        self.start()

    def start(self):
        command = [sys.executable, HERE / "sdk_server.py", self._kind, str(self._listener.fileno())]
        self._process = subprocess.Popen(command, pass_fds=[self._listener.fileno()])

    def stop(self):
        self._process.kill()
        self._process.wait()


@contextmanager
def over_http(kind):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = HttpServer(kind, listener)
        try:
            yield server
        finally:
            server.stop()
