"""One server's secrets, so that nothing which it or the SDK says can pass them on."""

import re
from typing import Any
from urllib.parse import parse_qsl, quote, urlsplit

from toolweave_bridge.values.encoding import encode

_MASK = "[secret]"
_SECRET_NAME = re.compile(r"(token|secret|key|password|passwd|credentials?|auth|authorization|cookie|[\W_]pat)$", re.I)
# A shorter value would turn up in ordinary text.
_MIN_CHARACTERS = 8
# Refreshed tokens keep coming.
_MAX_COUNT = 256


class Secrets:
    def __init__(self) -> None:
        self._as_json: dict[str, bytes] = {}

    def note(self, name: str, value: str) -> None:
        """Remember the value if its name suggests a secret, and it is no path."""
        if _SECRET_NAME.search(name) and not value.startswith(("/", "~/", "./")):
            secret = re.sub(r"(?i)^(bearer|basic|token) ", "", value)
            if len(secret) >= _MIN_CHARACTERS and secret not in self._as_json:
                spellings = secret, quote(secret, errors="replace"), encode(secret)[1:-1].decode()
                forms = list((self._as_json | {form: encode(form)[1:-1] for form in spellings}).items())
                # The first come from the configuration, and stay.
                self._as_json = dict(forms[: _MAX_COUNT // 2] + forms[-_MAX_COUNT // 2 :])
        if "://" in value:
            self.note_url(value)

    def note_argument(self, before: str, argument: str) -> None:
        option, _, value = argument.partition("=")
        self.note(before if before.startswith("-") else "", argument)
        self.note(option, value)

    def note_url(self, url: str) -> None:
        try:
            parts = urlsplit(url)
        except ValueError:
            return
        for name, value in [("password", parts.password or ""), *parse_qsl(parts.query)]:
            if "://" not in value:
                self.note(name, value)

    def mask(self, text: str) -> str:
        for secret in sorted(self._as_json, key=len, reverse=True):
            text = text.replace(secret, _MASK)
        return text

    def mask_value(self, value: Any) -> Any:
        if not self._as_json:
            return value
        json = encode(value)
        return self._masked(value) if any(secret in json for secret in self._as_json.values()) else value

    def _masked(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.mask(key): self._masked(member) for key, member in value.items()}
        if isinstance(value, list):
            return [self._masked(item) for item in value]
        return self.mask(value) if isinstance(value, str) else value
