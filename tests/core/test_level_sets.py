import pytest
from hypothesis import given
from hypothesis import strategies as st

from levelfleet.levels.sets import ALL_LEVELS, MAX_LEVEL, LevelSet
from tests.core.helpers import seeded


@pytest.mark.parametrize(
    "written",
    [
        "3-5",
        " 3 \u2013 5 ",
        "5,4, 3,",
        [5, 3, 4, 4],
        ["3-4", "4-5"],
        {"start": 3, "count": 3},
        [{"start": "3", "count": "2"}, 5],
        range(3, 6),
    ],
    ids=ascii,
)
def test_equal_levels_print_alike(written):
    assert str(LevelSet.parse(written)) == "3-5"


def test_all_levels_cost_nothing():
    assert LevelSet.parse(" ALL ") == LevelSet.parse(f"0-{MAX_LEVEL}") == ALL_LEVELS
    assert ALL_LEVELS[len(ALL_LEVELS) - 1] == MAX_LEVEL


@seeded
@given(st.lists(st.integers(0, 30) | st.integers(0, MAX_LEVEL), min_size=1))
def test_a_level_set_behaves_like_a_sorted_set(seeds):
    levels, expected = LevelSet.parse(seeds), sorted(set(seeds))
    assert list(levels) == [levels[i] for i in range(len(levels))] == expected
    assert [seed for seed in range(31) if seed in levels] == [s for s in expected if s <= 30]
    assert LevelSet.parse(str(levels)) == levels


@seeded
@given(st.text("0123456789-,_ .e\u0663\n", max_size=14))
def test_any_text_is_refused_or_gives_levels_that_procgen_takes(text):
    try:
        levels = LevelSet.parse(text)
    except ValueError:
        return
    assert 0 <= levels[0] <= levels[len(levels) - 1] <= MAX_LEVEL
    assert LevelSet.parse(str(levels)) == levels
