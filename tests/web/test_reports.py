import csv
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from levelfleet import load_spec, open_job, run_serial
from levelfleet.client.drawing import _draw
from levelfleet.web.charts import Run, diagnostic_charts, job_charts, method_charts
from levelfleet.web.level_grid import Tile, grid_of
from levelfleet.web.plot import Axis
from tests.cluster.helpers import ROOT, metrics
from tests.commands import refusal, succeeds
from tests.helpers import seeded


def test_each_format_keeps_names_as_text(finished, tmp_path):
    jobs = finished.train.id, finished.experts.id, finished.replays.id, "--home", finished.home
    for extension in ("html", "svg", "png", "pdf", "csv"):
        succeeds("report", *jobs, "--out", tmp_path / f"report.{extension}")
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;alert(1)" in page
    assert "http:" not in page and "https:" not in page
    assert page.count("data:image/png") == 8 + 3 + 3
    words = "".join(ElementTree.parse(tmp_path / "report.svg").getroot().itertext())
    assert "<script>alert(1)</script>" in words and "test (held out)" in words
    assert Image.open(tmp_path / "report.png").width > 1000
    assert (tmp_path / "report.pdf").read_bytes().startswith(b"%PDF")
    rows = list(csv.DictReader((tmp_path / "report.csv").open()))
    assert [row["name"] for row in rows][1:3] == ["<script>alert(1)</script>", "'=1+1"]
    assert [float(row["mean"]) for row in rows[:2]] == [s.mean for s in finished.train.scores[-2:]]


@pytest.mark.parametrize("kind", ["train", "experts"])
@pytest.mark.parametrize("has_status", [True, False])
def test_a_folder_alone_is_enough(finished, tmp_path, kind, has_status):
    job = getattr(finished, kind)
    folder = shutil.copytree(job.folder, tmp_path / "copy")
    if not has_status:
        (folder / "status.json").unlink()
    status = open_job(folder).status()
    assert (status.state, status.scores) == (job.state if has_status else "unknown", job.scores)
    if has_status:
        assert Path(status.policy or status.experts[0].policy).is_relative_to(folder)
    succeeds("report", folder, "--out", tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count('class="tile ') == (job.levels or 8)


def test_figures_say_what_their_y_axes_and_curves_are(finished, tmp_path):
    rows = metrics(finished.train)
    charts = job_charts(finished.train, rows) + job_charts(finished.experts, [])
    assert all(chart.y_label for chart in charts + diagnostic_charts(rows))
    svg = open_job(finished.train.folder).report(tmp_path / "report.svg").read_text()
    assert ">mean return<" in svg and "running mean" in svg


def test_drawing_a_gymnasium_env_prints_nothing():
    draw = (
        "from levelfleet.exporting.pictures import first_frame;"
        "from levelfleet.spec.envs import resolve_env;"
        "assert first_frame(resolve_env('gym/CartPole-v1'), 0)"
    )
    plain = {name: value for name, value in os.environ.items() if not name.startswith("SDL_")}
    done = subprocess.run([sys.executable, "-c", draw], env=plain, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_page_draws_with_a_jobs_own_code_only_if_it_is_trusted(tmp_path, monkeypatch):
    (code := tmp_path / "code/own_pole.py").parent.mkdir()
    code.write_text("from gymnasium.envs.classic_control import CartPoleEnv as Pole")
    monkeypatch.chdir(code.parent)
    spec = {"env": "gym/own_pole:Pole", "algorithm": {"envs": 1, "rollout": 64}, "steps": 64}
    folder = run_serial(spec, tmp_path / "home").folder
    assert _draw("frame", folder, 0).startswith(b"\x89PNG")
    Path(folder, "untrusted").write_text("imported")
    assert _draw("frame", folder, 0) == b""


def test_a_job_of_an_earlier_store_is_reported(tmp_path):
    home = shutil.copytree(ROOT / "tests/data/home-store-3-procgen", tmp_path / "home")
    succeeds("report", "j8661de8dca", "--home", home, "--out", tmp_path / "report.html")
    assert "succeeded" in (tmp_path / "report.html").read_text()


def test_damage_and_unknown_formats_are_refused(finished, tmp_path):
    assert ".html, .svg" in refusal("report", finished.train.folder, "--out", tmp_path / "a.doc")
    for name in ("status.json", "spec.json", "episodes.parquet"):
        folder = shutil.copytree(finished.train.folder, tmp_path / name)
        (folder / name).write_text("[1")
        assert "cannot read" in refusal("report", folder, "--out", tmp_path / "report.html")
    assert not (tmp_path / "report.html").exists()


def test_seeds_are_averaged_and_other_recipes_are_not(finished):
    def run(job_id, values, **changes):
        rows = [{"steps": 10 * n, "mean_return": value} for n, value in enumerate(values, start=1)]
        spec = load_spec({"env": "procgen/maze"} | changes)
        return Run(replace(finished.train, id=job_id, scores=[]), rows, spec)

    runs = [run("a", [1, 2, 9]), run("b", [3, 6], seed=1), run("c", [7, 7], network="nature")]
    runs.append(run("d", [0, 0], seed=2, init_from="j0123456789"))
    runs.append(run("e", [0, 0], seed=3, evaluation={}))
    ((seeds, other, _, _),) = (chart.series for chart in method_charts(runs))
    assert (seeds.label, seeds.ys, seeds.band) == ("ppo (a)", [2, 4], ([1, 2], [3, 6]))
    assert (other.label, other.ys, other.band) == ("ppo (c)", [7, 7], None)


@seeded
@given(st.lists(st.floats(-1e30, 1e30), max_size=4))
@example([1e-313])
def test_an_axis_holds_any_values(values):
    axis = Axis(values, 0, 100, margin=0.06)
    assert all(0 <= axis(value) <= 100 for value in values)
    assert 2 <= len(axis.ticks) <= 7 and all(0 <= place <= 100 for place, _ in axis.ticks)


def test_levels_in_trouble_are_on_the_first_page():
    tiles = [Tile(n, "stuck" if n % 1000 == 999 else "solved", 1.0) for n in range(10_000)]
    grid = grid_of(tiles)
    assert (grid.pages, grid.counts) == (20, {"stuck": 10, "solved": 9990})
    assert sum(tile.state == "stuck" for tile in grid.tiles) == 10
    pages = [tile.level for page in range(1, 21) for tile in grid_of(tiles, page=page).tiles]
    assert sorted(pages) == list(range(10_000))


def test_data_frames(finished):
    train, experts = (open_job(job.id, finished.home) for job in (finished.train, finished.experts))
    assert train.metrics()["entropy"].tolist() == [
        row["entropy"] for row in metrics(finished.train)
    ]
    means = train.results().groupby(["steps", "suite"])["return"].mean()
    assert np.allclose(means, train.scores().set_index(["steps", "suite"])["mean"].sort_index())
    assert experts.results()[["level", "return"]].to_numpy().tolist() == [[n, 10] for n in range(3)]
    assert set(experts.metrics()["level"]) == {0, 1, 2}
    assert "&lt;script&gt;" in train._repr_html_() and "<polyline" in train._repr_html_()


def test_a_pipeline_is_reported_with_its_comparison(tmp_path):
    train = {"env": "gym/CartPole-v1", "algorithm": {"envs": 2, "rollout": 64}, "steps": 256}
    train |= {"matrix": {"seed": [0, 1]}, "evaluation": {"episodes": 2}}
    jobs = {"ppo": train, "table": {"kind": "compare", "evaluations": "$ppo"}}
    job = open_job(run_serial({"jobs": jobs}, tmp_path).folder)
    page = Path(job.report(tmp_path / "report.html")).read_text()
    assert "Optimality gap" in page and "<polygon" in page
    assert "Interquartile mean" in job.report(tmp_path / "report.svg").read_text()
    assert job.metrics().groupby("job").size().tolist() == [2, 2] and len(job.scores()) == 2


@pytest.mark.filterwarnings("error::FutureWarning")
def test_a_pipelines_scores_join_a_job_that_lacks_a_column_to_one_that_has_it(tmp_path):
    play = {"kind": "evaluate", "policy": "random", "episodes": 1}
    maze = {"id": "procgen/maze", "levels": [0], "max_episode_steps": 5}
    jobs = {"maze": play | {"env": maze}, "pole": play | {"env": "gym/CartPole-v1"}}
    scores = open_job(run_serial({"jobs": jobs}, tmp_path).folder).scores().set_index("name")
    assert scores["normalised"].isna().to_dict() == {"maze": False, "pole": True}
    assert scores["normalised"].dtype == float and scores["gap"].isna().all()
