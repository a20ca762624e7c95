"""An env gives the same bits on any number of cores, and leaves nothing behind."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import fields
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

from levelfleet.core.errors import TaskError
from levelfleet.core.formats.solution import Solution
from levelfleet.envs.making import draw_level, make_env
from levelfleet.envs.processes.pool import EnvProcessError
from levelfleet.envs.procgen import env as procgen
from levelfleet.envs.procgen import library as procgen_library
from levelfleet.envs.procgen.batch import Games
from levelfleet.envs.procgen.games import PROCGEN_GAMES
from levelfleet.envs.procgen.robustify import RobustifyEnv
from levelfleet.spec.envs import resolve_env

ROOT = Path(__file__).parents[2]
SLOTS = 3


class Slow(gymnasium.Env):
    """Each action but the first goes wrong in its own way."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (2,))
    action_space = gymnasium.spaces.Discrete(4)

    def __init__(self, marks=None):
        self.marks = marks

    def reset(self, *, seed=None, options=None):
        return np.float32([os.getpid(), "torch" in sys.modules]), {}

    def step(self, action):
        time.sleep(0.002)
        if action == 1:
            raise KeyError("the env's own mistake")
        if action == 2:
            Path(self.marks, "hangs").touch()
            sum(range(10**18))  # never lets go of the interpreter's lock
        return self.reset()[0], 0.0, False, False, {"size": "large" if action == 3 else 1}

    def close(self):
        if self.marks:
            Path(self.marks, str(os.getpid())).touch()


@pytest.fixture
def slow(tmp_path, monkeypatch):
    """As a package's entry point, which a fresh process finds too."""
    (package := tmp_path / "slow-0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: slow\nVersion: 0\n")
    (package / "entry_points.txt").write_text(f"[levelfleet.envs]\nSlow-v0 = {__name__}:Slow\n")
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT), str(tmp_path)])
    monkeypatch.setitem(gymnasium.registry, "Slow-v0", EnvSpec("Slow-v0", Slow))
    return resolve_env({"id": "gym/Slow-v0", "options": {"marks": str(tmp_path)}, "info": "size"})


def children():
    return {
        int(pid)
        for f in Path("/proc/self/task").glob("*/children")
        for pid in f.read_text().split()
    }


def threads():
    return set(Path("/proc/self/task").iterdir())


def is_running(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def soon(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def play(env, steps, room=None):
    """All the arrays that it gave, none of which a later step may change."""
    rng, seen, copies = np.random.default_rng(1), [env.frames], [env.frames.copy()]
    for t in range(steps):
        if env.spaces.bounds:
            actions = rng.normal(0, 2, (env.slots, env.spaces.actions)).astype(np.float32)
        else:
            actions = rng.integers(env.spaces.actions, size=env.slots)
        env.send(actions)
        actions[:] = 0
        step = env.receive(None if room is None else room[:, t])
        given = [env.frames, env.levels, *(getattr(step, each.name) for each in fields(step))]
        seen += [each for each in given if each is not None]
        copies += [each.copy() for each in seen[len(copies) :]]
    assert_same(seen, copies)
    return seen


def assert_same(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        assert (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())


@pytest.mark.parametrize(
    ("written", "steps", "processes"),
    [
        ({"id": "procgen/starpilot", "max_episode_steps": 70}, 150, 0),
        ({"id": "procgen/maze", "use_generated_assets": True, "max_episode_steps": 4}, 6, 0),
        ({"id": "atari/breakout", "sticky_actions": 0.25, "frame_skip": 40}, 22, 0),
        ({"id": "atari/breakout", "difficulty": 1, "frame_skip": 40}, 22, 2),
        ({"id": "gym/MiniGrid-LavaField-v0", "options": {"density": 0.8}}, 40, 2),
        ({"id": "gym/Pendulum-v1", "max_episode_steps": 7, "info": "absent"}, 20, 2),
    ],
    ids=lambda value: value["id"] if isinstance(value, dict) else "",
)
def test_cores_change_no_bit_and_closing_frees_them(written, steps, processes, monkeypatch):
    monkeypatch.setattr("levelfleet.envs.processes.pool.LEAST_SHARE", 1e-9)
    spec = resolve_env(written)

    def run(cores):
        rng, asked = np.random.default_rng(0), []

        def next_level(slot):
            asked.append(slot)
            return draw_level(spec, spec.levels, rng)

        before, others = threads(), children()
        with closing(make_env(spec, SLOTS, next_level, 3, cores)) as env:
            seen = play(env, steps)
            used = len(threads() - before), len(children() - others)
            env.send(np.zeros((SLOTS, 1) if env.spaces.bounds else SLOTS, int))
        assert children() <= others and soon(lambda: threads() <= before)
        assert len(asked) > SLOTS
        return [*seen, np.array(asked)], used

    (inline, used_by_one), (parallel, used_by_two) = run(1), run(2)
    assert_same(inline, parallel)
    assert used_by_one == (spec.family == "atari" and not processes, 0)  # ale-py needs a thread
    assert used_by_two[1] == processes and (processes or used_by_two[0] >= 2)


@pytest.mark.parametrize("name", ["procgen/starpilot", "gym/CartPole-v1"])
def test_frames_go_straight_into_the_callers_room(name):
    spec = resolve_env({"id": name, "max_episode_steps": 4})
    plain, env = (make_env(spec, SLOTS, lambda slot: slot, 0, cores) for cores in (1, 2))
    room = np.zeros_like(env.frames[:, None]).repeat(9, axis=1)
    assert_same(play(plain, 9), play(env, 9, room))
    assert np.array_equal(room[:, -1], plain.frames) and env.frames.base is room


def test_robustifying_is_the_same_on_two_cores():
    spec = resolve_env("procgen/starpilot")
    solution = Solution(3, bytes([4, 5, 9, 3] * 5), 0.0, False, 0, 0.0, "")
    envs = (
        RobustifyEnv(spec, SLOTS, solution, 0.1, np.random.default_rng(0), 2, n) for n in (1, 2)
    )
    assert_same(*(play(env, 60) for env in envs))


def test_a_state_saved_as_episodes_start_goes_on_with_other_cores():
    spec = resolve_env({"id": "procgen/bigfish", "max_episode_steps": 6})
    here, there = (make_env(spec, SLOTS, lambda slot: slot, 0, cores) for cores in (3, 1))
    play(here, 6)
    there.restore(here.save())
    assert_same(play(here, 9), play(there, 9))


@pytest.mark.parametrize("game", PROCGEN_GAMES)
def test_a_whole_state_of_stock_procgen_restores(game):
    spec = resolve_env(f"procgen/{game}")
    with (
        closing(procgen.stock_env(spec, 4)) as stock,
        closing(make_env(spec, 1, lambda _: 9)) as env,
    ):
        env.restore(env.save() | {"slot0": np.frombuffer(stock.get_state()[0], np.uint8)})
        assert len(stock.get_state()[0]) > len(env.save()["slot0"]) + 5000
        stock.act(np.array([7]))
        assert np.array_equal(env.step(np.array([7])).last_frames, stock.observe()[1]["rgb"])


def test_the_library_with_fewer_images_changes_no_pixel(monkeypatch):
    def frames(game, library):
        monkeypatch.setattr("levelfleet.envs.procgen.batch.library_for", lambda game: library)
        seen, rng = [], np.random.default_rng(0)
        for level in range(8):
            with closing(
                Games(resolve_env({"id": f"procgen/{game}", "mode": "hard"}), level)
            ) as games:
                for games.actions[0] in rng.integers(15, size=25):
                    games.act()
                    seen.append(games.frames.tobytes())
        return seen

    light, full = procgen_library._light_library(), procgen_library._full_library()
    changed = [game for game in PROCGEN_GAMES if frames(game, light) != frames(game, full)]
    assert changed == list(procgen_library.PLATFORM_GAMES)


def test_initial_states_go_with_the_last_env_of_their_game():
    spec = resolve_env({"id": "procgen/plunder", "restrict_themes": True})
    envs = [make_env(spec, 1, lambda slot: 0) for _ in range(2)]
    for env in envs:
        assert procgen._initial_states[spec.without_levels()].cache_info().misses == 1
        env.close()
    assert spec.without_levels() not in procgen._initial_states


@pytest.mark.parametrize("name", ["procgen/maze", "atari/pong", "gym/CartPole-v1"])
def test_calls_out_of_turn_are_refused(name):
    env, actions = make_env(resolve_env(name), 2, lambda slot: 0, cores=2), np.zeros(2, int)
    with pytest.raises(RuntimeError, match="no step was started"):
        env.receive()
    env.send(actions)
    with pytest.raises(RuntimeError, match="is stepping"):
        env.send(actions)
    env.close()
    env.close()
    with pytest.raises(RuntimeError, match="is closed"):
        env.send(actions)


def test_a_cheap_env_starts_no_process():
    others = children()
    with closing(make_env(resolve_env("gym/CartPole-v1"), 4, lambda slot: 0, cores=4)):
        assert children() <= others


@pytest.mark.parametrize("name", ["Local-v0", "Acrobot-v1"])
def test_an_env_that_only_this_process_has_registered_stays_in_it(name, monkeypatch, caplog):
    monkeypatch.setitem(gymnasium.registry, name, EnvSpec(name, Slow))
    spec = resolve_env({"id": f"gym/{name}", "options": {"marks": None} if "Lo" in name else {}})
    with closing(make_env(spec, 2, lambda slot: 0, cores=2)) as env:
        assert (env.step(np.zeros(2, int)).last_frames[:, 0] == os.getpid()).all()
    assert "takes one core" in caplog.text


def test_workers_lack_torch_pass_an_exception_on_and_close_their_envs(slow, tmp_path):
    with closing(make_env(slow, 4, lambda slot: 0, cores=2)) as env:
        pids = set(env.frames[:, 0].astype(int))
        assert len(pids) == 2 and pids <= children() and not env.frames[:, 1].any()
        for pid in pids:
            (tmp_path / str(pid)).unlink()  # from the env that gave the spaces
        with pytest.raises(EnvProcessError, match=r"(?s)KeyError.*own mistake.*py.*in step"):
            env.step(np.array([0, 0, 0, 1]))
        with pytest.raises(RuntimeError, match="is broken"):
            env.receive()
    assert all((tmp_path / str(pid)).exists() and not is_running(pid) for pid in pids)


def test_a_hopeless_error_stays_one(slow):
    with (
        closing(make_env(slow, 2, lambda slot: 0, cores=2)) as env,
        pytest.raises(TaskError, match=r"^env\.info: size is 'large'"),
    ):
        env.step(np.array([3, 0]))


def test_a_killed_worker_is_an_error_and_a_hung_one_is_killed(slow, monkeypatch):
    monkeypatch.setattr("levelfleet.envs.processes.pool._SECONDS_TO_CLOSE", 0.5)
    with closing(make_env(slow, 2, lambda slot: 0, cores=2)) as env:
        killed, hung = env.frames[:, 0].astype(int)
        os.kill(killed, signal.SIGKILL)
        with pytest.raises(EnvProcessError, match=f"{killed} was killed by signal 9"):
            env.step(np.array([0, 2]))
    assert not is_running(hung)


def test_workers_outlive_the_thread_that_made_them_and_die_with_the_process(slow, tmp_path):
    program = f"""
import sys, concurrent.futures, numpy
sys.path[:] = {sys.path}
from levelfleet.envs.making import make_env
from levelfleet.spec.envs import resolve_env
with concurrent.futures.ThreadPoolExecutor() as pool:
    env = pool.submit(make_env, resolve_env({slow.fields_but_levels()}), 2, int, 0, 2).result()
print(*env.frames[:, 0].astype(int), flush=True)
env.step(numpy.array([0, 2]))
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        try:
            pids = set(map(int, parent.stdout.readline().split()))
            assert len(pids) == 2 and soon((tmp_path / "hangs").exists)
        finally:
            parent.kill()
    assert soon(lambda: not any(map(is_running, pids)))


def test_procgen_threads_leave_the_core_to_the_thread_that_acts():
    before, policy = set(Path("/proc/self/task").iterdir()), os.sched_getscheduler(0)
    with closing(Games(resolve_env("procgen/maze"), 0, SLOTS, threads=2)):
        started = set(Path("/proc/self/task").iterdir()) - before
        assert [os.sched_getscheduler(int(each.name)) for each in started].count(
            os.SCHED_BATCH
        ) == 2
    assert os.sched_getscheduler(0) == policy
