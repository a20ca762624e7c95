"""Sets of level seeds, kept as ranges so that size costs nothing."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, islice
from numbers import Real
from typing import Any

UNSEEDED = -1
"""The level of an episode that continues its slot's random stream instead of seeding it."""
MAX_LEVEL = 2**31 - 2  # Procgen keeps the end of its seed range in an int32
MAX_PARTS = 100_000

# A table of results gives 7 as 7.0. More zeros could be a thousand, as in 1.000.
_NUMBER = r"\d[\d_]{0,29}(?:\.0)?"
_RANGE = re.compile(rf"({_NUMBER})(?:\s*[-\u2013]\s*({_NUMBER}))?", re.ASCII)
_SPELLINGS = "write a range such as 0-199, a list such as [7, 3], {start: 0, count: 200} or all"


@dataclass(frozen=True)
class LevelSet:
    """Sorted, disjoint ranges. Equal sets compare and print alike, however they were written."""

    ranges: tuple[range, ...]

    @classmethod
    def parse(cls, value: Any) -> "LevelSet":
        if isinstance(value, LevelSet):
            return value
        if isinstance(value, str) and value.strip().lower() == "all":
            return ALL_LEVELS
        if isinstance(value, Real | str) and re.fullmatch(_NUMBER, str(value).strip()):
            raise ValueError(_ways_to_mean(_seed(value)))
        parts = list(islice(_ranges(value), MAX_PARTS + 1))
        if len(parts) > MAX_PARTS:
            raise ValueError(
                f"more than {MAX_PARTS:,} levels and ranges are listed; write long runs as ranges"
            )
        if not parts:
            raise ValueError(f"no levels are given; {_SPELLINGS}")
        return cls._merge(parts)

    @classmethod
    def _merge(cls, ranges: Iterable[range]) -> "LevelSet":
        merged: list[range] = []
        for part in sorted(ranges, key=lambda part: part.start):
            if part.start < 0:
                raise ValueError(f"level {part.start} is negative; levels start at 0")
            if part.stop - 1 > MAX_LEVEL:
                raise ValueError(f"level {part.stop - 1} is too large; the last is {MAX_LEVEL}")
            if merged and part.start <= merged[-1].stop:
                merged[-1] = range(merged[-1].start, max(part.stop, merged[-1].stop))
            else:
                merged.append(part)
        return cls(tuple(merged))

    @cached_property
    def _offsets(self) -> list[int]:
        return [0, *accumulate(len(part) for part in self.ranges)]

    def __len__(self) -> int:
        return self._offsets[-1]

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.ranges)

    def __contains__(self, level: int) -> bool:
        after = bisect_right(self.ranges, level, key=lambda part: part.start)
        return after > 0 and level < self.ranges[after - 1].stop

    def __invert__(self) -> "LevelSet":
        edges = [0, *chain.from_iterable((p.start, p.stop) for p in self.ranges), MAX_LEVEL + 1]
        return LevelSet(tuple(filter(None, map(range, edges[::2], edges[1::2]))))

    def __or__(self, other: "LevelSet") -> "LevelSet":
        return self._merge(self.ranges + other.ranges)

    def __and__(self, other: "LevelSet") -> "LevelSet":
        return ~(~self | ~other)

    def __sub__(self, other: "LevelSet") -> "LevelSet":
        return ~(~self | other)

    def __getitem__(self, index: int) -> int:
        part = bisect_right(self._offsets, index) - 1
        return self.ranges[part][index - self._offsets[part]]

    def __str__(self) -> str:
        if self == ALL_LEVELS:
            return "all"
        lone = len(self.ranges) == 1  # "7" alone would read as a bare number
        return ",".join(
            f"{part[0]}-{part[-1]}" if lone or len(part) > 1 else str(part[0])
            for part in self.ranges
        )


ALL_LEVELS = LevelSet((range(MAX_LEVEL + 1),))
NO_LEVELS = LevelSet(())


def _ways_to_mean(number: int) -> str:
    if not 0 < number <= MAX_LEVEL:
        one = "" if number else ", or [0] for that one level"
        return f"{number} is not a count of levels; write all for no limit{one}"
    return (
        f"{number} could be a count or a seed; write {{start: 0, count: {number}}} "
        f"(or 0-{number - 1}) for that many levels, or [{number}] for that one"
    )


def _ranges(value: Any) -> Iterator[range]:
    if isinstance(value, str):
        if re.search(r"(?<![\d_])[1-9]\d{0,2},0\d\d(?!\d)", value):
            raise ValueError("a comma separates levels; write a thousand as 1000 or 1_000")
        yield from (_text_range(part.strip()) for part in value.split(",") if part.strip())
    elif isinstance(value, Mapping):
        if "count" not in value or not set(value) <= {"start", "count"}:
            raise ValueError(f"a mapping takes start and count; {_SPELLINGS}")
        start, count = _seed(value.get("start", 0)), _seed(value["count"])
        if count < 1:
            raise ValueError(f"count must be at least 1, not {count}; write all for no limit")
        yield range(start, start + count)
    elif isinstance(value, Iterable):
        yield from chain.from_iterable(_ranges(item) for item in value)
    else:
        yield range(_seed(value), _seed(value) + 1)


def _text_range(text: str) -> range:
    if re.match(r"-\s*\d", text):
        raise ValueError(f"level {text[:40]} is negative; levels start at 0")
    if not (match := _RANGE.fullmatch(text)):
        raise ValueError(f"cannot read {text[:40]!r} as levels; {_SPELLINGS}")
    first, last = _seed(match[1]), _seed(match[2] or match[1])
    if last < first:
        raise ValueError(f"the range {text} runs backwards; write {last}-{first}")
    return range(first, last + 1)


def _seed(value: Any) -> int:
    text = str(value).strip().replace("_", "").removesuffix(".0")
    if not re.fullmatch(r"-?\d{1,30}", text, re.ASCII):
        raise ValueError(f"{text[:40]} is not a whole number; {_SPELLINGS}")
    return int(text)
