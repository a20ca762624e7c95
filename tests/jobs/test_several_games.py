"""One policy on several games, from training to a comparison."""

import csv
import json
from pathlib import Path

import av
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from levelfleet import JobFolder, SpecError, fork_job, load_policy, load_spec, run_serial
from levelfleet.algorithms.rewards import RewardShaper
from levelfleet.client.serial import SerialRunner
from levelfleet.core.formats.metrics import MetricsFile
from levelfleet.store.home import Home
from levelfleet.training.learner.curriculum import Curriculum
from levelfleet.web.charts import job_charts
from tests.commands import succeeds
from tests.helpers import assert_same_arrays, one_torch_thread  # noqa: F401
from tests.toys import Training
from tests.written_envs import scripted

HEIST, MAZE = TWO = ["procgen/heist", "procgen/maze"]
SMALL = {
    "env": {"id": TWO, "levels": "0-3", "max_episode_steps": 6},
    "algorithm": {"envs": 4, "rollout": 8, "epochs": 1, "minibatches": 1},
    "network": {"name": "mlp", "hidden": 4, "pool": 4},
    "resources": {"device": "cpu", "threads": 1, "shard_size": 1},
    "steps": 64,
}
SCORED = SMALL | {"evaluation": {"sample": 3}}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def joint(home):
    return run_serial(SMALL | {"evaluation": {"sample": 3, "video": True}}, home)


def rows_of(job):
    return MetricsFile(Path(job.folder)).newest(1000)


def weights_of(job):
    return load_policy(job.policy).weights()


def test_each_game_has_its_own_returns_and_they_have_no_raw_mean(tmp_path):
    small, large = (scripted({"reward": reward, "terminated": True}, 3) for reward in (1.0, 98.0))
    job = run_serial(SMALL | {"env": [small, large], "network": "mlp"}, tmp_path)
    assert job.game_returns == {small: 3, large: 100}
    assert job.mean_return is job.normalised_return is None
    row = rows_of(job)[-1]
    assert row["episodes"] == 2 * row[f"episodes/{small}"] == 2 * row[f"episodes/{large}"] == 20
    assert row[f"episode_return/{large}"] == 100
    assert not row.keys() & {"mean_return", "episode_return"}
    last = JobFolder(job.folder).metrics().tail(2).set_index("game")
    assert last["mean_return"].to_dict() == job.game_returns
    assert last[["episodes", "entropy"]].to_numpy().tolist() == [[10, row["entropy"]]] * 2
    events = EventAccumulator(str(next(Path(job.folder).rglob("events.*")).parent)).Reload()
    assert events.Scalars(f"charts/episodic_return/{large}")[-1].value == 100
    printed = succeeds("status", job.id, "--home", tmp_path, "--offline")
    assert f"{large} 100.00" in " ".join(printed.split())
    Path(job.folder, "status.json").unlink()
    assert JobFolder(job.folder).status().game_returns == job.game_returns


def test_a_shard_plays_its_game_as_a_job_on_that_game_alone_would():
    def frames(env):
        fields = {"resources": SMALL["resources"]}
        training = Training(
            SMALL["env"] | {"id": env}, SMALL["algorithm"], SMALL["network"], **fields
        )
        return [unroll.arrays["frames"] for unroll in training.play()]

    alone = [frames(HEIST), frames(MAZE)]
    for shard, played in enumerate(frames(TWO)):
        assert np.array_equal(played, alone[shard % 2][shard])


def test_each_games_rewards_are_normalised_as_if_it_were_alone():
    agent, rng = load_spec(SMALL).algorithm, np.random.default_rng(0)
    games = np.array([0, 1, 0, 1])
    shaper, alone = RewardShaper(agent, games.tolist()), [RewardShaper(agent), RewardShaper(agent)]
    for envs in map(np.array, ([0, 1, 2, 3], [1, 3], [0, 1, 0, 2])):
        rewards = rng.normal(size=(len(envs), 8)) * 1000 ** games[envs, None]
        first = rng.random(rewards.shape) < 0.2
        shaped = shaper(rewards, first, envs)
        for game in set(games[envs]):
            own = games[envs] == game
            assert np.array_equal(shaped[own], alone[game](rewards[own], first[own], envs[own]))
        assert 0.2 < shaped.std() < 5


def test_plr_scores_and_draws_each_games_levels_apart():
    fields = {"resources": SMALL["resources"], "sampler": {"name": "plr", "staleness": 0}}
    training = Training(SMALL["env"], SMALL["algorithm"], SMALL["network"], **fields)
    training.learn(training.play())
    errors = training.agent.value_errors
    errors.levels[:] = np.array([[0], [0], [1], [1]])
    errors.sizes[:] = errors.sizes.new_tensor([[9], [1], [2], [8]])
    curriculum = Curriculum(training.task)
    assert curriculum.observe(errors) == {"levels_scored": 4}
    state = curriculum.state()
    assert state["scores"][:2].tolist() == [9, 2] and state["1/scores"][:2].tolist() == [1, 8]
    for scores in (state["scores"], state["1/scores"]):
        scores[2:] = 0
    curriculum.load_state(state)
    assert np.median(curriculum.assignment(0, 1).shard_levels, axis=1).tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("sampler", ["round_robin", "plr"])
def test_a_resumed_job_has_the_same_bits_and_returns(tmp_path, sampler):
    spec = SMALL | {"sampler": sampler, "phases": [{"at": 64, "env": {"levels": "0-5"}}]}
    whole = run_serial(spec | {"steps": 128}, tmp_path)
    with SerialRunner.open(Home(tmp_path)) as runner:
        half = runner.run(runner.submit(spec), print)
        runner.resume(half.id, {"steps": 128})
        resumed = runner.run(half.id, print)
    assert_same_arrays(weights_of(whole), weights_of(resumed))
    ours, theirs = (
        {name: value for name, value in rows_of(job)[-1].items() if "/" in name}
        for job in (whole, resumed)
    )
    assert ours == theirs and ours[f"episodes/{MAZE}"] >= 10


def test_a_fork_has_its_parents_bits_and_its_policy_file_starts_other_games(tmp_path):
    parent = run_serial(SCORED | {"milestones": [32]}, tmp_path)
    queued = fork_job(f"{parent.id}@32", home=tmp_path)
    with SerialRunner.open(Home(tmp_path)) as runner:
        fork = runner.run(queued.id, print)
    assert_same_arrays(weights_of(parent), weights_of(fork))
    assert (fork.scores, fork.game_returns) == (parent.scores, parent.game_returns)
    env = SMALL["env"] | {"id": [MAZE, "procgen/bigfish"], "levels": "4-5"}
    later = run_serial(SMALL | {"env": env, "init_from": parent.policy}, tmp_path)
    seen = load_policy(later.policy).metadata["trained_levels"]
    assert seen == {"procgen/bigfish": "4-5", HEIST: "0-3", MAZE: "0-5"}


def test_suites_give_a_score_for_each_game(joint):
    splits = [("test", "held_out"), ("train", "train")]
    assert [(s.suite, s.split, s.env) for s in joint.scores] == [
        (*s, g) for s in splits for g in TWO
    ]
    episodes = JobFolder(joint.folder).results()
    for score in joint.scores:
        own = episodes[(episodes["game"] == score.env) & (episodes["suite"] == score.suite)]
        assert (len(own), own["return"].mean()) == (3, score.mean)
    tests, trains = joint.scores[:2], joint.scores[2:]
    assert [s.gap for s in tests] == [a.mean - b.mean for a, b in zip(trains, tests, strict=True)]
    heist, maze = joint.game_returns.values()
    assert joint.normalised_return == pytest.approx(((heist - 3.5) / 6.5 + (maze - 5) / 5) / 2)
    films = {path.name.partition("-step")[0] for path in Path(joint.folder).glob("videos/*")}
    assert films == {"test-heist", "test-maze", "train-heist", "train-maze"}
    events = EventAccumulator(f"{joint.folder}/tensorboard/evaluation").Reload()
    assert events.Scalars(f"eval/test/held_out/episodic_return/{MAZE}")[0].value == tests[1].mean


def test_levels_are_held_out_game_by_game(home, joint):
    env = SMALL["env"] | {"id": ["procgen/bigfish", MAZE], "levels": [3, 4]}
    spec = {"kind": "evaluate", "policy": joint.policy, "env": env}
    job = run_serial(spec, home)
    assert [(r.env, r.level) for r in job.results if not r.held_out] == [(MAZE, 3)]
    assert [r.env for r in job.results] == ["procgen/bigfish"] * 2 + [MAZE] * 2
    assert job.mean_return is None
    plots = {chart.title: [each.label for each in chart.series] for chart in job_charts(job, [])}
    assert plots == {
        "Return by level on procgen/bigfish": ["held out"],
        "Return by level on procgen/maze": ["training", "held out"],
    }
    assert [text for text in job.warnings if "env.id" in text] == [
        "policy: it was trained with env.id: procgen/heist+maze, and plays with procgen/bigfish"
    ]
    with pytest.raises(SpecError, match="levels 3-3 are trained on in procgen/maze"):
        run_serial(spec | {"held_out": True}, home)
    alone = run_serial(spec | {"env": env | {"id": MAZE}, "policy": joint.id}, home)
    assert alone.results == job.results[2:] and not alone.warnings


def test_a_comparison_takes_it_for_a_run_on_each_game(home, joint):
    apart = [run_serial(SCORED | {"env": SMALL["env"] | {"id": game}}, home) for game in TWO]
    jobs = [joint.id, *(job.id for job in apart)]
    comparison = run_serial({"kind": "compare", "evaluations": jobs}, home).comparison
    assert comparison.games == TWO
    assert [(m.method, m.seeds) for m in comparison.methods] == [("ppo+multi-game", 1), ("ppo", 1)]
    ours, tests = comparison.methods[0], joint.scores[:2]
    assert {game: each.value for game, each in ours.returns.items()} == {
        s.env: s.mean for s in tests
    }
    assert ours.mean.value == pytest.approx(np.mean([score.normalised for score in tests]))
    printed = json.loads(succeeds("compare", *jobs, "--home", home, "--json"))
    assert printed["methods"][0]["mean"]["value"] == ours.mean.value


def test_reports_videos_and_exports_know_the_games(joint, tmp_path):
    job = JobFolder(joint.folder)
    page = job.report(tmp_path / "report.html").read_text()
    titles = ("Normalised return", f"Return on {HEIST}", f"Return on {MAZE}")
    assert all(f"<figcaption>{title}" in page for title in titles) and f"<td>{MAZE}" in page
    with job.report(tmp_path / "report.csv").open() as file:
        assert [row["env"] for row in csv.DictReader(file)] == TWO * 2

    def shape(*changes):
        succeeds("video", joint.policy, "--out", path := tmp_path / "video.mp4", *changes)
        with av.open(str(path)) as video:
            picture = next(video.decode(video=0))
        return round(picture.width / picture.height)

    assert (shape(), shape("--set", "env.id=procgen/bigfish")) == (2, 1)
    policy = load_policy(job.export(tmp_path / "policy.safetensors"))
    assert policy.metadata["env"]["id"] == TWO
    assert policy.metadata["trained_levels"] == dict.fromkeys(TWO, "0-3")
    assert policy.act(np.zeros((2, 64, 64, 3), np.uint8)).shape == (2,)


def test_the_newest_rows_of_metrics_are_found_however_long_they_are(tmp_path):
    rows = [{"steps": n} | {f"mean_return/{g}": 0.5 for g in range(400)} for n in range(1, 6)]
    (file := MetricsFile(tmp_path)).append(rows)
    assert [file.newest(count) for count in (1, 2, 9)] == [rows[-1:], rows[-2:], rows]


OWN = """
import gymnasium
import numpy as np


class Pointing(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (2,))
    action_space = gymnasium.spaces.Discrete(2)
    look, pay = 1, 0.01

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.view(), {}

    def view(self):
        self.cue = self.np_random.choice([-1, 1])
        return np.float32([self.cue, 0][:: self.look])

    def step(self, action):
        self.time += 1
        reward = self.pay * (action == (self.cue == self.look))
        return self.view(), reward, self.time == 10, False, {}


class Opposite(Pointing):
    look, pay = -1, 100


class Same(gymnasium.Wrapper):
    pass
"""


@pytest.fixture
def own_games(tmp_path, monkeypatch):
    """Each has a cue of its own, and their rewards differ 10,000-fold."""
    monkeypatch.chdir(tmp_path)
    Path("two_games.py").write_text(OWN)
    return ["gym/two_games:Opposite", "gym/two_games:Pointing"]


def test_users_own_envs_and_wrappers_make_a_list(own_games, tmp_path):
    env = {"id": own_games, "wrappers": ["two_games:Same"]}
    evaluation = {"episodes": 2, "suites": {"both": {}, "one": {"id": own_games[1]}}}
    spec = SMALL | {"env": env, "network": "mlp", "evaluation": evaluation}
    job = run_serial(spec, tmp_path / "home")
    assert [score.env for score in job.scores] == [*own_games, own_games[1]]
    assert job.scores[0].mean >= 100 and job.scores[1].mean == job.scores[2].mean <= 0.1
    assert JobFolder(job.folder).report("report.html").exists()


@pytest.mark.slow
def test_one_policy_learns_two_games_whose_rewards_differ_in_scale(own_games, tmp_path):
    spec = {"env": own_games, "algorithm": {"reward": "normalize"}, "steps": "30k"}
    job = run_serial(spec | {"evaluation": {"episodes": 50}}, tmp_path / "home")
    large, small = (score.mean for score in job.scores)
    assert large > 900 and small > 0.09  # chance gives 500 and 0.05
