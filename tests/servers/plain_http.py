"""A Streamable HTTP server with no SDK, in a thread of the test, which says how it misbehaves."""

import json
import threading
import time
from collections import deque
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

OK = {"content": [{"type": "text", "text": "ok"}]}
TOOLS = [{"name": "read"}, {"name": "write"}]


def reply(status=200, body=b"", **headers):
    """An answer to queue. `ID` in its body stands for the request's id, and a function is given the proper body."""
    named = {name.replace("_", "-").lower(): value for name, value in headers.items()}
    return status, body, {"content-type": "application/json", **named}


class PlainHttp(ThreadingHTTPServer):
    """It has one session at a time. `calls` has the tool and the time of each call that arrived, whatever its fate."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/mcp"
        self.session = self.connections = 0
        self.calls = []
        # The port from which each request came.
        self.ports = []
        self.stale = reply(404)
        # By method, what to answer next in place of the proper answer.
        self.queued = {"initialize": deque(), "tools/call": deque()}

    def answer(self, message, session):
        method = message.get("method")
        if method == "tools/call":
            self.calls.append((message["params"]["name"], time.time()))
        if method != "initialize" and session != str(self.session):
            return *self.stale, None
        if "id" not in message:
            return *reply(202), None
        result = {"tools": TOOLS} if method == "tools/list" else OK
        if method == "initialize":
            self.session, self.connections = self.session + 1, self.connections + 1
            result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
        return *(self.queued[method].popleft() if self.queued.get(method) else reply(body=bytes)), result


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send_error(405)

    do_DELETE = do_GET

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.ports.append(self.client_address[1])
        status, body, headers, result = self.server.answer(message, self.headers["Mcp-Session-Id"])
        if callable(body):
            body = body(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}).encode())
        else:
            body = body.replace(b"ID", json.dumps(message.get("id")).encode())
        self.send_response(status)
        for pair in {**headers, "content-length": len(body), "mcp-session-id": self.server.session}.items():
            self.send_header(*pair)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body)


@contextmanager
def plain_http():
    with PlainHttp() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
