"""Reading a document's operations: what each takes, how that is sent, and what it gives."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from toolweave_bridge.slicing import checkpoint
from toolweave_mcp.config.reading import Members, items, members
from toolweave_mcp.openapi.addresses import PLACEHOLDER, BaseUrl, has_dot_segment
from toolweave_mcp.openapi.document import Document, Unreadable, is_true, server_urls, text_at
from toolweave_mcp.openapi.media import FILE_RESULT, MEDIA_TYPE, MediaKind, essence_of, kind_of
from toolweave_mcp.openapi.schemas import Schemas, file_argument, is_binary, parts_of
from toolweave_mcp.openapi.security import HEADER_NAME, Requirements, Security
from toolweave_mcp.openapi.styles import STYLES, Style

_METHODS = ("get", "head", "post", "put", "patch", "delete", "options", "trace", "query")
_PREFERRED: tuple[MediaKind, ...] = ("json", "multipart", "form", "text", "binary")
_JSON_PATCH = "application/json-patch+json"
_MAX_DESCRIPTION_CHARACTERS = 1 << 14
_ANSWER = {"status": {"type": "number"}, "headers": {"type": "object", "additionalProperties": {"type": "string"}}}
_TEXT, _NOTHING = {"type": "string"}, {"type": "null"}


class Parameter(NamedTuple):
    """A parameter as the API knows it."""

    location: str
    name: str
    style: Style
    # What is sent for one that is required and not given.
    default: Any = None
    is_required: bool = False


@dataclass(frozen=True, slots=True)
class Body:
    """How an operation's `body` is sent."""

    kind: MediaKind
    media_type: str
    is_required: bool
    # For a form's members: their styles, their media types, and which of them are files.
    styles: Mapping[str, Style] = field(default_factory=dict)
    part_types: Mapping[str, str] = field(default_factory=dict)
    files: frozenset[str] = frozenset()
    # All the members that a form declares.
    declared: frozenset[str] = frozenset()
    # The way to send what this one cannot: a form with a file, or the list of a JSON Patch.
    other: "Body | None" = None

    def for_value(self, value: Any) -> "Body":
        """Choose between this and the other way."""
        if not self.other:
            return self
        if self.other.kind == "json":
            return self.other if isinstance(value, list) else self
        has_file = isinstance(value, dict) and any(value.get(name) is not None for name in self.other.files)
        return self.other if has_file else self


@dataclass(frozen=True, slots=True, kw_only=True)
class Operation:
    """All that is kept of one operation, once its document is dropped."""

    # Its `operationId`, or else one that is made of its method and path.
    name: str
    method: str
    # With `{name}` for each parameter.
    path: str
    # Some documents tell operations apart by a query in their paths.
    fixed_query: str
    description: str
    # By the names of their arguments.
    parameters: Mapping[str, Parameter]
    body: Body | None
    accept: str
    # The kind of content that it declares for a success, if any.
    answer_kind: MediaKind | None
    security: Requirements | None
    input_schema: Members
    output_schema: Members


class Skipped(NamedTuple):
    """An operation that became no tool."""

    method: str
    path: str
    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.method} {self.path[:200]}{f' ({self.name[:100]})' if self.name else ''}: {self.reason}".strip()


def read_operations(document: Document, base: BaseUrl, security: Security) -> Iterator[Operation | Skipped]:
    """Give each of a document's operations, or why it cannot be used."""
    reader = _Reader(document, base, security)
    for path, written in document.section("paths").items():
        if path.startswith("x-"):
            continue
        try:
            item = document.resolved(written, "the path")
        except Unreadable as error:
            yield Skipped("", path, "", str(error))
            continue
        for key in item:
            checkpoint()
            if (method := key.lower()) in _METHODS:
                try:
                    yield reader.operation(method.upper(), path, item, document.resolved(item[key], "it"))
                except Unreadable as error:
                    yield Skipped(method.upper(), path, text_at(members(item[key]), "operationId"), str(error))


def name_from_route(method: str, path: str) -> str:
    """Name an operation after its method and path, such as `get_pets_petId`."""
    return "_".join([method.lower(), *re.findall(r"[^\W_]+", path)])


class _Reader:
    """Reads the operations of one document. Its methods raise `Unreadable`."""

    def __init__(self, document: Document, base: BaseUrl, security: Security) -> None:
        self._document, self._base, self._security = document, base, security
        self._requests, self._uploads = Schemas(document, "request"), Schemas(document, "upload")
        self._answers = Schemas(document, "answer")
        self._usual_servers = server_urls(document.root)

    def operation(self, method: str, written_path: str, item: Members, operation: Members) -> Operation:
        if method == "TRACE":
            raise Unreadable("TRACE would send the credentials back")
        path, _, fixed_query = written_path.partition("#")[0].strip().partition("?")
        path = "/" + path.lstrip("/")
        if has_dot_segment(path):
            raise Unreadable("its path has `.` or `..`, and could lead outside `url`")
        self._check_server(server_urls(operation) or server_urls(item))
        body, body_schema = self._body(operation) if operation.get("requestBody") is not None else (None, {})
        parameters, input_schema = self._arguments(self._parameters(path, item, operation), body, body_schema)
        accept, answer_kind, output_schema = self._answer(method, operation)
        given_name = operation.get("operationId")
        return Operation(
            name=(str(given_name).strip() if isinstance(given_name, str | int) else "")
            or name_from_route(method, written_path),
            method=method,
            path=path,
            # A part with a placeholder only shows a parameter that is declared as well.
            fixed_query="&".join(part for part in fixed_query.split("&") if part and "{" not in part),
            description=_description(method, path, item, operation),
            parameters=parameters,
            body=body,
            accept=accept,
            answer_kind=answer_kind,
            security=_requirements(operation.get("security", self._document.root.get("security"))),
            input_schema=input_schema,
            output_schema=output_schema,
        )

    def _check_server(self, own: list[str]) -> None:
        """Refuse an operation that lives elsewhere than the rest, since at `url` its path could mean anything."""
        if own and self._usual_servers and not {*self._usual_servers, str(self._base), self._base.path} & set(own):
            raise Unreadable(f"it has a server of its own, {own[0][:200] or '/'}. That needs an entry with it as `url`")

    def _parameters(self, path: str, item: Members, operation: Members) -> list[Members]:
        """List the parameters that a script may give, with those of the path first."""
        in_path = PLACEHOLDER.findall(path)
        found = {("path", name): {"in": "path", "name": name} for name in in_path}
        for written in (*items(item.get("parameters")), *items(operation.get("parameters"))):
            parameter = self._document.resolved(written, "a parameter")
            location, name = text_at(parameter, "in").lower(), parameter.get("name")
            if not isinstance(name, str | int) or not (name := str(name)):
                raise Unreadable("a parameter has no name")
            if location not in STYLES:
                raise Unreadable(f"its parameter {name[:100]} is in {location!r}, and not in {', '.join(STYLES)}")
            if location == "header" and not HEADER_NAME.fullmatch(name):
                raise Unreadable(f"its parameter {name[:100]!r} cannot be the name of a header")
            if name in in_path if location == "path" else not self._security.is_reserved(location, name):
                key = location, name.lower() if location == "header" else name
                found[key] = parameter | {"in": location, "name": name}
        return list(found.values())

    def _arguments(
        self, written: list[Members], body: Body | None, body_schema: object
    ) -> tuple[dict[str, Parameter], Members]:
        """Give the parameters by the names of their arguments, and the schema of all the arguments."""
        schemas = self._uploads if body and (body.other or body).kind == "multipart" else self._requests
        parameters: dict[str, Parameter] = {}
        properties: Members = {}
        required, uses = [], list[str]()
        for argument, parameter in zip(_argument_names(written, has_body=bool(body)), written, strict=True):
            location = parameter["in"]
            media_type, media = next(iter(members(parameter, "content").items()), ("", parameter))
            # Documents that began as Swagger 2 may still have the type beside the name.
            loose = {key: parameter[key] for key in ("type", "items", "enum", "default") if key in parameter}
            schema = schemas.converted(members(media).get("schema", loose), uses)
            properties[argument] = _described(schema, parameter)
            is_required = location == "path" or is_true(parameter.get("required"))
            style = _style(parameter, location, is_json=bool(media_type) and kind_of(media_type) == "json")
            default = schema.get("default") if is_required else None
            parameters[argument] = Parameter(location, parameter["name"], style, default, is_required)
            if is_required and default is None:
                required.append(argument)
        if body:
            properties["body"] = schemas.converted(body_schema, uses)
            required += ["body"] if body.is_required else []
        whole = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
        return parameters, _with_definitions(whole, schemas, uses)

    def _body(self, operation: Members) -> tuple[Body | None, Members]:
        """Choose the media type that a script can best give. Give how it is sent, and its schema as it is written."""
        written = self._document.resolved(operation["requestBody"], "its body")
        if not (content := members(written, "content")):
            return None, {}
        if not (choices := self._choices(content)):
            raise Unreadable(f"its body has no media type that can be sent: {', '.join(content)[:200]}")
        patches = [one for one in choices if essence_of(one[1]) == _JSON_PATCH]
        first = next((one for one in choices if one[0] == "json" and one not in patches), choices[0])
        body, schema = self._way_to_send(written, *first)
        if body.kind != "json" or first in patches:
            return body, schema
        for other, other_schema in (self._way_to_send(written, *one) for one in choices if one[0] == "multipart"):
            if other.files:
                return replace(body, other=other), other_schema
        if patches and not any(part.get("type") == "array" for part in parts_of(self._document, schema)):
            other, other_schema = self._way_to_send(written, *patches[0])
            return replace(body, other=other), {"anyOf": [schema, {"type": "array"} | other_schema]}
        return body, schema

    def _way_to_send(self, written: Members, kind: MediaKind, media_type: str, media: Members) -> tuple[Body, Members]:
        schema, is_required = members(media, "schema"), is_true(written.get("required"))
        if kind in ("form", "multipart"):
            encodings = {name: members(encoding) for name, encoding in members(media, "encoding").items()}
            styles = {name: _member_style(encoding) for name, encoding in encodings.items()}
            part_types = {name: text_at(encoding, "contentType") for name, encoding in encodings.items()}
            declared = frozenset(
                name for part in parts_of(self._document, schema) for name in members(part, "properties")
            )
            body = Body(kind, media_type, is_required, styles, part_types, self._files_in(schema), declared)
            return body, _described({"type": "object"} | schema, written)
        if kind == "binary":
            schema = file_argument(written)
        elif kind == "text":
            schema = _TEXT | {
                "description": f"{text_at(written, 'description')} Text of the type {media_type}.".strip()
            }
        else:
            schema = _described(schema, written)
        return Body(kind, media_type, is_required), schema

    def _choices(self, content: Members) -> list[tuple[MediaKind, str, Members]]:
        """List the media types of a body or an answer, with the one that suits a script best first."""
        choices = []
        for media_type, media in content.items():
            if not MEDIA_TYPE.fullmatch(media_type := media_type.strip()):
                continue
            kind = kind_of(media_type)
            if kind == "binary":
                kind = self._kind_by_schema(media_type, members(media, "schema"))
            choices.append((kind, media_type, members(media)))
        return sorted(choices, key=lambda one: (_PREFERRED.index(one[0]), essence_of(one[1]) != "application/json"))

    def _kind_by_schema(self, media_type: str, schema: Members) -> MediaKind:
        """Tell what `*/*` stands for. Some generators write it for every JSON body."""
        parts = list(parts_of(self._document, schema))
        if essence_of(media_type) not in ("*/*", "application/*") or not schema or any(map(is_binary, parts)):
            return "binary"
        return "text" if schema.get("type") == "string" else "json"

    def _files_in(self, schema: Members) -> frozenset[str]:
        """Name a form's members that are files, or lists of them."""
        named = (one for part in parts_of(self._document, schema) for one in members(part, "properties").items())
        inner = ("allOf", "anyOf", "oneOf", "items")
        return frozenset(name for name, one in named if any(map(is_binary, parts_of(self._document, one, inner))))

    def _answer(self, method: str, operation: Members) -> tuple[str, MediaKind | None, Members]:
        """Give the `Accept` header, the kind of content that is expected, and the schema of what a call resolves to."""
        responses = members(operation, "responses")
        statuses = [status for status in responses if status.startswith("2")] or responses.keys() & {"default"}
        accepted: dict[str, MediaKind] = {}
        options, uses = list[Members](), list[str]()
        for status in statuses:
            response = self._document.resolved_or_empty(responses[status])
            choices = self._choices(members(response, "content"))
            kind, media_type, media = choices[0] if choices else (None, "", {})
            accepted |= {media_type: kind} if kind else {}
            if status in ("204", "205"):
                option: Members = _NOTHING
            elif kind == "json":
                option = self._answers.converted(media.get("schema"), uses)
            else:
                option = {} if kind is None else _TEXT if kind in ("text", "form") else FILE_RESULT
            options += [] if option in options else [option]
        data = _NOTHING if method == "HEAD" else _any_of(options)
        answer_kind = None if method == "HEAD" else next(iter(accepted.values()), None)
        whole = {"type": "object", "properties": _ANSWER | {"data": data}, "required": [*_ANSWER, "data"]}
        return ", ".join(accepted) or "*/*", answer_kind, _with_definitions(whole, self._answers, uses)


def _any_of(options: list[Members]) -> Members:
    """Join the schemas of several answers. One with no declared content counts as empty, if another has some."""
    filled = [option for option in options if option not in ({}, _NOTHING)]
    if not filled:
        return _NOTHING if options == [_NOTHING] else {}
    if len(filled) < len(options):
        filled.append(_NOTHING)
    return filled[0] if len(filled) == 1 else {"anyOf": filled}


def _with_definitions(whole: Members, schemas: Schemas, uses: list[str]) -> Members:
    return whole | {"$defs": schemas.definitions(uses)} if uses else whole


def _argument_names(parameters: list[Members], *, has_body: bool) -> Iterator[str]:
    """Name each parameter's argument. A later one of a name gets its location too, as `id_query`."""
    given = Counter({"body": int(has_body)})
    own = {parameter["name"] for parameter in parameters}
    for parameter in parameters:
        name = parameter["name"]
        while given[name] or (name != parameter["name"] and name in own):
            name = f"{name}_{parameter['in']}"
        given[name] += 1
        yield name


def _style(written: Members, location: str, *, is_json: bool = False) -> Style:
    name = text_at(written, "style") or STYLES[location][0]
    if name not in STYLES[location]:
        raise Unreadable(f"it has the style {name[:100]!r} in a {location}, which takes {', '.join(STYLES[location])}")
    return Style(name, is_true(written.get("explode", name == "form")), is_true(written.get("allowReserved")), is_json)


def _member_style(encoding: Members) -> Style:
    """Give the style of a form's member, which is that of a query's parameter unless it has a media type."""
    style = _style(encoding, "query")
    is_styled = encoding.keys() & {"style", "explode"}
    return style if is_styled else replace(style, is_json=kind_of(text_at(encoding, "contentType")) == "json")


def _described(schema: Members, owner: Members) -> Members:
    """Give a schema with what its parameter or body says of it."""
    told: Members = {"deprecated": True} if is_true(owner.get("deprecated")) else {}
    if about := text_at(owner, "description"):
        told["description"] = about
    return schema | told if told else schema


def _description(method: str, path: str, item: Members, operation: Members) -> str:
    summary, about = (text_at(operation, key) or text_at(item, key) for key in ("summary", "description"))
    if summary and not summary.endswith((".", "!", "?")):
        # A search's list shows only the first sentence.
        summary += "."
    texts = [] if about.startswith(summary) else [summary]
    route = f"{method} {path}{' (DEPRECATED)' if is_true(operation.get('deprecated')) else ''}"
    return "\n".join(filter(None, [*texts, about[:_MAX_DESCRIPTION_CHARACTERS], route]))


def _requirements(security: object) -> Requirements | None:
    return [list(members(alternative)) for alternative in security] if isinstance(security, list) else None
