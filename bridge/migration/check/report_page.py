"""A check as HTML, for a file or a notebook. It has no script, and refers to nothing outside itself."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from math import log10

from bridge.core.errors import plain
from bridge.migration.check.distances import short
from bridge.migration.check.layer_table import LayerRow

_LEAST_POWER, _MOST_POWER = -8, 1  # the ends of the log scale
_ROWS_AT_A_GLANCE = 25

# Every rule is under one class, since a notebook shares its page with others.
_STYLE = """
.bridge-check { font: 14px/1.45 system-ui, sans-serif; color: #1f2328; background: #fff; padding: 16px; }
.bridge-check h1 { font-size: 20px; margin: 0 0 8px; color: #b42318; }
.bridge-check h1.ok { color: #17663a; }
.bridge-check h2 { font-size: 15px; margin: 20px 0 6px; }
.bridge-check p, .bridge-check ul { margin: 4px 0; }
.bridge-check pre { background: #f3f4f6; color: inherit; padding: 10px; margin: 0; white-space: pre-wrap; }
.bridge-check .rows { max-height: 80vh; overflow: auto; }
.bridge-check table { border-collapse: collapse; width: 100%; font-size: 13px; color: inherit; }
.bridge-check th { position: sticky; top: 0; z-index: 1; background: #fff; box-shadow: 0 1px #8c959f; }
.bridge-check th, .bridge-check td { text-align: left; padding: 3px 12px 3px 4px; white-space: nowrap; }
.bridge-check td { border-bottom: 1px solid #e6e8eb; background: #fff; }
.bridge-check td.name { white-space: normal; overflow-wrap: anywhere; min-width: 8em; }
.bridge-check tr.first td { background: #fdecea; font-weight: 600; }
.bridge-check .scale { position: relative; height: 16px; width: 270px; font-weight: 400; }
.bridge-check .scale * { position: absolute; }
.bridge-check .scale span { transform: translateX(-50%); font-size: 11px; }
.bridge-check .scale i { top: 2px; height: 12px; background: #cfe8d7; }
.bridge-check .scale b { top: 3px; width: 10px; height: 10px; margin-left: -5px; }
.bridge-check .agrees .scale b { background: #17663a; border-radius: 5px; }
.bridge-check .differs .scale b { background: #b42318; }
.bridge-check .harmless .scale b { background: #6e7781; }
.bridge-check svg { width: 100%; max-width: 1100px; font-size: 11px; }
"""


def page(body: str) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'; "
        'img-src data:"><link rel="icon" href="data:,"><title>checkpoint-bridge: check</title></head>\n'
        f"<body>{body}</body></html>\n"
    )


def report(ok: bool, text: str, rows: Sequence[LayerRow], covered: Sequence[str]) -> str:
    parts = [f'<style>{_STYLE}</style><div class="bridge-check">']
    parts.append('<h1 class="ok">The models agree</h1>' if ok else "<h1>The check failed</h1>")
    parts.append(f"<pre>{escape(text)}</pre>")
    if covered:
        parts += ["<h2>Covered</h2><ul>", *(f"<li>{_text(line)}</li>" for line in covered), "</ul>"]
    if rows:
        parts.append(
            "<h2>Layers</h2><p>Each mark is a layer's error, on a log scale. The green band is what is allowed.</p>"
        )
        parts += [_link_to_first(rows), _overview(rows) if len(rows) > _ROWS_AT_A_GLANCE else "", _table(rows)]
    return "\n".join([*parts, "</div>"])


def _text(name: str) -> str:
    return escape(plain(name))


def _share(number: float) -> float:
    """Where a number lies on the scale, from 0 to 1."""
    power = min(log10(max(number, 10.0**_LEAST_POWER)), _MOST_POWER)
    return (power - _LEAST_POWER) / (_MOST_POWER - _LEAST_POWER)


def _ticks() -> list[tuple[float, str]]:
    return [(_share(10.0**power), f"1e{power}" if power else "1") for power in range(_LEAST_POWER, _MOST_POWER, 2)]


def _link_to_first(rows: Sequence[LayerRow]) -> str:
    for number, row in enumerate(rows, 1):
        if row.status == "differs first":
            return (
                f'<p>The first that differs is <a href="#first-difference">{_text(row.source)}</a>, row {number}.</p>'
            )
    return ""


def _overview(rows: Sequence[LayerRow]) -> str:
    """All the layers from left to right, where the table is too long to take in."""
    left, width, height = 40, 1050, 160
    step = width / len(rows)
    parts = [f'<svg viewBox="0 -8 {left + width + 10} {height + 30}" role="img" aria-label="The error of each layer">']
    band = [f"M{left},{height}"]
    for number, row in enumerate(rows, 1):
        band.append(f"V{height * (1 - _share(row.allowed)):.1f}H{left + number * step:.1f}")
    parts.append(f'<path d="{"".join(band)}V{height}Z" fill="#cfe8d7"/>')
    for share, label in _ticks():
        y = height * (1 - share)
        parts.append(f'<text x="{left - 6}" y="{y + 4:.0f}" text-anchor="end">{label}</text>')
        parts.append(f'<path d="M{left},{y:.0f}h{width}" stroke="#00000018"/>')
    for number, row in enumerate(rows):
        x, y = left + (number + 0.5) * step, height * (1 - _share(row.error))
        colour = {"agrees": "#17663a", "harmless": "#6e7781"}.get(row.status, "#b42318")
        if row.status == "differs first":
            parts.append(f'<path d="M{x:.1f},0v{height}" stroke="{colour}" stroke-dasharray="3"/>')
        parts.append(
            f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2" fill="{colour}"><title>{_text(row.source)}</title></circle>'
        )
    parts.append(f'<text x="{left}" y="{height + 16}">row 1</text>')
    parts.append(f'<text x="{left + width}" y="{height + 16}" text-anchor="end">row {len(rows)}</text></svg>')
    return "".join(parts)


def _table(rows: Sequence[LayerRow]) -> str:
    ticks = "".join(f'<span style="left:{share:.1%}">{label}</span>' for share, label in _ticks())
    titles = [
        "Row",
        "Source",
        "Target",
        f'<div class="scale">{ticks}</div>',
        "Error",
        "Allowed",
        "Status",
        "Worst probe",
    ]
    head = "".join(f"<th>{title}</th>" for title in titles)
    body = "\n".join(_row(number, row) for number, row in enumerate(rows, 1))
    return f'<div class="rows"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def _row(number: int, row: LayerRow) -> str:
    anchor = ' id="first-difference" style="scroll-margin-top:90px"' if row.status == "differs first" else ""
    marks = f'<i style="width:{_share(row.allowed):.1%}"></i><b style="left:{_share(row.error):.1%}"></b>'
    return (
        f'<tr class="{row.status}"{anchor}><td>{number}</td>'
        f'<td class="name">{_text(row.source)}</td><td class="name">{_text(row.target)}</td>'
        f'<td><div class="scale">{marks}</div></td><td>{short(row.error)}</td><td>{short(row.allowed)}</td>'
        f'<td>{row.status}</td><td class="name">{_text(row.probe)}</td></tr>'
    )
