"""Posts to a webhook."""

import asyncio
from contextlib import asynccontextmanager

from starlette.requests import Request
from starlette.responses import Response

from console.desk import BOB, everywhere, signed_in
from gateway.serving import until
from toolweave import _http


class Receiver:
    """Answers with each of `statuses` in turn, and then takes every post. It hangs while `is_open` is not set."""

    def __init__(self, *statuses):
        self.posts, self.tries, self.is_open, self._statuses = [], 0, asyncio.Event(), list(statuses)
        self.is_open.set()

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            body = await Request(scope, receive).json()
            self.tries += 1
            await self.is_open.wait()
            if (status := self._statuses.pop(0) if self._statuses else 200) == 200:
                self.posts.append(body["text"])
            await Response("ok", status, {"retry-after": "1"} if status == 429 else None)(scope, receive, send)

    @asynccontextmanager
    async def listening(self):
        with _http.listen("127.0.0.1", 0, lambda address: None) as listener:
            async with _http.serving(self, listener):
                yield f"{_http.url_of(listener)}/hook/T0P5ECRET"


@everywhere
async def test_each_request_is_posted_once_whatever_the_consoles_do(shop):
    async with (receiver := Receiver()).listening() as hook:
        await shop.run("await Promise.all([1, 2].map(n => tools.pay({amount: 7700 + n}))); await tools.mail({to: 'x'})")
        options = {"notify": hook, "public_url": "https://review.example/console"}
        async with shop.console(**options), shop.console(**options), shop.console() as url, signed_in(url) as fay:
            await until(lambda: receiver.posts)
            text, link = receiver.posts[0].split("\n")
            assert text == "2 calls wait for approval: `pay` (2)"
            page = await fay.get(link.removeprefix("https://review.example/console/"))
            # The other call is held again as the run goes on, and is no new request for that.
            for call in page.calls:
                await fay.send(page, "approve", call=call)
            await until(lambda: len(receiver.posts) > 1)
        async with shop.console(**options):
            await shop.ask(150, principal=BOB)
            await until(lambda: "session=bob" in receiver.posts[-1])
    assert [post.split("\n")[0] for post in receiver.posts[1:]] == [
        "1 call waits for approval: `mail`",
        "1 call waits for approval: `pay`",
    ]


async def test_a_receiver_that_is_down_delays_nothing_and_misses_nothing(shop, caplog):
    receiver = Receiver(500, 429)
    receiver.is_open.clear()
    async with receiver.listening() as hook, shop.console(notify=hook) as url, signed_in(url) as fay:
        await shop.ask(150)
        await until(lambda: receiver.tries)
        await shop.ask(151, principal=BOB)
        page = await fay.until("2 calls wait")
        await fay.send(page, "approve", call=page.calls[1])
        await until(lambda: shop.paid == [151])
        assert receiver.tries == 1
        receiver.is_open.set()
        await until(lambda: receiver.posts)
    assert (receiver.tries, len(receiver.posts), "session=ann" in receiver.posts[0]) == (3, 1, True)
    assert "answered 500" in caplog.text and "T0P5ECRET" not in caplog.text
