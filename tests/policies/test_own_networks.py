"""A user's module as the network: its spec, what it is given, and plain torch code in it."""

from copy import deepcopy
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from levelfleet import SpecError, load_policy, load_spec, run_serial
from levelfleet.code.running import load, running
from levelfleet.coordinator.scheduling.footprints import network_size
from levelfleet.core.episodes import PlaySettings
from levelfleet.envs.gym.frames import to_frames
from levelfleet.jobs.evaluate.adapting import adapt
from levelfleet.spec.agents import agent_section
from levelfleet.spec.job import amend, load_in, stored_spec
from levelfleet.training.task import Task
from tests.helpers import (
    assert_same_arrays,
    make_task,
    one_torch_thread,  # noqa: F401
    own_code,
    roll_out,
)
from tests.toys import SMALLEST, Training

IDEA = """
import threading
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, shape, channels=3, dropout=0.0):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(shape[0], channels), nn.Dropout(dropout))
    def forward(self, x):
        return self.layers(x)

class Spy(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape = shape
    def forward(self, x):
        self.seen = x
        while not torch.is_tensor(x):
            x = list(x.values() if isinstance(x, dict) else x)[0]
        return x

class Awkward(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.lock = threading.Lock()
        self.conv, self.norm = nn.Conv2d(shape["image"][0], 2, 3, stride=2), nn.LazyBatchNorm2d()
        self.first, self.drop = nn.LazyLinear(6), nn.Dropout(0.2)
        self.tied, self.twin, self.unused, self.frozen = (nn.Linear(6, 6) for _ in range(4))
        self.twin.weight = self.tied.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("order", torch.randperm(6))
    def forward(self, observation):
        image = observation["image"]
        image /= 10
        x = self.norm(self.conv(image)).relu_()
        x = self.drop(self.first(x.view(len(x), -1)))
        return self.frozen(self.twin(self.tied(x).tanh()))[:, self.order]

def maps(shape, casts=False):
    layers = nn.Sequential(nn.Conv2d(shape[0], 2, 8, stride=8), nn.BatchNorm2d(2))
    if casts:
        layers.register_forward_hook(lambda _, __, x: torch.zeros(x.shape).lerp(x, 0.5))
    return layers

def steady(observations, features, encode, observation_shape):
    image = observations["image"]
    assert image.shape[1:] == observation_shape["image"] == (3, 7, 7)
    before, loss = image.clone(), (encode(observations) - features).square().mean()
    assert image.equal(before)
    return loss

def wrong(shape, how):
    noise = torch.randn(4)
    class Wrong(nn.Module):
        def forward(self, x):
            return eval(how, {"noise": noise, "x": x})
    return Wrong() if how else None
"""
POLE, LAVA = "gym/CartPole-v1", "gym/MiniGrid-LavaField-v0"


@pytest.fixture
def idea():
    with own_code(idea=IDEA):
        yield


class Showing(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, name):
        self.observation_space = SPACES[name][0]

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, True, False, {}


def box(*shape, high=1, dtype=np.float32):
    return spaces.Box(0, high, shape, dtype)


SPACES = {
    "vector": (box(4), (4,), "mlp"),
    "discrete": (spaces.Discrete(5, start=2), (5,), "mlp"),
    "minatar": (box(10, 10, 4, dtype=bool), (4, 10, 10), "grid"),
    "planes": (box(2, 6, 7), (2, 6, 7), "grid"),
    "board": (box(8, 8, high=2, dtype=np.int8), (1, 8, 8), "grid"),
    "table": (spaces.Box(-np.inf, np.inf, (5, 5)), (5, 5), "mlp"),
    "strip": (box(6, 128, high=255, dtype=np.uint8), (6, 128), "mlp"),
    "tiny": (box(3, 3, 2), (3, 3, 2), "mlp"),
    "image": (box(36, 40, 3, high=255, dtype=np.uint8), (3, 36, 40), "nature"),
    "nested": (
        spaces.Dict(map=box(5, 6, 2), rest=spaces.Tuple([spaces.Discrete(3), box(2)])),
        {"map": (2, 5, 6), "rest": ((3,), (2,))},
        "grid",
    ),
}
gymnasium.register("Showing-v0", Showing)


def showing(name, **options):
    return {"id": "gym/Showing-v0", "options": {"name": name}, "max_episode_steps": 9, **options}


def spied(name, observations):
    """The module, after it has seen a stack of these."""
    env = showing(name, frame_stack=len(observations))
    network = Task(load_spec({"env": env, "network": "idea:Spy"})).new_network()
    network.encode(torch.tensor(to_frames(network.spaces, observations))[None])
    return network.encoder[0].module


@pytest.mark.parametrize("name", SPACES)
def test_each_observation_has_its_own_shape_and_grids_get_convolutions(idea, name):
    space, shape, default = SPACES[name]
    assert spied(name, [space.sample()]).shape == shape
    task = Task(load_spec({"env": showing(name)}))
    assert task.spec.network.name == default
    frames = torch.tensor(to_frames(task.layout.spaces, [space.sample()]))
    assert task.new_network()(frames[None])[0].shape == (1, 2)


def test_values_arrive_scaled_in_torchs_order_with_the_oldest_frame_first(idea):
    old, new = (SPACES["nested"][0].sample() for _ in range(2))
    seen = spied("nested", [old, new]).seen
    maps = np.concatenate([each["map"].transpose(2, 0, 1) for each in (old, new)])
    np.testing.assert_allclose(seen["map"][0], maps)
    np.testing.assert_allclose(seen["rest"][0][0], np.eye(3)[[old["rest"][0], new["rest"][0]]])
    np.testing.assert_allclose(seen["rest"][1][0], [old["rest"][1], new["rest"][1]])
    for name, axes, high in (("image", (2, 0, 1), 255), ("planes", (0, 1, 2), 1)):
        frame = SPACES[name][0].sample()
        np.testing.assert_allclose(spied(name, [frame]).seen[0], frame.transpose(axes) / high, 1e-6)


def test_a_resolved_spec_resolves_to_itself_without_the_code():
    with own_code(idea=IDEA):
        network = {"name": "idea:Net", "channels": 5, "dropout": 0.5, "core": "gru"}
        spec = load_spec({"env": POLE, "network": network})
        wider = load_spec(spec, ["network.channels=32", "network.dropout=0.25"]).network
        dense = load_spec(spec, ["network.hidden=7"])
        assert Task(dense).new_network().encode(torch.zeros(1, 1, 4)).shape == (1, 7)
    assert spec.network.options == {"channels": 5, "dropout": 0.5} and not spec.network.dropout
    assert (spec.network.hidden, spec.network.memory_size) == (5, 5)
    assert (wider.hidden, wider.options["dropout"]) == (32, 0.25)
    for each in (spec, dense):
        assert load_in(None, each.to_dict()) == stored_spec(each.to_dict()) == each
    assert amend(spec, {"steps": 9999}).network == spec.network
    assert network_size(spec, False).weights == 25 + 5 * 3 + 8 * 5**2
    with pytest.raises(SpecError, match="not run here"):
        load_in(None, spec, ["network.channels=32"])
    with pytest.raises(SpecError, match=r"network\.probed"):
        load_in(None, spec, ["network.probed=junk"])


@pytest.mark.parametrize(
    ("network", "words"),
    [
        ({"how": "x, x.sum(1)"}, "returns a tuple.*leave out the layers for logits and values"),
        ({"how": "x.squeeze()"}, r"shape \(4,\) for a batch of 1"),
        ({"how": "x.softmax(0)"}, "depend on the rest of the batch"),
        ({"how": "x * noise"}, "register_buffer"),
        ({"how": "x @ x"}, r"idea.py:\d+ in forward: RuntimeError"),
        ({"how": ""}, "must make a torch.nn.Module, not a NoneType"),
        ({"hwo": "x"}, "did you mean 'how'"),
        ({"how": "x", "pool": 2}, "network.pool: the observation is not an image"),
        ({"name": "idea:Nett"}, "did you mean 'idea:Net'"),
        ({"name": "grid"}, "grid needs a grid"),
    ],
)
def test_misuse_is_refused_at_submission(idea, network, words):
    with pytest.raises(SpecError, match=words):
        load_spec({"env": POLE, "network": {"name": "idea:wrong"} | network})


def test_maps_are_flattened_and_the_quick_ways_are_taken_where_they_work(idea):
    specs = [
        load_spec({"env": showing("image"), "network": {"name": "idea:maps", "casts": casts}})
        for casts in (False, True)
    ]
    assert [spec.precision for spec in specs] == ["auto", "float32"]
    assert specs[0].network.hidden == 2 * 4 * 5 and specs[0].network.findings.takes_channels_last
    algorithm = {"name": "ppo", "envs": 2, "rollout": 4, "epochs": 1, "minibatches": 1}
    fields = {"precision": "bfloat16", "resources": {"micro_batch": 3}}
    training = Training(showing("image"), algorithm, "idea:maps", **fields).run(1)
    assert np.isfinite(training.rows[0]["grad_norm"])
    assert_same_arrays(training.policy().weights(), training.network.weights())


def test_stored_jobs_and_the_options_of_mlp_keep_it_on_a_grid():
    spec = load_spec({"env": LAVA, "network": {"layers": 3}})
    assert spec.network.name == "mlp" and spec.network.normalize
    assert stored_spec(spec.to_dict()) == spec


def awkward(name, network=None, **options):
    known = agent_section(name).model_fields
    algorithm = {k: v for k, v in (SMALLEST | {"rollout": 4, "batch": 8}).items() if k in known}
    network = {"name": "idea:Awkward", **(network or {})}
    algorithm |= {"name": name} | options
    return Training({"id": LAVA, "max_episode_steps": 5}, algorithm, network)


@pytest.mark.parametrize(
    ("name", "network", "options"),
    [
        ("ppo", {"core": "lstm", "dropout": 0.1, "normalize": True}, {"rnd": {"batch": 4}}),
        ("ppo", {}, {"losses": "idea:steady", "diayn": {"batch": 4}}),
        *((name, {}, {}) for name in ("dqn", "es", "reptile", "trpo", "ppg", "daac", "impala")),
    ],
)
def test_awkward_code_trains_resumes_and_plays_with_every_agent(idea, name, network, options):
    training, resumed = (awkward(name, network, **options) for _ in range(2))
    before = training.network.weights()
    resumed.agent.load_state(training.run(1).agent.state())
    if (experience := training.agent.experience()) is not None:
        resumed.agent.load_experience(experience)
    unrolls = training.play()
    training.learn(unrolls), resumed.trainer.learn(unrolls, 1, 0.0)
    assert_same_arrays(resumed.agent.state(), training.agent.state())
    training.run(1)
    after = {k.removeprefix("encoder.0.module."): v for k, v in training.policy().weights().items()}
    moved = {k for k, v in after.items() if (v != before.get(f"encoder.0.module.{k}", v)).any()}
    assert "first.weight" in moved and not moved & {"frozen.weight", "order"}
    assert name == "es" or ("norm.running_mean" in moved and "unused.weight" not in moved)
    if name == "reptile":
        names = dict(training.network.named_parameters())
        shared = dict(zip(names, training.agent._shared, strict=True))
        assert (after["twin.weight"] == shared["encoder.0.module.tied.weight"].numpy()).all()


def test_a_policy_acts_in_eval_mode_and_can_adapt(idea):
    training = awkward("ppo").run(2)
    arrays, policy = training.play()[0].arrays, training.policy()
    stacks = arrays["frames"][arrays["stacks"][:, :-1].reshape(-1, 1)]
    plain = load("idea:Awkward")({"image": (3, 7, 7)}).eval()
    plain.load_state_dict(training.network.encoder[0].module.state_dict())
    image = torch.tensor(stacks[:, 0, -147:]).view(-1, 7, 7, 3).permute(0, 3, 1, 2).contiguous()
    with torch.no_grad():
        logits, values = training.network.heads(plain({"image": image}))
        torch.testing.assert_close(deepcopy(training.network)(torch.tensor(stacks))[0], logits)
    np.testing.assert_allclose(policy.logits(stacks[:, 0]), logits, atol=1e-6)
    np.testing.assert_allclose(arrays["values"].ravel(), values, atol=1e-5)
    settings = PlaySettings(adapt=1)
    adapted = adapt(training.policy_file(), training.task.spec.env, 3, settings, lambda: None)
    counts = [p.weights()["encoder.0.module.norm.num_batches_tracked"] for p in (policy, adapted)]
    assert counts == [4, 6]


def test_curls_keys_follow_the_running_statistics(idea):
    algorithm = {"envs": 2, "rollout": 4, "epochs": 1, "minibatches": 1, "curl": {"batch": 4}}
    training = Training(showing("image"), algorithm, "idea:maps").run(1)
    before = training.network.encoder[0].module[1].running_mean.clone()
    keys = training.run(1).agent.layers["curl"].keys
    assert before.any() and keys[0].module[1].running_mean.equal(before) and not keys.training


@pytest.mark.slow
def test_the_grid_network_learns_minigrid_at_least_as_well_as_mlp():
    def score(network):
        return np.concatenate(Training(LAVA, {"envs": 16}, network).run(19).returns[-4:]).mean()

    assert score("grid") >= score("mlp") > 0.1


@pytest.mark.slow
def test_a_job_exports_and_its_file_is_all_that_is_needed(tmp_path):
    import onnxruntime
    from ray.rllib.core.rl_module import RLModule

    from levelfleet.exporting.onnx_model import onnx_model
    from levelfleet.exporting.rl_module import write_rl_module

    (code := tmp_path / "idea.py").write_text(IDEA)
    algorithm = {"envs": 2, "rollout": 8, "epochs": 1, "minibatches": 2}
    spec = {"code": str(code), "env": LAVA, "network": "idea:Awkward", "algorithm": algorithm}
    path = Path(run_serial(spec | {"steps": 32}, tmp_path / "home").policy)
    code.unlink()
    frames = roll_out(make_task(LAVA))[0].arrays["frames"][:3]
    logits, file = load_policy(path, trust_code=True).logits(frames), path.read_bytes()
    with running(None):
        session = onnxruntime.InferenceSession(onnx_model(file))
        write_rl_module(file, 0, tmp_path / "module")
    image = frames[:, -147:].reshape(-1, 7, 7, 3).astype(np.uint8)
    inputs = {"obs.image": image, "obs.direction": frames[:, :4].argmax(axis=1)}
    np.testing.assert_allclose(session.run(["logits"], inputs)[0], logits, atol=1e-5)
    module = RLModule.from_checkpoint(str(tmp_path / "module"))
    found = module.forward_inference({"obs": torch.tensor(frames)})
    np.testing.assert_allclose(found["action_dist_inputs"], logits, atol=1e-5)
