"""TypeScript type expressions, and the ways to combine them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from toolweave_bridge.declarations.text import comment, indent

_LONGEST_INLINE_OBJECT = 100


class Precedence(IntEnum):
    """An expression's precedence, which decides where it needs parentheses."""

    UNION = 0
    INTERSECTION = 1
    ATOM = 2


@dataclass(frozen=True, slots=True)
class TsType:
    """A TypeScript type expression, with a comment for what it cannot say. Its user decides where that goes."""

    text: str
    precedence: Precedence = Precedence.ATOM
    descriptions: tuple[str, ...] = ()
    facts: tuple[str, ...] = ()
    # Whether `{}` does not fit it, so that a call cannot leave its arguments out.
    needs_members: bool = False
    # Whether only objects fit it, so that `& Record<string, unknown>` would add nothing.
    is_object: bool = False

    @property
    def comment_text(self) -> str:
        """The text of its comment: the descriptions, and then the facts in parentheses."""
        description, facts = " ".join(dict.fromkeys(self.descriptions)), ", ".join(dict.fromkeys(self.facts))
        return f"{description} ({facts})" if description and facts else description or facts

    def with_comment(self, descriptions: Sequence[str] = (), facts: Sequence[str] = ()) -> "TsType":
        """Give a copy with more descriptions and facts for its comment."""
        return replace(self, descriptions=(*descriptions, *self.descriptions), facts=(*self.facts, *facts))

    def as_operand(self, precedence: Precedence) -> str:
        """Give the text as an operand of an operator with this precedence, in parentheses if it needs them."""
        return f"({self.text})" if self.precedence < precedence else self.text

    def commented(self, text: str | None = None) -> str:
        """Put the type's comment before its text, or before a declaration that holds it."""
        text = self.text if text is None else text
        comment_text = self.comment_text
        return f"{comment(comment_text)} {text}" if comment_text else text


UNKNOWN = TsType("unknown")
NEVER = TsType("never", needs_members=True)
NULL = TsType("null", needs_members=True)
EMPTY_OBJECT = TsType("{}", is_object=True)
ANY_OBJECT = TsType("Record<string, unknown>", is_object=True)


def union(options: Iterable[TsType]) -> TsType:
    """Join types with `|`, leaving out repeats and `never`."""
    distinct = [option for option in dict.fromkeys(options) if option != NEVER]
    if len(distinct) < 2:
        return distinct[0] if distinct else NEVER
    if len(distinct) == 2 and NULL in distinct:
        # The comment of a merely nullable value reads best on the whole.
        distinct.remove(NULL)
        if distinct[0].precedence == Precedence.UNION and distinct[0].text.endswith(" | null"):
            return distinct[0]
        return replace(distinct[0], text=f"{distinct[0].text} | null", precedence=Precedence.UNION, is_object=False)
    text = " | ".join(option.commented() for option in distinct)
    return TsType(
        text,
        Precedence.UNION,
        needs_members=all(option.needs_members for option in distinct),
        is_object=all(option.is_object for option in distinct),
    )


def intersection(parts: Sequence[TsType]) -> TsType:
    """Join types with `&`, leaving out those that add nothing. The result has the comments of all."""
    informative = {part.text: part for part in parts if part.text != UNKNOWN.text}
    if sum(part.is_object for part in informative.values()) > 1:
        informative.pop(ANY_OBJECT.text, None)
    if len(informative) > 1:
        whole = TsType(
            " & ".join(part.as_operand(Precedence.INTERSECTION) for part in informative.values()),
            Precedence.INTERSECTION,
        )
    else:
        whole = next(iter(informative.values()), UNKNOWN)
    return replace(
        whole,
        descriptions=tuple(description for part in parts for description in part.descriptions),
        facts=tuple(fact for part in parts for fact in part.facts),
        needs_members=any(part.needs_members for part in parts),
        is_object=any(part.is_object for part in parts),
    )


def array_of(item: TsType) -> TsType:
    comment_text = item.comment_text
    facts = (f"each: {comment_text}",) if comment_text else ()
    return TsType(f"{item.as_operand(Precedence.ATOM)}[]", facts=facts, needs_members=True)


def object_text(members: Sequence[str]) -> str:
    """Lay out an object type: on one line if it is short, else a member to a line."""
    if not members:
        return "{}"
    inline = "; ".join(members)
    if len(inline) <= _LONGEST_INLINE_OBJECT and "\n" not in inline:
        return f"{{ {inline} }}"
    return "{\n" + indent(";\n".join(members)) + ";\n}"
