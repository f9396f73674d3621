"""Approval in the terminal."""

import json

from toolweave._cli.prompting import floor, operator, read_line
from toolweave._cli.terminal import one_line, warn
from toolweave_bridge.decisions import ApprovalRequest, Decision


async def approve_in_terminal(request: ApprovalRequest, *, can_pause: bool) -> dict[str, Decision]:
    yes, no = Decision("approve", by=operator()), Decision("deny", by=operator())
    async with floor.taken():
        for number, call in enumerate(request.calls, 1):
            warn(one_line(f"{number}. {call.tool} needs approval ({call.rule or 'default'})"))
            warn("\n".join(map(one_line, json.dumps(call.arguments, indent=2, ensure_ascii=False).split("\n"))))
        answers = {"y": yes, "n": no, "l": None if can_pause else no}
        several = len(request.calls) > 1
        choices = f"[y]es, [n]o{', [e]ach in turn' * several}{', [l]ater' * can_pause}"
        if (choice := await _choose(f"Approve{' all' * several}? {choices}:", "ynl" + "e" * several)) != "e":
            chosen = dict.fromkeys((call.id for call in request.calls), answers[choice])
        else:
            chosen = {
                call.id: answers[await _choose(f"Approve {number}. {call.tool}? [y/n{'/l' * can_pause}]:", "ynl")]
                for number, call in enumerate(request.calls, 1)
            }
    return {call_id: decision for call_id, decision in chosen.items() if decision}


def refuse_for_want_of_a_session(request: ApprovalRequest) -> Decision:
    return Decision("deny", reason="it needs approval. Run it in a terminal, or with --session so that it can pause")


async def _choose(prompt: str, letters: str) -> str:
    words = {"yes": "y", "no": "n", "each": "e", "later": "l"}
    while (typed := await read_line(prompt)) is not None:
        if (letter := words.get(typed.lower(), typed.lower())) in set(letters):
            return letter
    return "l"
