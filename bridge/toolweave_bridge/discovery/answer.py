"""The text of a lookup: one block of declarations, however many subjects it has, with comments around it."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

from toolweave_bridge.declarations.abridging import Repeats, outlined
from toolweave_bridge.declarations.render import Entry, declare, entry_of, shared_types_of
from toolweave_bridge.declarations.text import first_sentence, one_line
from toolweave_bridge.slicing import sliced
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.tools.schema_graph import list_at
from toolweave_bridge.tools.tool import Tool

# A longer declaration is outlined, unless its tool was asked for by name.
_LONGEST_UNASKED = 2000
_ON_OBSERVED = '"observed" marks what earlier calls gave. It is no promise: other arguments may give another shape.'


@dataclass(slots=True)
class Asker:
    """Whoever looks tools up: one run."""

    toolbox: Toolbox
    # Gives the observed result types of those tools that have one. That counts as receiving from them, so it
    # also takes the names of the tools that were not asked for.
    show_shapes: Callable[[Mapping[str, Tool], Collection[str]], Awaitable[dict[str, str]]]
    # The preambles that earlier answers have given it.
    told: set[str] = field(default_factory=set)


@dataclass(slots=True)
class Answer:
    """Gathers what a lookup has found."""

    # Comments that go before the declarations, and after them.
    preambles: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    # By identifier: the tools to declare, and those to mention in a line.
    declared: dict[str, Entry] = field(default_factory=dict)
    mentioned: dict[str, Tool] = field(default_factory=dict)
    # The tools that were named, or were a search's best match.
    asked: set[str] = field(default_factory=set)

    def add(self, entries: Mapping[str, Entry], *, are_ranked: bool = False) -> None:
        """Declare these tools. Of two entries for one tool, the one that tells more stays."""
        self.asked.update(list(entries)[: 1 if are_ranked else None])
        for identifier, entry in entries.items():
            self.declared[identifier] = max(self.declared.get(identifier, entry), entry, key=_detail)

    async def text(self, asker: Asker) -> str:
        tools = {identifier: entry.tool for identifier, entry in self.declared.items()}
        observed = await asker.show_shapes(tools, tools.keys() - self.asked)
        preambles = [*map(as_comment, self.preambles), *shared_types_of(tools.values())]
        preambles += [as_comment(_ON_OBSERVED)] if observed else []
        lines = [preamble for preamble in dict.fromkeys(preambles) if preamble not in asker.told]
        if tools:
            lines.append(await sliced(self._declarations, observed))
        remarks = [
            f'Some members are only outlined. api("{identifier}") has them in full.'
            for identifier, entry in self.declared.items()
            if entry.is_outlined
        ]
        remarks += (f"{name}: {summary(tool)}" for name, tool in self.mentioned.items() if name not in tools)
        asker.told.update(preambles)
        return "\n".join([*lines, *map(as_comment, dict.fromkeys([*remarks, *self.remarks]))])

    def _declarations(self, observed: Mapping[str, str]) -> str:
        repeats, entries = Repeats(), {}
        for name, entry in self.declared.items():
            arguments, result = repeats.removed_from(entry.arguments), repeats.removed_from(entry.result)
            entries[name] = entry._replace(arguments=arguments, result=result, observed=observed.get(name))
        return declare(entries, said=self.preambles)


def _detail(entry: Entry) -> tuple[bool, int]:
    return not entry.is_outlined, len(entry.description)


def unasked_entries(tools: Iterable[tuple[str, Tool]], *, is_brief: bool = False) -> dict[str, Entry]:
    """Give the entries of tools that were found, and not named. A brief one has only its first sentence."""
    entries = {}
    for identifier, tool in tools:
        entry = entry_of(tool)._replace(description=summary(tool)) if is_brief else entry_of(tool)
        entries[identifier] = _shortened(identifier, entry)
    return entries


def _shortened(identifier: str, entry: Entry) -> Entry:
    """Outline the optional arguments of a long entry, and then its result if it is still long."""

    def is_long() -> bool:
        return len(declare({identifier: entry})) > _LONGEST_UNASKED

    if is_long() and (arguments := outlined(entry.arguments, whole=list_at(entry.arguments, "required"))):
        entry = entry._replace(arguments=arguments, is_outlined=True)
    if entry.result and is_long() and (result := outlined(entry.result)):
        entry = entry._replace(result=result, is_outlined=True)
    return entry


def fitting_entries(tools: Iterable[tuple[str, Tool]], characters: int) -> dict[str, Entry]:
    """Give the entry of the first tool that was found, and of those after it that fit in so many characters."""
    chosen: dict[str, Entry] = {}
    for identifier, entry in unasked_entries(tools).items():
        if not chosen or len(declare(chosen | {identifier: entry})) <= characters:
            chosen[identifier] = entry
    return chosen


def summary(tool: Tool) -> str:
    """Give a description's first sentence, with an ellipsis if there is more."""
    first = first_sentence(tool.description)
    return first if first == tool.description.strip() else f"{first}…"


def as_comment(text: str) -> str:
    return f"// {one_line(text)}"
