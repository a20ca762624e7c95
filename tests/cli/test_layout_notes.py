"""Easy maze and coinrun repeat their layouts, which is said beside each held-out figure."""

import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from levelfleet import open_job, run_serial
from levelfleet.exporting.results import Score, Summary, notes_on
from tests.commands import succeeds

WORDS = "11% of held-out"


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory):
    env = {"id": "procgen/maze", "levels": "500-501", "max_episode_steps": 2}
    spec = {"kind": "evaluate", "policy": "random", "env": env}
    return run_serial(spec, tmp_path_factory.mktemp("home"))


def test_only_held_out_scores_of_those_games_have_a_note():
    def notes(*cases):
        return notes_on(Score("main", 0, *case, 1, *[0.0] * 7, None, None) for case in cases)

    (note,) = notes(("procgen/coinrun", "easy", "held_out"), ("procgen/coinrun", "easy", "all"))
    assert "27% of held-out levels" in note
    assert not notes(
        ("procgen/maze", "easy", "train"),
        ("procgen/maze", "hard", "held_out"),
        ("procgen/heist", "easy", "held_out"),
    )


def test_python_and_the_stored_summary_have_the_note(evaluated):
    assert WORDS in evaluated.scores[0].note
    assert WORDS in open_job(evaluated.folder).scores()["note"][0]
    stored = json.loads(Path(evaluated.folder, "summary.json").read_text())
    assert WORDS in stored["scores"][0].pop("note")
    assert WORDS in Summary.loads(json.dumps(stored).encode()).scores[0].note


def test_the_commands_and_every_report_have_the_note(evaluated, tmp_path):
    job = evaluated.id, "--home", Path(evaluated.folder).parents[1]
    assert WORDS in succeeds("status", "--offline", *job)
    assert WORDS in json.loads(succeeds("status", "--offline", *job, "--json"))["scores"][0]["note"]
    for extension in ("html", "svg", "csv"):
        succeeds("report", *job, "--out", tmp_path / f"report.{extension}")
    assert (tmp_path / "report.html").read_text().count(WORDS) == 2  # the chart and the table
    assert WORDS in "".join(ElementTree.parse(tmp_path / "report.svg").getroot().itertext())
    assert WORDS in next(csv.DictReader((tmp_path / "report.csv").open()))["note"]
