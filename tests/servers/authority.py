"""A small OAuth server in front of an MCP one. The tool `echo` needs the scope `write`, and all else `read`."""

import json
import secrets
from urllib.parse import parse_qsl, urlencode

from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response


def guarded(app, origin):
    grants, tokens = {}, {}
    endpoints = {f"{name}_endpoint": f"{origin}/{name}" for name in ("authorization", "token", "registration")}
    documents = {
        "/.well-known/oauth-protected-resource/mcp": {"resource": f"{origin}/mcp", "authorization_servers": [origin]},
        "/.well-known/oauth-authorization-server": {
            "issuer": origin,
            "code_challenge_methods_supported": ["S256"],
            **endpoints,
        },
    }

    def issue(into, scope):
        into[secret := f"secret-{secrets.token_hex(8)}"] = scope
        return secret

    def respond(request, body):
        path, query = request.url.path, request.query_params
        if path in documents:
            return JSONResponse(documents[path])
        if path == "/registration":
            return JSONResponse(json.loads(body) | {"client_id": "client"}, 201)
        if path == "/authorization":
            answer = {"code": issue(grants, query.get("scope", "")), "state": query["state"]}
            return RedirectResponse(f"{query['redirect_uri']}?{urlencode(answer)}", 302)
        if path == "/token":
            form = dict(parse_qsl(body.decode()))
            scope = grants.pop(form.get("code") or form["refresh_token"])
            issued = {"access_token": issue(tokens, scope), "refresh_token": issue(grants, scope)}
            return JSONResponse(issued | {"token_type": "Bearer", "scope": scope})
        if path == "/expire":
            tokens.clear()
            return Response()
        scope = tokens.get(request.headers.get("authorization", "").removeprefix("Bearer "))
        if scope is None:
            return Response(None, 401, {"WWW-Authenticate": 'Bearer scope="read"'})
        if (needed := "write" if b'"echo"' in body else "read") not in scope.split():
            return Response(None, 403, {"WWW-Authenticate": f'Bearer error="insufficient_scope", scope="{needed}"'})
        return None

    async def guard(scope, receive, send):
        if scope["type"] != "http":
            return await app(scope, receive, send)
        request = Request(scope, receive)
        unread = [{"type": "http.request", "body": await request.body()}]

        async def receive_again():
            return unread.pop() if unread else await receive()

        return await (respond(request, unread[0]["body"]) or app)(scope, receive_again, send)

    return guard
