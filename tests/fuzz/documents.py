"""Damaged files that people write or are sent. Each either works or is refused with one of our errors."""

import base64
import io
import json
import math
import os
import re
from contextlib import chdir, suppress
from functools import cache
from pathlib import Path
from unittest.mock import patch

import yaml
from PIL import Image

from fuzz.mutation import mutate_bytes, mutate_json
from openapi.serving import config, document, operation, parameter, serving
from toolweave import ToolError, UsageError
from toolweave._agent.images import ImageLimits, with_fitted_images
from toolweave._core.manager import RunManager
from toolweave._core.recordings import parse_recording
from toolweave._core.saved_scripts import parse_script
from toolweave._engine import engine_state
from toolweave._instructions.skills import read_skills
from toolweave._instructions.templates import read_templates
from toolweave_bridge.declarations.render import declare_tools
from toolweave_bridge.tools.tool import backend_of
from toolweave_bridge.tools.validation import InvalidArguments
from toolweave_bridge.values.encoding import encode
from toolweave_mcp.config.loading import load
from toolweave_mcp.config.reading import parse
from toolweave_mcp.connection_config import logger
from toolweave_mcp.pool import ServerPool

_WORDS = [
    *rb"""[ ] { } " ' : , - # &a *a <<: ! | > ? --- \ \ud800 1e999 NaN null // /* $1 ${ ${@:2} ~""".split(),
    *(b"\n", b"\r", b"\0", b"\t", b"\n  ", "\ufeff".encode(), "\u2028".encode(), b"[" * 2000, b"9" * 5000),
]


# Deeper than a value may be, and yet not too deep to decode. JSON has neither of the others.
_EXTREMES = (json.loads("[" * 600 + "]" * 600), math.inf, math.nan)


def _changed(random, value, *donors):
    for _ in range(random.choice([1, 1, 2, 4])):
        value = mutate_json(random, value, [value, *donors])
    return value


def _mangled(random, content):
    return mutate_bytes(random, content, [content], _WORDS)


_PET, _ID = {"$ref": "#/components/schemas/Pet"}, {"$ref": "#/components/parameters/id"}
_FORM = {"type": "object", "properties": {"photo": {"type": "string", "format": "binary"}, "pet": _PET}}
_TAGS = parameter("tags", schema={"type": "array", "items": {"enum": ["a", 1]}}, style="form", explode=False)
_ARGUMENTS = {"id": 1, "tags": ["a"], "body": {"name": "a"}}
_API = document(
    {
        "/pets": {
            "get": operation("list", _TAGS, gives={"application/json": {"items": _PET}}, summary="List the pets"),
            "post": operation("add", body={"application/json": _PET, "multipart/form-data": _FORM}),
        },
        "/pets/{id}": {
            "parameters": [_ID],
            "put": operation("put", parameter("X-Try", "header"), body={"*/*": _PET}, security=[{"key": []}]),
        },
    },
    servers=[{"url": "/{version}", "variables": {"version": {"default": "v1"}}}],
    components={
        "parameters": {"id": parameter("id", "path", {"type": "integer", "minimum": 1, "default": 1})},
        "securitySchemes": {"key": {"type": "apiKey", "in": "header", "name": "Key"}},
        "schemas": {
            "Named": {"properties": {"name": {"type": "string", "pattern": "^a", "nullable": True}}},
            "Pet": {
                "allOf": [{"$ref": "#/components/schemas/Named"}],
                "properties": {"id": {"readOnly": True}, "parent": {"oneOf": [_PET, {"type": "null"}]}},
                "required": ["id", "name"],
            },
        },
    },
)


async def _loaded_api(folder, content, server):
    """Give the tools of a document, or None if it is refused."""
    pool = ServerPool(config(folder, content, server.url))
    async with pool.opened():
        [api] = pool.servers_of(None)
        await api.ready()
        if api.problem:
            # An API reports any exception as its problem, and only ours begin like this.
            assert "could not be loaded: Cannot read" in api.problem, api.problem
            return None
        declare_tools({tool.name: tool for tool in api.tools})
        for tool in api.tools:
            with suppress(InvalidArguments, ToolError):
                arguments = {name: _ARGUMENTS.get(name, "a") for name in tool.input_schema["properties"]}
                await backend_of(tool).validator.validate(arguments, is_large=False)
        return [(tool.name, tool.description, tool.input_schema, tool.output_schema) for tool in api.tools]


async def damaged_openapi(engine, random, folder):
    """JSON and YAML give the same tools, and loading sends the API nothing."""
    # Damage near the root only has the whole document refused.
    part = random.choice(["paths", "paths", "components", None])
    changed = _API | {part: _changed(random, _API[part], _API)} if part else _changed(random, _API)
    as_json, as_yaml = json.dumps(changed).encode(), yaml.safe_dump(changed, sort_keys=False).encode()
    with serving() as server, patch.object(logger, "disabled", True):
        if random.random() < 0.4:
            await _loaded_api(folder, _mangled(random, random.choice([as_json, as_yaml])), server)
        else:
            first, second = [await _loaded_api(folder, content, server) for content in (as_json, as_yaml)]
            # YAML cannot spell half of a surrogate pair.
            assert first == second or rb"\ud800" in as_json
        assert not server.received


_HEADER = {
    "description": "Add twice",
    "inputs": {"properties": {"a": {"type": "integer", "default": 1}}, "required": []},
    "tools": ["add", "ec*"],
    "readOnly": True,
    "limits": {"timeout": 5, "calls": 9, "fuel": 10**9, "memory": 16 << 20},
}
_CODE = 'const b = await tools.add({a: inputs.a, b: load("b")});\nreturn [b, await tools.echo({}).catch(String)]'
_RECORDING = {
    "notice": "",
    "version": 1,
    "runId": "r",
    "seed": "0" * 64,
    "timers": False,
    "namesLikeMcp": [],
    "inputs": {"a": 1},
    "store": {"b": 2},
    "value": [3, "Error: No"],
    "exchanges": [
        {"tool": "add", "arguments": {"a": 1, "b": 2}, "result": 3, "ran": True, "secret": []},
        {"tool": "echo", "arguments": {}, "error": "No"},
    ],
    "steps": [{"clock": 5, "answers": []}, {"clock": 6, "answers": [0]}, {"clock": 7, "answers": [1]}],
    "allTools": [{"name": "add", "description": ""}, {"name": "echo", "description": ""}],
}


async def damaged_saved_script(engine, random, folder):
    """A header keeps the code's line numbers, a recording survives being written again, and its test ends."""
    part = random.choice(["header", "recording"])
    header, recording = (
        json.dumps(
            _changed(random, value, *_EXTREMES) if name == part and random.random() < 0.8 else value, indent=1
        ).encode()
        for name, value in (("header", _HEADER), ("recording", _RECORDING))
    )
    header = b"// @tool: " + header.replace(b"\n", b"\n//")
    if random.random() < 0.3:
        header, recording = (
            (_mangled(random, header), recording) if part == "header" else (header, _mangled(random, recording))
        )
    text = f"{header.decode(errors='replace')}\n{_CODE}"
    try:
        script, recorded = parse_script("twice", text), parse_recording(recording.decode(errors="replace"))
    except ValueError:
        return
    assert script.code.count("\n") == text.count("\n")
    assert parse_recording(recorded.as_text()) == recorded
    script.as_tool()
    difference = await RunManager(engine_state(engine)).test(script, recorded)
    assert not re.search("worker|sandbox", difference or "", re.IGNORECASE), difference


_FRONT_MATTER = {"name": "a-b", "description": "Use when: x", "argument-hint": ["a"], "disable-model-invocation": False}
_BODY = b"Do $1 and ${2:-this} with ${@:2:1}, $@ and $ARGUMENTS.\n"


async def damaged_instructions(engine, random, folder):
    """What is read can be sent to a model, and a sound description is read as it was written."""
    members, is_mangled = _changed(random, _FRONT_MATTER), random.random() < 0.6
    content = b"---\n%b---\n%b" % (yaml.safe_dump(members).encode(), _BODY)
    (folder / "SKILL.md").write_bytes(_mangled(random, content) if is_mangled else content)
    tools, _ = read_skills(folder, folder)
    encode([(tool.name, tool.description) for tool in tools])
    for template in read_templates([folder], folder).values():
        encode([*template, template.fill(_mangled(random, b"""a "b c" 'd'""").decode(errors="replace"))])
    if not is_mangled and (isinstance(members, dict) and members | {"name": None}) == _FRONT_MATTER | {"name": None}:
        assert [tool.description for tool in tools] == ["Use when: x"] or "\ud800" in str(members["name"])


@cache
def _images():
    picture, exif, found = Image.radial_gradient("L").resize((48, 30)), Image.Exif(), []
    exif[0x0112] = 6
    frames = {"save_all": True, "append_images": [picture.rotate(90)]}
    for form, mode, options in [
        *(("PNG", mode, {}) for mode in ("1", "P", "LA", "RGBA", "I;16")),
        *(("JPEG", "CMYK", {}), ("JPEG", "RGB", {"exif": exif, "progressive": True}), ("PNG", "RGB", {"exif": exif})),
        *((form, "L", frames) for form in ("GIF", "WEBP", "PNG")),
    ]:
        picture.convert(mode).save(file := io.BytesIO(), form, **options)
        found.append(file.getvalue())
    return found


async def damaged_image(engine, random, folder):
    """A model gets a note, or an image that decodes, is of the stated type and fits its limits."""
    data = base64.b64encode(mutate_bytes(random, random.choice(_images()), _images())).decode()
    limits = ImageLimits(random.choice([1, 20, 2000]), random.choice([10, 900, 10**6]))
    message = {"role": "user", "content": [{"type": "image", "data": data, "mimeType": "image/png"}]}
    [fitted] = await with_fitted_images([message], limits)
    assert fitted["content"]
    for block in fitted["content"]:
        if block["type"] == "image":
            with Image.open(io.BytesIO(base64.b64decode(block["data"]))) as image:
                image.load()
                assert max(image.size) <= limits.side and len(block["data"]) <= limits.bytes
                assert block["mimeType"] == f"image/{image.format.lower().replace('mpo', 'jpeg')}"


_CONFIGS = sorted((Path(__file__).parents[1] / "servers" / "configs").iterdir())
# A file's place tells which client's it is.
_PLACES = {"cursor": ".cursor/mcp.json", "gemini": ".gemini/settings.json", "claude": "claude_desktop_config.json"}


@cache
def _config_in(sample):
    return parse(sample.read_bytes(), sample)


async def damaged_config(engine, random, folder):
    """A server has an entry or a problem, and never both. Nothing is started."""
    sample = random.choice(_CONFIGS)
    (path := folder / _PLACES.get(sample.stem.partition("_")[0], sample.name)).parent.mkdir(exist_ok=True)
    if random.random() < 0.2:
        path.write_bytes(_mangled(random, sample.read_bytes()))
    else:
        changed = mutate_json(random, _changed(random, _config_in(sample), *_EXTREMES), list(map(_config_in, _CONFIGS)))
        (path := path.with_suffix(".json")).write_text(json.dumps(changed))
    own = {"HOME": str(folder), "USERPROFILE": str(folder), "EXAMPLE_TOKEN": "token-value"}
    with patch.dict(os.environ, own, clear=True), chdir(folder), suppress(UsageError):
        for server in load(path, folder)[0]:
            assert not (server.entry and server.problem)
            if server.entry:
                server.entry.exposure_of("read"), server.entry.asks_before("read")
