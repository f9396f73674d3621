"""The console in Chromium, beside a gateway that the command line started."""

import json
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
from playwright.async_api import expect

from console.desk import BOB, FAY, REVIEWERS, everywhere
from gateway.serving import ANN, collect, command_over_http, connected, run_id, script, status, text
from report.browser import chromium

pytestmark = pytest.mark.slow

TOOLS = """
from toolweave import tool

@tool
def refund(order: int) -> str:
    with open("ledger", "a") as ledger:
        print(order, file=ledger)
    return "paid"
"""
POLICY = '[[rule]]\ntools = "refund"\naction = "ask"\nreviewers = \'reviewer.role == "finance"\''
REFUNDS = """const orders = Array.from({length: 41}, (_, n) => 7000 + n);
const outcomes = await Promise.allSettled(orders.map(order => tools.refund({order})));
return outcomes.map(outcome => outcome.value ?? outcome.reason.message);"""


@pytest.fixture(scope="module")
async def browser():
    expect.set_options(timeout=30_000)
    async with chromium() as opened:
        yield opened


@pytest.fixture
async def page(browser):
    """A page that must load nothing from elsewhere, and whose script must not fail."""
    async with await browser.new_context() as context:
        opened, faults = await context.new_page(), []
        opened.on("pageerror", faults.append)
        opened.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        opened.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
        yield opened
        assert faults == []


@contextmanager
def gateway(folder, location):
    files = {"tools.py": TOOLS, "policy.toml": POLICY, "reviewers.json": json.dumps(REVIEWERS)}
    for name, content in (files | {"tokens.json": json.dumps({ANN: {"user": "ann"}})}).items():
        (folder / name).write_text(content)
    options = ["--tools", "tools.py", "--policy", "policy.toml", "--no-mcp", "--sessions", location]
    with command_over_http(
        folder, *options, "--tokens", "tokens.json", "--console", "--reviewers", "reviewers.json"
    ) as process:
        yield process.url, process.stderr.readline().split()[-1]


async def sign_in(page, url, token=FAY):
    await page.goto(url)
    await page.get_by_label("Token").fill(token)
    async with page.expect_navigation():
        await page.keyboard.press("Enter")


@everywhere
async def test_a_reviewer_approves_forty_calls_of_a_gateways_script_and_denies_one(page, location, tmp_path):
    with gateway(tmp_path, location) as (url, console):
        await sign_in(page, console.removesuffix("/"), ANN)
        await expect(page.get_by_role("alert")).to_have_text("That token is not a reviewer's.")
        await sign_in(page, console)
        await expect(page.get_by_text("No run is here yet")).to_be_visible()
        async with connected(url, token=ANN) as client:
            paused = await script(client, REFUNDS)
            assert status(paused) == "paused"
            # With no reloading.
            await expect(page.locator("h1")).to_have_text("41 calls wait")
            await page.get_by_label("Tick all").check()
            await page.locator(".card", has_text="7013").get_by_role("checkbox").uncheck()
            await page.get_by_label("Reason").fill("Checked the orders")
            await page.get_by_role("button", name="Approve 40 ticked").click()
            await expect(page.get_by_role("status")).to_contain_text("40 calls were approved.")
            await expect(page.locator("h1")).to_have_text("1 call waits")
            await page.reload()
            await page.get_by_label("Reason").fill("Fraud")
            await page.locator(".card").get_by_role("button", name="Deny").click()
            await expect(page.get_by_role("status")).to_contain_text("1 call was denied.")
            ended = await collect(client, paused)
        assert status(ended) == "completed" and "refund was denied by fay: Fraud" in text(ended)
        await page.goto(f"{console}runs?text=7020")
        await expect(page.locator(".match")).to_contain_text("approved by fay: Checked the orders")
        # The console's token opens nothing at the gateway.
        assert httpx.post(url, headers={"authorization": f"Bearer {FAY}"}, trust_env=False).status_code == 401
    assert sorted((tmp_path / "ledger").read_text().split()) == [str(n) for n in range(7000, 7041) if n != 7013]
    command = [sys.executable, "-m", "toolweave", "audit", location, "--format", "jsonl", "--text", run_id(paused)]
    rows = list(map(json.loads, subprocess.check_output(command).splitlines()))
    decisions = [(row["status"], one["action"], one["reviewer"]) for row in rows for one in row["decisions"]]
    fay = {"user": "fay", "role": "finance"}
    assert sorted(decisions, key=str) == [("denied", "deny", fay), *[("ok", "approve", fay)] * 40]


async def test_the_inbox_works_by_keyboard_and_no_card_moves(shop, url, page):
    gone = await shop.ask(101, principal=BOB)
    await shop.ask(102)
    await sign_in(page, url)
    cards = page.locator(".card")
    await expect(cards).to_have_count(2)
    while not await cards.nth(1).get_by_role("checkbox").evaluate("box => box === document.activeElement"):
        await page.keyboard.press("Tab")
    await page.keyboard.press("Space")
    # Neither on a box nor in the reason does Enter press a button.
    await page.keyboard.press("Enter")
    await page.get_by_label("Reason").press("Enter")
    await cards.nth(0).get_by_role("checkbox").check()
    place = await cards.nth(1).bounding_box()
    await shop.engine.cancel(gone.run_id, session=await shop.session(BOB))
    await shop.ask(103)
    await expect(cards).to_have_count(3)
    await expect(cards.nth(0).get_by_text("It no longer waits")).to_be_visible()
    assert (await cards.nth(1).bounding_box(), shop.paid) == (place, [])
    await page.get_by_label("Reason").press("Tab")
    await expect(page.locator(":focus")).to_have_text("Approve 1 ticked")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("status")).to_contain_text("1 call was approved.")
    await expect(cards).to_contain_text(["103"])


async def test_every_page_fits_a_phone(shop, url, page):
    long = (
        "await tools.pay({amount: 1}); file('n'.repeat(99), ''); await tools.pay({amount: 150, note: 'w'.repeat(500)})"
    )
    for run in ("r", "dry"):
        await shop.run(long, {"user": "ann", "id": "0" * 99}, run_id=run, dry_run=run == "dry")
    await page.set_viewport_size({"width": 320, "height": 600})
    await sign_in(page, url)
    await expect(page.locator("h1")).to_have_text("1 call waits")
    for path in ("", "runs?tool=pay", "run?session=ann&run=r", "run?session=ann&run=dry", "spending"):
        assert (await page.goto(url + path)).ok
        assert await page.evaluate("document.documentElement.scrollWidth") == 320, path


async def test_the_forms_work_without_javascript(shop, url, browser):
    await shop.ask(150)
    async with await browser.new_context(java_script_enabled=False) as context:
        await sign_in(page := await context.new_page(), url)
        await page.locator(".card").get_by_role("checkbox").check()
        await page.get_by_role("button", name="Approve ticked").click()
        await expect(page.get_by_role("status")).to_contain_text("1 call was approved.")
