"""A stdio server with no SDK, so that it can misbehave. Its argument is a JSON file that says what to offer.

`tools` is its list, `page` the size of a page, `delay` the seconds before it starts, `stateless` makes it refuse
`initialize`, and `stubborn` makes it start a child and outlast its input. `contents` gives some tools a fixed answer.
`handshake` changes its answer to `initialize`, and `only` has the one version that it takes and its words for others.
With `cursors` it lists a tool on each page, and gives these in turn.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

SETTINGS = json.loads(Path(sys.argv[1]).read_text())
ABOUT = {"capabilities": {"tools": {}}, "instructions": SETTINGS.get("instructions", "")}
STATELESS = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"} if SETTINGS.get("stateless") else {}


def send(**members):
    print(json.dumps({**members, "jsonrpc": "2.0"}), flush=True)


def call(name, arguments):
    if mark := arguments.get("mark"):
        with Path(mark).open("a") as file:
            file.write(f"{name}\n")
    time.sleep(arguments.get("sleep", 0))
    if "die" in arguments:
        print(arguments["die"], file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    if "tools" in arguments:
        SETTINGS["tools"] = arguments["tools"]
        send(method="notifications/tools/list_changed")
    if "states" in arguments:
        SETTINGS.update(states=arguments["states"], mark=mark)
        return {"resultType": "task", "taskId": "t", "status": "working", "pollIntervalMs": 10}
    if "repeat" in arguments:
        return {"content": [], "structuredContent": {"items": [arguments["item"]] * arguments["repeat"]}}
    if name in SETTINGS.get("contents", {}):
        return {"content": SETTINGS["contents"][name]}
    if "cut" in arguments:
        return {"content": [{"type": "text", "text": "cut \ud83d"}]}
    about = {"time": time.time(), "env": dict(os.environ), "process": os.getpid()}
    said = json.dumps({"tool": name, "arguments": arguments, **about})
    return arguments.get("result", {"content": [{"type": "text", "text": said}]})


def next_state(method, params):
    """Answer about the task of a call with `states`. The last one stays, and None is an error."""
    states = SETTINGS["states"]
    if method == "tasks/get":
        return states.pop(0) if len(states) > 1 else states[0]
    with Path(SETTINGS["mark"]).open("a") as file:
        file.write(f"{method} {json.dumps(params.get('inputResponses'))}\n")
    return {}


def next_page(cursor):
    number = SETTINGS["served"] = 0 if cursor is None else SETTINGS["served"] + 1
    if number == len(SETTINGS["tools"]) or (number and cursor != SETTINGS["cursors"][number - 1]):
        return None
    return {"tools": [SETTINGS["tools"][number]], "nextCursor": SETTINGS["cursors"][number]}


def misbehaves(message):
    """Answer a message in some improper way, if the settings or a call's arguments ask for one."""
    params = message.get("params") or {}
    arguments, (version, words) = params.get("arguments") or {}, SETTINGS.get("only", (None, ""))
    if "echo_ping" in arguments:
        send(id=message["id"], method="ping")
        print("Received:", next(sys.stdin), flush=True)
    if "log" in arguments:
        print(arguments["log"].replace("ID", str(message["id"])), flush=True)
    for step in range(arguments.get("steps", 0)):
        time.sleep(0.2)
        send(method="notifications/progress", params={"progressToken": message["id"], "progress": step})
    if "raw" in arguments:
        sys.stdout.buffer.write(arguments["raw"].replace("ID", str(message["id"])).encode() + b"\n")
        sys.stdout.flush()
    elif "id" not in message and "refuses_notifications" in SETTINGS:
        send(error={"code": -32601, "message": "Method not found"}, id=None)
        time.sleep(SETTINGS["refuses_notifications"])
    elif version and params.get("protocolVersion", version) != version:
        send(error={"code": -32602, "message": f"Unsupported protocol version {words}"}, id=message["id"])
    else:
        return False
    return True


def answer(method, params):
    if method == "initialize" and ("handshake" in SETTINGS or not STATELESS):
        usual = {"protocolVersion": "2025-06-18", "serverInfo": {"name": "plain", "version": "1"}, **ABOUT}
        return usual | SETTINGS.get("handshake", {})
    if method == "server/discover" and STATELESS:
        return {"supportedVersions": ["2026-07-28"], **ABOUT}
    if method.startswith("tasks/"):
        return next_state(method, params) if "io.modelcontextprotocol/tasks" in str(params.get("_meta")) else None
    if method == "tools/list" and "cursors" in SETTINGS:
        return next_page(params.get("cursor"))
    if method == "tools/list":
        start = int(params.get("cursor", 0))
        end = start + SETTINGS.get("page", 1000)
        following = {"nextCursor": SETTINGS.get("cursor", str(end))} if end < len(SETTINGS["tools"]) else {}
        return {"tools": SETTINGS["tools"][start:end], **following}
    return call(params["name"], params.get("arguments") or {}) if method == "tools/call" else None


if SETTINGS.get("stubborn"):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)", sys.argv[1]])
time.sleep(SETTINGS.get("delay", 0))
# A test that must see it connecting names a file, and makes that to let it start.
while not Path(SETTINGS.get("gate", ".")).exists():
    time.sleep(0.01)
print("A banner that is no message", flush=True)
for line in sys.stdin:
    message = json.loads(line)
    if not misbehaves(message) and "id" in message:
        if (result := answer(message["method"], message.get("params") or {})) is None:
            send(error={"code": -32601, "message": "Method not found"}, id=message["id"])
        else:
            send(result=STATELESS | result, id=message["id"])
time.sleep(300 * SETTINGS.get("stubborn", 0))
