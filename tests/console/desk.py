"""A shop whose calls need approval, and reviewers who use its console without a browser."""

import asyncio
from contextlib import asynccontextmanager
from html.parser import HTMLParser

import httpx
import pytest

from toolweave import Engine, Policy, ToolError, tool
from toolweave.console import serving

FAY, GUS, EVE = "f" * 20, "g" * 20, "e" * 20
REVIEWERS = {
    FAY: {"user": "fay", "role": "finance", "reviews": "all"},
    GUS: {"user": "gus", "role": "support", "reviews": "all"},
    EVE: {"user": "eve", "role": "finance", "reviews": [{"team": "eu"}]},
}
ANN, BOB = {"user": "ann", "team": "eu"}, {"user": "bob", "team": "us"}
RULES = [
    {"name": "brief", "tools": "pay", "when": "args.note == 'brief'", "action": "ask", "expires": 0.2},
    {
        "name": "huge",
        "tools": "pay",
        "when": "args.amount > 9000",
        "action": "ask",
        "reviewers": "reviewer.role == 'finance'",
    },
    {
        "name": "large",
        "tools": "pay",
        "when": "args.amount > 100",
        "action": "ask",
        "reason": "It is a lot",
        "expires": "7d",
    },
    {
        "name": "daily",
        "tools": "pay",
        "action": "allow",
        "max_sum": {"args.amount": 500},
        "per": "principal",
        "window": "24h",
    },
    {"name": "strangers", "tools": "mail", "when": "!known(args.to, ['user'])", "action": "ask"},
    {"name": "logins", "tools": "log_in", "action": "allow", "max_calls": 9, "per": "session"},
]


class Shop:
    """Its `paid` lists each payment that was made. One with the note "slow" first waits for `gate`."""

    def __init__(self, location):
        self.location, self.paid, self.gate, self.is_paying = location, [], asyncio.Event(), asyncio.Event()

        @tool(cost=0.25)
        async def pay(amount: int, note: str = "") -> str:
            self.paid.append(amount)
            if note == "fail":
                raise ToolError("The bank is closed")
            if note == "slow":
                self.is_paying.set()
                await self.gate.wait()
            return "paid"

        @tool(read_only=True)
        async def echo(value: object = None, fail: bool = False) -> object:
            if fail:
                raise ToolError(str(value))
            return value

        @tool
        async def mail(to: str, body: str = "") -> None: ...

        @tool(secret=["password"])
        async def log_in(password: object) -> str:
            return f"welcome, {password}"

        self.tools = [pay, echo, mail, log_in]
        self.engine = Engine(tools=self.tools, policy=Policy(rules=RULES), identity=["user"])

    async def session(self, principal=ANN):
        return await self.engine.session(self.location, id=principal["user"], principal=principal)

    async def run(self, code, principal=ANN, **options):
        return await self.engine.run(code, session=await self.session(principal), **options)

    async def ask(self, *amounts, principal=ANN, **options):
        payments = f"{list(amounts)}.map(amount => tools.pay({{amount}}))"
        code = f"return (await Promise.allSettled({payments})).map(outcome => outcome.status)"
        return await self.run(code, principal, **options)

    async def cut_off(self, code="await tools.pay({amount: 5, note: 'slow'})"):
        """Leave a run whose payment is uncertain."""
        running = asyncio.create_task(self.run(code, run_id="cut"))
        await self.is_paying.wait()
        running.cancel()
        await asyncio.wait([running])

    def console(self, engine=None, **options):
        options = options if "verifier" in options else {"reviewers": REVIEWERS} | options
        return serving(engine or self.engine, sessions=self.location, port=0, **options)


class Page(HTMLParser):
    """A page's text, its tags, and the values of its controls by name."""

    def __init__(self, response):
        super().__init__()
        self.response, self.status, self.html = response, response.status_code, response.text
        self.tags, self.values, self.links, self._parts = [], {}, [], []
        self.feed(self.html.partition("</style>")[2])
        self.text = " ".join("".join(self._parts).split())
        self.calls = self.values.get("call", [])

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append(tag)
        self._parts += " " * (tag in ("td", "th", "dt", "dd"))
        if "name" in attributes and "disabled" not in attributes:
            self.values.setdefault(attributes["name"], []).append(attributes.get("value"))
        self.links += [attributes["href"]] if tag == "a" else []

    def handle_data(self, data):
        # A filter's choices name every status, whatever was found.
        if self.tags[-1:] != ["option"]:
            self._parts.append(data)

    def buttons(self, action):
        return [value for value in self.values.get("do", []) if value.startswith(f"{action} ")]


class Visitor:
    def __init__(self, client):
        self.client = client

    async def get(self, path="", **query):
        return Page(await self.client.get(path, params=query or None))

    async def until(self, text, path="", /, **query):
        """Load a page until it holds a text."""
        for _ in range(400):
            if text in (page := await self.get(path, **query)).text:
                return page
            await asyncio.sleep(0.05)
        raise AssertionError(f"{text!r} is not in {page.text!r}")

    async def send(self, page, do, **fields):
        """Send a form of a page, as it was when it was loaded."""
        own = {name: page.values[name][0] for name in ("key", "session", "run", "plan") if name in page.values}
        return Page(await self.client.post(page.response.url, data=own | {"do": do} | fields))


@asynccontextmanager
async def signed_in(url, token=FAY):
    async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as client:
        assert (await client.post("", data={"token": token})).status_code == 303
        yield Visitor(client)


everywhere = pytest.mark.parametrize(
    "location", ["files", pytest.param("postgres", marks=pytest.mark.slow)], indirect=True
)
