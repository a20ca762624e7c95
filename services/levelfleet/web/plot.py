"""Lays a chart out for a page's SVG. It takes a millisecond, where a figure takes a hundred."""

from collections.abc import Sequence

from matplotlib.ticker import MaxNLocator

from levelfleet.web.charts import Chart


def short_number(value: float, digits: int = 4) -> str:
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.{digits}g}{suffix}"
    return f"{value + 0:.{digits}g}"


class Axis:
    """From values to the pixels between `near` and `far`."""

    def __init__(self, values: Sequence[float], near: float, far: float, margin: float = 0) -> None:
        low, high = min(values, default=0), max(values, default=1)
        if max(-low, high) < 1e-100:  # too small for matplotlib to find ticks between
            low = high = 0
        is_flat = high - low <= 1e-9 * abs(high)
        room = (abs(high) / 10 or 1) if is_flat else margin * (high - low)
        self._low, self._high, self.near, self.far = low - room, high + room, near, far

    def __call__(self, value: float) -> float:
        share = (value - self._low) / (self._high - self._low)
        return round(self.near + share * (self.far - self.near), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        values = map(float, MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(self._low, self._high))
        shown = [value for value in values if self._low <= value <= self._high]
        told_apart = (
            n for n in range(4, 7) if len({short_number(v, n) for v in shown}) == len(shown)
        )
        digits = next(told_apart, 4)
        return [(self(value), short_number(value, digits)) for value in shown]


class Plot:
    width, height = 460, 220

    def __init__(self, chart: Chart) -> None:
        ys = [y for s in chart.series for column in (s.ys, *(s.band or ())) for y in column]
        left = 62 if chart.has_y_axis else 16
        self.x = Axis([x for s in chart.series for x in s.xs], left, self.width - 16)
        self.y = Axis(ys, self.height - 38, 8, margin=0.06)

    def points(self, xs: Sequence[float], ys: Sequence[float]) -> str:
        return " ".join(f"{self.x(x)},{self.y(y)}" for x, y in zip(xs, ys, strict=True))
