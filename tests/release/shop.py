"""The tools, policy and MCP server of the recorded runs. Each write leaves a line in `marks`, in the folder $SHOP."""

import asyncio
import json
import os
import sys
from pathlib import Path

from pydantic import SecretStr

from toolweave import Context, Engine, Policy, tool

POLICY = Path(__file__).with_name("policy.toml")
_SERVER = Path(__file__).parent.parent / "servers" / "plain_server.py"


def marks():
    path = Path(os.environ["SHOP"], "marks")
    return path.read_text().splitlines() if path.exists() else []


def _mark(text):
    with Path(os.environ["SHOP"], "marks").open("a") as file:
        file.write(f"{text}\n")
    if text == os.environ.get("SHOP_DIES_AT"):
        os.kill(os.getpid(), 9)


@tool(read_only=True)
async def customers() -> list[dict]:
    return [{"name": "ann", "id": 2**70, "owes": 12.5}, {"name": "bo", "id": 2, "owes": 30}]


@tool(read_only=True)
async def export(size: int) -> str:
    return "r" * size


@tool(read_only=True)
async def mcp_status() -> dict:
    """Answer in the shape of an MCP server, without being one."""
    return {"content": [{"type": "text", "text": '{"open": 3}'}]}


@tool(read_only=True)
async def slow() -> str:
    await asyncio.sleep(float(os.environ.get("SHOP_DELAY", 0)))
    return "at last"


@tool
async def pay(to: str) -> str:
    _mark(f"pay {to}")
    return f"paid {to}"


@tool
async def pay_all(names: list[str], ctx: Context) -> list[str]:
    paid = [await ctx.call("pay", {"to": name}) for name in names]
    _mark("pay_all")
    return paid


@tool(idempotent=True)
async def label(name: str) -> str:
    _mark(f"label {name}")
    return name


@tool
async def refund(amount: float) -> float:
    _mark(f"refund {amount:g}")
    return amount


@tool
async def coupon(percent: int) -> None:
    _mark(f"coupon {percent}")


@tool
async def notify(count: int) -> None:
    _mark(f"notify {count}")


@tool(cost=0.25)
async def ship(order: int) -> int:
    _mark(f"ship {order}")
    return order


@tool
async def mail(to: str) -> None:
    _mark(f"mail {to}")


@tool
async def upload(body: str) -> int:
    _mark(f"upload {len(body)}")
    return len(body)


@tool(secret=["password"])
async def sign_in(user: str, password: str, pin: SecretStr) -> str:
    _mark(f"sign_in {user} {password} {pin.get_secret_value()}")
    return user


TOOLS = [customers, export, mcp_status, slow, pay, pay_all, label, refund, coupon, notify, ship, mail, upload, sign_in]


def servers():
    folder = Path(os.environ["SHOP"])
    offered = [{"name": name, "inputSchema": {"type": "object"}} for name in ("find", "save")]
    (folder / "crm.json").write_text(json.dumps({"tools": offered}))
    entry = {"command": sys.executable, "args": [str(_SERVER), "crm.json"], "cwd": str(folder), "readOnly": ["find"]}
    return {"mcpServers": {"crm": entry}}


def engine():
    return Engine(tools=TOOLS, mcp=servers(), policy=Policy.load(POLICY))
