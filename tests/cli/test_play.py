"""`levelfleet play`, on a virtual display and with real key presses."""

import os
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest

from levelfleet import BadInput, load_policy, load_replays, run_serial
from levelfleet.cli.play.replay_file import ReplayFile
from levelfleet.cli.play.session import Controls, Session
from levelfleet.core.episodes import PlaySettings
from levelfleet.exporting.subjects import Subject
from levelfleet.spec.envs import resolve_env
from tests.cluster.helpers import LEVELFLEET, command, until
from tests.helpers import stock_procgen

# In a maze, a diagonal is a step to the side.
KEYS = {0: "Left", 1: "Left", 2: "Left", 3: "Down", 5: "Up", 6: "Right", 7: "Right", 8: "Right"}


@pytest.fixture(scope="module")
def display():
    server = subprocess.Popen(
        ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-noreset"], stdout=subprocess.PIPE
    )
    # Under C.UTF-8, Debian's Xlib gives a window no title.
    environment = dict(os.environ)
    environment.pop("SDL_VIDEODRIVER", None)  # an env that was made here with no screen sets it
    yield environment | {"DISPLAY": f":{int(server.stdout.readline())}", "LC_ALL": "C"}
    server.terminate()
    server.wait()


class Window:
    def __init__(self, display):
        self._display = display
        self.id = until(lambda: self.x("search", "--name", "^Levelfleet"), what="the window")
        self.x("windowfocus", "--sync", self.id)

    def x(self, *arguments):
        options = {"env": self._display, "capture_output": True, "text": True}
        return subprocess.run(["xdotool", *arguments], **options).stdout.strip()

    def press(self, *keys, then):
        self.x("key", *keys)
        self.shows(then)

    def shows(self, words):
        until(lambda: words in self.x("getwindowname", self.id), 60, f"the title {words!r}")


@contextmanager
def playing(display, *arguments):
    process = subprocess.Popen([*LEVELFLEET, "play", *map(str, arguments)], env=display)
    try:
        yield (window := Window(display))
        window.x("key", "Escape")
        assert process.wait(60) == 0
    finally:
        process.kill()


@pytest.mark.slow
def test_a_level_is_played_by_keys_restored_recorded_and_cloned(display, finished, tmp_path):
    route = max(load_replays(finished.replays.replays), key=lambda t: len(t.actions))
    keys = [KEYS[action] for action in route.actions.tolist() if action in KEYS]
    path = tmp_path / "my demos.safetensors"
    options = "--level", route.level, "--step", "--record", path
    with playing(display, "procgen/maze", *options) as window:
        window.press(keys[0], "F5", "q", "q", then="step 3 ")
        window.press("F9", then="step 1 ")
        window.press(*keys[1:], then="return 10  completed")
    (demo,) = load_replays(path)
    assert demo.completed and [KEYS[action] for action in demo.actions] == keys
    stock = stock_procgen("maze", route.level)
    for frame, action in zip(demo.frames, demo.actions, strict=True):
        assert np.array_equal(frame, stock.observe()[1]["rgb"][0])
        stock.act(np.array([action]))

    algorithm = {"name": "bc", "replays": str(path), "batch": 32, "envs": 2, "rollout": 64}
    network = {"name": "mlp", "pool": 2, "activation": "relu", "center": True}
    spec = {"env": {"id": "procgen/maze", "levels": [route.level]}, "steps": "20k"}
    clone = run_serial(spec | {"algorithm": algorithm, "network": network}, tmp_path / "home")
    assert np.array_equal(load_policy(clone.policy).act(demo.frames, greedy=True), demo.actions)
    with pytest.raises(BadInput, match="another env"):
        ReplayFile(path, resolve_env("procgen/heist"))


def test_a_policy_is_watched_and_taken_over_from(display, finished, tmp_path):
    path = tmp_path / "watched.safetensors"
    options = "--home", finished.home, "--record", path
    with playing(display, finished.experts.id, *options) as window:
        window.shows("return 10  completed")
        window.press("Tab", "Return", then="level 1  step 0  return 0  paused")
        window.x("keydown", "q")
        window.shows("you")
        window.x("keyup", "q")
        window.press("p", then="paused")
        window.press("Tab", then="policy")
    watched, shared = load_replays(path)
    assert np.array_equal(watched.actions, load_replays(finished.replays.replays)[0].actions)
    assert shared.level == 1 and shared.actions[0] == 13


def test_a_death_that_is_taken_back_is_not_recorded(tmp_path):
    env = resolve_env({"id": "procgen/maze", "max_episode_steps": 3})
    recording = ReplayFile(tmp_path / "demos.safetensors", env)
    session = Session(Subject("maze", env), [1, 2], PlaySettings(), True, recording, print)
    for key in ("q", "f9", "f5", "e", "e", "f9", "w", "n", "q", "r"):
        session.press(key)
    session.close()
    assert [demo.actions.tolist() for demo in load_replays(recording.path)] == [[13, 11]]


def test_without_a_display_it_says_so():
    bare = {k: v for k, v in os.environ.items() if "DISPLAY" not in k and "SDL" not in k}
    refused = command("play", "procgen/maze", env=bare)
    assert refused.returncode == 2 and "there is no display" in refused.stderr
    assert refused.stderr.count("error:") == 1


def test_keys_play_the_actions_that_the_games_give_them():
    controls = Controls(resolve_env("procgen/maze"))
    for action, keys in enumerate(stock_procgen("maze", 0).combos):
        assert controls.action({key.lower() for key in keys}) == action
    pong = Controls(resolve_env("atari/pong"))
    assert [pong.action(keys) for keys in (set(), {"space"}, {"left", "space", "up"})] == [0, 1, 5]
