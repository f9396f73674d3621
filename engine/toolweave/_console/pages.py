"""The console's pages: what each reads, what its forms do, and which template shows it."""

import asyncio
import shlex
import time
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from starlette.responses import Response, StreamingResponse

from toolweave._audit import export, searching
from toolweave._audit.filters import CALL_STATUSES, RUN_STATUSES, Filter, read_filter
from toolweave._audit.indexer import Indexer
from toolweave._console import spending
from toolweave._console.access import Reviewer
from toolweave._console.actions import NO_SUCH_RUN, PAST_TENSE, Actions, Notice, Wish
from toolweave._console.cards import Card, Cards, Choice
from toolweave._console.run_page import CALLS_PER_PAGE, file_of, run_view, visible_run
from toolweave._console.web import Form, Site, Visit
from toolweave._engine import Engine, engine_state
from toolweave._evidence import spelt
from toolweave._storage.interface import RunKey
from toolweave_bridge.decisions import Action
from toolweave_bridge.errors import UsageError
from toolweave_bridge.policy.reviewers import refusal_of
from toolweave_bridge.principals import Identity
from toolweave_bridge.values.encoding import NotJson, encode
from toolweave_bridge.values.memory import decode_untrusted

_CARDS_PER_PAGE, _RUNS_PER_PAGE, _LISTED_RUNS = 100, 50, 10
_MOST_COUNTED, _RENDERINGS_PER_CARD = 1000, 8
_MAX_REASON_CHARACTERS = 2000
_CATCH_UP_SECONDS = 2.0
_DAY = 86_400_000
_PLAN_DAYS, _SPENDING_DAYS = 7, 30
# The inbox's choices of age, each with the filter that it stands for.
_AGES = {
    "Under an hour": ("since", "1h"),
    "Under a day": ("since", "1d"),
    "Over an hour": ("until", "1h"),
    "Over a day": ("until", "1d"),
    "Over a week": ("until", "7d"),
}
# Each with its seconds, and the least count that is worded in it.
_UNITS = (("day", 86400, 2), ("hour", 3600, 2), ("minute", 60, 1))
_ACTIONS: Mapping[str, Action] = {"approve": "approve", "deny": "deny", "retry": "retry", "resolve": "resolve"}


class Pages:
    """Adds the pages to a site."""

    def __init__(self, site: Site, engine: Engine, indexer: Indexer, actions: Actions) -> None:
        self._site, self._engine, self._indexer, self._actions = site, engine, indexer, actions
        self._index, self._cards = indexer.index, Cards(indexer.survey)
        site.pages |= {"": self._inbox, "runs": self._runs, "run": self._run, "spending": self._spending}
        site.pages |= {"file": self._file, "record.csv": self._record}
        site.templates.filters |= {"who": _who, "since": _since, "amount": _amount, "spelt": spelt}
        site.templates.globals |= {"indexer": indexer, "actions": actions, "refusal_on": _refusal_on}
        location = indexer.survey.location
        site.templates.globals |= {"location": shlex.quote(location), "first_session": shlex.quote(f"{location}#first")}
        site.templates.globals |= {"past_tense": PAST_TENSE, "now": lambda: time.time() * 1000}

    async def _inbox(self, visit: Visit) -> Response:
        notices = await self._act(visit)
        name, age = _AGES.get(visit.query.get("age", ""), ("", ""))
        wanted, notices = _filter_of(visit, notices, {name: age})
        after = _number(visit, "after", -1)
        items = await self._index.run(searching.items, "waiting", wanted, after, _CARDS_PER_PAGE + 1)
        whose = replace(wanted, tool="", text="")
        stalled = await self._index.run(searching.items, "stalled", whose, -1, 10 * _LISTED_RUNS)
        lately = replace(whose, since=wanted.since or round(time.time() * 1000) - _PLAN_DAYS * _DAY)
        return self._render(
            "inbox.html",
            visit,
            notices,
            cards=self._as_html(visit, await self._cards.of(items[:_CARDS_PER_PAGE], self._secret_names())),
            count=await self._index.run(searching.count, "waiting", wanted, _MOST_COUNTED + 1),
            most_counted=_MOST_COUNTED,
            after=items[-2].id if len(items) > _CARDS_PER_PAGE else None,
            stalled=[one.run for one in stalled if not self._actions.is_going_on(one.run.key)][:_LISTED_RUNS],
            plans=await self._index.run(searching.plans, lately, _LISTED_RUNS),
            ages=_AGES,
            is_filtered=wanted != Filter(visible=wanted.visible),
            is_empty=not items and await self._is_empty(visit.reviewer),
        )

    async def _runs(self, visit: Visit) -> Response:
        await self._indexer.catch_up_if_quick()
        wanted, notices = _filter_of(visit, [])
        before = _number(visit, "before", 0) or None
        found = [] if notices else await self._index.run(searching.runs, wanted, before, _RUNS_PER_PAGE + 1)
        return self._render(
            "runs.html",
            visit,
            notices,
            found=found[:_RUNS_PER_PAGE],
            before=found[-2].id if len(found) > _RUNS_PER_PAGE else None,
            statuses={"The run": RUN_STATUSES, "One of its calls": CALL_STATUSES},
            is_empty=not found and await self._is_empty(visit.reviewer),
        )

    async def _run(self, visit: Visit) -> Response:
        notices, key = await self._act(visit), _key_of(visit.query)
        if not (found := await visible_run(self._indexer.survey, key, visit.reviewer.visible)):
            return self._site.refusal(visit, 404, f"{NO_SUCH_RUN}.")
        page = max(0, _number(visit, "page", 0))
        run = await run_view(key, *found, self._secret_names(), page, visit.query.get("call", ""))
        cards = self._as_html(visit, run.cards)
        return self._render("run.html", visit, notices, run=run, cards=cards, page=page, per_page=CALLS_PER_PAGE)

    async def _spending(self, visit: Visit) -> Response:
        await self._indexer.catch_up_if_quick()
        today = int(time.time() * 1000) // _DAY
        wanted, notices = _filter_of(visit, [])
        if wanted.since is None:
            last = today if wanted.until is None else (wanted.until - 1) // _DAY
            wanted = replace(wanted, since=(last - _SPENDING_DAYS + 1) * _DAY)
        assert wanted.since is not None
        period = range(
            wanted.since // _DAY, 1 + min(today, today if wanted.until is None else (wanted.until - 1) // _DAY)
        )
        spent, charged = await self._index.run(searching.spending, wanted)
        totals = await asyncio.to_thread(spending.add_up, spent, charged, engine_state(self._engine).rules, period)
        totals.caps = await spending.with_present_totals(totals.caps, await self._indexer.survey.storage_of("console"))
        ids, chosen = [measure.id for measure in totals.measures], visit.query.get("chart")
        return self._render(
            "spending.html",
            visit,
            notices,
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

    async def _act(self, visit: Visit) -> list[Notice]:
        """Do what a form asks, if one was sent, and let the index catch up."""
        if (form := visit.form) is None:
            await self._indexer.catch_up_if_quick()
            return []
        try:
            return await self._carry_out(visit.reviewer, form)
        except UsageError as error:
            return [Notice("refused", f"{error}.")]
        finally:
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
        return await self._actions.decide(reviewer, _wishes_in(form, reviewer, reason or None))

    def _render(self, template: str, visit: Visit, notices: list[Notice], **values: Any) -> Response:
        is_refused = any(notice.kind == "refused" for notice in notices)
        status = 200 if not is_refused else 400 if visit.form is None else 409
        return self._site.render(template, visit, status, notices=notices, **values)

    def _as_html(self, visit: Visit, cards: Iterable[Card]) -> list[str]:
        """Render cards. Each open inbox asks for the same ones every few seconds, so a card keeps its HTML."""
        render, reviewer = self._site.templates.get_template("card.html").render, encode(visit.reviewer.principal)
        pieces = []
        for card in cards:
            key = reviewer, _since(card.since), card.expires and _since(card.expires)
            if key not in card.rendered:
                if len(card.rendered) >= _RENDERINGS_PER_CARD:
                    card.rendered.clear()
                card.rendered[key] = render(visit=visit, one=card)
            pieces.append(card.rendered[key])
        return pieces

    async def _is_empty(self, reviewer: Reviewer) -> bool:
        has_none = not await self._index.run(searching.count, "run", Filter(visible=reviewer.visible), 1)
        return has_none and self._indexer.is_built.is_set()

    def _secret_names(self) -> Collection[str]:
        return engine_state(self._engine).registry.toolbox_of(None).secret_names


def _wishes_in(form: Form, reviewer: Reviewer, reason: str | None) -> list[Wish]:
    """Read a form's decisions. A card's own button names its call, and the others are for the ticked calls."""
    name, _, own = form.get("do", "").partition(" ")
    if not (action := _ACTIONS.get(name)):
        raise UsageError("The form asks for nothing. Load the page again")
    if not (choices := [Choice.read(text) for text in ([own] if own else form.getlist("call"))]):
        raise UsageError("No call is ticked, so nothing was decided")
    value = _typed_result(form.get(f"result-{choices[0].request}", "")) if action == "resolve" else None
    decision, known = reviewer.decides(action, reason=reason, value=value), form.getlist("known")
    return [Wish(choice, decision, choice.request in known) for choice in choices]


def _typed_result(text: str) -> Any:
    try:
        return decode_untrusted(text.strip().encode() or b"null")
    except NotJson as error:
        raise UsageError(
            f'The result is not JSON, so nothing was decided: {error}. Put text in quotes, as in "paid"'
        ) from None


def _filter_of(visit: Visit, notices: list[Notice], more: Mapping[str, str] = {}) -> tuple[Filter, list[Notice]]:
    """Read a page's filters. If one makes no sense, say so, and use none."""
    try:
        return read_filter({**visit.query, **more}, visit.reviewer.visible), notices
    except UsageError as error:
        return Filter(visible=visit.reviewer.visible), [*notices, Notice("refused", f"{error}.")]


def _key_of(given: Mapping[str, str]) -> RunKey:
    return RunKey(given.get("session", ""), given.get("run", ""))


def _number(visit: Visit, name: str, default: int) -> int:
    text = visit.query.get(name, "")
    return min(int(text), (1 << 63) - 2) if text.isascii() and text.isdecimal() and len(text) < 20 else default


def _attachment(name: str) -> dict[str, str]:
    return {"content-disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}"}


# For the templates.


def _refusal_on(card: Card, reviewer: Reviewer) -> str | None:
    """Say why this reviewer cannot decide a call."""
    return refusal_of(reviewer.decides("deny"), card.reviewers, card.principal, Identity(card.identity))


def _who(principal: Mapping[str, Any] | None) -> str:
    """Write a principal as the filter takes it."""
    members = (principal or {}).items()
    return ", ".join(f"{name}={one if isinstance(one, str) else encode(one).decode()}" for name, one in members)


def _since(milliseconds: int) -> str:
    """Say how long ago a time was, or in how long it will be."""
    seconds = time.time() - milliseconds / 1000
    length = "under a minute"
    for name, size, least in _UNITS:
        if abs(seconds) >= least * size:
            count = round(abs(seconds) / size)
            length = f"{count:,} {name}{'s' * (count != 1)}"
            break
    return f"{length} ago" if seconds >= 0 else f"in {length}"


def _amount(value: float, is_money: bool = False) -> str:
    """Write an amount, with cents if it is money, and with more digits only where it has them."""
    whole, _, fraction = f"{value:,.6f}".rstrip("0").partition(".")
    return f"${whole}.{fraction:0<2}" if is_money else f"{whole}.{fraction}".rstrip(".")
