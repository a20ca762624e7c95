"""Action masks, from the env to every place where an action is chosen."""

from contextlib import closing

import gymnasium
import numpy as np
import onnxruntime
import pyarrow.parquet
import pytest
import torch

from levelfleet import BadInput, SpecError, gymnasium_env, load_replays, load_spec, run_serial
from levelfleet.cli.play.session import Session
from levelfleet.core.episodes import PlaySettings, Start
from levelfleet.core.errors import TaskError
from levelfleet.core.masks import are_legal, idle_actions, masks_in
from levelfleet.envs.gym.env import GymGroup
from levelfleet.envs.making import make_env
from levelfleet.envs.processes.pool import SubprocessGroup
from levelfleet.exporting.onnx_model import onnx_model
from levelfleet.exporting.subjects import Subject
from levelfleet.policies.playing import play
from levelfleet.spec.envs import resolve_env
from levelfleet.spec.job import amend, load_in, stored_spec
from levelfleet.worker.learner.inference import InferenceServer
from tests.commands import succeeds
from tests.helpers import AGENTS, one_torch_thread, own_code  # noqa: F401
from tests.masked import DOORS, Doors, dials, doors, small_training
from tests.written_envs import registered, scripted

STARTS = [Start(level, 0) for level in range(6)]
SOURCES = ("info", "method", "observation")
IDEA = """
import gymnasium, numpy as np, torch
from gymnasium import spaces
from torch import nn

class Odd(gymnasium.Wrapper):
    "Odd and even actions take turns."
    def __init__(self, env, source):
        super().__init__(env)
        self.source, self.time, self.count = source, 0, env.action_space.n
        if source == "observation":
            mask = spaces.MultiBinary(int(self.count))
            self.observation_space = spaces.Dict(rgb=env.observation_space, action_mask=mask)
        if source == "method":
            self.action_masks = self.mask
    def mask(self):
        return np.arange(self.count) % 2 == self.time % 2
    def shown(self, seen, info):
        if self.source == "observation":
            seen = {"rgb": seen, "action_mask": self.mask()}
        return seen, info | ({"action_mask": self.mask()} if self.source == "info" else {})
    def reset(self, **options):
        self.time = 0
        return self.shown(*self.env.reset(**options))
    def step(self, action):
        assert self.mask()[action], "an illegal action"
        seen, *middle, info = self.env.step(action)
        self.time += 1
        seen, info = self.shown(seen, info)
        return seen, *middle, info

class Low(gymnasium.vector.VectorWrapper):
    def action_masks(self):
        return np.tile(np.arange(self.single_action_space.n) < 2, (self.num_envs, 1))
    def step(self, actions):
        assert (actions < 2).all(), "an illegal action"
        return self.env.step(actions)

class Net(nn.Module):
    def __init__(self, shape):
        super().__init__()
        assert shape == {"seen": (3, 36, 36)}
        self.layer = nn.Conv2d(3, 1, 12, 12)
    def forward(self, x):
        return self.layer(x["seen"])

def spy(observations, next_observations, action_mask, next_action_mask, logits, network, actions):
    assert observations["seen"].shape[1:] == (3, 36, 36)
    assert action_mask.gather(1, actions[:, None]).all() and action_mask.sum(1).max() <= 2
    assert torch.equal(logits > -1e8, action_mask)
    assert torch.equal(network(observations)[0] > -1e8, action_mask)
    assert torch.equal(network(next_observations)[0] > -1e8, next_action_mask)
    assert (network(observations, action_mask=True)[0] > -1e8).all()
    return logits.log_softmax(1)[action_mask].mean()
"""


def assert_legal_and_finite(training, updates=2):
    """Its envs raise on an illegal action."""
    for row in training.run(updates).rows:
        assert np.isfinite(list(row.values())).all() and max(map(abs, row.values())) < 1e6, row


@pytest.mark.parametrize("name", sorted(AGENTS.keys() - {"bc", "search"}))
def test_no_agent_plays_an_illegal_action(name):
    env = doors(source=SOURCES[len(name) % 3]) | {"levels": "0-99"}
    assert_legal_and_finite(small_training(env, name))


@pytest.mark.parametrize(
    ("env", "network", "options"),
    [
        (doors() | {"frame_stack": 2}, {"core": "gru", "dropout": 0.5}, {"epsilon": 0.5}),
        (doors(source="observation", extra=True), {"critic": "separate"}, {"diayn": True}),
        (doors(image=True), {"name": "nature"}, {"drac": True, "curl": True, "rnd": True}),
        (doors(image=True), {"name": "mlp", "pool": 2}, {"bisimulation": True}),
        (dials(masks="tuple"), {}, {"epsilon": 0.5}),
        (dials("MultiBinary", "flat"), {"core": "lstm"}, {}),
    ],
)
def test_an_update_sees_the_distribution_that_was_played(env, network, options):
    training = small_training(env, network=network | {"hidden": 8}, learning_rate=1e-12, **options)
    assert_legal_and_finite(training, 1)
    if not options.get("epsilon"):
        assert training.rows[0]["approx_kl"] < 1e-6


def test_dqn_looks_ahead_to_legal_actions_only():
    training = small_training(doors() | {"max_episode_steps": 2}, "dqn", dueling=False, n_step=1)
    agent, table = training.run(1).agent, torch.arange(5.0)
    for network in (agent.network, agent._target):
        network.policy.weight.data.zero_(), network.policy.bias.data.copy_(table)
    slots = np.arange(len(agent.buffer))
    transitions = agent.transitions(slots, np.ones(len(slots)))
    legal = masks_in(network.spaces, agent.buffer.stacks_of(2 * slots + 1)[:, -1])
    best = torch.tensor([table[mask].max() for mask in legal])
    assert best.min() < 4
    expected = transitions["returns"] + transitions["discounts"] * best
    torch.testing.assert_close(agent.targets(transitions), expected)


def test_masks_hold_in_captured_graphs_and_on_the_learner(monkeypatch):
    monkeypatch.setenv("LEVELFLEET_CAPTURE", "recorder")
    for env, name in ((doors(), "dqn"), (dials(masks="flat"), "ppo")):
        training = small_training(env, name)
        assert_legal_and_finite(training)
        assert all(training.agent.captured.values())
    with closing(InferenceServer(training.task, torch.device("cpu"), pytest.fail)) as server:
        server.published = training.network.weights()
        training.actor.remote = lambda parts: server.submit(
            dict(zip(parts[0]._fields, map(np.concatenate, zip(*parts, strict=True)), strict=True))
        ).result()
        training.actor._prefers_remote = True
        assert all(unroll.remote_inference for unroll in training.play())


@pytest.mark.parametrize("env", [doors(), dials(masks="tuple")])
def test_evaluations_play_legal_actions(env):
    training = small_training(env)
    env, policy = training.task.spec.env, training.policy()
    for player, settings in ((None, {}), (policy, {"epsilon": 0.5}), (policy, {"greedy": True})):
        assert len(play(player, env, STARTS, PlaySettings(**settings))) == len(STARTS)


def test_a_policy_that_overrules_the_mask_is_stopped():
    training = small_training(doors(is_strict=False))
    for policy in (training.actor._inference.policy, player := training.policy()):
        policy.network.distribution.sample = lambda outputs, noise: outputs.argmin(dim=1)
    with pytest.raises(TaskError, match="an action that the env's mask forbids"):
        training.play()
    with pytest.raises(TaskError, match="an action that the env's mask forbids"):
        play(player, training.task.spec.env, STARTS, PlaySettings())


@pytest.mark.parametrize("source", SOURCES)
def test_a_policy_takes_masks_as_the_env_gives_them(source):
    options = {"source": source, "extra": True}
    policy = small_training(doors(**options) | {"frame_stack": 2}).policy()
    envs = gymnasium.vector.SyncVectorEnv([lambda: Doors(**options)] * 40)
    seen, info = envs.reset(seed=0)
    given = envs.call("action_masks") if source == "method" else info.get("action_mask")
    envs.step(policy.act(seen, action_mask=given))
    if source != "observation":
        with pytest.raises(BadInput, match="trained with action masks; give action_mask="):
            policy.act(seen)
    with pytest.raises(BadInput, match="has 4 entries, but needs 5"):
        policy.act(seen, action_mask=np.ones((40, 4)))


@pytest.mark.parametrize("options", [{}, {"source": "observation"}, {"extra": True}])
def test_gymnasium_env_passes_masks_on(options):
    options = {"source": "observation"} | options if options else {}
    policy, env = small_training(doors(**options)).policy(), gymnasium_env(DOORS, options=options)
    for seed in range(5):
        seen, info = env.reset(seed=seed)
        assert seen in env.observation_space
        assert env.action_masks().tolist() == info["action_mask"].tolist()
        env.step(policy.act([seen], action_mask=None if options else [info["action_mask"]])[0])


def test_an_image_beside_a_mask_stays_an_image():
    plain = load_spec({"env": doors(source="", image=True, is_strict=False)})
    masked = load_spec({"env": doors(source="observation", image=True)})
    assert masked.network == plain.network and masked.network.name == "nature"
    assert masked.env.spaces.frame_dtype == "uint8"
    assert masked.env.spaces.packed_shape == (36 * 36 * 3 + 5,)


def test_users_code_gets_observations_and_masks_apart():
    with own_code(idea=IDEA):
        env = doors(source="observation", image=True)
        assert_legal_and_finite(small_training(env, network="idea:Net", losses="idea:spy"), 1)


@pytest.mark.parametrize(
    ("game", "wrappers"),
    [
        ("procgen/maze", [{"idea:Odd": {"source": "observation"}}]),
        ("procgen/maze", ["idea:Low"]),
        (DOORS, ["gymnasium.wrappers.vector:NormalizeReward"]),
        *(
            pytest.param(game, [{"idea:Odd": {"source": source}}, *more], marks=pytest.mark.slow)
            for game in ("procgen/maze", "atari/pong")
            for source in ("method", "observation")
            for more in ([], ["gymnasium.wrappers.vector:NormalizeReward"])
        ),
    ],
)
def test_wrappers_give_masks(game, wrappers):
    with own_code(idea=IDEA):
        env = {"id": game, "wrappers": wrappers, "max_episode_steps": 2}
        training = small_training(env, network={"name": "mlp", "hidden": 2}, envs=2, rollout=4)
        assert training.task.spec.env.spaces.mask
        assert_legal_and_finite(training, 1)
        seen, info = (ours := gymnasium_env(env.pop("id"), **env)).reset()
        given = None if isinstance(seen, dict) else [info["action_mask"]]
        ours.step(training.policy().act([seen], action_mask=given)[0])
    spec = training.task.spec
    assert stored_spec(spec.to_dict()) == load_in(None, spec) == spec


def test_a_mask_that_could_not_be_foreseen_is_not_ignored():
    written = {"id": "procgen/maze", "wrappers": [{"idea:Odd": {"source": "info"}}]}
    with own_code(idea=IDEA):
        with pytest.raises(TaskError, match=r"not foreseen.*env.action_masks: true"):
            make_env(resolve_env(written), 1, lambda slot: 0)
        env = resolve_env(written | {"action_masks": True, "max_episode_steps": 4})
        assert play(None, env, STARTS[:1], PlaySettings())[0][0].length == 4


def test_bad_masks_are_named():
    def env(mask, since=1):
        class Masked(gymnasium.Wrapper):
            def action_masks(self):
                return mask if self.env.unwrapped.time >= since else [1, 1]

        inner = scripted({})[4:]
        return registered(lambda: Masked(gymnasium.make(inner, disable_env_checker=True)))

    problems = {
        "has 3 entries, but needs 2": [1, 0, 1],
        "allows no action, but the episode has not ended": [0, 0],
        "must hold 1 for a legal action": [0, -np.inf],
        "returned None": None,
        "not an array of flags": "ab",
    }
    for words, mask in problems.items():
        with pytest.raises(SpecError, match=words):
            resolve_env(env(mask))
        with pytest.raises(TaskError, match=words):
            play(None, resolve_env(env(mask, since=3)), STARTS[:1], PlaySettings())
        assert not resolve_env({"id": env(mask), "action_masks": False}).spaces.mask
    with pytest.raises(SpecError, match="a step's info has an action_mask, but reset's lacks"):
        resolve_env(scripted({"info": {"action_mask": [1, 1]}}))
    with pytest.raises(SpecError, match=r"env.action_masks: procgen/maze gives no masks"):
        resolve_env({"id": "procgen/maze", "action_masks": True})
    with pytest.raises(SpecError, match=r"algorithm.macros: a macro cannot know"):
        load_spec({"env": DOORS, "algorithm": {"name": "dqn", "macros": [[0, 1]]}})


def test_a_job_that_was_stored_without_masks_keeps_to_that():
    stored = load_spec({"env": "Taxi-v3"}).to_dict()
    assert "action_masks" not in stored["env"] and stored_spec(stored).env.spaces.mask
    del stored["env"]["fit_spaces"]  # as the first release wrote it
    spec = stored_spec(stored)
    assert not spec.env.spaces.mask and not amend(spec, {"steps": 10**6}).env.spaces.mask
    assert "action_masks" not in spec.to_dict()["env"]
    assert "ignored, as fit_spaces is false" in spec.env.warnings()[0]
    lenient = doors(source="observation", is_strict=False)
    with own_code():
        hidden = resolve_env(lenient | {"wrappers": ["gymnasium.wrappers:FlattenObservation"]})
    assert "a wrapper hides them" in hidden.warnings()[0]
    seen = resolve_env(lenient | {"action_masks": False}).spaces
    assert [field.name for field in seen.fields] == ["action_mask", "seen"]


def test_a_person_cannot_play_an_illegal_action():
    said, subject = [], Subject("taxi", resolve_env("Taxi-v3"))
    session = Session(subject, [0], PlaySettings(), True, None, said.append)
    mask = gymnasium.make("Taxi-v3").reset(seed=0)[1]["action_mask"]
    session.press(str(mask.argmin())), session.press(str(mask.argmax()))
    assert session.episode.actions == [mask.argmax()] and said == ["that action is not legal now"]


@pytest.mark.slow
def test_masks_cross_from_env_processes():
    env = resolve_env("Taxi-v3")
    with closing(SubprocessGroup(GymGroup, env, [0, 1], 2)) as group:
        frames, inline = group.reset([0, 1], [3, 4]), GymGroup(env, [0, 1])
        assert np.array_equal(frames, inline.reset([0, 1], [3, 4]))
        group.start_step(actions := idle_actions(env.spaces, frames))
        assert are_legal(env.spaces, frames, actions)
        assert np.array_equal(group.step(actions).frames, inline.step(actions).frames)


def test_taxi_from_training_to_replays_and_cloning(tmp_path):
    env = {"id": "Taxi-v3", "max_episode_steps": 12}
    ppo = {"name": "ppo", "envs": 2, "rollout": 16, "epochs": 1, "minibatches": 1}
    job = {"env": env, "algorithm": ppo, "steps": 32, "network": {"hidden": 4}}
    trained = run_serial(job, tmp_path)
    playing = {"kind": "replays", "env": env, "episodes": 2, "epsilon": 0.5}
    recorded = run_serial(playing | {"policy": trained.id}, tmp_path)
    for episode in (replays := load_replays(recorded.folder)):
        taxi = gymnasium.make("Taxi-v3")
        state, info = taxi.reset(seed=episode.env_seed)
        steps = zip(episode.frames, episode.action_masks, episode.actions, strict=True)
        for frame, mask, action in steps:
            assert frame.shape == (500,) and frame[state] and info["action_mask"][action]
            assert mask.tolist() == info["action_mask"].tolist()
            state, *_, info = taxi.step(action)
    succeeds("export", recorded.id, "--out", tmp_path / "steps.parquet", "--home", tmp_path)
    exported = pyarrow.parquet.read_table(tmp_path / "steps.parquet")["action_mask"].to_pylist()
    assert exported[:12] == replays[0].action_masks.tolist()
    bc = {"name": "bc", "replays": recorded.id, "envs": 2, "rollout": 16, "minibatches": 1}
    assert run_serial(job | {"algorithm": bc}, tmp_path).state == "succeeded"
    # A policy that knows no masks plays without them, and what it records can be cloned.
    blind = run_serial(job | {"env": env | {"action_masks": False}}, tmp_path)
    recorded = run_serial(playing | {"policy": blind.id}, tmp_path)
    assert load_replays(recorded.folder)[0].action_masks is None
    bc["replays"] = recorded.id
    assert run_serial(job | {"algorithm": bc}, tmp_path).state == "succeeded"


@pytest.mark.slow
def test_a_video_plays_legal_actions(tmp_path):
    (tmp_path / "doors.safetensors").write_bytes(small_training(doors()).policy_file())
    succeeds(
        "video", tmp_path / "doors.safetensors", "--levels", "0-3", "--out", tmp_path / "a.gif"
    )
    assert (tmp_path / "a.gif").stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "name", "stack"),
    [
        ({}, "dqn", 1),
        ({"source": "observation", "image": True}, "ppo", 2),
        ({"source": "observation", "extra": True}, "ppo", 1),
    ],
)
def test_exports_take_masks(tmp_path, options, name, stack):
    from ray.rllib.core.rl_module.rl_module import RLModule

    from levelfleet.exporting.rl_module import write_rl_module

    training = small_training(doors(**options) | {"frame_stack": stack}, name)
    envs = gymnasium.vector.SyncVectorEnv([lambda: Doors(**options)] * 20)
    seen, info = envs.reset(seed=0)
    masks = (seen if options else info)["action_mask"]
    wanted = training.policy().logits(seen, action_mask=masks)
    assert np.array_equal(wanted > -1e8, masks)
    session = onnxruntime.InferenceSession(onnx_model(training.policy_file()))
    given = {f"obs.{key}": value for key, value in seen.items()} if options else {"obs": seen}
    given |= {"action_mask": masks.astype(bool), "state": np.zeros((20, 3888), np.float32)}
    actions, logits, *_ = session.run(None, {i.name: given[i.name] for i in session.get_inputs()})
    np.testing.assert_allclose(logits, wanted, atol=1e-5)
    write_rl_module(training.policy_file(), 0, tmp_path / "module")
    module = RLModule.from_checkpoint(str(tmp_path / "module"))
    frames = training.policy()._stacks._checked(seen, None)[0]
    key = "seen" if "image" in options else "observations"
    batch = {key: frames, "action_mask": masks}
    assert {name: each[0] for name, each in batch.items()} in module.observation_space
    batch = {k: torch.tensor(v[:, None] if stack > 1 else v) for k, v in batch.items()}
    found = module.forward_inference({"obs": batch})["action_dist_inputs"]
    np.testing.assert_allclose(found.reshape(20, 5), wanted, atol=1e-5)
    envs.step(actions)
