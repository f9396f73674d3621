"""A server built on the official SDK: `sdk_server.py stdio`, or `http`, `json` or `sse` with a listening socket."""

import os
import socket
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp import types
from mcp.server import Server
from mcp.server.sse import SseServerTransport
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from starlette.responses import Response

NAMES = ["big", "echo", "count", "ask", "grow", "die", "whoami", "hang", "trace"]
FORM = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer", "default": 30}}}
BUS = InMemorySubscriptionBus()


async def list_tools(ctx, params):
    return types.ListToolsResult(tools=[types.Tool(name=name, input_schema={"type": "object"}) for name in NAMES])


async def call_tool(ctx, params):
    arguments, is_stateless, text = params.arguments or {}, ctx.protocol_version >= "2026", ""
    form = arguments.get("form", FORM)
    match params.name:
        case "big":
            text = "x" * arguments["size"]
        case "echo":
            return types.CallToolResult(content=[], structured_content=arguments | {"era": ctx.protocol_version[:4]})
        case "count":
            for step in range(1, 7):
                await anyio.sleep(0.2)
                await ctx.session.report_progress(step, 6, "counting")
        case "ask" if not is_stateless:
            text = (await ctx.session.elicit_form("Who?", form, ctx.request_id)).model_dump_json()
        case "ask" if not params.input_responses:
            request = types.ElicitRequest(params=types.ElicitRequestFormParams(message="Who?", requested_schema=form))
            return types.InputRequiredResult(input_requests={"who": request})
        case "ask":
            text = params.input_responses["who"].model_dump_json()
        case "grow":
            NAMES.append("grown")
            await (BUS.publish(ToolsListChanged()) if is_stateless else ctx.session.send_tool_list_changed())
        case "trace":
            text = (ctx.meta or {}).get("traceparent", "")
        case "die":
            os._exit(1)
        case "whoami":
            text = ctx.request.headers.get("authorization", "nobody")[::-1]
        case "hang":
            Path(arguments["mark"]).write_text("started")
            try:
                await anyio.sleep(60)
            finally:
                Path(arguments["mark"]).write_text("cancelled")
    return types.CallToolResult(content=[types.TextContent(text=text)])


async def read_resource(ctx, params):
    if not (mark := Path(params.uri.removeprefix("file://"))).exists():
        mark.touch()
        os._exit(1)
    return types.ReadResourceResult(contents=[types.TextResourceContents(uri=params.uri, text="second try")])


async def list_resources(ctx, params):
    return types.ListResourcesResult(resources=[])


server = Server(
    "sdk",
    on_list_tools=list_tools,
    on_call_tool=call_tool,
    on_list_resources=list_resources,
    on_read_resource=read_resource,
    on_subscriptions_listen=ListenHandler(BUS),
)
sse = SseServerTransport("/messages")


async def serve_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


async def sse_app(scope, receive, send):
    if scope["path"] == "/messages":
        await sse.handle_post_message(scope, receive, send)
    elif scope["method"] == "GET":
        async with sse.connect_sse(scope, receive, send) as streams:
            await server.run(*streams, server.create_initialization_options())
    else:
        await Response(status_code=405)(scope, receive, send)


if sys.argv[1] == "stdio":
    anyio.run(serve_stdio)
else:
    listener = socket.socket(fileno=int(sys.argv[2]))
    app = sse_app if sys.argv[1] == "sse" else server.streamable_http_app(json_response=sys.argv[1] == "json")
    if sys.argv[1] == "oauth":
        from authority import guarded

        app = guarded(app, f"http://127.0.0.1:{listener.getsockname()[1]}")
    config = uvicorn.Config(app, log_level="critical", lifespan="off" if sys.argv[1] == "sse" else "on")
    uvicorn.Server(config).run(sockets=[listener])
