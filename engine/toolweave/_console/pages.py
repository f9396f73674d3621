"""The console's pages: what each reads, what its forms do, and which template shows it."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from starlette.responses import Response, StreamingResponse

from toolweave._audit import export, searching
from toolweave._audit.filters import CALL_STATUSES, RUN_STATUSES, Filter, read_filter
from toolweave._audit.indexer import Indexer
from toolweave._audit.searching import DAY_MS
from toolweave._console import spending
from toolweave._console.access import Reviewer
from toolweave._console.actions import Actions
from toolweave._console.cards import Card, Cards
from toolweave._console.deciding import wishes_in
from toolweave._console.run_page import CALLS_PER_PAGE, file_of, run_view, visible_run
from toolweave._console.web import Form, Page, Site, Visit
from toolweave._console.wording import NO_SUCH_RUN, Notice, cause_of, since, who
from toolweave._engine import Engine, engine_state
from toolweave._evidence import spelt
from toolweave._storage.interface import RunKey
from toolweave_bridge.errors import StorageError, UsageError
from toolweave_bridge.policy.reviewers import refusal_of
from toolweave_bridge.principals import Identity
from toolweave_bridge.values.encoding import encode
from toolweave_system.paths import shell_word

_CARDS_PER_PAGE, _RUNS_PER_PAGE, _LISTED_RUNS = 100, 50, 10
_MOST_COUNTED, _RENDERINGS_PER_CARD = 1000, 8
_MAX_REASON_CHARACTERS = 2000
_CATCH_UP_SECONDS = 2.0
_PLAN_DAYS, _SPENDING_DAYS = 7, 30
# The inbox's choices of age, each with the filter that it stands for.
_AGES = {
    "Under an hour": ("since", "1h"),
    "Under a day": ("since", "1d"),
    "Over an hour": ("until", "1h"),
    "Over a day": ("until", "1d"),
    "Over a week": ("until", "7d"),
}


class Pages:
    """The pages of a site. It gives the site's templates what they need."""

    def __init__(self, site: Site, engine: Engine, indexer: Indexer, actions: Actions) -> None:
        self._site, self._engine, self._indexer, self._actions = site, engine, indexer, actions
        self._index, self._cards = indexer.index, Cards(indexer.survey)
        self.by_name: dict[str, Page] = {"": self._inbox, "runs": self._runs, "spending": self._spending}
        self.by_name |= {"run": self._run, "file": self._file, "record.csv": self._record}
        site.templates.filters |= {"who": who, "since": since, "amount": export.amount, "spelt": spelt}
        site.templates.globals |= {
            "indexer": indexer,
            "background": actions.background,
            "refusal_on": _refusal_on,
            "location": shell_word(indexer.survey.location),
            "first_session": shell_word(f"{indexer.survey.location}#first"),
            "past_tense": export.PAST_TENSE,
            "now": lambda: time.time() * 1000,
        }

    async def _inbox(self, visit: Visit) -> Response:
        await self._act(visit)
        name, age = _AGES.get(visit.query.get("age", ""), ("", ""))
        wanted = _filter_of(visit, {name: age})
        after = _number(visit, "after", -1)
        items = await self._index.run(searching.items, "waiting", wanted, after, _CARDS_PER_PAGE + 1)
        # Counted again, a call that is indexed just now would be in the heading and have no card.
        count = len(items)
        if after != -1 or count > _CARDS_PER_PAGE:
            count = await self._index.run(searching.count, "waiting", wanted, _MOST_COUNTED + 1)
        whose = replace(wanted, tool="", text="")
        stalled = await self._index.run(searching.items, "stalled", whose, -1, 10 * _LISTED_RUNS)
        lately = replace(whose, since=wanted.since or round(time.time() * 1000) - _PLAN_DAYS * DAY_MS)
        return await self._render(
            "inbox.html",
            visit,
            cards=self._as_html(visit, await self._cards.of(items[:_CARDS_PER_PAGE])),
            count=count,
            most_counted=_MOST_COUNTED,
            after=items[-2].id if len(items) > _CARDS_PER_PAGE else None,
            stalled=[one.run for one in stalled if not self._actions.background.has(one.run.key)][:_LISTED_RUNS],
            plans=await self._index.run(searching.plans, lately, _LISTED_RUNS),
            ages=_AGES,
            is_filtered=wanted != Filter(visible=wanted.visible),
            is_empty=not items and await self._is_empty(visit.reviewer),
        )

    async def _runs(self, visit: Visit) -> Response:
        await self._indexer.catch_up_if_quick()
        wanted = _filter_of(visit)
        before = _number(visit, "before", 0) or None
        found = [] if visit.notices else await self._index.run(searching.runs, wanted, before, _RUNS_PER_PAGE + 1)
        return await self._render(
            "runs.html",
            visit,
            found=found[:_RUNS_PER_PAGE],
            before=found[-2].id if len(found) > _RUNS_PER_PAGE else None,
            statuses={"The run": RUN_STATUSES, "One of its calls": CALL_STATUSES},
            is_empty=not found and await self._is_empty(visit.reviewer),
        )

    async def _run(self, visit: Visit) -> Response:
        await self._act(visit)
        key = _key_of(visit.query)
        if not (found := await visible_run(self._indexer.survey, key, visit.reviewer.visible)):
            return self._site.refusal(visit, 404, f"{NO_SUCH_RUN}.")
        page = _number(visit, "page", 0)
        run = await run_view(key, *found, page, visit.query.get("call", ""))
        cards = self._as_html(visit, run.cards)
        return await self._render("run.html", visit, run=run, cards=cards, page=page, per_page=CALLS_PER_PAGE)

    async def _spending(self, visit: Visit) -> Response:
        await self._indexer.catch_up_if_quick()
        today = int(time.time() * 1000) // DAY_MS
        wanted = _filter_of(visit)
        last = today if wanted.until is None else min(today, (wanted.until - 1) // DAY_MS)
        start = max(0, last - _SPENDING_DAYS + 1) * DAY_MS if wanted.since is None else wanted.since
        wanted, period = replace(wanted, since=start), range(start // DAY_MS, last + 1)
        spent, charged = await self._index.run(searching.spending, wanted)
        totals = await asyncio.to_thread(spending.add_up, spent, charged, engine_state(self._engine).rules, period)
        totals.caps = await spending.with_present_totals(totals.caps, self._indexer.survey.shared)
        ids, chosen = [measure.id for measure in totals.measures], visit.query.get("chart")
        return await self._render(
            "spending.html",
            visit,
            spending=totals,
            charted=ids.index(chosen) if chosen in ids else 0 if totals.totals[0] else 1,
            rows=spending.ROWS,
            is_empty=not spent and await self._is_empty(visit.reviewer),
        )

    async def _file(self, visit: Visit) -> Response:
        found = await visible_run(self._indexer.survey, _key_of(visit.query), visit.reviewer.visible)
        if not (file := found and await file_of(found[1], _number(visit, "number", 0))):
            return self._site.refusal(visit, 404, "There is no such file, or it is not yours to see.")
        # Under its own type, a browser would render it, scripts and all.
        return Response(file[1], media_type="application/octet-stream", headers=_attachment(file[0]))

    async def _record(self, visit: Visit) -> Response:
        wanted = read_filter(visit.query, visit.reviewer.visible)
        if not self._indexer.is_built.is_set():
            return self._site.refusal(
                visit, 503, "The record is still being read, and would lack runs. Try again soon."
            )
        await self._indexer.catch_up(_CATCH_UP_SECONDS)

        async def lines() -> AsyncIterator[str]:
            yield export.csv_header()
            async for page in export.pages_of(self._index, "record", wanted):
                yield await asyncio.to_thread(export.csv_rows, page)

        return StreamingResponse(lines(), media_type="text/csv", headers=_attachment("record.csv"))

    async def _act(self, visit: Visit) -> None:
        """Do what a form asks, if one was sent, and let the index catch up."""
        if (form := visit.form) is None:
            await self._indexer.catch_up_if_quick()
            return
        try:
            visit.notices.extend(await self._carry_out(visit.reviewer, form))
        except UsageError as error:
            visit.notices.append(Notice("refused", cause_of(error)))
        except StorageError as error:
            visit.notices.append(Notice("refused", f"That may not have been recorded. {cause_of(error)}"))
        self._cards.forget()
        await self._indexer.catch_up(_CATCH_UP_SECONDS)

    async def _carry_out(self, reviewer: Reviewer, form: Form) -> list[Notice]:
        if len(reason := form.get("reason", "").strip()) > _MAX_REASON_CHARACTERS:
            raise UsageError(f"A reason may have at most {_MAX_REASON_CHARACTERS:,} characters, so nothing was done")
        match form.get("do"):
            case "apply":
                return await self._actions.apply(reviewer, _key_of(form), form.get("plan", ""))
            case "cancel":
                return await self._actions.cancel(reviewer, _key_of(form), reason or None)
            case "go on":
                return await self._actions.go_on(reviewer, _key_of(form))
        return await self._actions.decide(reviewer, wishes_in(form, reviewer, reason or None))

    async def _render(self, template: str, visit: Visit, **values: Any) -> Response:
        """Render a page in a thread, since it may be long and a gateway may share the event loop."""
        is_refused = any(notice.kind == "refused" for notice in visit.notices)
        status = 200 if not is_refused else 400 if visit.form is None else 409
        return await asyncio.to_thread(self._site.render, template, visit, status, **values)

    def _as_html(self, visit: Visit, cards: Iterable[Card]) -> list[str]:
        """Render cards. Each open inbox asks for the same ones every few seconds, so a card keeps its HTML."""
        render, reviewer = self._site.templates.get_template("card.html").render, encode(visit.reviewer.principal)
        pieces = []
        for card in cards:
            key = reviewer, since(card.since), card.expires and since(card.expires)
            if key not in card.rendered:
                if len(card.rendered) >= _RENDERINGS_PER_CARD:
                    card.rendered.clear()
                card.rendered[key] = render(visit=visit, one=card)
            pieces.append(card.rendered[key])
        return pieces

    async def _is_empty(self, reviewer: Reviewer) -> bool:
        has_none = not await self._index.run(searching.count, "run", Filter(visible=reviewer.visible), 1)
        return has_none and self._indexer.is_built.is_set()


def _filter_of(visit: Visit, more: Mapping[str, str] = {}) -> Filter:
    """Read a page's filters. If one makes no sense, say so, and use none."""
    try:
        return read_filter({**visit.query, **more}, visit.reviewer.visible)
    except UsageError as error:
        visit.notices.append(Notice("refused", cause_of(error)))
        return Filter(visible=visit.reviewer.visible)


def _key_of(given: Mapping[str, str]) -> RunKey:
    return RunKey(given.get("session", ""), given.get("run", ""))


def _number(visit: Visit, name: str, default: int) -> int:
    text = visit.query.get(name, "")
    return min(int(text), (1 << 63) - 2) if text.isascii() and text.isdecimal() and len(text) < 20 else default


def _attachment(name: str) -> dict[str, str]:
    return {"content-disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}"}


def _refusal_on(card: Card, reviewer: Reviewer) -> str | None:
    """Say why this reviewer cannot decide a call."""
    return refusal_of(reviewer.decides("deny"), card.reviewers, card.principal, Identity(card.identity))
