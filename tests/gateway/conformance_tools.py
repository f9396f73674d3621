"""The direct tools that the conformance suite calls. Content, progress and questions come from real servers."""

from contextlib import asynccontextmanager
from dataclasses import replace

from servers.starting import config, plain
from toolweave import Context, Engine, Tool, ToolError, tool

TEXT = {"type": "text", "text": "Some text"}
IMAGE = {"type": "image", "data": "R0lGODlhAQABAAAAADs=", "mimeType": "image/gif"}
AUDIO = {"type": "audio", "data": "UklGRg==", "mimeType": "audio/wav"}
RESOURCE = {"type": "resource", "resource": {"uri": "test://one", "mimeType": "text/plain", "text": "A resource"}}
CHOICES = [{"const": "a", "title": "A"}, {"const": "b", "title": "B"}]
LETTER = {"type": "string", "enum": ["a", "b"]}
DEFAULTS = {
    "name": {"type": "string", "default": "John Doe"},
    "age": {"type": "integer", "default": 30},
    "score": {"type": "number", "default": 95.5},
    "status": {"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
    "verified": {"type": "boolean", "default": True},
}
ENUMS = {
    "untitledSingle": LETTER,
    "titledSingle": {"type": "string", "oneOf": CHOICES},
    "legacyEnum": LETTER | {"enumNames": ["A", "B"]},
    "untitledMulti": {"type": "array", "items": LETTER},
    "titledMulti": {"type": "array", "items": {"anyOf": CHOICES}},
}
CONFIRMATION = {"type": "object", "properties": {"ok": {"type": "boolean"}}}
SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"address": {"$anchor": "addressDef", "type": "object"}},
    "properties": {"address": {"$ref": "#/$defs/address"}},
    "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
    "if": {"required": ["phone"]},
    "then": {"required": ["address"]},
    "else": {"required": ["email"]},
    "additionalProperties": False,
}
CONTENTS = {
    "test_image_content": [IMAGE],
    "test_audio_content": [AUDIO],
    "test_embedded_resource": [RESOURCE],
    "test_multiple_content_types": [TEXT, IMAGE, RESOURCE],
}


@asynccontextmanager
async def content_tools(folder):
    """Give a server's tools under the names that the suite calls, which have no server's prefix."""
    async with Engine(mcp=config(c=plain(folder, CONTENTS, contents=CONTENTS))) as engine:
        found = {name: (await engine.search(f"mcp__c__{name}"))[0] for name in CONTENTS}
        yield [replace(one, name=name, description="Gives content", exposure="direct") for name, one in found.items()]


def giving_text(name, schema=None):
    options = {"description": "Gives text", "input_schema": schema or {"type": "object"}, "exposure": "direct"}
    return Tool(name=name, handler=lambda: TEXT["text"], **options)


def calling(name, behind, **arguments):
    @tool(name=name, exposure="direct")
    async def call(ctx: Context, message: str = ""):
        """Calls the server behind."""
        return await ctx.call(f"mcp__s__{behind}", arguments)

    return call


@tool(exposure="direct")
def test_error_handling():
    """Fails."""
    raise ToolError("It failed")


@tool(exposure="direct")
async def test_input_required_result_request_state(ctx: Context):
    """Ends only if the state led back to this run."""
    await ctx.call("mcp__s__ask", {"form": CONFIRMATION})
    return "state-ok"


TOOLS = [
    test_input_required_result_request_state,
    giving_text("test_logging_tool"),
    calling("test_streaming_elicitation", "ask"),
    calling("test_input_required_result_elicitation", "ask"),
    calling("test_input_required_result_tampered_state", "ask", form=CONFIRMATION),
    test_error_handling,
    giving_text("test_simple_text"),
    giving_text("json_schema_2020_12_tool", SCHEMA),
    calling("test_tool_with_progress", "count"),
    calling("test_elicitation", "ask"),
    calling("test_elicitation_sep1034_defaults", "ask", form={"type": "object", "properties": DEFAULTS}),
    calling("test_elicitation_sep1330_enums", "ask", form={"type": "object", "properties": ENUMS}),
]
