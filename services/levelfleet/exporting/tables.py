"""A comparison as a table of games by methods, in LaTeX, Markdown or CSV."""

import math
from collections.abc import Callable, Iterable
from dataclasses import astuple
from itertools import groupby, repeat
from typing import NamedTuple

from levelfleet.exporting.escaping import csv_text, for_latex, for_markdown
from levelfleet.exporting.results import AGGREGATES, Comparison, Estimate

_SPLITS = {"train": "train", "held_out": "held-out", "test": "test"}
_INTERVALS = {
    "rliable": "stratified bootstrap",
    "calibrated": "stratified bootstrap, widened for few seeds and for the sample of levels",
}


class Row(NamedTuple):
    statistic: str
    game: str | None
    label: str
    cells: list[Estimate | None]

    @property
    def digits(self) -> int:
        """After the point: two, or fewer for large returns, or more for tiny ones."""
        power = math.floor(math.log10(max(abs(cell.value) for cell in self.cells if cell) or 1))
        return min(1 - power, 6) if power < 0 and self.game else min(max(3 - power, 0), 2)


class Table:
    """Its columns are pairs of a method and a split, and its rows the games and aggregates."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        cells = {cell[:4]: cell.estimate for cell in comparison.cells()}
        splits = [split for split in _SPLITS if any(split == key[1] for key in cells)]
        self.columns = [(m.method, split) for m in comparison.methods for split in splits]
        self.seeds = [m.seeds for m in comparison.methods for _ in splits]
        is_one_family = len({game.partition("/")[0] for game in comparison.games}) == 1
        heads: list[tuple[str, str | None, str]] = [
            ("return", game, game.partition("/")[2] if is_one_family else game)
            for game in comparison.games
        ]
        heads += [(name, None, label) for name, label in AGGREGATES.items()]
        rows = (
            Row(name, game, label, [cells.get((*column, game, name)) for column in self.columns])
            for name, game, label in heads
        )
        self.rows = [row for row in rows if any(row.cells)]

    @property
    def titles(self) -> list[str]:
        return [f"{method} {_SPLITS[split]}" for method, split in self.columns]

    @property
    def notes(self) -> list[str]:
        comparison = self.comparison
        first = "A game's row has mean returns"
        if comparison.is_normalised and not self.rows[-1].game:
            first += ", and the aggregates are of normalised scores"
        first += f". Intervals are 95%, by the {_INTERVALS[comparison.interval]}"
        if len(comparison.methods) > 1:
            first += ". The best value of each row and split is bold"
        return [f"{note}." for note in (first, *comparison.notes)]

    def texts(self, row: Row, write: Callable[[Estimate | None, int, bool], str]) -> list[str]:
        return list(map(write, row.cells, repeat(row.digits), self._best(row)))

    def _best(self, row: Row) -> list[bool]:
        """Whether each cell has the best value of its split, as printed, and beats another."""
        sign = -1 if row.statistic == "optimality_gap" else 1
        values = [sign * round(cell.value, row.digits) if cell else None for cell in row.cells]
        found = []
        for value, (_, split) in zip(values, self.columns, strict=True):
            pairs = zip(values, self.columns, strict=True)
            rivals = {v for v, column in pairs if column[1] == split and v is not None}
            found.append(len(rivals) > 1 and value == max(rivals))
        return found


def latex(comparison: Comparison) -> str:
    table = Table(comparison)
    methods = [(name, len(list(same))) for name, same in groupby(m for m, _ in table.columns)]
    width = methods[0][1]

    def line(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    def body(rows: Iterable[Row]) -> list[str]:
        return [line([for_latex(row.label), *table.texts(row, _latex_cell)]) for row in rows]

    def spanning(texts: Iterable[str]) -> list[str]:
        return [rf"\multicolumn{{{width}}}{{c}}{{{text}}}" for text in texts]

    lines = [
        r"% Needs \usepackage{booktabs,graphicx}. \input it in a table, beside your caption.",
        *(f"% Warning: {for_latex(warning)}" for warning in comparison.warnings),
        r"\begingroup\setlength{\tabcolsep}{4pt}\renewcommand{\arraystretch}{1.25}%",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * len(table.columns)}}}",
        r"\toprule",
        line(["", *spanning(for_latex(name) for name, _ in methods)]),
        " ".join(
            rf"\cmidrule(lr){{{start}-{start + width - 1}}}"
            for start in range(2, len(table.columns) + 2, width)
        ),
        line(["Game", *(_SPLITS[split] for _, split in table.columns)]),
        r"\midrule",
        *body(row for row in table.rows if row.game),
        r"\midrule",
        *body(row for row in table.rows if not row.game),
        line(["Seeds", *spanning(str(m.seeds) for m in comparison.methods)]),
        r"\bottomrule",
        r"\end{tabular}}",
        rf"\par\smallskip{{\scriptsize\raggedright {for_latex(' '.join(table.notes))}\par}}",
        r"\endgroup",
    ]
    return "\n".join(lines) + "\n"


def _latex_cell(cell: Estimate | None, digits: int, is_best: bool) -> str:
    if not cell:
        return "--"
    text = _number(cell.value, digits)
    text = rf"\mathbf{{{text}}}" if is_best else text
    if cell.low is not None and cell.high is not None:
        above, below = cell.high - cell.value, cell.value - cell.low
        text += f"^{{{_signed(above, '+', digits)}}}_{{{_signed(below, '-', digits)}}}"
    return f"${text}$"


def _signed(reach: float, sign: str, digits: int) -> str:
    """A bootstrap's interval need not hold the estimate."""
    text = _number(reach, digits)
    return {"+": "-", "-": "+"}[sign] + text[1:] if text.startswith("-") else sign + text


def markdown(comparison: Comparison) -> str:
    table = Table(comparison)
    rows = [["Game", *map(for_markdown, table.titles)], [":--", *["--:"] * len(table.columns)]]
    for row in table.rows:
        rows.append([for_markdown(row.label), *table.texts(row, _markdown_cell)])
    rows.append(["Seeds", *map(str, table.seeds)])
    notes = [*table.notes, *(f"Warning: {warning}." for warning in comparison.warnings)]
    lines = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join([lines, *map(for_markdown, notes)]) + "\n"


def _markdown_cell(cell: Estimate | None, digits: int, is_best: bool) -> str:
    if not cell:
        return "-"
    text = f"**{_number(cell.value, digits)}**" if is_best else _number(cell.value, digits)
    if cell.low is None or cell.high is None:
        return text
    return f"{text} [{_number(cell.low, digits)}, {_number(cell.high, digits)}]"


def csv(comparison: Comparison) -> str:
    table, ends = Table(comparison), ("", " low", " high")
    rows: list[list[object]] = [["game", *(title + end for title in table.titles for end in ends)]]
    for row in table.rows:
        values = (v for cell in row.cells for v in (astuple(cell) if cell else [None] * 3))
        rows.append([row.game or row.statistic, *values])
    rows.append(["seeds", *(v for seeds in table.seeds for v in (seeds, None, None))])
    return csv_text(rows)


def _number(value: float, digits: int) -> str:
    return f"{round(value, digits) + 0.0:.{digits}f}"  # never -0.00
