"""Who may come in, under which name their decisions are recorded, and whose runs they see."""

import hmac
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from toolweave._audit.filters import Visible
from toolweave._tokens import TokenTable
from toolweave_bridge.decisions import Action, Decision, OperatorDecision
from toolweave_bridge.errors import UsageError
from toolweave_bridge.principals import Identity
from toolweave_bridge.values.checked import json_object
from toolweave_bridge.values.encoding import encode

if TYPE_CHECKING:
    from mcp.server.auth.provider import AccessToken, TokenVerifier

# The member that marks a principal as a reviewer, and says whose runs it sees.
REVIEWS = "reviews"
_NAMING_MEMBERS = ("user", "email", "name", "subject")
_SHAPE = f'`{REVIEWS}` is "all", or says whose runs the reviewer sees, as in [{{"team": "eu"}}, {{"user": "ann"}}]'

ReviewerOf = Callable[["AccessToken"], Mapping[str, Any] | None]


@dataclass(frozen=True, slots=True)
class Reviewer:
    """Someone who has signed in. With no `principal`, it is the operator who started the console."""

    name: str
    principal: dict[str, Any] | None
    visible: Visible

    def decides(self, action: Action, **details: Any) -> Decision:
        """Make a decision in this reviewer's name."""
        kind = OperatorDecision if self.principal is None else Decision
        return kind(action, by=self.name, reviewer=self.principal, **details)


# Gives the reviewer that a token stands for, if any.
Authenticator = Callable[[str], Awaitable[Reviewer | None]]


def reviewer_from(marked: object, identity: Identity, subject: str) -> Reviewer:
    """Read a principal that is marked as a reviewer's. Raise `UsageError` if it is not, or does not say who it is."""
    principal = json_object(marked, subject)
    if REVIEWS not in principal:
        raise UsageError(f"{subject[0].upper()}{subject[1:]} has no `{REVIEWS}`, so it is not a reviewer's. {_SHAPE}")
    reviews = principal.pop(REVIEWS)
    choices = [reviews] if isinstance(reviews, dict) else reviews
    is_listed = isinstance(choices, list) and choices and all(isinstance(one, dict) and one for one in choices)
    if not (is_listed or reviews == "all"):
        raise UsageError(f"Bad `{REVIEWS}` in {subject}. {_SHAPE}")
    if not (who := identity.of(identity.checked(principal, subject))):
        raise UsageError(
            f'{subject[0].upper()}{subject[1:]} does not say who it is. Add a member such as "user": "fay"'
        )
    names = (principal[name] for name in (*identity.members[:1], *_NAMING_MEMBERS) if name in who)
    name = next((name for name in names if isinstance(name, str) and name), None)
    return Reviewer(name or encode(who).decode(), principal, tuple(choices) if is_listed else None)


def reviewers_table(tokens: Mapping[str, Mapping[str, Any]], identity: Identity) -> TokenTable:
    """Give a table that takes only reviewers' tokens, now and when it is replaced."""
    return TokenTable(tokens, identity, lambda principal, subject: reviewer_from(principal, identity, subject))


def by_table(reviewers: TokenTable, identity: Identity, requesters: TokenTable | None = None) -> Authenticator:
    """Let in the listed tokens. One that a requester has too does not count, since a model could hold it."""

    async def authenticate(token: str) -> Reviewer | None:
        if (principal := reviewers.principal_of(token)) is None:
            return None
        if requesters and requesters.principal_of(token) is not None:
            logging.getLogger("toolweave.console").error("A reviewer's token is a requester's too, so it is refused")
            return None
        return reviewer_from(principal, identity, "the token's principal")

    return authenticate


def by_verifier(verifier: "TokenVerifier", reviewer_of: ReviewerOf, identity: Identity) -> Authenticator:
    """Let in the verified tokens for which `reviewer_of` gives a reviewer."""

    async def authenticate(token: str) -> Reviewer | None:
        verified = await verifier.verify_token(token)
        if not verified or (verified.expires_at and verified.expires_at < time.time()):
            return None
        principal = reviewer_of(verified)
        try:
            return None if principal is None else reviewer_from(principal, identity, "what `reviewer_of` gave")
        except UsageError as error:
            logging.getLogger("toolweave.console").error("%s", error)
            return None

    return authenticate


class OperatorLink:
    """Lets in whoever has the fresh token that the console printed, as the operator."""

    def __init__(self, name: str) -> None:
        self.token = secrets.token_urlsafe(24)
        self._operator = Reviewer(name, None, None)

    async def __call__(self, token: str) -> Reviewer | None:
        return self._operator if hmac.compare_digest(token.encode(), self.token.encode()) else None
