"""Describe what Toolweave offers, as facts by name, and say which facts of a release no longer hold.

Only public names and behaviour are read, so private modules can move freely.
"""

import ast
import asyncio
import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
import socket
import tempfile
import textwrap
import tomllib
import typing
import warnings
from functools import cached_property, partial

import click
import httpx2
import msgspec
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from pydantic import BaseModel

import toolweave
from release import settings

# The facts that may change, and how. Any other must stay equal.
_MAY_GROW = {"bases", "choices", "envvars", "members", "shown_as", "spellings"}
_MAY_RISE = {"limit", "maximum"}
_MAY_FALL = {"minimum", "required"}

_PROTOCOLS = {"__aenter__", "__aexit__", "__aiter__", "__call__", "__enter__", "__exit__", "__iter__"}
_GLOBALS = """
const names = value => Object(value) === value ? Object.getOwnPropertyNames(value) : [];
return Object.fromEntries(names(globalThis).map(name => {
    const value = globalThis[name];
    const shared = typeof value === "function" ? names(value.prototype).map(one => `prototype.${one}`) : [];
    const own = value === globalThis ? [] : names(value).filter(one => !["length", "name", "prototype"].includes(one));
    return [name, {is: typeof value, members: [...own, ...shared].filter(one => one !== "prototype.constructor")}];
}));
"""


def breaks(released, now):
    """List what a program written for `released` would miss in `now`."""
    found = [f"{name} is gone" for name in released if name not in now]
    for name, facts in now.items():
        if name in released:
            found += [
                f"{name}: {fact} was {was!r}, and is {repr(facts[fact]) if fact in facts else 'gone'}"
                for fact, was in released[name].items()
                if not _holds(fact, was, facts)
            ]
            found += [
                f"{name}: {fact} is new" for fact in ("minimum", "maximum") if fact in facts.keys() - released[name]
            ]
        elif facts.get("required") and name.rpartition(" ")[0] in released:
            found.append(f"{name} is new and required")
    return found


def _holds(fact, was, facts):
    if fact not in facts:
        return fact in ("minimum", "maximum")
    if fact in _MAY_GROW:
        return all(one in facts[fact] for one in was)
    if fact in _MAY_RISE:
        return facts[fact] is not None and facts[fact] >= was
    return facts[fact] <= was if fact in _MAY_FALL else facts[fact] == was


def describe(part, project):
    """Give the facts of one part of the surface. `project` is the folder with pyproject.toml."""
    if part.startswith("toolweave"):
        return of_module(importlib.import_module(part))
    return _OTHER_PARTS[part](tomllib.loads((project / "pyproject.toml").read_text())["project"])


def parts():
    modules = [found.name for found in pkgutil.iter_modules(toolweave.__path__) if not found.name.startswith("_")]
    return ["toolweave", *(f"toolweave.{name}" for name in modules), *_OTHER_PARTS]


def of_module(module):
    facts = {}
    exported = [getattr(one, name) for one in (module, toolweave) for name in one.__all__]
    for name in module.__all__:
        if inspect.isclass(value := getattr(module, name)):
            facts |= _of_class(name, value, exported)
        elif callable(value):
            facts |= _of_function(name, value)
        else:
            facts[name] = {"value": _plain(value)}
    return facts


def _of_class(name, cls, exported):
    package = cls.__module__.partition(".")[0]
    own = [one for one in cls.__mro__ if one.__module__.startswith(("toolweave", package))]
    # How a library derives its own classes is not ours to hold.
    foreign = {base for one in own for base in one.__bases__} - {*own, object, typing.Generic, msgspec.Struct}
    bases = [one.__name__ for one in cls.__mro__[1:] if one in foreign or one in exported]
    facts = {name: {"is": "class", "bases": sorted(bases)}}
    for one in reversed(own):
        for member, annotation in (dict.fromkeys(_assigned_in(one)) | inspect.get_annotations(one)).items():
            facts[f"{name}.{member}"] = {"is": "attribute", **_choices(annotation, one)}
    for member in {member for one in own for member in vars(one)} - {"model_config", "model_post_init"}:
        if member.startswith("_") and member not in _PROTOCOLS:
            continue
        value, key = inspect.getattr_static(cls, member), f"{name}.{member}"
        if member in _PROTOCOLS:
            facts[key] = {"is": "method"}
        elif isinstance(value, classmethod | staticmethod):
            facts |= _of_function(key, getattr(cls, member))
            facts[key]["on_class"] = True
        elif isinstance(value, property | cached_property):
            getter = value.fget if isinstance(value, property) else value.func
            facts[key] = {"is": "attribute", **_choices(inspect.signature(getter).return_annotation, getter)}
        elif inspect.isfunction(value):
            facts |= _of_function(key, value, is_method=True)
        else:
            facts.setdefault(key, {"is": "attribute"})
    facts = {key: held for key, held in facts.items() if "._" not in key or key.partition(".")[2] in _PROTOCOLS}
    return facts | _of_constructor(name, cls)


def _assigned_in(cls):
    """Give the names that the class's methods set on `self`."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
    stored = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return [node.attr for node in stored if getattr(node.value, "id", None) == "self"]


def _of_constructor(name, cls):
    """Give nothing for a class that only the engine can make."""
    is_session = cls.__name__ in ("Session", "BlockingSession")
    if is_session or (issubclass(cls, Exception) and not inspect.isfunction(cls.__init__)):
        return {}
    parameters = list(inspect.signature(cls).parameters.values())
    if any(one.name.startswith("_") and one.default is one.empty for one in parameters):
        return {}
    factories = _factories(cls)
    public = [one for one in parameters if not one.name.startswith("_")]
    public = [one.replace(default=factories[one.name]()) if one.name in factories else one for one in public]
    facts = {f"{name}()": {"is": "function"}} | _of_parameters(f"{name}()", public, cls)
    if cls is toolweave.Limits:
        for field, schema in cls.model_json_schema()["properties"].items():
            held = facts[f"{name}() {field}"]
            held |= {"limit": held.pop("default"), **_range(schema.get("minimum"), schema.get("maximum"))}
    return facts


def _factories(cls):
    if issubclass(cls, BaseModel):
        fields = cls.model_fields
    elif issubclass(cls, msgspec.Struct):
        fields = {field.name: field for field in msgspec.structs.fields(cls)}
    else:
        fields = {field.name: field for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else {}
    return {name: field.default_factory for name, field in fields.items() if callable(field.default_factory)}


def _of_function(name, function, *, is_method=False):
    if inspect.iscoroutinefunction(function):
        kind = "async function"
    elif inspect.isasyncgenfunction(function):
        kind = "async generator"
    else:
        kind = "async context manager" if inspect.isasyncgenfunction(inspect.unwrap(function)) else "function"
    parameters = list(inspect.signature(function).parameters.values())[is_method:]
    return {name: {"is": kind}} | _of_parameters(name, parameters, function)


def _of_parameters(owner, parameters, home):
    facts = {}
    for position, one in enumerate(parameters):
        if typing.get_origin(annotation := _resolved(one.annotation, home)) is typing.Unpack:
            (options,) = typing.get_args(annotation)
            for name, kind in typing.get_type_hints(options).items():
                held = {"required": name in options.__required_keys__, "by_name": True}
                facts[f"{owner} {name}"] = held | _choices(kind, home)
        elif one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            facts[f"{owner} {'*' if one.kind is one.VAR_POSITIONAL else '**'}"] = {"required": False}
        else:
            held = {"required": one.default is one.empty}
            held |= {} if one.kind is one.POSITIONAL_ONLY else {"by_name": True}
            held |= {} if one.kind is one.KEYWORD_ONLY else {"position": position}
            held |= {} if one.default is one.empty else {"default": _plain(one.default)}
            facts[f"{owner} {one.name}"] = held | _choices(annotation, home)
    return facts


def _resolved(annotation, home):
    """Evaluate a quoted annotation, unless it names what only a type checker imports."""
    try:
        return eval(annotation, vars(inspect.getmodule(home))) if isinstance(annotation, str) else annotation
    except NameError:
        return None


def _choices(annotation, home):
    def literals(kind):
        if typing.get_origin(kind) is typing.Literal:
            return list(typing.get_args(kind))
        return [value for inner in typing.get_args(kind) for value in literals(inner)]

    return {"choices": sorted(found, key=repr)} if (found := literals(_resolved(annotation, home))) else {}


def _range(minimum, maximum):
    return {fact: bound for fact, bound in {"minimum": minimum, "maximum": maximum}.items() if bound is not None}


def _plain(value):
    """Give a default as JSON, with no address or module path in it."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {key: _plain(member) for key, member in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item) for item in (value if isinstance(value, list | tuple) else sorted(value))]
    return f"<{type(value).__name__}>"


def of_command(name, command, parent=None):
    context = click.Context(command, parent, **command.context_settings)
    facts, position = {name: {"is": "command"}}, 0
    for parameter in command.get_params(context):
        info = parameter.to_info_dict()
        held = {"required": info["required"], "values": 0 if info.get("is_flag") else info["nargs"]}
        held["default"] = bool(info["default"]) if info.get("is_flag") else _plain(info["default"])
        held |= {"repeats": True} if info["multiple"] else {}
        held |= {"choices": sorted(info["type"]["choices"])} if "choices" in info["type"] else {}
        held |= _range(info["type"].get("min"), info["type"].get("max"))
        if variables := info["envvar"]:
            held["envvars"] = [variables] if isinstance(variables, str) else list(variables)
        if isinstance(parameter, click.Argument):
            position += 1
            facts[f"{name} ${position}"] = held | {"shown_as": re.findall(r"\w+", parameter.human_readable_name)}
        else:
            spellings = sorted([*info["opts"], *info["secondary_opts"]])
            facts |= {f"{name} {spelling}": held | {"spellings": spellings} for spelling in spellings}
    for inner in command.list_commands(context) if isinstance(command, click.Group) else ():
        facts |= of_command(f"{name} {inner}", command.get_command(context, inner), context)
    return facts


def _commands(project):
    described = (of_command(name, pkgutil.resolve_name(target)) for name, target in project["scripts"].items())
    return {name: facts for one in described for name, facts in one.items()}


def _extras(project):
    return {name: {"is": "extra"} for name in project["optional-dependencies"]}


def of_tool(name, schema):
    facts = {name: {"is": "tool"}}
    for argument, inner in schema.get("properties", {}).items():
        held = {"required": argument in schema.get("required", ())}
        held |= {key: inner[key] for key in ("type", "default") if key in inner}
        facts[f"{name} {argument}"] = held | ({"choices": inner["enum"]} if "enum" in inner else {})
    return facts


async def _gateway():
    from toolweave.gateway import Gateway

    with tempfile.TemporaryDirectory() as folder:
        async with (
            Gateway(toolweave.Engine(), sessions=folder).serving_http(port=0) as url,
            httpx2.AsyncClient(timeout=60, trust_env=False) as http,
            Client(streamable_http_client(url, http_client=http)) as client,
        ):
            health = await http.get(httpx2.URL(url).join("/health"))
            result = await client.call_tool("codemode", {"code": "1"})
            facts = {
                httpx2.URL(url).path: {"members": sorted(key for key in result.meta if key.startswith("toolweave"))},
                "/health": {"code": health.status_code, "status": health.json()["status"]},
            }
            for one in (await client.list_tools()).tools:
                facts |= of_tool(one.name, one.input_schema)
    return facts


async def _workspace():
    with tempfile.TemporaryDirectory() as folder:
        async with toolweave.Engine(workspace=folder, shell=True) as engine:
            described = [of_tool(one["name"], one["input_schema"]) for one in await engine.definitions()]
            for name in (await engine.run("ALL_TOOLS.map(one => one.name)")).value:
                described += [of_tool(name, one.input_schema) for one in await engine.search(name) if one.name == name]
    return {name: facts for one in described for name, facts in one.items()}


def _globals(_):
    found = toolweave.run(_GLOBALS, timers=True).value
    return {name: facts | {"members": sorted(facts["members"])} for name, facts in found.items()}


def _policy(_):
    def is_taken(rule):
        try:
            return bool(toolweave.Policy(rules=[rule]))
        except toolweave.UsageError:
            return False

    base = {"action": "ask", "max_calls": 1}
    return {
        key: {"choices": [one for one in values if is_taken(({} if key == "action" else base) | {key: one})]}
        for key, values in settings.RULE.items()
    }


async def _servers():
    """Tell the keys that are read from those that are ignored, by whether a wrong value is refused."""

    def entry(key, value):
        is_remote = key in ("url", "headers") or "auth" in key or value in ("http", "sse")
        outer, _, inner = key.partition(".")
        base = {"url": settings.URL} if is_remote else {"command": settings.COMMAND}
        return base | {outer: {inner: value} if inner else value}

    wrong = ([[]], {"a": []})
    tried = [(key, value) for key, values in settings.SERVER.items() for value in (*values, *wrong)]
    servers = {f"s{number}": entry(*pair) for number, pair in enumerate(tried)}
    with warnings.catch_warnings(action="ignore"), socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/mcp"
        servers = json.loads(json.dumps(servers).replace(json.dumps(settings.URL), json.dumps(url)))
        async with toolweave.Engine(mcp={"mcpServers": servers}) as engine:
            states = {server.name: server.state for server in await engine.servers()}
    facts = {key: {"choices": [], "is_read": False} for key in settings.SERVER}
    for name, (key, value) in zip(servers, tried, strict=True):
        if value in wrong:
            facts[key]["is_read"] |= states[name] == "invalid"
        elif states[name] != "invalid":
            facts[key]["choices"].append(value)
    return facts


def _blocking(function, _):
    return asyncio.run(function())


_OTHER_PARTS = {
    "commands": _commands,
    "extras": _extras,
    "gateway": partial(_blocking, _gateway),
    "globals": _globals,
    "policy": _policy,
    "servers": partial(_blocking, _servers),
    "workspace": partial(_blocking, _workspace),
}
