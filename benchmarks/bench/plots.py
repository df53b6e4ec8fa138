"""Plots as inline SVG, with one series for each run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from markupsafe import Markup, escape

Points = Sequence[tuple[float, float]]

# Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_WIDTH, _HEIGHT = 520, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 86, 486, 12, 254  # With room for a tick of 1,000,000.


@dataclass(frozen=True, slots=True)
class _Axis:
    """From 0 to a round number."""

    step: float
    steps: int
    start_px: int
    end_px: int

    @classmethod
    def up_to(cls, largest: float, start_px: int, end_px: int) -> "_Axis":
        largest = largest if largest > 1e-6 else 1.0
        power = 10.0 ** math.floor(math.log10(largest / 5))
        step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * 5 >= largest)
        return cls(step, math.ceil(largest / step), start_px, end_px)

    def px(self, value: float) -> float:
        return round(self.start_px + (self.end_px - self.start_px) * value / (self.step * self.steps), 1)

    def ticks(self) -> list[tuple[float, str]]:
        return [(self.px(i * self.step), f"{i * self.step:,.10g}") for i in range(self.steps + 1)]


def colour(series: int) -> str:
    return _COLOURS[series] if series < len(_COLOURS) else f"hsl({series * 137 % 360},55%,40%)"


def plot(series: Sequence[Points], x_label: str, y_label: str, *, dots: bool = False) -> Markup:
    x_axis = _Axis.up_to(max((x for points in series for x, _ in points), default=0), _LEFT, _RIGHT)
    y_axis = _Axis.up_to(max((y for points in series for _, y in points), default=0), _BOTTOM, _TOP)
    parts = []
    for at, text in x_axis.ticks():
        parts.append(f'<path d="M{at} {_TOP}V{_BOTTOM}" stroke="#e3e3e3"/>')
        parts.append(f'<text x="{at}" y="{_BOTTOM + 16}" text-anchor="middle">{text}</text>')
    for at, text in y_axis.ticks():
        parts.append(f'<path d="M{_LEFT} {at}H{_RIGHT}" stroke="#e3e3e3"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{at + 4}" text-anchor="end">{text}</text>')
    for index, points in enumerate(series):
        places = [f"{x_axis.px(x)} {y_axis.px(y)}" for x, y in points]
        # With round caps, a stroke of almost no length is a dot.
        if dots or len(set(places)) == 1:
            path, style = "".join(f"M{place}h.01" for place in places), 'stroke-width="5" stroke-opacity=".6"'
        else:
            path, style = "M" + "L".join(places), 'stroke-width="2"'
        if places:
            parts.append(f'<path d="{path}" fill="none" stroke="{colour(index)}" stroke-linecap="round" {style}/>')
    x, y, middle_x, middle_y = escape(x_label), escape(y_label), (_LEFT + _RIGHT) // 2, (_TOP + _BOTTOM) // 2
    return Markup(
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{y} against {x}" font-size="12" fill="#444">'
        f'{"".join(parts)}<text x="{middle_x}" y="{_HEIGHT - 8}" text-anchor="middle">{x}</text>'
        f'<text transform="translate(13 {middle_y}) rotate(-90)" text-anchor="middle">{y}</text></svg>'
    )
