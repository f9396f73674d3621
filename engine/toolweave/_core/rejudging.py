"""Judging recorded calls by another policy. Nothing executes, so each run goes as its journal says."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec

from toolweave._core.commit import find_history, run_entry_id, run_journals
from toolweave._journal import lines
from toolweave._journal.history import History, PastCall
from toolweave._journal.reading import CheckedLine
from toolweave._sessions.state import SessionState
from toolweave._storage.interface import Storage
from toolweave_bridge.catalog import Catalog
from toolweave_bridge.charges import COST, Charge, Scope, Totals
from toolweave_bridge.decisions import Scalar
from toolweave_bridge.errors import StorageError
from toolweave_bridge.policy.cel.errors import Unevaluable
from toolweave_bridge.policy.judging import Case, Verdict, judge
from toolweave_bridge.policy.knowledge import BranchKnowledge, Knowledge
from toolweave_bridge.policy.ledger import Account
from toolweave_bridge.policy.policy import RuleSet, tainting_tools
from toolweave_bridge.policy.trusted_values import values_from, without_echoes
from toolweave_bridge.principals import Identity
from toolweave_bridge.records import CallRecord
from toolweave_bridge.tools.tool import as_identifier, backend_of
from toolweave_bridge.tools.validation import InvalidArguments
from toolweave_bridge.values.encoding import decode
from toolweave_mcp.results import with_data


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    """A recorded call whose verdict would be another. `call` has the one that it got."""

    session: str
    run_id: str
    call: CallRecord
    verdict: str
    rule: str | None
    reason: str | None


@dataclass(slots=True)
class Report:
    """The verdicts that change, among how many calls. `missing_runs` have no journal any more."""

    changes: list[Change] = field(default_factory=list)
    calls: int = 0
    runs: int = 0
    missing_runs: int = 0


class _Event(NamedTuple):
    """A line of a journal, with its time in seconds. `fingerprints` are the data of a `Known` line."""

    time: float
    line: lines.Call | lines.Result | lines.Known | lines.Shown
    fingerprints: Sequence[str] = ()


class _Timeline(History):
    """A history that also keeps the order in which calls were made and answered, and what each cost."""

    def __init__(self, storage: Storage, name: str) -> None:
        super().__init__(storage, name)
        self.events: list[_Event] = []
        self.costs: Totals = defaultdict(Decimal)
        self._now = 0

    def add(self, read: CheckedLine) -> None:
        super().add(read)
        line = read.line
        self._now = max(self._now, line.clock if isinstance(line, lines.Step) else getattr(line, "time", None) or 0)
        if isinstance(line, lines.Known):
            self.events.append(_Event(self._now / 1000, line, decode(read.beginning)))
        elif isinstance(line, lines.Call | lines.Result | lines.Shown):
            self.events.append(_Event(self._now / 1000, line))
        elif isinstance(line, lines.Charged) and (cost := msgspec.json.decode(read.beginning, type=Totals).get(COST)):
            self.costs[line.call] += cost


@dataclass(slots=True)
class _Session:
    """A session's totals, and which of its runs have heard from each tool and learned each value."""

    name: str
    state: SessionState
    account: Account = field(default_factory=Account)
    heard: dict[str, list["_Run"]] = field(default_factory=lambda: defaultdict(list))
    learned: dict[tuple[str, str], list["_Run"]] = field(default_factory=lambda: defaultdict(list))


class _Run(BranchKnowledge):
    """One run as the other policy would have seen it. It answers for its branch from the runs before it."""

    def __init__(self, session: _Session, history: _Timeline, account: Account | None) -> None:
        tree, first = session.state.tree, history.start_data
        self.session, self.history = session, history
        self.entry_ids = [run_entry_id(outcome) for outcome in history.outcomes]
        self.knowledge = Knowledge(b"{}" if first.code is None else bytes(first.inputs))
        self.knowledge.branch = self
        self.accounts: dict[Scope, Account | None] = {
            "run": Account(),
            "session": session.account,
            "principal": account,
        }
        # What a dry run plans counts only for its own later writes.
        self.planned: dict[Scope, Account | None] | None = None
        self._recorded = session.state.known_at(history.start.entry if history.start.entry in tree.by_id else None)
        self._tainted_by = {*tree.tainted_by.get(history.start.entry, ()), *history.inherited_taint}

    def has(self, authority: str, fingerprint: str) -> bool:
        return self._recorded.has(authority, fingerprint) or self._follows_any(
            self.session.learned.get((authority, fingerprint), ())
        )

    def user_said(self, value: Scalar) -> bool:
        return self._recorded.user_said(value)

    def tainted_by(self) -> set[str]:
        heard = self.session.heard
        self._tainted_by |= {name for name in heard.keys() - self._tainted_by if self._follows_any(heard[name])}
        return self._tainted_by

    def hear_from(self, names: Iterable[str], now: float) -> None:
        for name in names:
            if self not in self.session.heard[name][-1:]:
                self.session.heard[name].append(self)
            if account := self.accounts["principal"]:
                account.received[name] = now

    def learn(self, authority: str, fingerprints: Iterable[str]) -> None:
        for fingerprint in self.knowledge.add(authority, fingerprints):
            self.session.learned[authority, fingerprint].append(self)

    def _follows_any(self, runs: Sequence["_Run"]) -> bool:
        return any(run is self or any(map(self._recorded.includes, run.entry_ids)) for run in reversed(runs))


async def rejudge(sessions: dict[str, SessionState], rules: RuleSet, identity: Identity, tools: Catalog) -> Report:
    """Judge the calls of these sessions, by name, in the order of time. `tools` declare types and defaults."""
    report, accounts, events = Report(), defaultdict[str, Account](Account), list[tuple[_Event, _Run]]()
    for name, state in sessions.items():
        session, histories = _Session(name, state), await _timelines_of(state)
        report.runs += len(histories)
        report.missing_runs += len(state.tree.runs.keys() - {history.start.run_id for history in histories})
        for history in histories:
            principal = history.start_data.principal
            run = _Run(session, history, accounts[identity.key_of(principal)] if principal else None)
            events += ((event, run) for event in history.events)
    for event, run in sorted(events, key=lambda pair: pair[0].time):
        with run.history.decoding():
            await _follow(event, run, rules, tools, report)
    return report


async def _timelines_of(session: SessionState) -> list[_Timeline]:
    found = []
    for run_id in await run_journals(session):
        try:
            if isinstance(history := await find_history(session, run_id, kind=_Timeline), _Timeline):
                found.append(history)
        except StorageError as error:
            warnings.warn(str(error), stacklevel=1)
    return sorted(found, key=lambda history: (history.start.position, history.start.time))


async def _follow(event: _Event, run: _Run, rules: RuleSet, tools: Catalog, report: Report) -> None:
    line = event.line
    if isinstance(line, lines.Shown):
        run.hear_from(tainting_tools([rules], line.tools), event.time)
    elif isinstance(line, lines.Known):
        # An approver's word, or a trust that both policies have.
        with suppress(Unevaluable):
            run.learn(line.authority, event.fingerprints)
    elif not (call := run.history.calls.get(line.call)) or call.is_late:
        return
    elif isinstance(line, lines.Result):
        if line.ran or line.status in ("ok", "reused", "error", "uncertain"):
            run.hear_from(tainting_tools([rules], _names_of(call)), event.time)
        if line.ran and line.status == "ok":
            await _learn_from(call, run, rules)
    elif call.record.verdict or call.record.status not in ("invalid", "denied", "cancelled"):
        verdict = await _verdict_on(call, run, rules, tools, event.time)
        report.calls += 1
        if verdict.action != (call.record.verdict or "allow"):
            change = Change(
                session=run.session.name,
                run_id=run.history.start.run_id,
                call=call.record,
                verdict=verdict.action,
                rule=verdict.rule,
                reason=verdict.reason,
            )
            report.changes.append(change)


async def _verdict_on(call: PastCall, run: _Run, rules: RuleSet, tools: Catalog, now: float) -> Verdict:
    record, arguments, account = call.record, await _arguments_of(call), run.accounts["principal"]
    if tool := tools.tools.get(as_identifier(record.tool)):
        with suppress(InvalidArguments):
            arguments = await backend_of(tool).validator.validate(arguments, is_large=False)
    case = Case(
        names=_names_of(call),
        writes=not record.read_only,
        tool=tool,
        arguments=arguments,
        principal=run.history.start_data.principal,
        cost=run.history.costs.get(record.id) or (backend_of(tool).estimate_cost(arguments) if tool else None),
        tainted_by=run.tainted_by(),
        received_ago={name: now - at for name, at in account.received.items()} if account else None,
        knowledge=run.knowledge,
    )
    verdict = judge([rules], case)
    if over := _charge(verdict, call, run, now):
        return Verdict("deny", over.rule, f"it limits {over.cap_description}")
    return verdict


def _charge(verdict: Verdict, call: PastCall, run: _Run, now: float) -> Charge | None:
    """Count a call against its caps if it would have run, or give the charge that would exceed its cap."""
    accounts, status = run.accounts, call.record.status
    if status == "planned" or (run.history.start.dry_run and not call.record.read_only):
        accounts = run.planned = run.planned or deepcopy(run.accounts)
    charges = [
        (charge, accounts[charge.per]) for charge in verdict.charges if status != "reused" or charge.per == "run"
    ]
    for charge, account in charges:
        if account and account.spent(charge, now) + charge.amount > charge.cap:
            return charge
    # A person who did not approve it then is taken not to now.
    if not (verdict.action == "ask" and call.hold and not call.approval):
        for charge, account in charges:
            if account:
                account.reserve([charge], now)
    return None


async def _learn_from(call: PastCall, run: _Run, rules: RuleSet) -> None:
    if not (call.result and (trusts := rules.trusts_for(_names_of(call)))):
        return
    result, arguments = decode(await call.result.load()), await _arguments_of(call)
    if call.record.tool.startswith("mcp__"):
        result = with_data(result)
    for trust in trusts:
        try:
            run.learn(trust.authority, without_echoes(values_from(trust, result), arguments).values())
        except Unevaluable as error:
            run.knowledge.failures[trust.authority] = str(error)


async def _arguments_of(call: PastCall) -> dict[str, Any]:
    arguments = decode(await (call.final_arguments or call.arguments).load())
    return arguments if isinstance(arguments, dict) else {}


def _names_of(call: PastCall) -> tuple[str, ...]:
    return tuple(dict.fromkeys([call.record.tool, as_identifier(call.record.tool)]))
