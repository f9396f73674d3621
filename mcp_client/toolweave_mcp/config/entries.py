"""One server's entry, in our own format."""

import difflib
import json
import re
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from toolweave_bridge.errors import UsageError, describe_invalid
from toolweave_bridge.tools.tool import Exposure

_PERIODS = {"s": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_WAYS_IN = (
    *("command", "args", "env", "pass_env", "env_file", "cwd"),
    *("url", "headers", "headers_helper", "oauth", "auth", "type"),
)
_ONLY_FOR_MCP = ("command", "args", "pass_env", "oauth", "auth", "protocol", "roots", "trust_hints")
# No variable, path or argument can hold one. Those that are left out stand for the bytes of a name that is not UTF-8.
_HALF_A_PAIR = re.compile(r"[\ud800-\udc7f\udd00-\udfff]")

# People write ports and switches without quotes.
Text = Annotated[str, BeforeValidator(lambda value: str(value).lower() if isinstance(value, int | float) else value)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
# A pasted name may bring a space along, and would then restrict nothing.
_Selection = list[Annotated[str, AfterValidator(str.strip)]]
_Dollars = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Exposure = Annotated[Exposure, BeforeValidator(lambda value: "codemode" if value == "codemode-deferred" else value)]


class _Settings(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_typos(cls, given: Any) -> Any:
        """Refuse a key that is nearly one of ours, and drop nulls.

        Other clients' keys are ignored, but a misspelt one of ours could leave a tool exposed.
        """
        if not isinstance(given, dict):
            return given
        known = {str(field.alias).lower(): field.alias for field in cls.model_fields.values()}
        for key in given.keys() - known.values():
            near = difflib.get_close_matches(str(key).lower(), known, 1, 0.85)
            # Words such as "task" and "mask" are no misspellings.
            if near and not str(key)[1:].lower() == near[0] == "ask":
                raise ValueError(f"there is no setting {key!r}. Did you mean {known[near[0]]!r}?")
        return {key: value for key, value in given.items() if value is not None}


class OAuth(_Settings):
    """An entry's `oauth`: how to sign in to its server."""

    client_id: str | None = None
    client_secret: str | None = Field(default=None, repr=False)
    client_name: str = "Toolweave"
    client_metadata_url: str | None = None
    client_registration: Literal["auto", "dcr", "cimd"] = "auto"
    grant: Literal["authorization_code", "client_credentials"] = "authorization_code"
    scope: str | None = None
    issuer: str | None = None
    auth_server_metadata_url: str | None = None
    callback_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    callback_url: str | None = None


class Auth(_Settings):
    """An entry's `auth`: the provider whose token its server is sent."""

    provider: str


class ServerEntry(_Settings):
    """One server's settings: how to reach it, and how its tools are offered. See docs/configuration.md."""

    type: Literal["stdio", "http", "sse"] | None = None
    command: str | None = None
    args: list[Text] = Field(default=[], repr=False)
    env: dict[str, Text] = Field(default={}, repr=False)
    pass_env: list[str] = []
    env_file: str | None = None
    cwd: str | None = None
    url: str | None = Field(default=None, repr=False)
    headers: dict[str, Text] = Field(default={}, repr=False)
    headers_helper: str | None = Field(default=None, repr=False)
    oauth: OAuth | Literal[False] | None = None
    auth: Auth | None = None

    enabled: bool = True
    description: str = ""
    protocol: Literal["auto", "2026-07-28"] = "auto"
    timeout: Seconds = 60
    startup_timeout: Seconds = 60
    roots: list[str] = []

    exposure: _Exposure = "codemode"
    tool_exposure: dict[str, _Exposure] = {}
    include_tools: list[str] | None = None
    exclude_tools: _Selection = []
    ask: _Selection = []
    trust_hints: bool = False
    read_only: list[str] = []
    concurrency: Annotated[int, Field(ge=1)] = 1
    rate: Seconds | str | None = None
    cost: _Dollars | dict[str, _Dollars] = 0.0
    secret: list[str] = []

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_way_in()
        self.rate_window()
        return self

    def _check_way_in(self) -> None:
        if self.command and self.url:
            raise ValueError("it needs a `command` or a `url`, and not both")
        if not (self.command or self.url):
            raise ValueError("it needs a `command` or a `url`")
        if self.type and (self.type == "stdio") != bool(self.command):
            raise ValueError(f"the type {self.type} needs a `{'command' if self.url else 'url'}`")

    def rate_window(self) -> tuple[int, float] | None:
        """Give `rate` as a number of calls and the seconds in which they may start, or None if there is no limit."""
        if self.rate is None:
            return None
        if not isinstance(self.rate, str):
            calls = max(1, int(self.rate))
            return calls, calls / self.rate
        parts = re.fullmatch(r"\s*([1-9]\d{0,8})\s*(?:/\s*(\w+))?\s*", self.rate)
        if not parts or (parts[2] or "s") not in _PERIODS:
            raise ValueError('`rate` is calls per second, or text such as "30/minute"')
        return int(parts[1]), _PERIODS[parts[2] or "s"]

    def cost_of(self, tool: str) -> float:
        """Give what a call of a tool costs. Its exact name counts first, and then the first pattern that matches."""
        if not isinstance(self.cost, dict):
            return self.cost
        by_pattern = (cost for pattern, cost in self.cost.items() if matches(tool, [pattern]))
        return self.cost.get(tool, next(by_pattern, 0.0))

    def exposure_of(self, tool: str) -> Exposure:
        """Give how a tool is offered. One that is left out is hidden, whatever `toolExposure` says."""
        if selects(tool, self.exclude_tools) or not (self.include_tools is None or matches(tool, self.include_tools)):
            return "hidden"
        by_pattern = (exposure for pattern, exposure in self.tool_exposure.items() if matches(tool, [pattern]))
        return self.tool_exposure.get(tool) or next(by_pattern, self.exposure)

    def asks_before(self, tool: str) -> bool:
        """Say whether a person must approve each call of a tool, which is named as its server names it."""
        return selects(tool, self.ask)


class ObjectEntry(ServerEntry):
    """The settings of a server object in this process, which is neither started nor reached by an address."""

    def _check_way_in(self) -> None:
        if given := [name for name in _WAYS_IN if name in self.model_fields_set]:
            raise ValueError(f"a server object runs in this process, so it takes no `{to_camel(given[0])}`")


class ApiEntry(ServerEntry):
    """The settings of an HTTP API that an OpenAPI document describes. See docs/openapi.md."""

    # The document's path or URL.
    openapi: Annotated[str, Field(min_length=1, repr=False)]
    # Credentials, by the names of the document's security schemes.
    security: dict[str, Text] = Field(default={}, repr=False)

    def _check_way_in(self) -> None:
        if given := [name for name in _ONLY_FOR_MCP if name in self.model_fields_set and getattr(self, name)]:
            raise ValueError(f"an entry with `openapi` takes no `{to_camel(given[0])}`")
        if self.type not in (None, "http"):
            raise ValueError(f"an entry with `openapi` cannot have the type {self.type}")
        if not self.url:
            raise ValueError(
                "it needs a `url` beside `openapi`, such as https://api.example.com/v1. "
                "Requests go only there, whatever servers the document names"
            )


def names_api(written: object) -> bool:
    """Say whether an entry, which need not be valid, is meant for an HTTP API."""
    return isinstance(written, dict) and any(
        str(key).lower() == "openapi" and written[key] is not None for key in written
    )


def is_url(location: str) -> bool:
    """Say whether an entry's `openapi` is an address, and no path."""
    return location.lower().startswith(("http://", "https://"))


def matches(tool: str, patterns: list[str]) -> bool:
    return any(tool == pattern or fnmatchcase(tool, pattern) for pattern in patterns)


def selects(tool: str, patterns: list[str]) -> bool:
    """Say whether `excludeTools` or `ask` takes in a tool. The last match decides, and `!` marks an exception.

    Other clients' rules know a tool only by its `simplified` name, so that matches too.
    """
    for pattern in reversed(patterns):
        if any(matches(name, [pattern.removeprefix("!")]) for name in (tool, simplified(tool))):
            return not pattern.startswith("!")
    return False


def simplified(name: str) -> str:
    """Spell a server's or a tool's name as clients show it to a model."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def check_entry(given: object, kind: type[ServerEntry] | None = None) -> ServerEntry:
    """Validate an entry, or raise `UsageError`. The message holds no value, since any may be a secret."""
    if not isinstance(given, dict):
        raise UsageError("it must be an object with a `command` or a `url`")
    try:
        entry = (kind or (ApiEntry if names_api(given) else ServerEntry)).model_validate(given)
    except ValidationError as error:
        raise UsageError(describe_invalid(error).replace("Value error, ", "")) from None
    if _HALF_A_PAIR.search(json.dumps(entry.model_dump(exclude={"description"}), ensure_ascii=False, default=str)):
        raise UsageError("it has half of a surrogate pair, such as \\ud800. Type the character itself")
    return entry
