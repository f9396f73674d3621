"""Who a principal is, apart from its role and whatever else about it may change."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from toolweave_bridge.errors import UsageError
from toolweave_bridge.values.checked import json_object
from toolweave_bridge.values.encoding import digest_of

Principal = Mapping[str, Any] | None

# What an application has for a visitor whom it does not know, and so for all such visitors alike.
_BLANK: tuple[object, ...] = (None, "", [], {})


class Identity(NamedTuple):
    """The members of a principal that say who it is. With none named, all of them do."""

    members: tuple[str, ...] = ()

    def checked(self, principal: object, name: str = "principal") -> dict[str, Any] | None:
        """Give a caller's principal as plain JSON. Raise `UsageError` if it does not say who it is."""
        if principal is None:
            return None
        plain = json_object(principal, name)
        if (member := self.missing_from(plain)) is not None:
            fault = "an empty" if member in plain else "no"
            raise UsageError(f"Bad `{name}`: it has {fault} {member!r}, which `identity` names as saying who it is")
        return plain

    def of(self, principal: Principal) -> Principal:
        """Give the part of a principal that says who it is.

        A stored one may lack a member, if it is older than the setting. It is then all of it, and so nobody else's.
        """
        if principal is None or not self.members or self.missing_from(principal) is not None:
            return principal
        return {member: principal[member] for member in self.members}

    def key_of(self, principal: Principal) -> str:
        """Give a text that is the same for all principals of one identity."""
        return digest_of(self.of(principal))

    def is_same(self, one: Principal, other: Principal) -> bool:
        return self.key_of(one) == self.key_of(other)

    def missing_from(self, principal: Mapping[str, Any]) -> str | None:
        """Name a member that says who a principal is, and that this one lacks."""
        return next((member for member in self.members if principal.get(member) in _BLANK), None)


WHOLE_PRINCIPAL = Identity()


class Requester(NamedTuple):
    """What a run knows of whom it acts for, beside its principal."""

    identity: Identity
    # The principal that the run began with, if it now has another.
    began_as: Principal = None


def is_equal(one: Principal, other: Principal) -> bool:
    """Compare two whole principals by their JSON, in which true is not 1."""
    return digest_of(one) == digest_of(other)
