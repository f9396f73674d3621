"""An agent's events on the terminal. Replies go to standard output, and the work to standard error."""

from typing import Any

from toolweave._cli.address import Address
from toolweave._cli.advice import advice_on
from toolweave._cli.terminal import one_line, say, warn
from toolweave._model_text.truncate import cut
from toolweave._results import RunResult
from toolweave._sessions.projection import text_of
from toolweave_bridge.catalog import CODEMODE
from toolweave_bridge.values.encoding import encode

_SHOWN_CHARACTERS = 1000


class Narrator:
    def __init__(self, address: Address, grants: str, *, as_json: bool) -> None:
        self._address, self._grants, self._as_json = address, grants, as_json
        self._is_mid_line = False

    def begin(self, *, is_interactive: bool) -> None:
        if self._as_json:
            self.show({"type": "session", "location": self._address.shown})
        else:
            warn(f"Session: {self._address.shown}")
        if is_interactive:
            warn("Type while the model works to steer it, or begin with /later to wait for it. Ctrl-C stops it.")

    def show(self, event: dict[str, Any]) -> None:
        if self._as_json:
            say(encode(event).decode())
        elif event["type"] == "text":
            say(event["text"], end="")
            self._is_mid_line = not event["text"].endswith("\n")
        elif event["type"] != "thinking":
            if self._is_mid_line:
                say("")
                self._is_mid_line = False
            if text := self._described(event):
                warn(text)

    def _described(self, event: dict[str, Any]) -> str | None:
        match event:
            case {"type": "message", "message": {"role": "assistant", "content": blocks}}:
                return "\n".join(_call(block) for block in blocks if block["type"] == "toolCall")
            case {"type": "message", "message": {"role": "toolResult", "content": blocks}}:
                return _quoted(cut(text_of(blocks), _SHOWN_CHARACTERS), "<")
            case {"type": "call", "call": call} if call["parent_id"] and call["status"] != "pending":
                return one_line(f"  {call['status']} {call['tool']} {cut(encode(call['arguments']).decode(), 80)}")
            case {"type": "compaction", "tokens_before": tokens}:
                return f"Older messages were summarised, at about {tokens:,} tokens."
            case {"type": "settled"}:
                return self._ending(event)
        return None

    def _ending(self, result: dict[str, Any]) -> str:
        lines = [f"Error: {result['error']}"] if result["error"] else []
        if result["paused"]:
            lines.append(advice_on(self._address, RunResult.model_validate(result["paused"]), self._grants) or "")
            lines.append("Then give the same `toolweave agent` command with --continue, and no prompt.")
        if result["turns"]:
            tokens = f"{result['input_tokens']:,} tokens in, {result['output_tokens']:,} out"
            lines.append(f"[turns: {result['turns']}, {tokens}, ${result['cost']:.4f}]")
        return "\n".join(lines) or "No reply is due."


def _call(block: dict[str, Any]) -> str:
    code = block["arguments"].get("code") if block["name"] == CODEMODE else None
    if isinstance(code, str):
        return _quoted(code.strip(), "|")
    return one_line(f"| {block['name']} {cut(encode(block['arguments']).decode(), _SHOWN_CHARACTERS)}")


def _quoted(text: str, mark: str) -> str:
    """Each line is marked, so that none can pass for the program's own."""
    return "\n".join(f"{mark} {one_line(line.expandtabs(4))}" for line in text.splitlines())
