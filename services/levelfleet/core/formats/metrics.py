"""`metrics.jsonl`: a row for each update, in order of steps."""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from levelfleet.core.files import atomic_writer
from levelfleet.core.layout import METRICS_NAME

Row = dict[str, float]

NORMALISED_RETURN = "normalised_return"
"""Of a job on several games: the mean of their normalised `mean_return/ID`."""
_POOLED = ("episodes", "episode_length", "episode_completed")
_USUAL_ROW_BYTES = 2000


class MetricsFile:
    def __init__(self, folder: Path) -> None:
        self.path = folder / METRICS_NAME

    def append(self, rows: Iterable[Row]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            for row in rows:
                tidy = {name: int(v) if v == int(v) else v for name, v in sorted(row.items())}
                file.write(json.dumps({"steps": tidy["steps"]} | tidy) + "\n")

    def newest(self, count: int) -> list[Row]:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            end, size = file.seek(0, os.SEEK_END), count * _USUAL_ROW_BYTES
            while file.seek(max(end - size, 0)) and len(file.readlines()) <= count + 1:
                size *= 4  # its first line is a part of a row, and its last may be
            file.seek(max(end - size, 0))
            return read_rows(file)[-count:]
        return []

    def after(self, steps: float) -> list[Row]:
        """It reads little more than it returns."""
        count = 16
        while len(rows := self.newest(count)) == count and rows[0]["steps"] > steps:
            count *= 8
        return [row for row in rows if row["steps"] > steps]

    def sample(self, count: int) -> list[Row]:
        """About so many rows, evenly spread, with the first and the last. Its cost is bounded."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            stride, lines = os.fstat(file.fileno()).st_size // count, []
            while line := file.readline():
                lines.append(line)
                if stride > len(line):
                    file.seek(stride - len(line), os.SEEK_CUR)
                    file.readline()  # the rest of whichever row that was
            return list({row["steps"]: row for row in read_rows(lines) + self.newest(1)}.values())
        return []

    def rewind(self, steps: int) -> None:
        if not self.path.exists():
            return
        with self.path.open("rb") as old, atomic_writer(self.path) as new:
            last = 0.0
            for line in old:
                if (row := _row(line)) and last < row["steps"] <= steps:
                    last = row["steps"]
                    new.write(line)


def returns_by_game(row: Row) -> dict[str, float]:
    """Empty unless its job has several games."""
    prefix = "mean_return/"
    return {name.removeprefix(prefix): v for name, v in row.items() if name.startswith(prefix)}


def rows_by_game(row: Row, games: Sequence[str]) -> list[Row]:
    """Each has its game's own metrics under their plain names, and those that all games share."""
    own: dict[str, Row] = {game: {} for game in games}
    shared = {}
    for name, value in row.items():
        metric, _, game = name.partition("/")
        if game in own:
            own[game][metric] = value
        elif name not in _POOLED:
            shared[name] = value
    return [shared | each for each in own.values()]


def read_rows(lines: Iterable[bytes]) -> list[Row]:
    return list(filter(None, map(_row, lines)))


def _row(line: bytes) -> Row | None:
    """None for a line that a crash cut short."""
    with suppress(ValueError, KeyError, TypeError):
        if line.endswith(b"\n") and (row := json.loads(line))["steps"] > 0:
            return row
    return None
