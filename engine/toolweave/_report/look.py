"""What the report and the console share: their templates' settings and filters, and `look.css`."""

from datetime import UTC, datetime
from typing import Any

import jinja2

from toolweave._model_text.truncate import cut
from toolweave_bridge.values.encoding import encode


def template_environment(*packages: str) -> jinja2.Environment:
    """Give an environment that escapes every value. It has the templates of these packages, and the report's."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in (*packages, "toolweave._report")]),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"json": _json, "cut": cut, "size": _size, "moment": _format_time, "count": "{:,}".format}
    return environment


def _json(value: Any) -> str:
    return encode(value).decode()


def _size(count: int) -> str:
    if count >= 1e6:
        return f"{count / 1e6:,.1f} MB"
    if count >= 1e3:
        return f"{count / 1e3:.1f} kB"
    return f"{count} B"


def _format_time(milliseconds: int) -> str:
    return f"{datetime.fromtimestamp(milliseconds / 1000, UTC):%F %T} UTC"
