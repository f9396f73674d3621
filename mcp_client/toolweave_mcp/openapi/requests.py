"""From a call's arguments to its request. Whatever could lead it astray makes the arguments invalid."""

import re
from base64 import b64decode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

import httpx2

from toolweave_bridge.tools.validation import InvalidArguments
from toolweave_bridge.values.encoding import encode
from toolweave_mcp.openapi.addresses import PLACEHOLDER, BaseUrl, Route, Routes, has_dot_segment
from toolweave_mcp.openapi.media import MEDIA_TYPE, essence_of, kind_of
from toolweave_mcp.openapi.operations import Body, Operation, Parameter
from toolweave_mcp.openapi.security import Security, folded_name
from toolweave_mcp.openapi.styles import Style, as_text, items_of

# Servers take far less, and encoding is slow enough to need a bound.
_MAX_PARAMETER_BYTES = 60_000
_PATH_CHARACTERS = "/%:@!$&'()*+,;="
_BYTES = "application/octet-stream"
# Many frameworks take a request with this for one of another method.
_METHOD_OVERRIDE = "_method"
_Pairs = list[tuple[str, str]]
# A part of a multipart body: its file's name, its content and its media type.
_Part = tuple[str | None, bytes, str | None]


@dataclass(frozen=True, slots=True)
class Request:
    """A request, but for what the host adds to it."""

    method: str
    url: httpx2.URL
    headers: Mapping[str, str]
    cookies: _Pairs
    content: bytes | None = None
    # The arguments whose empty values cannot be written, and which the API therefore does not get.
    left_out: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class RequestBuilder:
    """Builds the requests of one operation."""

    operation: Operation
    route: Route
    routes: Routes
    base: BaseUrl
    security: Security

    def build(self, arguments: Mapping[str, Any]) -> Request:
        """Give the request for a call, or raise `InvalidArguments`. It suits sliced work."""
        operation = self.operation
        # A vast schema is checked only in part, so nothing here relies on that check.
        if unknown := arguments.keys() - operation.parameters.keys() - ({"body"} if operation.body else set()):
            raise InvalidArguments(f"there is no parameter {min(unknown)[:100]!r}")
        if len(encode({name: arguments.get(name) for name in operation.parameters})) > _MAX_PARAMETER_BYTES:
            raise InvalidArguments(f"its parameters, apart from `body`, may take {_MAX_PARAMETER_BYTES:,} bytes")
        in_path, headers = dict[str, str](), {"accept": operation.accept}
        pairs: dict[str, _Pairs] = {"query": [], "cookie": []}
        left_out = []
        for argument, parameter in operation.parameters.items():
            value = parameter.default if arguments.get(argument) is None else arguments[argument]
            if parameter.location == "path":
                in_path[parameter.name] = _path_text(argument, parameter, value)
            elif value is not None and parameter.location == "header":
                headers[parameter.name.lower()] = _header_text(argument, parameter, value)
            elif value is not None:
                pairs[parameter.location] += (own := self._pairs(argument, parameter, value))
                left_out += [] if own else [argument]
        url, content = self._url(in_path, pairs["query"]), None
        if (body := operation.body) and (body.is_required or arguments.get("body") is not None):
            body = body.for_value(given := arguments.get("body", {} if body.kind in ("form", "multipart") else None))
            headers["content-type"], content = _encoded_body(body, given)
            if body.kind in ("form", "multipart"):
                left_out += (f"body.{name[:100]}" for name, member in given.items() if member in (None, []))
        return Request(operation.method, url, headers, pairs["cookie"], content, left_out)

    def _pairs(self, argument: str, parameter: Parameter, value: Any) -> _Pairs:
        """Give a parameter's names and values. An object's keys may become names, so each is checked."""
        pairs = parameter.style.pairs(parameter.name, value)
        if not pairs and (parameter.is_required or self.operation.method not in ("GET", "HEAD")):
            # `DELETE /items` is not what `DELETE /items?ids=…` means.
            raise InvalidArguments(f"{argument}: an empty value cannot be sent, and without it the call means more")
        others = (one.name for one in self.operation.parameters.values() if one.location == parameter.location)
        _check_names(argument, parameter.name, pairs, others)
        fixed = {part.partition("=")[0] for part in self.operation.fixed_query.split("&") if part}
        for name in dict(pairs):
            is_fixed = name in fixed and unquote(name) != parameter.name
            if is_fixed or self.security.is_reserved(parameter.location, unquote(name)):
                raise InvalidArguments(f"{argument}: only the host sets {unquote(name)[:100]!r}")
        return pairs

    def _url(self, in_path: Mapping[str, str], query: _Pairs) -> httpx2.URL:
        # Literal text and the names of parameters, in turn.
        pieces = PLACEHOLDER.split(self.operation.path)
        path = "".join(in_path[piece] if at % 2 else quote(piece, _PATH_CHARACTERS) for at, piece in enumerate(pieces))
        if has_dot_segment(path):
            raise InvalidArguments(f"{', '.join(in_path)}: a value in the path cannot have `.` or `..` as a segment")
        if in_path and (rival := self.routes.rival_of(self.route, path)):
            raise InvalidArguments(f"{', '.join(in_path)}: with this value, the path is that of the operation {rival}")
        whole_query = "&".join(filter(None, [quote(self.operation.fixed_query, _PATH_CHARACTERS), joined(query, "&")]))
        try:
            return self.base.url_of(f"{path}?{whole_query}" if whole_query else path)
        except httpx2.InvalidURL as error:
            raise InvalidArguments(f"they make no URL: {error}") from None


def _check_names(where: str, own: str, pairs: _Pairs, declared: Iterable[str]) -> None:
    """Refuse an object whose key would pass for another parameter, which is not what a policy or an approver saw."""
    taken = {folded_name(name) for name in (*declared, _METHOD_OVERRIDE)} - {folded_name(own)}
    for name in map(unquote, dict(pairs)):
        if not name.startswith(f"{own}[") and not taken.isdisjoint(map(folded_name, (name, name.partition("[")[0]))):
            raise InvalidArguments(f"{where}: its key {name[:100]!r} would pass for another parameter")


def joined(pairs: _Pairs, delimiter: str) -> str:
    """Write encoded names and values as a query, a form or a `Cookie` header."""
    return delimiter.join(f"{name}={value}" for name, value in pairs)


def _path_text(argument: str, parameter: Parameter, value: Any) -> str:
    text = "" if value is None else parameter.style.in_path(parameter.name, value)
    # `DELETE /users/` is not what `DELETE /users/{id}` means.
    if not re.search(r"[^/\\\s]", unquote(text)):
        raise InvalidArguments(f"{argument}: a value in the path cannot be empty, or only slashes and spaces")
    return text


def _header_text(argument: str, parameter: Parameter, value: Any) -> str:
    text = parameter.style.in_header(value)
    if not (text.isascii() and text.isprintable() and text == text.strip()):
        raise InvalidArguments(f"{argument}: a header must be one line of ASCII, with no space at either end")
    return text


def _encoded_body(body: Body, value: Any) -> tuple[str, bytes]:
    """Give a body's media type and content."""
    if body.kind == "json":
        return _exact(body.media_type) or "application/json", encode(value)
    if body.kind == "text":
        return f"{essence_of(_exact(body.media_type) or 'text/plain')}; charset=utf-8", as_text(value).encode()
    if body.kind == "binary":
        _, content, media_type = _file("body", value, body.media_type)
        # A file that was downloaded brings a type along, which an operation for plain bytes may refuse.
        return _BYTES if body.media_type == _BYTES else media_type or _BYTES, content
    if not isinstance(value, dict):
        raise InvalidArguments("body: a form must be an object")
    if _METHOD_OVERRIDE in value and _METHOD_OVERRIDE not in body.declared:
        raise InvalidArguments(f"body: {_METHOD_OVERRIDE} could make this another operation")
    if body.kind == "form":
        return body.media_type, joined(list(_form_pairs(body, value)), "&").encode()
    parts = [(name, part) for name, member in value.items() for part in _parts(body, name, member)]
    if not parts:
        return f"{essence_of(body.media_type)}; boundary=empty", b"--empty--\r\n"
    written = httpx2.Request("POST", "/", files=parts)
    media_type = essence_of(_exact(body.media_type) or "multipart/form-data")
    return f"{media_type};{written.headers['content-type'].partition(';')[2]}", written.read()


def _exact(media_type: str) -> str | None:
    """Give a declared media type if it is a single one, and no range or list."""
    return media_type if MEDIA_TYPE.fullmatch(media_type) and "*" not in media_type else None


def _form_pairs(body: Body, form: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in form.items():
        if value is not None:
            # With no style of its own, an object is JSON.
            pairs = body.styles.get(name, Style(is_json=isinstance(value, dict))).pairs(name, value)
            if name in body.styles:
                _check_names(f"body.{name}", name, pairs, (*body.declared, *form))
            yield from pairs


def _parts(body: Body, name: str, value: Any) -> Iterator[_Part]:
    """Give the parts for one member of a multipart body: one for each item of a list, unless that is to be JSON."""
    declared = body.part_types.get(name, "")
    is_json = kind_of(declared) == "json" and name not in body.files
    for item in [value] if is_json and value is not None else items_of(value):
        if (name in body.files and isinstance(item, dict)) or (not is_json and _is_surely_file(item)):
            file_name, content, media_type = _file(f"body.{name[:100]}", item, declared)
            yield file_name or name or "file", content, media_type
        elif is_json or isinstance(item, dict | list):
            yield None, encode(item), _exact(declared) or "application/json"
        else:
            yield None, as_text(item).encode(), _exact(declared)


def _is_surely_file(value: Any) -> bool:
    """Recognise a file for a member whose schema does not say that it is one."""
    return isinstance(value, dict) and "blob" in value and value.keys() <= {"blob", "name", "uri", "mimeType"}


def _file(where: str, given: Any, declared_type: str) -> _Part:
    """Read a file that a script gives."""
    match given:
        case {"text": str(text)} if given.get("blob") is None:
            content = text.encode()
        case {"blob": str(blob)} if given.get("text") is None:
            try:
                content = b64decode(blob, validate=True)
            except ValueError:
                raise InvalidArguments(f"{where}.blob: it must be bytes or base64. For text, use `text`") from None
        case _:
            raise InvalidArguments(f"{where}: a file has either `text` or `blob`")
    media_type = given.get("mimeType")
    if media_type is not None and not (isinstance(media_type, str) and _exact(media_type)):
        raise InvalidArguments(f'{where}.mimeType: it must be like "text/csv"')
    name = given.get("name") or unquote(str(given.get("uri") or "").rpartition("/")[2])
    return str(name), content, media_type.strip() if media_type else _exact(declared_type)
