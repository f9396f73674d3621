"""The examples run on the real SDKs, against a local stand-in for each provider that repeats its tool's result."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
ARGUMENTS = {"code": "file('a.txt', 'kept'); return `${(await tools.orders({})).length} orders`"}


def openai(request):
    if (last := request["input"][-1]).get("call_id") == "c1":
        return {"output": [{"type": "message", "content": [{"type": "output_text", "text": last["output"]}]}]}
    call = {"type": "function_call", "call_id": "c1", "name": request["tools"][0]["name"]}
    return {"output": [call | {"arguments": json.dumps(ARGUMENTS)}]}


def anthropic(request):
    if isinstance(last := request["messages"][-1]["content"], list):
        return {"content": [{"type": "text", "text": last[0]["content"]}]}
    return {"content": [{"type": "tool_use", "id": "c1", "name": request["tools"][0]["name"], "input": ARGUMENTS}]}


@pytest.mark.parametrize("provider", [openai, anthropic])
@pytest.mark.slow
def test_the_loop_runs_a_script(provider, tmp_path):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            reply = provider(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        name, url = provider.__name__, f"http://127.0.0.1:{server.server_port}"
        settings = {f"{name.upper()}_BASE_URL": url, f"{name.upper()}_API_KEY": "test", "NO_PROXY": "127.0.0.1"}
        command = [sys.executable, EXAMPLES / f"{name}_loop.py", "any", "How many?"]
        printed = subprocess.check_output(command, env=os.environ | settings | {"TMPDIR": str(tmp_path)}, text=True)
        [file] = tmp_path.glob("*/a.txt")
        assert "100 orders" in printed and f"Saved {file}" in printed and file.read_text() == "kept"
        server.shutdown()
