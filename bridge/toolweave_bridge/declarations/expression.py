"""TypeScript type expressions, and the ways to combine them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from toolweave_bridge.declarations.text import comment, indent

_LONGEST_INLINE_OBJECT = 100


class Binding(IntEnum):
    """How tightly an expression holds together, which decides where it needs parentheses."""

    UNION = 0
    INTERSECTION = 1
    ATOM = 2


@dataclass(frozen=True, slots=True)
class Type:
    """An expression, with what TypeScript cannot say about it. Its user decides where that comment goes."""

    text: str
    binding: Binding = Binding.ATOM
    descriptions: tuple[str, ...] = ()
    facts: tuple[str, ...] = ()
    needs_members: bool = False

    @property
    def remark(self) -> str:
        description, facts = " ".join(dict.fromkeys(self.descriptions)), ", ".join(dict.fromkeys(self.facts))
        return f"{description} ({facts})" if description and facts else description or facts

    def noting(self, descriptions: Sequence[str] = (), facts: Sequence[str] = ()) -> "Type":
        return replace(self, descriptions=(*descriptions, *self.descriptions), facts=(*self.facts, *facts))

    def within(self, binding: Binding) -> str:
        """The text, fit to be an operand of that operator."""
        return f"({self.text})" if self.binding < binding else self.text

    def commented(self, text: str | None = None) -> str:
        """The text, or a declaration that holds it, behind the comment."""
        text = self.text if text is None else text
        remark = self.remark
        return f"{comment(remark)} {text}" if remark else text


UNKNOWN = Type("unknown")
NEVER = Type("never")
NULL = Type("null")
EMPTY_OBJECT = Type("{}")
ANY_OBJECT = Type("Record<string, unknown>")


def union(options: Iterable[Type]) -> Type:
    distinct = [option for option in dict.fromkeys(options) if option != NEVER]
    if len(distinct) < 2:
        return distinct[0] if distinct else NEVER
    if len(distinct) == 2 and NULL in distinct:
        # The comment of a merely nullable value reads best on the whole.
        distinct.remove(NULL)
        return replace(distinct[0], text=f"{distinct[0].text} | null", binding=Binding.UNION)
    text = " | ".join(option.commented() for option in distinct)
    return Type(text, Binding.UNION, needs_members=all(option.needs_members for option in distinct))


def intersection(parts: Sequence[Type]) -> Type:
    telling = {part.text: part for part in parts if part.text != UNKNOWN.text}
    if len(telling) > 1:
        telling.pop(ANY_OBJECT.text, None)
    if len(telling) > 1:
        whole = Type(" & ".join(part.within(Binding.INTERSECTION) for part in telling.values()), Binding.INTERSECTION)
    else:
        whole = next(iter(telling.values()), UNKNOWN)
    return replace(
        whole,
        descriptions=tuple(description for part in parts for description in part.descriptions),
        facts=tuple(fact for part in parts for fact in part.facts),
        needs_members=any(part.needs_members for part in parts),
    )


def array_of(item: Type) -> Type:
    remark = item.remark
    return Type(f"{item.within(Binding.ATOM)}[]", facts=(f"each: {remark}",) if remark else ())


def braces(members: Sequence[str]) -> str:
    """Lay out an object type: on one line if it is short, else a member to a line."""
    if not members:
        return "{}"
    inline = "; ".join(members)
    if len(inline) <= _LONGEST_INLINE_OBJECT and "\n" not in inline:
        return f"{{ {inline} }}"
    return "{\n" + indent(";\n".join(members)) + ";\n}"
