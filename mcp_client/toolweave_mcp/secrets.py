"""One server's secrets, so that nothing which it or the SDK says can pass them on."""

import html
import json
import os
import re
from typing import Any
from urllib.parse import parse_qsl, quote, quote_plus, urlsplit

from toolweave_bridge.slicing import checkpoint
from toolweave_bridge.tools.secrecy import MASK
from toolweave_bridge.values.encoding import encode

_SECRET_NAME = re.compile(r"(token|secret|key|password|passwd|credentials?|auth|authorization|cookie|[\W_]pat)$", re.I)
# A shorter value would turn up in ordinary text. Changing data does more harm than changing a message.
_MIN_CHARACTERS, MIN_IN_DATA = 8, 16
# Refreshed tokens keep coming.
_MAX_COUNT = 256

MASK_NOTE = f"A result held one of its server's credentials, which was replaced with {MASK}. Do not write that back."


class Secrets:
    """Remembers secrets in each spelling that they may take, and masks them in text and results."""

    def __init__(self) -> None:
        # Each spelling, with how it looks inside a JSON string.
        self._as_json: dict[str, bytes] = {}
        self.has_masked_data = False

    def remember(self, name: str, value: str) -> None:
        """Remember the value if its name suggests a secret, and it is no path."""
        if _SECRET_NAME.search(name) and not (value.startswith(("/", "~/", "./")) and _is_file(value)):
            secret = re.sub(r"(?i)^(bearer|basic|token) ", "", value)
            if len(secret) >= _MIN_CHARACTERS and secret not in self._as_json:
                new = {form: encode(form)[1:-1] for form in _spellings(secret)}
                forms = list((self._as_json | new).items())
                # The first come from the configuration, and stay.
                self._as_json = dict(forms[: _MAX_COUNT // 2] + forms[-_MAX_COUNT // 2 :])
        elif within := re.search(r"\bBearer ([\w.~+/=-]+)", value):
            self.remember("token", within[1])
        if "://" in value:
            self.note_url(value)

    def note_argument(self, before: str, argument: str) -> None:
        """Remember a secret in a command's argument, as in `--token X` or `--token=X`."""
        option, _, value = argument.partition("=")
        self.remember(before if before.startswith("-") else "", argument)
        self.remember(option, value)

    def note_url(self, url: str) -> None:
        """Remember a URL's password, and any secret in its query."""
        try:
            parts = urlsplit(url)
        except ValueError:
            return
        for name, value in [("password", parts.password or ""), *parse_qsl(parts.query)]:
            if "://" not in value:
                self.remember(name, value)

    def mask(self, text: str, shortest: int = 0) -> str:
        """Replace each secret in a text, except those with fewer than `shortest` characters."""
        for secret in sorted(self._as_json, key=len, reverse=True):
            if len(secret) >= shortest:
                text = text.replace(secret, MASK)
        return text

    def may_be_in(self, json: bytes) -> bool:
        """Say whether a server's JSON, which reports no error, may hold a secret. If so, it must be decoded to tell."""
        sought = [form for secret, form in self._as_json.items() if len(secret) >= MIN_IN_DATA]
        # Only by these escapes can JSON spell a text otherwise than we do.
        return bool(sought) and any(form in json for form in (b"\\u", b"\\/", *sought))

    def mask_result(self, result: dict[str, Any]) -> dict[str, Any]:
        """Mask the secrets in a result. Short ones are masked only in an error. With none, give the same object."""
        if not self._as_json:
            return result
        shortest = 0 if result.get("isError") else MIN_IN_DATA
        sought = [form for secret, form in self._as_json.items() if len(secret) >= shortest]
        if not sought:
            return result
        encoded = encode(result)
        if not any(form in encoded for form in sought):
            return result
        self.has_masked_data = True
        return dict(self._masked(result, shortest))

    def mask_bytes(self, content: bytes | bytearray, shortest: int = 0) -> bytes | bytearray:
        """Do as `mask`, for content that need not be text."""
        for secret in sorted(self._as_json, key=len, reverse=True):
            if len(secret) >= shortest and (encoded := secret.encode(errors="replace")) in content:
                content = content.replace(encoded, MASK.encode())
        return content

    def mask_value(self, value: Any) -> Any:
        """Mask every secret in a JSON value, however short. With none, give the same object. It suits sliced work."""
        if not self._as_json:
            return value
        encoded = encode(value)
        for form in self._as_json.values():
            checkpoint()
            if form in encoded:
                return self._masked(value, 0)
        return value

    def _masked(self, value: Any, shortest: int) -> Any:
        checkpoint()
        if isinstance(value, dict):
            return {self.mask(key, shortest): self._masked(member, shortest) for key, member in value.items()}
        if isinstance(value, list):
            return [self._masked(item, shortest) for item in value]
        return self.mask(value, shortest) if isinstance(value, str) else value


def _spellings(secret: str) -> list[str]:
    """List a secret as it is, and as it is escaped for JSON, Python, a URL and HTML."""
    in_json = encode(secret)[1:-1].decode(), json.dumps(secret)[1:-1], json.dumps(secret)[1:-1].replace("/", r"\/")
    in_url = quote(secret, errors="replace"), quote(secret, "", errors="replace"), quote_plus(secret, errors="replace")
    return [secret, *in_json, repr(secret)[1:-1], *in_url, html.escape(secret)]


def _is_file(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111 (pathlib raises for a long name)
