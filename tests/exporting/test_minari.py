"""Replays as Minari datasets, read back by Minari."""

from unittest.mock import Mock

import h5py
import minari
import numpy as np
import pytest
import zstandard
from gymnasium.utils.env_checker import data_equivalence
from minari.namespace import list_local_namespaces

from levelfleet import BadInput, load_replays, open_job, run_serial
from levelfleet.envs.replays import dump_replay
from tests.commands import refusal, succeeds
from tests.masked import dials, doors

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return tmp_path / "datasets"


def test_minari_reads_the_replays_bit_for_bit(finished, root, monkeypatch):
    for name in ("socket.socket.connect", "socket.getaddrinfo", "pickle.dumps", "pickle.loads"):
        monkeypatch.setattr(name, lambda *a, name=name: pytest.fail(f"{name} was called"))
    succeeds("export", finished.replays.id, "--minari", "maze/experts-v0", "--home", finished.home)
    dataset, replays = (
        minari.load_dataset("maze/experts-v0"),
        load_replays(finished.replays.replays),
    )
    assert dataset.total_steps == sum(played.length for played in replays.episodes)
    for theirs, ours in zip(dataset, replays, strict=True):
        assert data_equivalence(
            theirs.observations, np.array([*ours.frames, ours.last_frame]), True
        )
        assert np.array_equal(theirs.actions, ours.actions)
        assert np.array_equal(theirs.rewards, ours.rewards) and theirs.rewards[-1] == 10
        assert np.flatnonzero(theirs.terminations).tolist() == [len(ours.actions) - 1]
        assert not theirs.truncations.any() and set(theirs.infos["level"]) == {ours.level}
    assert minari.get_normalized_score(dataset, 10) == 1
    assert [*minari.list_local_datasets(), *list_local_namespaces()] == ["maze/experts-v0", "maze"]
    assert {path.suffix for path in root.rglob("*") if path.is_file()} == {".json", ".hdf5"}
    assert h5py.is_hdf5(root / "maze/experts-v0/data/main_data.hdf5")


GREY = [{"gymnasium.wrappers:GrayscaleObservation": {"keep_dim": True}}]


@pytest.mark.parametrize(
    "env",
    [
        {"id": "gym/Pendulum-v1"},
        {"id": "gym/MiniGrid-Empty-Random-5x5-v0", "levels": [4]},
        {"id": "atari/pong", "levels": [3]},
        {"id": "procgen/bigfish", "levels": [3], "wrappers": GREY},
        doors(source="observation", image=True),
        dials(masks="flat"),
    ],
    ids=lambda env: env["id"],
)
def test_the_recovered_env_plays_each_episode_again(env, tmp_path):
    spec = {"kind": "replays", "env": env | {"max_episode_steps": 6}, "policy": "random"}
    open_job(run_serial(spec | {"episodes": 2}, tmp_path).folder).export(minari="random-v1")
    dataset = minari.load_dataset("random-v1")
    env, about = dataset.recover_environment(), dataset.storage.get_episode_metadata(range(2))
    for episode, metadata in zip(dataset, about, strict=True):
        steps = [env.reset(options={"level": int(metadata["options"]["level"])})]
        steps += [env.step(action) for action in episode.actions]
        for number, (seen, *_, info) in enumerate(steps):
            stored = episode.observations
            stored = (
                {k: v[number] for k, v in stored.items()} if type(seen) is dict else stored[number]
            )
            np.testing.assert_equal(stored, seen)
            assert stored in dataset.observation_space
            if "action_mask" in info:
                assert np.array_equal(episode.infos["action_mask"][number], info["action_mask"])
        rewards, *endings = np.array([step[1:4] for step in steps[1:]]).T
        assert np.allclose(episode.rewards, rewards) and episode.actions[0] in dataset.action_space
        assert np.array_equal([episode.terminations, episode.truncations], endings)


def test_a_replay_without_its_last_frame_repeats_the_one_before(finished, tmp_path):
    replays = load_replays(finished.replays.replays)
    frames = np.frombuffer(zstandard.compress(replays[1].frames.tobytes()), np.uint8)
    episodes = [
        replays.packed[0],
        (replays.packed[1][0], replays.packed[1][1] | {"frames": frames}),
    ]
    (path := tmp_path / "demos.safetensors").write_bytes(dump_replay(replays.metadata, episodes))
    assert load_replays(path)[1].last_frame is None
    succeeds("export", path, "--minari", "one-v0", "--level", 1, "--out", tmp_path / "other")
    (episode,) = minari.MinariDataset(tmp_path / "other/one-v0/data")
    assert np.array_equal(episode.observations, [*replays[1].frames, replays[1].frames[-1]])


def test_bad_requests_are_refused_and_nothing_is_lost(finished, root, monkeypatch):
    job = open_job(finished.replays.folder)
    for name in ("experts", "../up/x-v0", "/tmp/x-v0", "a b-v0", ""):
        with pytest.raises(BadInput, match="is not a Minari id"):
            job.export(minari=name)
    assert "has no replays" in refusal("export", finished.train.folder, "--minari", "x-v0")
    job.export(minari="x-v0", level=0)
    with pytest.raises(BadInput, match="exists; give another version"):
        job.export(minari="x-v0")
    full = Mock(side_effect=OSError("No space left on device"))
    monkeypatch.setattr("levelfleet.exporting.minari_dataset._add", full)
    with pytest.raises(BadInput, match="cannot write x-v1"):
        job.export(minari="x-v1")
    assert [path.name for path in root.iterdir()] == ["x-v0"]
    assert minari.load_dataset("x-v0").total_episodes == 1
