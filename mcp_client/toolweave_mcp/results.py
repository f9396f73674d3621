"""Reading a server's `CallToolResult`."""

from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any, Literal, NamedTuple

import msgspec

from toolweave_bridge.tools.schema_graph import SchemaGraph, list_at, map_at
from toolweave_bridge.tools.tool import Payload
from toolweave_bridge.values.encoding import decode, decode_start, encode
from toolweave_sandbox.wire import MAX_VALUE_BYTES

# What a script's call does when its result has `isError`.
McpErrors = Literal["resolve", "throw"]

# Members of a result that are the protocol's own, and that a script is not given.
ENVELOPE = frozenset({"resultType", "ttlMs", "cacheScope"})
# A result of more bytes than this is long. Decoding a shorter one costs less than making its outline.
LONG_BYTES = 1 << 15

# So much of a text is compared with the structured content, to see whether it only repeats that.
_COMPARED_CHARACTERS, _COMPARED_BLOCKS = 4096, 20
# A text in the sample of a result may have been cut off if it is this long.
_SAMPLED_CHARACTERS = 30_000
_KINDS = {"image": "an image", "audio": "audio", "resource_link": "a resource link", "resource": "a binary resource"}


class LongResult(NamedTuple):
    """A long `CallToolResult` that needs no repair, as its server wrote it. It goes to the VM without being decoded."""

    json: bytes
    # The result with its long values cut short, which is enough to tell what kinds of content it has.
    outline: dict[str, Any]


_split_blocks = msgspec.json.Decoder(list[dict[str, msgspec.Raw]]).decode
_split_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def long_result(members: dict[str, msgspec.Raw]) -> LongResult | None:
    """Take a result whose members are still JSON. Give None if it is an error, or needs more than a glance."""
    texts: list[msgspec.Raw] = []
    try:
        blocks = _split_blocks(members.get("content", b"null"))
        if max(len(members), len(blocks)) > _COMPARED_BLOCKS or any(len(one) > _COMPARED_BLOCKS for one in blocks):
            return None
        outline = {name: _outline_of(json, texts) for name, json in members.items() if name != "content"}
        if outline.get("resultType", "complete") != "complete" or "task" in outline or outline.get("isError"):
            return None
        outline["content"] = [{name: _outline_of(json, texts) for name, json in block.items()} for block in blocks]
        json = msgspec.json.encode({name: json for name, json in members.items() if name not in ENVELOPE})
        # msgspec has checked all else as it passed over the members.
        if not json.isascii():
            json.decode()
    except (ValueError, RecursionError):
        return None
    # Only the whole can show that a block is more than a copy of the structured content.
    is_unclear = "structuredContent" in outline and left_out_of_data(outline)
    return None if is_unclear or len(json) > MAX_VALUE_BYTES else LongResult(json, outline)


def _outline_of(json: msgspec.Raw, texts: list[msgspec.Raw]) -> Any:
    """Decode a value with its long parts cut short. An object of a few members keeps them all."""
    is_long_object = len(json) > LONG_BYTES and memoryview(json)[0] == ord("{")
    if is_long_object and len(members := _split_members(json)) <= _COMPARED_BLOCKS:
        return {name: _start_of(member, texts) for name, member in members.items()}
    return _start_of(json, texts)


def _start_of(json: msgspec.Raw, texts: list[msgspec.Raw]) -> Any:
    """Decode the start of a value. A cut text ends with its number in `texts`, so that only whole copies are equal."""
    if len(json) <= LONG_BYTES:
        return decode(json)
    if (start := decode_start(bytes(memoryview(json)[:LONG_BYTES]))) is None:
        raise ValueError("its start cannot be read")
    if not isinstance(start, str):
        return start
    if json not in texts:
        texts.append(json)
    return f"{start}{texts.index(json)}"


def as_tool_result(result: dict[str, Any]) -> dict[str, Any]:
    """Give a server's answer as a `CallToolResult`, with its content in a list of blocks, however it was sent."""
    content = result.get("content")
    if result.get("isError") in ("false", "False"):
        result = result | {"isError": False}
    if isinstance(content, list) and str not in map(type, content):
        return result
    if content is None:
        # Before 2024-11-05 the whole result was `toolResult`. Some servers send a bare object of their own.
        others = {name: member for name, member in result.items() if name not in ("content", "isError", "_meta")}
        if others and "structuredContent" not in others:
            return result | {"content": [], "structuredContent": others.get("toolResult", others)}
        return result | {"content": []}
    return result | {"content": [_as_block(one) for one in (content if isinstance(content, list) else [content])]}


def _as_block(value: Any) -> Any:
    if isinstance(value, dict) and "type" in value:
        return value
    return {"type": "text", "text": value if isinstance(value, str) else encode(value).decode()}


def blocks_of(result: Any) -> list[dict[str, Any]]:
    """Give a result's content blocks, without any that is malformed."""
    content = result.get("content") if isinstance(result, dict) else None
    return [block for block in content if isinstance(block, dict)] if isinstance(content, list) else []


def failure_of(result: Any) -> str | None:
    """Give the message of a result that reports an error, or None for any other."""
    if isinstance(result, dict) and result.get("isError"):
        return text_of(result) or "The server reported an error, and gave no message"
    return None


def text_of(result: Any) -> str:
    """Give a result as text, which is what a model reads of a direct call."""
    texts = [_text_of_block(block) for block in blocks_of(result)]
    if not texts and isinstance(result, dict):
        return encode(result["structuredContent"]).decode() if "structuredContent" in result else ""
    return "\n".join(texts)


def text_in(block: dict[str, Any]) -> str | None:
    """Give a block's own text, which is all that a script's `.data` takes of it."""
    if isinstance(text := block.get("text"), str):
        return text
    resource = block.get("resource")
    return text if isinstance(resource, dict) and isinstance(text := resource.get("text"), str) else None


def payload_in(result: Any, *, is_cut: bool = False) -> Payload | None:
    """Give what a script's `.data` takes of a result, or None if that throws. One that `is_cut` is only a sample."""
    if not isinstance(result, dict) or result.get("isError"):
        return None
    texts = [text for text in map(text_in, blocks_of(result)) if text is not None]
    if (structure := result.get("structuredContent")) is None:
        return Payload(texts)
    members = list(structure.values()) if isinstance(structure, dict) else []
    # In a sample of a long result, the text and its copy cannot be compared.
    is_long = is_cut or "content" not in result
    wraps_text = members == ["\n".join(texts)] or (is_long and list(map(type, members)) == [str])
    return Payload(members) if wraps_text else Payload(None, structure)


def with_data(result: Any) -> Any:
    """Give a result with the member `data`, as a script sees it."""
    if not (payload := payload_in(result)):
        return result
    return {**result, "data": payload.value if payload.texts is None else "\n".join(payload.texts)}


def json_in(text: str) -> Any:
    """Give the object or array that a text from a result's sample holds as JSON, or None."""
    if not text.lstrip().startswith(("{", "[")):
        return None
    try:
        return decode(text)
    except (ValueError, RecursionError) as error:
        is_cut = len(text) > _SAMPLED_CHARACTERS and "truncated" in str(error)
        return decode_start(text.encode()) if is_cut else None


def may_only_wrap_text(output_schema: Mapping[str, Any]) -> bool:
    """Say whether structured content of this schema can be one string member. `.data` may then be that text."""
    graph = SchemaGraph(output_schema)
    alone = []
    for form in _forms_of(graph, [output_schema]):
        required = {name for name in list_at(form, "required") if isinstance(name, str)}
        alone += [member for name, member in map_at(form, "properties").items() if required <= {name}]
    return any(map(_takes_text, _forms_of(graph, alone)))


def _forms_of(graph: SchemaGraph, schemas: list[Any]) -> Iterator[Mapping[str, Any]]:
    """Give the schemas that these stand for, through their references and unions."""
    waiting, seen = list(schemas), set()
    while waiting:
        if isinstance(part := waiting.pop(), Mapping) and id(part) not in seen:
            seen.add(id(part))
            inner = [target for _, target in graph.references(part)]
            inner += (branch for keyword in ("anyOf", "oneOf", "allOf") for branch in list_at(part, keyword))
            waiting += inner
            if not inner or "properties" in part:
                yield part


def _takes_text(schema: Mapping[str, Any]) -> bool:
    return "string" in (list_at(schema, "type") or [schema.get("type", "string")])


def left_out_of_data(result: dict[str, Any]) -> list[str]:
    """Name the kinds of content that a result has, and that its `.data` lacks."""
    match result:
        case {"content": [{"text": str()}]} if "structuredContent" not in result:
            return []
    blocks, structure = blocks_of(result), result.get("structuredContent")
    members = list(structure.values()) if isinstance(structure, dict) else []
    if blocks in members:
        return []
    kinds = {_KINDS.get(str(block.get("type")), "other content") for block in blocks if text_in(block) is None}
    if structure is not None:
        texts = [text for text in map(text_in, blocks) if text and not text.isspace()]
        holders = [structure, *members]
        if "\n".join(texts) not in holders:
            # A list comes as one block for each item.
            items = chain.from_iterable(holder for holder in holders if isinstance(holder, list))
            values = [*holders[:_COMPARED_BLOCKS], *islice(items, _COMPARED_BLOCKS)]
            if not all(_repeats(text, values) for text in texts[:_COMPARED_BLOCKS]):
                kinds.add("text")
    return sorted(kinds)


def _repeats(text: str, values: list[Any]) -> bool:
    """Say whether a text is one of these values, as it is or as JSON."""
    if text in values:
        return True
    start = decode_start(text[:_COMPARED_CHARACTERS].encode(errors="replace"))
    is_cut = len(text) > _COMPARED_CHARACTERS
    return (start is not None or text == "null") and any(_is_within(start, value, is_cut) for value in values)


def _is_within(part: Any, whole: Any, is_cut: bool) -> bool:
    """Say whether a JSON value holds nothing that another lacks. If it `is_cut`, its last member may be incomplete."""
    if isinstance(part, dict) and isinstance(whole, dict):
        pairs = [(member, whole.get(name)) for name, member in part.items()]
    elif isinstance(part, list) and isinstance(whole, list) and len(part) <= len(whole):
        pairs = list(zip(part, whole, strict=False))
    else:
        return bool(part == whole) or (is_cut and not isinstance(part, dict | list) and type(part) is type(whole))
    return all(
        one == other or _is_within(one, other, is_cut and n == len(pairs)) for n, (one, other) in enumerate(pairs, 1)
    )


def _text_of_block(block: dict[str, Any]) -> str:
    if (text := text_in(block)) is not None:
        return text
    match block:
        case {"type": "resource_link", "uri": uri} | {"resource": {"uri": uri}}:
            return f"[resource for read_mcp_resource: {uri}]"
    return f"[{block.get('type')}: {block.get('mimeType', 'not text')}]"
