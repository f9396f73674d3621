"""The client that the official conformance suite drives: an engine that calls every tool, signing in when told to."""

import asyncio
import json
import os
import sys

import httpx2

from toolweave import Engine
from toolweave_mcp.client.sign_in import sign_in
from toolweave_mcp.pool import ServerPool
from toolweave_mcp.secrets import Secrets

SCENARIO, CONTEXT = os.environ["MCP_CONFORMANCE_SCENARIO"], json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
EXAMPLES = {"number": 1, "integer": 1, "boolean": True, "string": "x", "object": {}, "array": []}


def entry():
    oauth = {"clientId": CONTEXT.get("client_id"), "clientSecret": CONTEXT.get("client_secret")}
    if "client-credentials" in SCENARIO:
        oauth["grant"] = "client_credentials"
    if "cimd" in SCENARIO:
        oauth["clientMetadataUrl"] = "https://conformance-test.local/client-metadata.json"
    is_stateless = os.environ.get("MCP_CONFORMANCE_PROTOCOL_VERSION", "") >= "2026"
    return {"url": sys.argv[-1], "oauth": oauth, "protocol": "2026-07-28" if is_stateless else "auto"}


async def visit(url):
    async with httpx2.AsyncClient() as browser:
        return (await browser.get(url)).headers["location"]


def calls_for(tools):
    if listed := CONTEXT.get("toolCalls"):
        # One has a null that its own schema forbids. Toolweave would refuse that call, so it is left out.
        return [(f"mcp__s__{c['name']}", {k: v for k, v in c["arguments"].items() if v is not None}) for c in listed]
    schemas = {tool.name: tool.input_schema for tool in tools}
    if SCENARIO == "json-schema-2020-12-preservation":
        return [("mcp__s__json_schema_echo", {"schema": schemas["mcp__s__json_schema_2020_12_tool"]})]
    return [
        (name, {key: EXAMPLES[schema["properties"][key].get("type", "string")] for key in schema.get("required", ())})
        for name, schema in schemas.items()
    ]


async def use(engine):
    (server,) = await engine.servers()
    results = [await engine.call(name, arguments) for name, arguments in calls_for(server.tools)]
    return "\n".join([server.problem or "", *(result.text for result in results)])


async def main():
    config = {"mcpServers": {"s": entry()}}
    async with Engine(mcp=config, on_question=lambda question: {}) as engine:
        for _ in range(3):
            print(told := await use(engine))
            if "toolweave mcp login" not in told:
                break
            server_pool = ServerPool(config)
            await sign_in(server_pool.connection_config(server_pool.configured[0], None, Secrets()), visit)


asyncio.run(main())
