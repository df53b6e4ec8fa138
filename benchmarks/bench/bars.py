"""A bar chart as an SVG file that stands alone, and reads on a light page or a dark one."""

from collections.abc import Mapping
from html import escape

from kvrelay.benchmarks.bench.plots import colour

_WIDTH, _LABELS, _LONGEST, _ROW = 640, 220, 360, 22


def bar_chart(title: str, panels: Mapping[str, Mapping[str, float]]) -> str:
    """Each panel has a heading, a bar for each name, and a scale of its own that starts at 0."""
    parts, y = [f'<text x="12" y="22" font-weight="bold">{escape(title)}</text>'], 28
    for heading, values in panels.items():
        y += _ROW + 4
        parts.append(f'<text x="12" y="{y}" font-weight="bold">{escape(heading)}</text>')
        for index, (name, value) in enumerate(values.items()):
            y += _ROW
            length = round(_LONGEST * value / max(values.values()))
            parts += [
                f'<text x="{_LABELS - 8}" y="{y}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{_LABELS}" y="{y - 13}" width="{length}" height="17" fill="{colour(index)}"/>',
                f'<text x="{_LABELS + length + 6}" y="{y}">{value:,.1f}</text>',
            ]
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" viewBox="0 0 {_WIDTH} {y + 16}" '
        'font-family="sans-serif" font-size="13" fill="#333">'
    )
    return "\n".join([start, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"])
