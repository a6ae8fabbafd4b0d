"""The page's charts, as SVG. Colours come from its style sheet."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ..plan import format_bytes
from .skyline import Skyline
from .study import Study
from .wording import slowdown

# In pixels. The margins hold the axes' labels.
HEIGHT = 290
LEFT, RIGHT, TOP, BOTTOM = 66, 22, 12, 42
MOST_TICKS = 6
HEADROOM = 0.04  # Or the highest point would lie on the frame.


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: list[float]
    end: float
    label: Callable[[float], str]

    @classmethod
    def of(cls, title: str, low: float, high: float, label: Callable[[float], str], unit: int = 1) -> Axis:
        """With round ticks, counted in `unit`."""
        rough = (high - low or 1) / unit / MOST_TICKS
        power = 10.0 ** math.floor(math.log10(rough))
        step = unit * next(power * digit for digit in (1, 2, 5, 10) if power * digit >= rough)
        start = step * math.floor(low / step + 1e-9)
        end = high + HEADROOM * (high - low or 1)
        return cls(
            title, [start + step * count for count in range(int((end - start) / step) + 1)], end, label
        )

    @classmethod
    def of_bytes(cls, title: str, high: int) -> Axis:
        power = min(max(high.bit_length() - 1, 0) // 10, 4)
        name = ("B", "KiB", "MiB", "GiB", "TiB")[power]
        return cls.of(title, 0, high, lambda size: f"{size / 1024**power:g} {name}", 1024**power)

    def share(self, value: float) -> float:
        return (value - self.ticks[0]) / (self.end - self.ticks[0])


@dataclass(frozen=True)
class Chart:
    width: int
    across: Axis
    up: Axis

    def x(self, value: float) -> float:
        return round(LEFT + self.across.share(value) * (self.width - LEFT - RIGHT), 1)

    def y(self, value: float) -> float:
        return round(HEIGHT - BOTTOM - self.up.share(value) * (HEIGHT - BOTTOM - TOP), 1)

    def horizontal(self, value: float, style: str) -> str:
        return f'<path class="{style}" d="M{LEFT} {self.y(value)}H{self.width - RIGHT}"/>'

    def vertical(self, value: float, style: str) -> str:
        return f'<path class="{style}" d="M{self.x(value)} {TOP}V{HEIGHT - BOTTOM}"/>'

    def svg(self, name: str, marks: Iterable[str]) -> str:
        parts = [_text(self.width / 2, HEIGHT - 4, self.across.title)]
        for tick in self.up.ticks:
            parts += (
                self.horizontal(tick, "grid"),
                _text(LEFT - 8, self.y(tick) + 4, self.up.label(tick), "end"),
            )
        parts += (_text(self.x(t), HEIGHT - BOTTOM + 18, self.across.label(t)) for t in self.across.ticks)
        return (
            f'<svg id="{name}" viewBox="0 0 {self.width} {HEIGHT}" role="img" '
            f'aria-label="{self.up.title} against {self.across.title}">{"".join([*parts, *marks])}</svg>'
        )


def memory_chart(study: Study) -> str:
    before, after = study.before, study.after
    highest = max(before.peak, after.peak)
    budget = _drawn_budget(study, highest)
    time = Axis.of(
        "estimated time, in fastest steps", 0, max(before.times[-1], after.times[-1]), "{:g}".format
    )
    chart = Chart(660, time, Axis.of_bytes("memory", max(highest, budget or 0)))
    marks = [_area(chart, before, "before"), _area(chart, after, "after")]
    marks += (
        chart.vertical(after.forward_ends, "turn"),
        _text(chart.x(after.forward_ends) + 5, TOP + 14, "backward", "start"),
    )
    return chart.svg("memory", [*marks, chart.horizontal(budget, "budget") if budget else ""])


def host_chart(study: Study) -> str:
    """Each copy is a bar, as wide as it is long and as high as the host's memory that is in use with it."""
    time = Axis.of("estimated time, in fastest steps", 0, study.after.times[-1], "{:g}".format)
    chart = Chart(660, time, Axis.of_bytes("host memory", study.traffic.host))
    used, steps, bars = 0, [], []
    for copy in study.traffic.copies:
        used += copy.nbytes * copy.to_host
        left, right, top = chart.x(copy.start), chart.x(copy.end), chart.y(used)
        bars.append(
            f'<rect class="copy" x="{left}" y="{top}" width="{max(right - left, 1):g}" '
            f'height="{chart.y(0) - top:g}"><title>{format_bytes(copy.nbytes)} '
            f"{'to' if copy.to_host else 'from'} the host</title></rect>"
        )
        used -= copy.nbytes * (not copy.to_host)
        steps.append(f"H{left if copy.to_host else right}V{chart.y(used)}")
    return chart.svg("host", [f'<path class="after" d="M{chart.x(0)} {chart.y(0)}{"".join(steps)}"/>', *bars])


def curve_chart(study: Study) -> str:
    points, plan = study.curve, study.plan
    highest = max(points[0].peak, plan.peak)
    budget = _drawn_budget(study, highest)
    times = [plan.slowdown, *(point.slowdown for point in points)]
    time = Axis.of("step time", min(1.0, *times), max(1.05, *times), slowdown)
    chart = Chart(440, Axis.of_bytes("budget", max(highest, budget or 0)), time)
    path = "L".join(f"{chart.x(point.peak)} {chart.y(point.slowdown)}" for point in points)
    marks = [f'<path class="line" d="M{path}"/>', chart.vertical(budget, "budget") if budget else ""]
    marks += (_dot(chart, point.peak, point.slowdown, "point") for point in points)
    return chart.svg("curve", [*marks, _dot(chart, plan.peak, plan.slowdown, "chosen")])


def _drawn_budget(study: Study, highest: int) -> int | None:
    """A budget far above every peak would flatten the chart."""
    budget = study.plan.budget
    return budget if budget and budget <= 4 * highest else None


def _area(chart: Chart, skyline: Skyline, style: str) -> str:
    steps = "".join(
        f"V{chart.y(h)}H{chart.x(t)}" for t, h in zip(skyline.times, skyline.heights, strict=True)
    )
    return (
        f'<path class="{style}" d="M{chart.x(0)} {chart.y(0)}{steps}V{chart.y(0)}">'
        f"<title>{style} planning: peak {format_bytes(skyline.peak)}</title></path>"
    )


def _dot(chart: Chart, peak: int, ratio: float, style: str) -> str:
    return (
        f'<circle class="{style}" cx="{chart.x(peak)}" cy="{chart.y(ratio)}" r="5">'
        f"<title>{format_bytes(peak)}: {slowdown(ratio)}</title></circle>"
    )


def _text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{words}</text>'
