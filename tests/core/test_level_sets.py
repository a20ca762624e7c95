import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from levelfleet.core.levels import ALL_LEVELS, MAX_LEVEL, LevelSet
from tests.helpers import seeded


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
        [5.0, 3.0, 4.0],
        "3.0, 4.0-5.0",
        {"start": 3.0, "count": "3.0"},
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


@pytest.mark.parametrize("written", [0, "0", 0.0, "0.0", 200, "200.0", 2**31])
def test_the_advice_for_a_bare_number_is_accepted(written):
    with pytest.raises(ValueError, match="count") as refusal:
        LevelSet.parse(written)
    advice = re.findall(r"\{.*\}|\d+-\d+|\[\d+\]|\ball\b", str(refusal.value))
    meant = [str(LevelSet.parse(yaml.safe_load(each))) for each in advice]
    expected = {0: ["all", "0-0"], 200: ["0-199", "0-199", "200-200"], 2**31: ["all"]}
    assert meant == expected[float(written)]


@pytest.mark.parametrize("written", [[7.5], ["1.000"], "0-1.000", [float("nan")], [True]], ids=str)
def test_what_is_not_plainly_whole_is_no_level(written):
    with pytest.raises(ValueError, match="write a range"):
        LevelSet.parse(written)
