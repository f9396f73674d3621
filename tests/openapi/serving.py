"""A real HTTP server that records what it gets, and short ways to write documents for it."""

import json
import threading
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from toolweave import Engine

JSON = {"Content-Type": "application/json"}
TEXT = {"type": "string"}


@dataclass
class Received:
    method: str
    target: str
    headers: Message
    body: bytes


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        # `path` has leading slashes merged.
        self.server.received.append(got := Received(self.command, self.requestline.split(" ")[1], self.headers, body))
        answer = self.server.queue.pop(0) if self.server.queue else self.server.answer(got)
        if answer is None:
            self.close_connection = True
            return
        status, headers, content = answer
        if isinstance(content, dict | list):
            headers, content = JSON | headers, json.dumps(content).encode()
        self.send_response(status)
        is_whole = isinstance(content, bytes)
        for name, value in ({"Content-Length": len(content)} | headers if is_whole else headers).items():
            self.send_header(name, str(value))
        self.close_connection = not is_whole
        self.end_headers()
        with suppress(OSError):
            for chunk in [] if self.command == "HEAD" else [content] if is_whole else content:
                self.wfile.write(chunk)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = handle_any

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """It answers from `queue`, and then by `answer`: with a status, headers and content, or None to hang up."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.received, self.queue, self.answer = [], [], lambda got: (200, {}, {"ok": True})

    @property
    def targets(self):
        return [got.target for got in self.received]


@contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def document(paths, **more):
    return {"openapi": "3.0.3", "info": {"title": "The shop", "version": "1"}, "paths": paths, **more}


def operation(name, *parameters, body=None, gives=None, **more):
    """`body` and `gives` are by media type."""
    written = {"operationId": name, "parameters": list(parameters), "responses": {"200": {"description": ""}}}
    if body:
        written["requestBody"] = {"required": True, "content": {kind: {"schema": one} for kind, one in body.items()}}
    if gives:
        written["responses"]["200"]["content"] = {kind: {"schema": one} for kind, one in gives.items()}
    return written | more


def parameter(name, location="query", schema=None, **more):
    return {"name": name, "in": location, "schema": schema or {}, **more}


THINGS = document(
    {
        "/things": {
            "get": operation("list", summary="List the things"),
            "head": operation("peek"),
            "post": operation("create", body={"application/json": {}}),
        },
        "/things/{id}": {"get": operation("get", parameter("id", "path"))},
    }
)


def config(folder, written, url, **entry):
    file = folder / "shop.json"
    file.write_bytes(written if isinstance(written, bytes) else json.dumps(written).encode())
    return {"mcpServers": {"shop": {"openapi": str(file), "url": url, **entry}}}


class Shop:
    """An engine with one API, whose operations are called from scripts."""

    def __init__(self, engine):
        self.engine = engine

    async def run(self, name, arguments=None, **options):
        return await self.engine.run(
            f"return tools.api__shop__{name}(inputs.given)", inputs={"given": arguments or {}}, **options
        )

    async def value(self, name, arguments=None, **options):
        result = await self.run(name, arguments, **options)
        assert result.error is None, result.error
        return result.value

    async def failure(self, name, arguments=None):
        """Give the call's status and its error."""
        result = await self.run(name, arguments)
        assert result.error, result.value
        return result.calls[0].status, result.error.message.removeprefix("Error: ")

    async def status(self):
        [status] = await self.engine.servers()
        return status

    async def tools(self):
        status = await self.status()
        assert status.problem is None
        return {tool.name.removeprefix("api__shop__"): tool for tool in status.tools}


@asynccontextmanager
async def opened(mcp, **options):
    async with Engine(mcp=mcp, **options) as engine:
        yield Shop(engine)
