"""`BlockingEngine` and `toolweave.run`, from the kinds of code that cannot await."""

import asyncio
import contextvars
import inspect
import os
import signal
import sqlite3
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import toolweave
from toolweave import (
    BlockingEngine,
    BlockingSession,
    Context,
    Decision,
    Engine,
    Hooks,
    Limits,
    Policy,
    Session,
    UsageError,
    tool,
)

REQUEST = contextvars.ContextVar("request", default=None)


@tool(read_only=True)
def where(ctx: Context) -> list:
    return [threading.get_ident(), REQUEST.get(), ctx.deps]


@tool
def do(ctx: Context, n: int = 0):
    return ctx.deps(ctx, n)


@tool(read_only=True)
async def relay(ctx: Context):
    return await ctx.call("where")


@pytest.fixture(scope="module")
def engine():
    with BlockingEngine(tools=[where, do, relay]) as opened:
        yield opened


def run_program(source, folder):
    (folder / "program.py").write_text(textwrap.dedent(source))
    command = [sys.executable, "program.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize(("blocking", "original"), [(BlockingEngine, Engine), (BlockingSession, Session)])
def test_every_method_has_its_blocking_form(blocking, original):
    for name in (name for name in dir(original) if not name.startswith("_")):
        ours, theirs = getattr(blocking, name), getattr(original, name)
        if callable(theirs):
            assert not inspect.iscoroutinefunction(ours)
            assert (inspect.signature(ours), ours.__doc__) == (inspect.signature(theirs), theirs.__doc__)


def test_each_threads_tools_run_on_it_and_in_its_context(engine):
    everyone = threading.Barrier(8)

    def request(number):
        REQUEST.set(number)
        everyone.wait()
        result = engine.run("return Promise.all([tools.where(), tools.relay(), tools.where()])", deps=number)
        assert result.value == [[threading.get_ident(), number, number]] * 3

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(request, range(8)))


def test_tools_share_the_callers_transaction(engine):
    # SQLite refuses a connection's use from any other thread.
    database = sqlite3.connect(":memory:")
    database.execute("CREATE TABLE rows (n)")
    code = "await Promise.all([1, 2, 3].map(n => tools.do({n})))"
    assert engine.run(code, deps=lambda _, n: database.execute("INSERT INTO rows VALUES (?)", [n]).rowcount).ok
    assert database.execute("SELECT n FROM rows").fetchall() == [(1,), (2,), (3,)]
    database.rollback()
    assert database.execute("SELECT n FROM rows").fetchall() == []
    database.close()


def test_hooks_and_reports_run_on_the_callers_thread_before_it_returns():
    seen = []

    def note(kind):
        return lambda _: seen.append((kind, threading.get_ident()))

    hooks = Hooks(before_call=[note("before"), lambda _: REQUEST.set("from the hook")], after_call=note("after"))
    with BlockingEngine(tools=[where], hooks=hooks) as engine:
        result = engine.run(
            "const [, request] = await tools.where(); text(request)",
            progress=note("progress"),
            on_output=note("output"),
        )
    assert [kind for kind, _ in seen] == ["progress", "before", "after", "progress", "output"]
    assert {thread for _, thread in seen} == {threading.get_ident()}
    assert (result.output[0].text, REQUEST.get()) == ("from the hook", None)


def test_a_plain_tool_calls_others_on_the_same_thread_and_nothing_comes_between(engine):
    order = []

    def work(ctx, n):
        order.append(n)
        if n < 10:
            assert ctx.call_blocking("relay")[0] == threading.get_ident()
            ctx.call_blocking("do", {"n": n + 10})
            order.append(-n)

    def deps(ctx, n):
        return work(ctx, n)

    # `where` returns its deps, which must then be JSON.
    with BlockingEngine(tools=[where, do, relay], encoder=repr) as own:
        result = own.run("await Promise.all([1, 2].map(n => tools.do({n})))", deps=deps)
    assert result.ok, result.text
    assert order == [1, 11, -1, 2, 12, -2]


def test_a_plain_tool_may_run_scripts_of_its_own(engine):
    def inner(*_):
        return [engine.run("return tools.where()").value[0], toolweave.run("return tools.where()", tools=[where]).ok]

    assert engine.run("return tools.do()", deps=inner).value == [threading.get_ident(), True]


def test_an_async_tool_that_would_block_the_loop_is_told(engine):
    @tool
    async def nested(ctx: Context, by_context: bool):
        return ctx.call_blocking("where") if by_context else engine.run("return 1")

    with BlockingEngine(tools=[nested, where]) as outer:
        assert "await ctx.call" in outer.call("nested", {"by_context": True}).text
        assert "await ctx.call" in outer.call("nested", {"by_context": False}).text


def test_a_write_that_only_waited_for_the_thread_is_cancelled_and_never_runs(engine):
    ran, ended = [], threading.Event()

    def slow(_, n):
        ran.append(n)
        assert ended.wait(30)

    session = engine.session()
    threading.Thread(target=lambda: (until(lambda: ran), engine.cancel("one", session=session), ended.set())).start()
    result = engine.run("await Promise.all([1, 2].map(n => tools.do({n})))", deps=slow, session=session, run_id="one")
    assert ([call.status for call in result.calls], ran) == (["uncertain", "cancelled"], [1])


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_run_pauses_and_another_engine_resumes_it(tmp_path):
    ran, policy = [], Policy(default="ask")
    with BlockingEngine(tools=[do], policy=policy) as first:
        session = first.session(tmp_path, id="chat")
        session.add_message({"role": "user", "content": "go"})
        paused = first.run("store('n', await tools.do({n: 7}))", session=session)
    with BlockingEngine(tools=[do], policy=policy) as second:
        session = second.session(tmp_path, id="chat")
        assert [run.run_id for run in second.unfinished(session)] == [paused.run_id]
        decisions = {paused.pending[0].id: Decision("approve")}
        done = second.resume(paused.run_id, session=session, decisions=decisions, deps=lambda _, n: ran.append(n) or n)
    assert (done.ok, ran) == (True, [7])
    # A session needs no open engine.
    assert session.fork().store() == {"n": 7}


def test_the_callers_mistakes_raise_as_they_do_from_engine(engine):
    with pytest.raises(UsageError, match="A script is a str"):
        engine.run(1)
    with pytest.raises(TypeError, match="sesion"):
        engine.run("", sesion=None)
    with pytest.raises(UsageError, match="max_workers"):
        BlockingEngine(max_workers=0)


def test_it_opens_on_first_use_and_stays_closed():
    engine = BlockingEngine(tools=iter([where]))
    with ThreadPoolExecutor(4) as threads:
        assert all(result.ok for result in threads.map(engine.run, ["return tools.where()"] * 4))
    engine.close()
    engine.close()
    with pytest.raises(UsageError, match="closed"):
        engine.run("return 1")
    with engine:
        assert engine.run("return tools.where()").ok


async def test_both_work_inside_a_running_loop(engine):
    REQUEST.set("notebook")
    assert engine.run("return tools.where()").value == [threading.get_ident(), "notebook", None]
    together = threading.Barrier(2, timeout=30)
    # As anywhere else, the plain tools of `run` go on side by side.
    result = toolweave.run("return Promise.all([tools.do(), tools.do()])", tools=[do], deps=lambda *_: together.wait())
    assert sorted(result.value) == [0, 1]
    await asyncio.sleep(0)


def test_a_tool_that_exits_fails_only_its_call(engine):
    assert "SystemExit: 3" in engine.run("await tools.do()", deps=lambda *_: sys.exit(3)).error.message


class TimeLimit(Exception):
    pass


def raise_time_limit(*_):
    raise TimeLimit


@pytest.mark.parametrize("in_tool", [True, False], ids=["in a tool", "in the script"])
@pytest.mark.parametrize(
    ("handler", "raised"),
    [
        (signal.default_int_handler, KeyboardInterrupt),
        (raise_time_limit, TimeLimit),
        (lambda *_: sys.exit(1), SystemExit),
    ],
    ids=["Ctrl-C", "a time limit", "a shutdown"],
)
def test_a_signal_stops_the_run_and_reaches_the_caller(engine, handler, raised, in_tool):
    ran, session = [], engine.session()

    def work(_, n):
        ran.append(n)
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGUSR1]).start()
        if in_tool:
            time.sleep(30)

    code = (
        "await Promise.allSettled([1, 2].map(n => tools.do({n})))" if in_tool else "await tools.do({n: 1}); for (;;);"
    )
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(raised):
            engine.run(code, deps=work, session=session, limits=Limits(timeout=60))
    finally:
        signal.signal(signal.SIGUSR1, before)
    [left] = engine.unfinished(session)
    assert (ran, left.calls[0].status) == ([1], "uncertain" if in_tool else "ok")
    assert engine.run("return 1").ok


@pytest.fixture
def pass_time_limit():
    before = signal.signal(signal.SIGUSR1, raise_time_limit)
    yield lambda *_: signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("place", ["the encoder", "the encoder of a stream", "a tool that wraps errors"])
def test_a_time_limit_is_not_taken_for_a_failed_call(pass_time_limit, place):
    def work(*_):
        if place == "a tool that wraps errors":
            try:
                pass_time_limit()
            except Exception as error:
                raise toolweave.ToolError("failed") from error
        return [object()] if place == "the encoder" else iter([object()])

    with BlockingEngine(tools=[do], encoder=pass_time_limit) as engine, pytest.raises(TimeLimit):
        engine.run("await tools.do().catch(() => {})", deps=work)


def test_a_run_that_cleans_up_after_a_time_limit_is_not_stopped_by_it(engine, pass_time_limit):
    try:
        pass_time_limit()
    except TimeLimit:
        result = engine.run("await tools.do()", deps=lambda *_: 1 / 0)
    assert "ZeroDivisionError" in result.error.message


FORKING = """
    import os, sys, warnings
    from toolweave import BlockingEngine, tool

    warnings.simplefilter("ignore", DeprecationWarning)
    engine = BlockingEngine(tools=(one for one in [tool(lambda: os.getpid(), name="pid")]))

    def check():
        for _ in range(20):
            assert engine.run("return tools.pid()").value == os.getpid()

    check()
    children = []
    for _ in range(2):
        if not (child := os.fork()):
            check()
            sys.exit()
        children.append(child)
    check()
    print([os.waitpid(child, 0)[1] for child in children])
    check()
"""
PATCH = """
    from gevent import monkey
    monkey.patch_all()
"""


@pytest.mark.parametrize("first", ["", PATCH], ids=["threads", "gevent"])
def test_an_engine_that_is_never_closed_serves_forked_children_and_exits_quietly(first, tmp_path):
    assert run_program(first + FORKING, tmp_path) == "[0, 0]\n"


def test_under_gevent_a_forked_child_stops_watching_its_parents_sockets(tmp_path):
    program = """
    import os, warnings, gevent
    from toolweave import BlockingEngine

    warnings.simplefilter("ignore", DeprecationWarning)
    engine = BlockingEngine()
    engine.run("")
    if not (child := os.fork()):
        gevent.sleep(0.1)
        loop = gevent.get_hub().loop
        before = loop.iteration
        gevent.sleep(1)
        print(loop.iteration - before, flush=True)
        os._exit(0)
    # The parent leaves a worker's sockets open, closes others, and leaves an answer unread.
    engine.run("")
    engine.close()
    os.waitpid(child, 0)
    """
    assert int(run_program(PATCH + program, tmp_path)) < 100


def test_a_thread_that_outlasts_the_main_one_can_go_on(tmp_path):
    program = """
    import threading
    from toolweave import BlockingEngine, tool

    def work():
        threading.main_thread().join()
        print(engine.run("return tools.one()", session=engine.session("sessions", id="chat")).value)

    engine = BlockingEngine(tools=[tool(lambda: 1, name="one")])
    engine.run("")
    threading.Thread(target=work).start()
    """
    assert run_program(program, tmp_path) == "1\n"


@pytest.mark.parametrize("first", ["", PATCH], ids=["threads", "gevent"])
def test_servers_and_the_shell_work(first, tmp_path):
    (tmp_path / "server.py").write_text(
        "from mcp.server import MCPServer\nserver = MCPServer('s')\nserver.tool('one')(lambda: 'one')\nserver.run()"
    )
    program = """
    import sys, warnings
    from toolweave import BlockingEngine

    warnings.simplefilter("ignore", UserWarning)
    servers = {"mcpServers": {"s": {"command": sys.executable, "args": ["server.py"]}}}
    engine = BlockingEngine(mcp=servers, workspace=".", shell=True)
    print(engine.call("mcp__s__one").text, engine.run("return (await tools.bash({command: 'echo two'})).output").value)
    """
    assert run_program(first + program, tmp_path).split() == ["one", "two"]


def test_under_gevent_runs_overlap_and_no_other_greenlet_sees_the_loop(tmp_path):
    program = """
    import asyncio, gevent, gevent.event, toolweave
    from toolweave import BlockingEngine, tool

    arrived, all_here = [], gevent.event.Event()

    @tool
    def meet() -> int:
        assert not asyncio.events._get_running_loop()
        arrived.append(None)
        if len(arrived) == 6:
            all_here.set()
        assert all_here.wait(60)
        return id(gevent.getcurrent())

    def watch():
        while True:
            assert not asyncio.events._get_running_loop()
            gevent.sleep(0.001)

    def view(number):
        result = engine.run("return tools.meet()", session=engine.session("sessions", id=str(number)))
        return result.value == id(gevent.getcurrent()) or result.text

    def script(_):
        result = toolweave.run("return tools.meet()", tools=[meet])
        return result.ok or result.text

    engine, watcher = BlockingEngine(tools=[meet]), gevent.spawn(watch)
    greenlets = [gevent.spawn(work, number) for number, work in enumerate([view] * 4 + [script] * 2)]
    print([one.get() for one in greenlets], watcher.dead)
    with gevent.Timeout(0.5, False):
        engine.run("for (;;);")
    print(engine.run("return 1").value)
    """
    assert run_program(PATCH + program, tmp_path) == f"{[True] * 6} False\n1\n"
