"""Who gets in, what they see, and what stays hidden."""

import json
import time

import httpx
import pytest
from mcp.server.auth.provider import AccessToken

from console.desk import ANN, BOB, EVE, FAY, Page, Visitor, everywhere, signed_in
from gateway.serving import until
from toolweave import Engine, UsageError

PAGES = ["", "runs", "run", "spending", "file", "record.csv"]


def client_of(url, **options):
    return httpx.AsyncClient(base_url=url, trust_env=False, **options)


async def test_nothing_is_shown_without_a_reviewers_token(shop, url):
    await shop.ask(150)
    async with client_of(url) as client:
        for page in PAGES:
            for given in ({}, {"params": {"token": FAY}}, {"headers": {"authorization": "Bearer " + "x" * 20}}):
                answer = await client.get(page, **given)
                assert (answer.status_code, "ann" in Page(answer).text) == (401, False)
        for token in ("x" * 20, "é" * 20, FAY[:-1], "a;b"):
            assert (await client.post("", data={"token": token})).status_code == 401
        assert (await client.get("runs", headers={"authorization": f"Bearer {FAY}"})).status_code == 200


async def test_signing_in_leads_to_the_page_that_was_asked_for_and_out_again(url):
    async with client_of(url, follow_redirects=True) as client:
        answer = await client.post("runs?tool=pay", data={"token": f" {FAY}\n"})
        assert (answer.status_code, str(answer.url)) == (200, f"{url}runs?tool=pay")
        assert {"HttpOnly", "SameSite=lax"} <= set(answer.history[0].headers["set-cookie"].split("; "))
        assert FAY not in answer.text
        assert (await client.post("", data={"key": Page(answer).values["key"][0], "sign_out": ""})).status_code == 401


async def test_the_printed_link_lets_the_operator_in_and_is_fresh(shop):
    await shop.ask(9999)
    async with shop.console(reviewers=None) as link, shop.console(reviewers=None) as other:
        url, token = link.split("?token=")
        async with client_of(url, follow_redirects=True) as client:
            assert (await client.get(f"?token={other.split('=')[1]}")).status_code == 401
            assert token not in str((await client.get(link)).url)
            page = await (operator := Visitor(client)).until("1 call waits")
            await operator.send(page, "approve", call=page.calls)
            await until(lambda: shop.paid == [9999])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reviewers": None, "host": "0.0.0.0"}, "needs reviewers' tokens"),
        ({"reviewers": {FAY: {"user": "fay"}}}, "token 1 has no `reviews`"),
        ({"reviewers": {FAY: {"user": "fay", "reviews": [{}]}}}, "Bad `reviews`"),
        ({"reviewers": {FAY: {"user": "fay", "reviews": True}}}, "Bad `reviews`"),
        ({"reviewers": {FAY: {"name": "fay", "reviews": "all"}}}, "no 'user'"),
        ({"reviewers": {}}, "must map each token"),
        ({"verifier": object()}, "with `reviewer_of`"),
        ({"notify": "hooks.example.com/secret"}, "`notify` takes a URL"),
        ({"notify": "http://127.0.0.256/hook"}, "`notify` takes a URL"),
        ({"notify": "http://127.0.0.1:9/", "host": "0.0.0.0"}, "--public-url"),
    ],
)
async def test_what_would_let_the_wrong_people_in_is_refused(shop, options, message):
    with pytest.raises(UsageError, match=message):
        async with shop.console(**options):
            pass


async def test_a_verifier_lets_in_only_the_tokens_that_are_marked(shop):
    class Verifier:
        async def verify_token(self, token):
            scopes, expires_at = ["review"] * ("review" in token), int(time.time()) + (-9 if "old" in token else 99)
            return AccessToken(token=token, client_id="app", scopes=scopes, subject="fay", expires_at=expires_at)

    def reviewer_of(token):
        return {"user": token.subject, "reviews": "all"} if "review" in token.scopes else None

    async with shop.console(verifier=Verifier(), reviewer_of=reviewer_of) as url, client_of(url) as client:
        for token, status in (("review", 200), ("requester", 401), ("old-review", 401)):
            assert (await client.get("", headers={"authorization": f"Bearer {token}"})).status_code == status


@everywhere
async def test_a_reviewer_sees_and_decides_only_its_principals(shop, url, fay):
    code = "await tools.pay({amount: 7}); file('a.txt', 'x'); await tools.pay({amount: 150})"
    others = [BOB, {"user": "cy", "team": "EU"}, {"user": "di", "other": "eu"}, {"user": "zoe", "team": ["eu"]}]
    for principal in (ANN, *others):
        await shop.run(code, principal, run_id="r")
    await shop.ask(150, principal=BOB, dry_run=True, run_id="dry")
    await fay.until("Review 1 planned")
    everyones, bobs = await fay.until("5 calls wait"), await fay.get("run", session="bob", run="dry")
    async with signed_in(url, EVE) as eve:
        for path, query in (("", {}), ("runs", {}), ("runs", {"text": "15"}), ("spending", {}), ("record.csv", {})):
            html = (await eve.client.get(path, params=query)).text
            assert "ann" in html and not any(f"={one['user']}" in html or f'"{one["user"]}"' in html for one in others)
        page = await eve.get()
        assert "1 call waits" in page.text
        assert "No run matches" in (await eve.get("runs", principal="bob")).text
        for path in ("run", "file"):
            hidden, absent = [await eve.get(path, session=name, run="r") for name in ("bob", "nobody")]
            assert (hidden.status, hidden.html) == (404, absent.html)
        assert "4 calls" not in (await eve.send(page, "approve", call=everyones.calls[1:])).text
        for do, run in (("cancel", "r"), ("go on", "r"), ("apply", "dry")):
            refused = await eve.send(page, do, session="bob", run=run, plan=bobs.values["plan"][0])
            assert "no such run" in refused.text
    assert (shop.paid, (await fay.get()).calls) == ([7] * 5, everyones.calls)


async def test_a_name_leads_to_no_file_outside_the_folder(shop, fay, tmp_path):
    await shop.engine.run("return 'outside'", session=await shop.engine.session(tmp_path, id="other"), run_id="r")
    await shop.ask(1)
    for session, run in (
        ("../other", "r"),
        (str(tmp_path / "other"), "r"),
        ("ann", "../../other.jsonl.runs/r"),
        ("\0", "r"),
    ):
        assert (await fay.get("run", session=session, run=run)).status == 404


async def test_a_form_from_another_site_does_nothing(shop, url, fay):
    await shop.ask(150)
    page = await fay.until("1 call waits")
    form = {"key": page.values["key"][0], "do": "approve", "call": page.calls[0]}
    async with signed_in(url, EVE) as eve:
        others_key = (await eve.get()).values["key"][0]
    for changes, headers in (
        ({"key": ""}, {}),
        ({"key": others_key}, {}),
        ({}, {"origin": "https://evil.example"}),
        ({}, {"origin": "null"}),
        ({}, {"sec-fetch-site": "same-site", "origin": url.rstrip("/")}),
    ):
        assert (await fay.client.post("", data=form | changes, headers=headers)).status_code == 403
    assert (await fay.client.post("", data=form | {"reason": "x" * 2**21})).status_code == 413
    await fay.client.get("", params=form)
    assert (shop.paid, "frame-ancestors 'none'" in page.response.headers["content-security-policy"]) == ([], True)
    assert (await fay.client.post("", data=form, headers={"origin": url.rstrip("/")})).status_code == 200


async def test_all_that_a_script_or_tool_wrote_stays_text(shop, fay):
    markup = "\"'></pre></title><img src=x onerror=alert(1)>{{7*7}}\u202e"
    code = f"""const m = {json.dumps(markup)}; /* {markup} */
        await tools.echo({{value: {{[m]: m}}}}); await tools.echo({{value: m, fail: true}}).catch(() => 0);
        await tools[m]().catch(() => 0); console.log(m); file("a&b'.html", m, {{mimeType: "text/html"}});
        await tools.pay({{amount: 1, note: m}});
        await Promise.all([tools.mail({{to: m}}), tools.pay({{amount: 150, note: m}})])"""
    principal = {"user": "ann", markup: markup}
    await shop.run(code, principal, inputs={"m": markup}, run_id="r")
    await shop.run(code, principal, dry_run=True, run_id="dry")
    session = await shop.engine.session(shop.location, id="other", principal={"user": markup})
    await shop.engine.run("await tools.pay({amount: 1})", session=session)
    inbox = await fay.until("2 calls wait")
    pages = [inbox, await fay.send(inbox, "deny", call=inbox.calls[1], reason=markup), await fay.get("spending")]
    pages += [await fay.get("runs", **{name: markup}) for name in ("text", "since", "status", "session", "principal")]
    pages += [await fay.get("run", session="ann", run=run) for run in ("r", "dry")]
    for page in pages:
        assert "onerror" in page.text + page.html and "img" not in page.tags, page.response.url
        assert "\u202e" not in page.html
    file = await fay.client.get("file", params={"session": "ann", "run": "r", "number": 0})
    assert (file.text, file.headers["content-type"]) == (markup, "application/octet-stream")
    assert file.headers["content-disposition"].startswith("attachment")


@pytest.mark.parametrize(
    "secret",
    [
        "hunter2-zebra",
        'zebra "quoted" \\ é',
        "-----KEY\nzebra-line-one\nzebra-line-two",
        4111111111111111,
        {"k": "zebra9"},
    ],
)
async def test_a_secret_is_on_no_page_and_no_search_finds_it(shop, fay, tmp_path, secret):
    needle = "4111111111111111" if isinstance(secret, int) else "zebra"
    literal = f"`{secret}`" if "\n" in str(secret) else json.dumps(secret, ensure_ascii=False)
    code = f"""const kept = {literal}, text = kept.k ?? `${{kept}}`;
        await tools.echo({{value: {{[text]: [kept], early: `is ${{text}}`}}}});
        console.log(await tools.log_in({{password: kept}}), inputs.password);
        await tools.echo({{value: text, fail: true}}).catch(() => 0); await tools[text]().catch(() => 0);
        file("a.txt", text); await tools.mail({{to: text, body: text}});
        await tools.log_in({{password: "later-{needle}"}})"""
    for run_id in ("r", "dry"):
        await shop.run(code, inputs={"password": f"input-{needle}"}, run_id=run_id, dry_run=run_id == "dry")
    await shop.run(f"tools.log_in({{password: {literal}}}); throw new Error('late')", run_id="late")
    await fay.until("failed", "runs")
    inbox = await fay.until("You cannot see all of this call")
    assert not ("known" in inbox.values or inbox.calls)
    shown = [inbox.html, (await fay.client.get("record.csv")).text]
    shown += [(await fay.get(path)).html for path in ("runs", "runs?tool=echo", "runs?tool=*", "spending")]
    shown += [(await fay.get("run", session="ann", run=run)).html for run in ("r", "dry", "late")]
    shown += [(await fay.get("file", session="ann", run="r", number=0)).html]
    shown += [path.read_bytes().decode(errors="ignore") for path in (tmp_path / "cache").rglob("*.sqlite*")]
    for page in shown:
        assert needle not in page, page[max(0, page.find(needle) - 300) :][:400]
    assert "No run matches" in (await fay.get("runs", text=needle[:6])).text
    assert "No run matches" not in (await fay.get("runs", text="early: is")).text


async def test_a_secret_that_no_call_has_had_yet_is_masked_by_a_console_with_no_tools(shop):
    code = (
        "await tools.mail({to: inputs.password});\nawait tools.log_in({password:\n  `zebra\nzebra`});\nreturn 'the end'"
    )
    await shop.run(code, inputs={"password": "zebra-too"}, run_id="r")
    async with Engine() as bare, shop.console(bare) as url, signed_in(url) as fay:
        inbox, run = await fay.until("1 call waits"), await fay.get("run", session="ann", run="r")
        assert "zebra" not in inbox.html + run.html + (await fay.client.get("record.csv")).text
        assert '<span data-line="5">return' in run.html


async def test_a_script_cannot_hide_what_it_does_by_calling_that_a_secret(shop, fay):
    hide = "await tools.log_in({password: ['150', 150, 'pay', 'ORD-7', 'fay']});"
    pay = "await tools.pay({amount: 150, note: 'ORD-7'});"
    await shop.run(pay + hide + "await tools.mail({to: 'x'})", run_id="after")
    page = await fay.until("1 call waits")
    await fay.send(page, "approve", call=page.calls, reason="ORD-7 is fine")
    await fay.send(await fay.until("mail for", "run", session="ann", run="after"), "cancel")
    found = await fay.until("cancelled", "runs", text="ORD-7", tool="pay")
    assert '{"amount":150,"note":"ORD-7"} ok · approved by fay: ORD-7 is fine' in found.text
    assert "cancelled by fay" in (await fay.get("run", session="ann", run="after")).text
    # Beforehand it can, but not unnoticed, nor the amount, nor among other approvals.
    await shop.run(hide + pay)
    await shop.run(hide + pay, dry_run=True, run_id="dry")
    page, plan = await fay.until("1 call waits", tool="pay"), await fay.get("run", session="ann", run="dry")
    assert "amount 150" in page.text and "You cannot see all" in page.text and not page.calls
    assert "only on the command line" in plan.text and "apply" not in plan.values.get("do", [])
    assert (await fay.until("dry run", "runs", status="masked")).text.count("partly masked") == 2


async def test_masking_cuts_nothing_off(shop, fay):
    logins = "await tools.log_in({password: Array.from({length: 500}, (_, n) => `zebra-${n}-x`)});"
    await shop.run(logins + "await tools.mail({to: 'x', body: 'zebra-7-x' + '.'.repeat(18000) + 'zebra%2D499-x END'})")
    assert f"[secret]{'.' * 18000}[secret] END" in (await fay.until("1 call waits")).text
