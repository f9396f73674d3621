"""What lets a model mend its script in one turn."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from toolweave._wording.cutting import cut
from toolweave._wording.hints import hint_for
from toolweave._wording.places import place_of
from toolweave._wording.shapes import LatestResults
from toolweave_bridge.declarations.render import declare_tools
from toolweave_bridge.pipeline.records import CallRecord
from toolweave_bridge.toolbox import Toolbox
from toolweave_bridge.tools.secrecy import masked_text
from toolweave_bridge.tools.tool import Tool

_SIGNATURES, _SIGNATURE_CHARACTERS = 3, 2000
# Seeking more would hold up the event loop, so the line is left out.
_MAX_SOUGHT_SECRETS = 100


@dataclass(slots=True, kw_only=True)
class Diagnosis:
    source: str
    toolbox: Toolbox
    calls: Sequence[CallRecord]
    results: LatestResults = field(default_factory=LatestResults)
    secrets: Collection[str] = ()

    def of_error(self, message: str, stack: str | None) -> Iterator[str]:
        place = place_of(stack, self.source)
        if place and not self._may_show_secret(place.before + place.after):
            yield place.excerpt
        if stack:
            yield stack
        # A fault in the source has a place, and no function.
        was_running = "(codemode.js:" in (stack or "")
        if hint := hint_for(message, self.source, place, self.toolbox.catalog.is_spelled, was_running=was_running):
            yield hint
        if message.startswith(("TypeError", "SyntaxError")) and was_running:
            if unawaited := next((call for call in self.calls if call.status == "cancelled"), None):
                yield f"A call of {unawaited.tool} was still under way. Is an `await` missing before it?"
            yield from self.results.describe(self.toolbox)

    def of_silence(self) -> Iterator[str]:
        yield "The script gave no output. Use `return` or text() to see a value."
        if not self.calls:
            yield "It called no tool. A function runs only if the script calls it."
        yield from self.results.describe(self.toolbox)

    def of_invalid_calls(self) -> Iterator[str]:
        names = dict.fromkeys(call.tool for call in self.calls if call.status == "invalid")
        found = [tool for tool in map(self.toolbox.resolve, list(names)[:_SIGNATURES]) if isinstance(tool, Tool)]
        identifiers = self.toolbox.catalog.identifiers
        if tools := {identifiers[tool.name]: tool for tool in found if tool.name in identifiers}:
            yield cut(declare_tools(tools), _SIGNATURE_CHARACTERS * len(tools))

    def _may_show_secret(self, line: str) -> bool:
        """A secret argument's value is known only once its call has been read, so its name counts too."""
        if len(self.secrets) > _MAX_SOUGHT_SECRETS:
            return True
        return masked_text(line, self.secrets) != line or any(name in line for name in self.toolbox.secret_names)
