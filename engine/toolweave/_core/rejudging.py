"""Judging recorded calls by another policy. Nothing executes, so each run goes as its journal says."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from toolweave._core.commit import find_history, run_entry_id, run_journals
from toolweave._journal import lines
from toolweave._journal.history import History
from toolweave._journal.past import PastCall, was_answered
from toolweave._journal.reading import CheckedLine
from toolweave._sessions.state import SessionState
from toolweave._sessions.tree import Tree
from toolweave._storage.interface import Storage
from toolweave_bridge.catalog import Catalog
from toolweave_bridge.charges import COST, NO_CAP, OUTPUT_TOKENS, Scope, Totals
from toolweave_bridge.decisions import Scalar
from toolweave_bridge.errors import StorageError
from toolweave_bridge.policy.cel.errors import Unevaluable
from toolweave_bridge.policy.judging import Case, Verdict, asking_by, judge, strictest
from toolweave_bridge.policy.knowledge import BranchKnowledge, Knowledge
from toolweave_bridge.policy.ledger import Account
from toolweave_bridge.policy.policy import RuleSet, tainting_tools
from toolweave_bridge.policy.trusted_values import values_from, without_echoes
from toolweave_bridge.principals import Identity
from toolweave_bridge.records import CallRecord
from toolweave_bridge.tools.tool import as_identifier, backend_of, spellings_of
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
    reviewers: tuple[str, ...]


@dataclass(slots=True)
class Report:
    """The verdicts that change, among how many calls. `missing_runs` have no journal any more."""

    changes: list[Change] = field(default_factory=list)
    calls: int = 0
    runs: int = 0
    missing_runs: int = 0


class _Event(NamedTuple):
    """A line of a journal, with its time in seconds, and the data of a `Known` or `Charged` line."""

    time: float
    line: lines.Line
    fingerprints: Sequence[str] = ()
    amounts: Totals | None = None


class _Timeline(History):
    """A history that also keeps the order in which calls were made and answered, and their first estimates."""

    def __init__(self, storage: Storage, name: str) -> None:
        super().__init__(storage, name)
        self.events: list[_Event] = []
        self.estimates: dict[str, Decimal] = {}
        self.named: dict[str, lines.Named] = {}
        self._now = 0

    def add(self, read: CheckedLine) -> None:
        super().add(read)
        line = read.line
        self._now = max(self._now, line.clock if isinstance(line, lines.Step) else getattr(line, "time", None) or 0)
        event = _Event(self._now / 1000, line)
        match line:
            case lines.Known():
                event = event._replace(fingerprints=decode(read.beginning))
            case lines.Charged():
                event = event._replace(amounts=(amounts := msgspec.json.decode(read.beginning, type=Totals)))
                if COST in amounts:
                    self.estimates.setdefault(line.call, amounts[COST])
            case lines.Result() if line.refused_cost is not None:
                self.estimates.setdefault(line.call, line.refused_cost)
            case lines.Named():
                self.named[line.call] = line
        if isinstance(line, lines.Call | lines.Charged | lines.Judged | lines.Known | lines.Shown | lines.Resume):
            self.events.append(event)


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
        self.knowledge = Knowledge(first.host_inputs)
        self.knowledge.branch = self
        self.accounts: dict[Scope, Account | None] = {
            "run": Account(),
            "session": session.account,
            "principal": account,
        }
        # What a dry run plans counts only for its own later writes.
        self.planned: dict[Scope, Account | None] | None = None
        # The verdicts on the calls that have not yet run or ended, and on those that have.
        self.open_calls: dict[str, Verdict] = {}
        self.closed_calls: dict[str, Verdict] = {}
        # By subagent, the estimate that has not been corrected yet.
        self.uncorrected: dict[str, Decimal] = {}
        # The principals that its calls are judged for.
        self.principals = [first.principal]
        # Its branch where it began, and where it ended. Other runs are followed in the order of time.
        self._recorded = self._words = session.state.known_at(_if_in(tree, history.start.entry))
        self._at_end = session.state.known_at(
            _if_in(tree, self.entry_ids[-1] if self.entry_ids else history.start.entry)
        )
        self._tainted_by = {*tree.tainted_by.get(history.start.entry, ()), *history.inherited_taint}

    def has(self, authority: str, fingerprint: str) -> bool:
        return self._recorded.has(authority, fingerprint) or self._follows_any(
            self.session.learned.get((authority, fingerprint), ())
        )

    def user_said(self, value: Scalar) -> bool:
        return self._words.user_said(value)

    def resume(self, line: lines.Resume) -> None:
        """Begin a later attempt, before which the user may have spoken or got another role."""
        self._words = self._at_end
        self.principals[1:] = [decode(line.principal)] if line.principal else []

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
        return any(run is self or any(map(self._at_end.includes, run.entry_ids)) for run in reversed(runs))


def _if_in(tree: Tree, entry_id: str | None) -> str | None:
    # A crash may have taken the entry.
    return entry_id if entry_id in tree.by_id else None


async def rejudge(sessions: dict[str, SessionState], rules: RuleSet, identity: Identity, tools: Catalog) -> Report:
    """Judge the calls of these sessions, by name, in the order of time.

    `tools` declare types and defaults. An `identity` that names members takes the place of each run's own.
    """
    report, accounts, events = Report(), defaultdict[str, Account](Account), list[tuple[_Event, _Run]]()
    runs = []
    for name, state in sessions.items():
        session, histories = _Session(name, state), await _timelines_of(state)
        own = {run_id for run_id, known in state.tree.runs.items() if known[-1].session == state.header.identity}
        report.missing_runs += len(own - {history.start.run_id for history in histories})
        for history in histories:
            first = history.start_data
            who = (identity if identity.members else Identity(first.identity)).key_of(first.principal)
            runs.append(run := _Run(session, history, accounts[who] if first.principal else None))
            events += ((event, run) for event in history.events)
    judging = _Judging(rules, tools)
    for event, run in sorted(events, key=lambda pair: pair[0].time):
        with run.history.decoding():
            await judging.follow(event, run)
    for run in runs:
        for call_id in list(run.open_calls):
            _close(run.history.calls[call_id], run, now=None)
        report.calls += len(run.closed_calls)
        report.changes += _changes_in(run)
    report.runs = len(runs)
    report.changes.sort(key=lambda change: (change.session, change.run_id))
    return report


def _changes_in(run: _Run) -> Iterator[Change]:
    for call_id, verdict in run.closed_calls.items():
        call = run.history.calls[call_id]
        has_other_reviewers = verdict.action == "ask" and call.hold and set(call.hold.reviewers) != {*verdict.reviewers}
        if verdict.action != (call.record.verdict or "allow") or has_other_reviewers:
            yield Change(
                session=run.session.name,
                run_id=run.history.start.run_id,
                call=call.record,
                verdict=verdict.action,
                rule=verdict.rule,
                reason=verdict.reason,
                reviewers=verdict.reviewers,
            )


async def _timelines_of(session: SessionState) -> list[_Timeline]:
    found = []
    for run_id in await run_journals(session):
        try:
            if isinstance(history := await find_history(session, run_id, kind=_Timeline), _Timeline):
                found.append(history)
        except StorageError as error:
            warnings.warn(str(error), stacklevel=1)
    return sorted(found, key=lambda history: (history.start.position, history.start.time))


class _Judging(NamedTuple):
    """Judges each call when the pipeline would, and counts it when it would run."""

    rules: RuleSet
    tools: Catalog

    async def follow(self, event: _Event, run: _Run) -> None:
        line, calls, now = event.line, run.history.calls, event.time
        match line:
            case lines.Shown():
                run.hear_from(tainting_tools([self.rules], line.tools), now)
            case lines.Known():
                # An approver's word, or a trust that both policies have.
                with suppress(Unevaluable):
                    run.learn(line.authority, event.fingerprints)
            case lines.Resume():
                run.resume(line)
                for call_id in list(run.open_calls):
                    await self._judge(calls[call_id], run, now)
            case lines.Call() if (call := calls.get(line.call)) and not call.is_late:
                if call.record.verdict or call.record.status not in ("invalid", "denied", "cancelled"):
                    await self._judge(call, run, now)
            case lines.Charged() | lines.Intent() | lines.Enter() if line.call in run.open_calls:
                _close(calls[line.call], run, now)
            case lines.Charged() if event.amounts and COST in event.amounts:
                # Only a correction tells the output's tokens.
                if OUTPUT_TOKENS in event.amounts:
                    _count_spent(calls[line.call], run, now, event.amounts[COST])
                else:
                    _judge_request(calls[line.call], run, now, event.amounts[COST])
            case lines.Result() if call := calls.get(line.call):
                if line.refused_cost:
                    _judge_request(call, run, now, line.refused_cost)
                if line.call in run.uncorrected:
                    _count_spent(call, run, now, Decimal(0))
                if line.call in run.open_calls and (line.status != "cancelled" or call.record.status == "cancelled"):
                    is_refused = call.hold and not call.approval and run.open_calls[line.call].action == "ask"
                    _close(call, run, None if line.status == "cancelled" or is_refused else now)
                if was_answered(line):
                    run.hear_from(tainting_tools([self.rules], _names_of(call, run)), now)
                if line.ran and line.status == "ok":
                    await _learn_from(call, run, self.rules)

    async def _judge(self, call: PastCall, run: _Run, now: float) -> None:
        record, arguments, account = call.record, await _arguments_of(call), run.accounts["principal"]
        if tool := self.tools.tools.get(as_identifier(record.tool)):
            with suppress(InvalidArguments):
                arguments = await backend_of(tool).validator.validate(arguments, is_large=False)
        if (cost := run.history.estimates.get(record.id)) is None and tool:
            cost = backend_of(tool).estimate_cost(arguments)
        case = Case(
            names=_names_of(call, run),
            writes=not record.read_only,
            tool=tool,
            arguments=arguments,
            principal=None,
            cost=cost,
            tainted_by=run.tainted_by(),
            received_ago={name: now - at for name, at in account.received.items()} if account else None,
            knowledge=run.knowledge,
        )
        verdict = strictest([judge([self.rules], replace(case, principal=one)) for one in run.principals])
        if (named := run.history.named.get(record.id)) and named.approval_rule:
            verdict = asking_by(named.approval_rule, verdict)
        # Nobody is asked about a call that could not run.
        run.open_calls[record.id] = _under_caps(verdict, call, run, now) if verdict.action == "ask" else verdict
        if run.open_calls[record.id].action == "deny" or (verdict.action == "allow" and call.hold):
            _close(call, run, now)


def _close(call: PastCall, run: _Run, now: float | None) -> None:
    """Count a call against its caps, unless `now` is None because it would not run."""
    verdict = run.open_calls.pop(call.record.id)
    run.closed_calls[call.record.id] = verdict if now is None else _under_caps(verdict, call, run, now, is_charged=True)


def _judge_request(call: PastCall, run: _Run, now: float, estimate: Decimal) -> None:
    """Test a subagent's next request against its caps. It counts only later, since others would wait for its end."""
    if call.subagent and (verdict := run.closed_calls.get(call.record.id)):
        caps = tuple(cap._replace(amount=estimate) for cap in verdict.charges if cap.is_cost)
        if (judged := _under_caps(verdict._replace(charges=caps), call, run, now)).action == "deny":
            run.closed_calls[call.record.id] = judged
        run.uncorrected[call.record.id] = run.uncorrected.get(call.record.id, 0) + estimate


def _count_spent(call: PastCall, run: _Run, now: float, correction: Decimal) -> None:
    """Count a correction, with any estimate that has not counted yet. That is spent, so no cap refuses it."""
    cost = run.uncorrected.pop(call.record.id, 0) + correction
    if verdict := run.closed_calls.get(call.record.id):
        caps = tuple(cap._replace(amount=cost, cap=NO_CAP) for cap in verdict.charges if cap.is_cost)
        _under_caps(verdict._replace(charges=caps), call, run, now, is_charged=True)


def _under_caps(verdict: Verdict, call: PastCall, run: _Run, now: float, *, is_charged: bool = False) -> Verdict:
    """Give the verdict, or a denial if a cap has no room for the call."""
    accounts, status = run.accounts, call.record.status
    if verdict.charges and run.history.start.dry_run and not call.record.read_only:
        accounts = run.planned = run.planned or deepcopy(run.accounts)
    counted = [charge for charge in verdict.charges if status != "reused" or charge.per == "run"]
    charges = [(charge, account) for charge in counted if (account := accounts[charge.per])]
    for charge, account in charges:
        if account.spent(charge, now) + charge.amount > charge.cap:
            return Verdict("deny", charge.rule, f"it limits {charge.cap_description}")
    # A rule that both of a run's principals match counts once.
    for charge, account in {one.key: (one, account) for one, account in charges if is_charged}.values():
        account.reserve([charge], now)
    return verdict


async def _learn_from(call: PastCall, run: _Run, rules: RuleSet) -> None:
    if call.subagent or not (call.result and (trusts := rules.trusts_for(_names_of(call, run)))):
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
    arguments = decode(await call.latest_arguments.load())
    return arguments if isinstance(arguments, dict) else {}


def _names_of(call: PastCall, run: _Run) -> tuple[str, ...]:
    if named := run.history.named.get(call.record.id):
        return named.names
    return spellings_of(call.record.tool)
