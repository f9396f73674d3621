import json
import shutil
import subprocess
import sys

import pytest

from report.browser import chromium
from toolweave import Context, Decision, Engine, Limits, Policy, ToolError, tool

pytestmark = pytest.mark.slow


@tool(read_only=True)
async def read(size: int = 1) -> str:
    return "x" * size


@tool
async def write(note: str, ctx: Context, fail: bool = False) -> None:
    await ctx.call("read")
    if fail:
        raise ToolError(note)


def markup(field):
    return f"\"'></pre></title></style><img src=x onerror=alert(1)><script>alert(1)</script>{{{{7*7}}}}{field}"


def visible_calls(page):
    # Playwright's own test of visibility would lay out every closed group.
    return page.locator(".call").evaluate_all("all => all.filter(c => c.checkVisibility()).map(c => c.innerText)")


@pytest.fixture(scope="module")
async def browser():
    async with chromium() as opened:
        yield opened


@pytest.fixture
async def report(browser, tmp_path):
    """Opens the report of chat.jsonl. Without the page's own policy, so that escaping alone is tested."""
    page, loaded = await browser.new_page(bypass_csp=True), []
    page.on("request", lambda request: loaded.append(request.url))

    async def show():
        command = [sys.executable, "-m", "toolweave", "session", "report", "chat.jsonl", "-o", "report.html"]
        subprocess.run(command, cwd=tmp_path, check=True)
        await page.goto((tmp_path / "report.html").as_uri())
        return page

    yield show
    await page.close()
    assert len(loaded) == 1


async def test_it_shows_branches_calls_the_store_and_bytes(report, tmp_path):
    async with Engine(tools=[read, write]) as engine:
        session = await engine.session(tmp_path / "chat.jsonl")
        await engine.run("store('old', 1)", session=session, run_id="root")
        fork = session.leaf
        code = (
            "await tools.read({size: 2e6}); await tools.write({note: ''}); store('new', [2]); store('old', undefined)"
        )
        await engine.run(code, session=session, run_id="left")
        await session.branch(fork)
        await engine.run("throw 1", session=session, run_id="right")
    page = await report()
    left, right = [page.locator("nav li", has_text=f"{name}") for name in ("left", "right")]
    assert [(await line.inner_text()).strip()[0] for line in (left, right)] == ["│", "└"]
    await left.locator("a").click()
    run = page.locator("section:target")
    for expected in (code, "2.0 MB", "new = [2]", "old was deleted"):
        assert expected in await run.inner_text()
    assert [name.split()[0] for name in await run.locator(".tool").all_inner_texts()] == ["read", "write", "read"]
    first, second, _ = [await bar.bounding_box() for bar in await run.locator(".call .track b").all()]
    assert first["x"] < second["x"]
    await page.check("#notable")
    assert len(await visible_calls(page)) == 1


async def test_markup_stays_text_in_every_field(report, tmp_path):
    rule = f'[[rule]]\nname = {json.dumps(markup("rule"))}\ntools = "write"\naction = "ask"'
    (tmp_path / "policy.toml").write_text(rule)
    values = {name: markup(name) for name in ("key", "value", "output", "argument", "thrown")}
    code = f"""// {markup("source")}
        store(inputs.key, inputs.value); text(inputs.output);
        await tools.write({{note: inputs.argument, fail: true}}).catch(() => {{}})"""
    async with Engine(tools=[read, write], policy=Policy.load(tmp_path / "policy.toml")) as engine:
        session = await engine.session(tmp_path / "chat.jsonl", principal={"user": markup("principal")})
        paused = await engine.run(code, session=session, inputs=values)
        decision = Decision("approve", by=markup("approver"), reason=markup("reason"))
        await engine.resume(paused.run_id, session=session, decisions={paused.pending[0].id: decision})
        await engine.run("throw new Error(inputs.thrown)", session=session, inputs=values)
        await engine.call(markup("tool"), {}, session=session, call_id=markup("call"))
    header, *entries = map(json.loads, (tmp_path / "chat.jsonl").read_text().splitlines())
    said = {"type": "message", "message": {"role": "user", "content": "<img src=x>message"}}
    last = {"timestamp": entries[-1]["timestamp"], "parentId": entries[-1]["id"]}
    entries += [last | said | {"id": markup("entry")}, last | {"type": "<img src=x>type", "id": "other"}]
    (tmp_path / "chat.jsonl").write_text("".join(json.dumps(line) + "\n" for line in (header, *entries)))
    page = await report()
    assert await page.locator("img, script, [onerror]").count() == 0
    shown = await page.locator("body").text_content()
    for field in (*values, "source", "rule", "principal", "approver", "reason", "tool", "call"):
        assert markup(field)[2:] in shown, field
    assert "<img src=x>message" in shown and "<img src=x>type" in shown
    assert await page.locator("nav li").evaluate_all("(all, id) => all.some(li => li.title === id)", markup("entry"))


async def test_one_failure_among_ten_thousand_calls_is_found_in_two_clicks(report, tmp_path):
    code = "for (let n = 1; n <= 10000; n++) await tools.read({size: n === 7777 ? 'bad' : 1}).catch(() => {})"
    async with Engine(tools=[read], limits=Limits(calls=10_000)) as engine:
        assert (await engine.run(code, session=await engine.session(tmp_path / "chat.jsonl"))).ok
    page = await report()
    assert await page.locator(".call").count() == 10_000
    assert await page.evaluate("document.body.scrollHeight") < 3000
    await page.check("#notable")
    await page.locator(".group > summary", has_text="1 invalid").click()
    [shown] = await visible_calls(page)
    assert "bad" in shown


async def test_a_run_whose_journal_is_gone_is_still_listed(report, tmp_path):
    async with Engine() as engine:
        await engine.run("1", session=await engine.session(tmp_path / "chat.jsonl"), run_id="expired")
    shutil.rmtree(tmp_path / "chat.jsonl.runs")
    assert "expired" in await (await report()).locator("section h2").inner_text()


async def test_a_large_stored_value_is_shown_by_its_size(report, tmp_path):
    async with Engine() as engine:
        session = await engine.session(tmp_path / "chat.jsonl")
        await engine.run("store('log', 1)", session=session)
        await engine.run("store('log', 'x'.repeat(3e6))", session=session)
    assert await (await report()).locator(".line").all_text_contents() == ["log = 1", "log holds 3.0 MB"]


async def test_a_file_is_downloaded_and_never_rendered(report, tmp_path):
    name, content = "\"'><img src=x> é.html", markup("file") * 50_000
    async with Engine() as engine:
        session = await engine.session(tmp_path / "chat.jsonl")
        await engine.run(
            "file(inputs.name, inputs.content)", session=session, inputs={"name": name, "content": content}
        )
    page = await report()
    link = page.locator("a[download]")
    assert (await link.inner_text(), await page.locator("img, script").count()) == (name, 0)
    assert (await link.get_attribute("href")).startswith("data:application/octet-stream;")
    async with page.expect_download() as started:
        await link.click()
    download = await started.value
    assert ((await download.path()).read_text(), download.suggested_filename[-6:]) == (content, "é.html")
