"""A scripted chat model: streamed replies in OpenAI's chat format, which llama.cpp speaks too."""

import json

from models.stand_in import Reply

MODEL = "llama.cpp:scripted"


def streamed(deltas, finish="stop", *, tokens=100, cached=0):
    def chunks():
        for delta in deltas:
            yield _event(choices=[{"index": 0, "delta": delta}])
        if not finish:
            return
        yield _event(choices=[{"index": 0, "delta": {}, "finish_reason": finish}])
        if tokens is not None:
            counts = {"prompt_tokens": tokens, "completion_tokens": 10, "total_tokens": tokens + 10}
            yield _event(choices=[], usage=counts | {"prompt_tokens_details": {"cached_tokens": cached}})
        yield b"data: [DONE]\n\n"

    return lambda body: Reply(chunks(), headers={"Content-Type": "text/event-stream"})


def says(text, finish="stop", **usage):
    return streamed([{"content": text[:3]}, {"content": text[3:]}], finish, **usage)


def calls(*codes, arguments=None, finish="tool_calls", **usage):
    """Its ids begin anew in each reply, as those of some providers do."""
    texts = [arguments] if arguments else [json.dumps({"code": code}) for code in codes]
    listed = [
        {"index": n, "id": f"call_{n}", "type": "function", "function": {"name": "codemode", "arguments": text}}
        for n, text in enumerate(texts)
    ]
    return streamed([{"tool_calls": [call]} for call in listed], finish, **usage)


def fails(status, message, **members):
    return Reply({"error": {"message": message, **members}}, status, {"Retry-After": "0.001"})


def sent(service, number=-1):
    """A request's messages after the system prompt, each as its role and text."""
    messages = service.seen[number].body["messages"]
    return [(m["role"], m.get("content") or "") for m in messages if m["role"] != "system"]


def _event(**members):
    chunk = {"id": "r", "object": "chat.completion.chunk", "created": 1, "model": "scripted", **members}
    return f"data: {json.dumps(chunk)}\n\n".encode()
