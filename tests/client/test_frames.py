"""Data frames: their labels, their types, and the frame of runs."""

import shutil
from pathlib import Path

import pandas
import pytest

from levelfleet import BadInput, load_runs, open_job, run_serial
from tests.cluster.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("error::FutureWarning")
LABELS = {"method": "string", "game": "string", "seed": "Int64"}
TABLES = ("metrics", "results", "scores")
MAZE, HEIST, POLE = "procgen/maze", "procgen/heist", "gym/CartPole-v1"
LARGE = 2**62 + 1


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    env = {"id": MAZE, "levels": "0-1", "max_episode_steps": 5}
    agent = {"envs": 2, "rollout": 4, "minibatches": 1, "epochs": 1}
    train = {"algorithm": agent, "network": {"name": "mlp", "pool": 8}, "steps": 16}
    both = {"env": env | {"id": [MAZE, HEIST]}, "seed": LARGE, "resources": {"shard_size": 1}}
    jobs = {
        "both": train | both | {"evaluation": {"sample": 2}},
        "phased": train | {"env": env, "phases": [{"at": 8, "env": {"id": HEIST}}], "seed": 3},
        "test": {"kind": "evaluate", "policy": "$phased", "env": env, "seed": 7},
        "random": {"kind": "evaluate", "policy": "random", "env": POLE, "episodes": 2},
        "table": {"kind": "compare", "evaluations": "$both"},
    }
    return open_job(run_serial({"jobs": jobs}, tmp_path_factory.mktemp("home")).folder)


def types(table):
    return {name: str(kind) for name, kind in table.dtypes.items()}


def labels(table, name):
    rows = table[table["name"] == name][list(LABELS)].drop_duplicates().astype(object)
    return {tuple(None if each is pandas.NA else each for each in row) for row in rows.to_numpy()}


def test_each_row_names_its_method_game_and_training_seed(study):
    for table in (study.scores(), study.results(), load_runs(study)):
        assert labels(table, "both") == {("both", MAZE, LARGE), ("both", HEIST, LARGE)}
        assert labels(table, "test") == {("phased", MAZE, 3)}
        assert labels(table, "random") == {("random", POLE, None)}
    assert labels(study.results(), "table") == {("both", None, None)}
    metrics = study.metrics()
    assert metrics[metrics["name"] == "phased"]["game"].tolist() == [MAZE, HEIST]
    assert labels(metrics, "both") == {("both", MAZE, LARGE), ("both", HEIST, LARGE)}


def test_a_policy_on_several_games_is_tabled_with_each_games_own_scores(study):
    scores = study.scores().query("name == 'both'").set_index(["split", "game"])["mean"]
    (comparison,) = filter(None, (job.comparison for job in study.status().jobs))
    cells = [cell for cell in comparison.cells() if cell.game]
    assert {(cell.split, cell.game): cell.estimate.value for cell in cells} == scores.to_dict()


@pytest.mark.parametrize("name", TABLES)
def test_a_column_has_one_type_in_every_job_and_in_their_pipeline(study, finished, name):
    jobs = [study, *(study.member(job.id) for job in study.status().jobs)]
    jobs += [open_job(job.folder) for job in (finished.train, finished.experts, finished.replays)]
    tables, seen = [getattr(job, name)() for job in jobs], {}
    for found in map(types, tables):
        assert list(found.items())[:3] == list(LABELS.items()) and "object" not in found.values()
        assert all(seen.setdefault(column, kind) == kind for column, kind in found.items())
    assert seen["steps"] == "Int64" and any(table.empty for table in tables)
    assert seen.get("held_out", "boolean") == "boolean" and seen.get("gap", "float64") == "float64"


def test_a_job_without_results_has_the_columns_of_one_with_them(study):
    both, phased = (study.member(job.id) for job in study.status().jobs[:2])
    for name in ("results", "scores"):
        empty, full = getattr(phased, name)(), getattr(both, name)()
        assert empty.empty and types(empty) == types(full)


def test_runs_have_their_options_and_their_newest_scores(study):
    runs = load_runs(home=Path(study.path).parents[1])
    assert runs.equals(load_runs(study)) and "object" not in types(runs).values()
    by_name = runs.set_index(["name", "game"])
    both, test = by_name.loc["both", HEIST], by_name.loc["test", MAZE]
    assert (both["algorithm.rollout"], both["steps_done"], both["env.levels"]) == (4, 16, "0-1")
    (mean,) = study.scores().query(f"game == '{HEIST}' and suite == 'test'")["normalised"]
    assert both["normalised.test"] == mean and test["evaluation.seed"] == 7
    wanted = {"algorithm.rollout": "Int64", "env.use_backgrounds": "boolean", "gamma": "float64"}
    assert wanted.items() <= types(runs).items() and test["algorithm.rollout"] is pandas.NA
    assert set(load_runs({"mine": study})["method"]) == {"mine"}
    assert load_runs([]).empty and types(load_runs([])).items() <= types(runs).items()


def test_jobs_of_the_last_release_have_labels_too(tmp_path):
    home = shutil.copytree(ROOT / "tests/data/home-store-3-procgen", tmp_path / "home")
    runs = load_runs(home=home)
    tables = [getattr(open_job(job, home), name)() for job in runs["job"] for name in TABLES]
    assert any("held_out" in table and len(table) for table in tables)
    assert all(table["game"].str.startswith("procgen/").all(skipna=False) for table in tables)


def test_damaged_episodes_are_refused(finished, tmp_path):
    folder = shutil.copytree(finished.train.folder, tmp_path / "job")
    (folder / "episodes.parquet").write_text("[1")
    with pytest.raises(BadInput, match="cannot read the episodes"):
        open_job(folder).results()
