"""Draw a report of speed.py as SVG: each peer's time over Toolweave's, on a logarithmic scale."""

import math
from typing import Any
from xml.sax.saxutils import escape

from reporting import figure

_PEERS = {"pi": ("Pi", "#0072b2"), "quickjs-rs": ("quickjs-rs", "#e69f00"), "monty": ("Monty", "#009e73")}
_WIDTH, _EVEN, _DECADE, _BAR, _ROW, _TOP = 760, 330, 175, 13, 52, 60


def _x(ratio: float) -> int:
    return round(_EVEN + _DECADE * math.log10(ratio))


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def _bars(top: int, name: str, ratios: dict[str, float]) -> list[str]:
    shapes = [_text(12, top + 2 * _BAR, name)]
    for number, (peer, (_, colour)) in enumerate(_PEERS.items()):
        if ratio := ratios.get(peer):
            left, right, y = min(_x(ratio), _EVEN), max(_x(ratio), _EVEN), top + number * (_BAR + 1)
            shapes.append(f'<rect x="{left}" y="{y}" width="{right - left}" height="{_BAR}" fill="{colour}"/>')
            shapes.append(_text(right + 5, y + _BAR - 2, figure(ratio)))
    return shapes


def draw(report: dict[str, Any]) -> str:
    bottom = _TOP + _ROW * len(report["workloads"])
    shapes = [_text(12, 20, "A peer's time over Toolweave's. To the right of 1, Toolweave is faster.")]
    for number, (label, colour) in enumerate(_PEERS.values()):
        shapes.append(f'<rect x="{12 + 100 * number}" y="31" width="{_BAR}" height="{_BAR}" fill="{colour}"/>')
        shapes.append(_text(30 + 100 * number, 42, label))
    for tick in (0.1, 1, 10, 100):
        shapes.append(f'<path d="M{_x(tick)} {_TOP - 6}V{bottom}" stroke="{"#333" if tick == 1 else "#ddd"}"/>')
        shapes.append(_text(_x(tick), bottom + 16, f"{tick:g}", "middle"))
    for number, (name, result) in enumerate(report["workloads"].items()):
        shapes += _bars(_TOP + _ROW * number, name, result["ratios"])
    size = f'width="{_WIDTH}" height="{bottom + 26}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
