"""A new kind of tool needs only a backend. This one is shaped like an HTTP API's."""

import asyncio
import copy
import dataclasses
from contextlib import asynccontextmanager
from decimal import Decimal
from functools import partial

import pytest

from toolweave import Decision, Engine, Hooks, Policy, Tool, ToolError
from toolweave_bridge.tools.tool import AnswerLost, ConcurrencyLimit, Spent, ToolBackend, no_handler


class Api:
    def __init__(self):
        self.requests, self.is_down = [], False
        self.connections = self.most_connections = 0


class ApiBackend(ToolBackend):
    kind = "api"
    dry_run_result = b'{"status":204}'
    errors_are_results = True
    slot_limit = ConcurrencyLimit("api", 2)

    def __init__(self, api, tool):
        super().__init__(tool)
        self.api = api

    @asynccontextmanager
    async def admit(self):
        if self.api.is_down:
            raise ToolError("No connection")
        self.api.connections += 1
        self.api.most_connections = max(self.api.most_connections, self.api.connections)
        try:
            yield self.api.requests
        finally:
            self.api.connections -= 1

    async def invoke(self, arguments, call, admitted):
        admitted.append(arguments)
        await asyncio.sleep(0.01)
        if arguments.get("drop"):
            raise AnswerLost("The connection dropped")
        return {"status": arguments.get("status", 200)}

    def estimate_cost(self, arguments):
        return Decimal(1)

    def spent_on(self, result):
        return Spent(0, 0, Decimal("0.25"))

    def error_in(self, result):
        return f"Status {result['status']}" if result["status"] >= 400 else None

    def result_type(self, output_type):
        return "{status: number}"


@pytest.fixture
def api():
    return Api()


def engine_for(api, **options):
    schema = {"type": "object", "properties": {"status": {"type": "integer"}}}
    post = Tool(name="post", input_schema=schema, handler=no_handler, _make_backend=partial(ApiBackend, api))
    return Engine(tools=[post], **options)


async def test_its_calls_are_validated_limited_and_charged(api):
    async with engine_for(api) as engine:
        result = await engine.run("return Promise.all([200, 201, 404, 202].map(status => tools.post({status})))")
        invalid = await engine.call("post", {"status": "ok"})
        assert "Promise<{status: number}>" in (await engine.definitions())[0]["description"]
    assert [one["status"] for one in result.value] == [200, 201, 404, 202]
    assert [call.status for call in result.calls] == ["ok", "ok", "error", "ok"]
    assert "Status 404" in result.text
    assert (api.most_connections, api.connections, result.usage.cost) == (2, 0, 1.0)
    assert (invalid.calls[0].status, len(api.requests)) == ("invalid", 4)


async def test_a_write_is_uncertain_only_if_it_was_sent(api):
    errors = []
    async with engine_for(api, hooks=Hooks(after_call=lambda call: errors.append(call.error))) as engine:
        lost = await engine.call("post", {"drop": True})
        api.is_down = True
        unsent = await engine.call("post")
    assert (lost.calls[0].status, unsent.calls[0].status) == ("uncertain", "error")
    assert errors == ["The connection dropped, so post may have taken effect"]


async def test_its_calls_are_planned_approved_and_replayed(api):
    async with engine_for(api, policy=Policy(default="ask")) as engine:
        session = await engine.session()
        planned = await engine.run("return tools.post()", session=session, dry_run=True)
        paused = await engine.run("return tools.post()", session=session)
        assert (planned.value, paused.status, api.requests) == ({"status": 204}, "paused", [])
        done = await engine.resume(
            paused.run_id, session=session, decisions={paused.pending[0].id: Decision("approve")}
        )
        replayed = await engine.replay(done.run_id, session=session)
    assert (done.value, replayed.value, api.requests) == ({"status": 200}, {"status": 200}, [{}])


async def test_a_result_outlasts_a_failure_to_release_the_connection(api, caplog):
    class Leaky(ApiBackend):
        @asynccontextmanager
        async def admit(self):
            yield self.api.requests
            raise ConnectionError("cannot close")

    async with Engine(tools=[Tool(name="post", handler=no_handler, _make_backend=partial(Leaky, api))]) as engine:
        result = await engine.run("return tools.post()")
    assert (result.value, result.calls[0].status, result.calls[0].ran) == ({"status": 200}, "ok", True)
    assert "cannot close" in caplog.text


async def test_a_tool_that_writes_only_by_its_calls_has_those_planned(api):
    class Composite(ToolBackend):
        kind = "composite"
        dry_run_result = None

        async def invoke(self, arguments, call, admitted):
            return await call.call_tool("post", {})

    post = Tool(name="post", handler=no_handler, _make_backend=partial(ApiBackend, api))
    async with Engine(tools=[post, Tool(name="nightly", handler=no_handler, _make_backend=Composite)]) as engine:
        result = await engine.run("return tools.nightly()", dry_run=True)
    assert [(call.tool, call.status) for call in result.calls] == [("nightly", "ok"), ("post", "planned")]
    assert (result.value, api.requests) == ({"status": 204}, [])


@pytest.mark.parametrize("make_copy", [copy.copy, copy.deepcopy, dataclasses.replace])
async def test_a_copy_of_a_used_tool_has_its_own_backend(make_copy):
    seen, original = [], Tool(name="one", handler=lambda: 1)
    async with Engine(tools=[original]) as engine:
        await engine.call("one")
    copied = make_copy(original)
    async with Engine(tools=[copied], hooks=Hooks(before_call=lambda call: seen.append(call.tool))) as engine:
        assert (await engine.call("one")).value == 1
    assert seen == [copied]
