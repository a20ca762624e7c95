import warnings
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from procgen import ProcgenGym3Env

from levelfleet import load_replays, run_serial
from levelfleet.envs.making import make_camera, make_env
from levelfleet.exporting.video import Clip, film
from levelfleet.spec.envs import resolve_env
from tests.commands import refusal, succeeds
from tests.toys import SMALLEST

PAUSE = 8


def pictures_in(path):
    with av.open(str(path)) as container:
        return np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def stock_pictures(level, actions):
    options = {"distribution_mode": "easy", "num_levels": 1, "render_mode": "rgb_array"}
    env, pictures = ProcgenGym3Env(1, "maze", start_level=level, num_threads=0, **options), []
    for action in actions:
        pictures.append(env.get_info()[0]["rgb"].copy())
        env.act(np.array([action]))
    env.close()
    return np.array(pictures)


def distance(ours, theirs):
    return np.abs(ours.astype(int) - theirs).mean()


@pytest.mark.parametrize(
    ("job", "name", "options"),
    [("experts", "a b.mp4", []), ("experts", "a.GIF", ["--level", 2]), ("replays", "r.mp4", [])],
)
def test_a_video_shows_what_stock_procgen_draws(finished, tmp_path, job, name, options):
    level, path = options[1] if options else 0, tmp_path / "new" / name
    succeeds("video", getattr(finished, job).id, "--out", path, "--home", finished.home, *options)
    actions = load_replays(finished.replays.replays)[level].actions
    ours, theirs = pictures_in(path), stock_pictures(level, actions)
    assert ours.shape == (len(actions) + PAUSE, 512, 512, 3)
    assert distance(ours[:-PAUSE], theirs) < 6 < distance(ours[0], stock_pictures(7, [0]))
    moved = np.abs(theirs[0].astype(int) - theirs[-1]).max(axis=2) > 60
    if level:  # the first level takes one step
        last, first = (distance(ours[n][moved], theirs[-1][moved]) for n in (-1, 0))
        assert last < first / 2


def test_a_grid_keeps_each_level_in_its_place(finished, tmp_path):
    common = "video", finished.replays.folder, "--levels", "0-2", "--max-steps", 2, "--out"
    succeeds(*common, tmp_path / "grid.mp4")
    grid = pictures_in(tmp_path / "grid.mp4")[0]
    assert grid.shape == (1028, 1028, 3)
    assert distance(grid[516:, :512], stock_pictures(2, [0])[0]) < 6
    succeeds(*common, tmp_path / "turns.mp4", "--in-turn")
    assert pictures_in(tmp_path / "turns.mp4").shape[1:] == (512, 512, 3)


@pytest.mark.slow
def test_a_level_with_no_expert_shows_how_far_search_has_got(tmp_path):
    env = {"id": "procgen/maze", "mode": "hard", "levels": [12]}
    job = run_serial({"kind": "experts", "env": env, "steps": 2000}, tmp_path)
    assert job.levels_solved == 0
    succeeds("video", job.folder, "--out", tmp_path / "stuck.mp4")
    assert len(pictures_in(tmp_path / "stuck.mp4")) > PAUSE + 5


def test_a_replay_without_levels_is_filmed(tmp_path):
    job = run_serial({"kind": "replays", "env": "gym/CartPole-v1", "policy": "random"}, tmp_path)
    succeeds("video", job.folder, "--episode", 3, "--out", tmp_path / "pole.mp4")
    assert len(pictures_in(tmp_path / "pole.mp4")) == len(load_replays(job.replays)[3].actions) + 25


def test_a_policy_file_is_filmed_in_another_env(finished, tmp_path):
    path = tmp_path / "fish.gif"
    succeeds("video", finished.train.policy, "--set", "env.max_episode_steps=3", "--out", path)
    assert Image.open(path).n_frames == 3 + PAUSE


def test_each_evaluation_is_filmed(finished):
    videos = sorted(Path(finished.train.folder, "videos").iterdir())
    names = [f"{suite}-step-{steps:012}.mp4" for suite in ("test", "train") for steps in (128, 256)]
    assert [video.name for video in videos] == names
    assert pictures_in(videos[0]).shape[1:] == (512, 512, 3)


def test_an_env_that_cannot_draw_itself_does_not_fail_its_job(tmp_path):
    options = {key: SMALLEST[key] for key in ("envs", "rollout", "minibatches")}
    spec = {"env": "gym/Homing-v0", "algorithm": options, "steps": 1}
    status = run_serial(spec | {"evaluation": {"video": True}}, tmp_path)
    assert status.state == "succeeded" and status.scores
    assert "cannot draw" in refusal("video", status.folder, "--out", tmp_path / "no.mp4")
    assert not list(tmp_path.rglob("*.mp4"))


@pytest.mark.parametrize(
    "written",
    [
        {"id": "procgen/starpilot"},
        {"id": "atari/space_invaders", "protocol": "machado"},
        {"id": "atari/space_invaders", "mode": 1},
        {"id": "gym/CartPole-v1"},
        {"id": "gym/MiniGrid-LavaField-v0"},
    ],
    ids=str,
)
def test_a_camera_plays_the_same_episode(written):
    spec, rng = resolve_env(written), np.random.default_rng(0)
    env, camera = make_env(spec, 1, lambda slot: 5), make_camera(spec, 5)
    first = camera.render()
    assert first.dtype == np.uint8 and first.shape[2] == 3 and min(first.shape[:2]) >= 160
    for _ in range(300):
        actions = rng.integers(min(env.spaces.actions, 15), size=1)
        ours, theirs = env.step(actions), camera.step(actions)
        assert (ours.rewards, ours.ended) == (theirs.rewards, theirs.ended)
        if ours.ended[0]:
            break
    assert ours.ended[0] or ours.returns[0] > 0


def test_an_episode_that_does_not_repeat_is_pointed_out(tmp_path):
    with warnings.catch_warnings(record=True) as found, (tmp_path / "a.mp4").open("wb") as file:
        film(resolve_env("procgen/maze"), [Clip(0, 0, [4], 10.0)], file, ".mp4")
    assert any("returned 10, but 0" in str(each.message) for each in found)


def test_bad_requests_are_refused_and_leave_no_file(finished, tmp_path):
    out, home = tmp_path / "v.mp4", ("--home", finished.home)
    for arguments, words in (
        ((finished.experts.id, "--out", tmp_path / "v.avi"), "end it in .mp4, .gif"),
        ((finished.experts.id, "--out", out, "--level", 9), "no policy for level 9"),
        ((finished.replays.id, "--out", out, "--level", 9), "no episode 0 of level 9"),
        ((finished.train.id, "--out", out, "--levels", "all"), "at most 64"),
        ((finished.train.id, "--out", out, "--levels", "4-2"), "runs backwards"),
        ((finished.train.id, "--out", out, "--set", "env.id=atari/pong"), "env."),
        ((finished.train.id, "--out", finished.home / "lock" / "v.mp4"), "cannot write"),
        (("j0123456789", "--out", out), "there is no job"),
        ((tmp_path, "--out", out), "neither a job's id nor a job's folder"),
        ((tmp_path / "no.safetensors", "--out", out), "No such file"),
    ):
        assert words in refusal("video", *arguments, *home)
    assert not list(tmp_path.iterdir())


def test_a_procgen_camera_shows_its_own_level_whenever_an_episode_starts():
    spec = resolve_env({"id": "procgen/starpilot", "max_episode_steps": 3})
    camera = make_camera(spec, 5)
    opening = camera.render()
    for _ in range(2):
        camera.step(np.array([7]))
    assert not np.array_equal(camera.render(), opening)
    assert camera.step(np.array([7])).ended[0] and np.array_equal(camera.render(), opening)
