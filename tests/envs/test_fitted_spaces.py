"""A network follows the bounds of an env's spaces, and finds its images in any layout."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

from levelfleet import SpecError, load_spec
from levelfleet.exporting.onnx_model import onnx_model
from tests.helpers import one_torch_thread  # noqa: F401
from tests.toys import Training
from tests.written_envs import registered

BRIEF = {"envs": 2, "rollout": 4, "epochs": 1, "minibatches": 1}
QUICK = {"envs": 16, "rollout": 8, "epochs": 4, "minibatches": 2, "learning_rate": 3e-3}
TWO = Discrete(2)


def one_step(observations, actions=TWO, show=None, pay=lambda hidden, action: 0.0):
    class OneStep(gymnasium.Env):
        observation_space, action_space = observations, actions

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.hidden = self.np_random.integers(4)
            return show(self.hidden) if show else observations.sample(), {}

        def step(self, action):
            return None, pay(self.hidden, action), True, False, {}

    return registered(OneStep)


def test_a_policy_starts_centred_on_its_box_and_finds_the_best_action():
    def pay(hidden, action):
        return -abs(action[0] - 27) / 7

    actions = Box(np.float32([16, 5, -np.inf]), np.float32([30, np.inf, np.inf]))
    training = Training(one_step(Box(0, 1, (1,)), actions, pay=pay), QUICK)
    means, log_deviations = np.split(training.policy().logits(np.zeros((1, 1)))[0], 2)
    assert means == pytest.approx([23, 6, 0], abs=0.1)
    assert np.exp(log_deviations) == pytest.approx([7, 1, 1])
    chosen = training.run(15).policy().act(np.zeros((1, 1)), greedy=True)
    assert chosen[0, 0] == pytest.approx(27, abs=1.5)


@pytest.mark.parametrize(
    ("low", "high", "dtype"), [(0, 1, np.uint8), (0, 1e-3, np.float64), (1000, 1001, np.int64)]
)
def test_flags_are_learnt_whatever_their_type_and_their_bounds(low, high, dtype):
    def show(hidden):
        return np.where(np.arange(4) == hidden, high, low).astype(dtype)

    env = one_step(Box(low, high, (4,), dtype), Discrete(4), show, lambda h, a: float(h == a))
    assert Training(env, QUICK).run(10, until=0.9).score >= 0.9


@pytest.mark.parametrize(
    ("space", "ends"),
    [
        (Box(0, 255, (2,), np.uint8), [0, 1]),
        (Box(16, 30, (2,)), [-1, 1]),
        (Box(0, 255, (36, 36, 3)), [0, 1]),
        (Box(0, 65535, (36, 36), np.uint16), [0, 1]),
        (Box(0, 1, (2, 36, 36), np.uint8), [0, 1]),
        (Box(-1e10, 1e10, (2,)), [-1e10, 1e10]),
    ],
    ids=str,
)
def test_the_bounds_become_those_of_the_networks_input(space, ends):
    network = Training(one_step(space), BRIEF).network
    frames = np.stack([space.low, space.high]).astype(network.spaces.frame_dtype)
    for inputs, end in zip(network.scaled(torch.tensor(frames)[:, None]), ends, strict=True):
        assert inputs.numpy() == pytest.approx(end)


def test_loose_bounds_bring_running_normalisation():
    specs = (load_spec({"env": one_step(Box(-end, end, (2,)))}) for end in (1, 1e4))
    assert [spec.network.normalize for spec in specs] == [False, True]


LAYOUTS = {
    (40, 48, 3): lambda frame: frame.transpose(2, 0, 1),
    (3, 40, 48): lambda frame: frame,
    (40, 48): lambda frame: frame[None],
    (2, 40, 48, 3): lambda frame: frame.transpose(0, 3, 1, 2).reshape(6, 40, 48),
    (2, 3, 40, 48): lambda frame: frame.reshape(6, 40, 48),
}


@pytest.mark.parametrize("shape", LAYOUTS, ids=str)
def test_images_of_any_layout_reach_convolutions_as_planes(shape):
    space = Box(0, 255, shape, np.uint8, seed=0)
    env = {"id": one_step(space), "frame_stack": 2}
    training = Training(env, BRIEF | {"drac": True, "curl": True, "rnd": True}).run(1)
    stack = [space.sample() for _ in range(2)]
    planes = np.concatenate(list(map(LAYOUTS[shape], stack))) / 255
    stacks = torch.tensor(np.array([stack]))
    assert training.network.spec.name == "nature"
    assert np.allclose(training.network.scaled(stacks)[0], planes)
    pooled = Training(env, BRIEF, {"name": "mlp", "pool": 4}).run(1).network.scaled(stacks)[0]
    assert np.allclose(pooled, planes.reshape(-1, 10, 4, 12, 4).mean(axis=(2, 4)))


def test_pooling_is_refused_where_there_is_no_image():
    with pytest.raises(SpecError, match=r"network\.pool: has no effect"):
        load_spec({"env": "gym/CartPole-v1", "network": {"name": "mlp", "pool": 2}})


@pytest.mark.parametrize(
    "space",
    [
        Box(0, 255, (3, 40, 40), np.uint8),
        Dict(
            depth=Box(0, 9, (40, 40), np.float64), flags=Box(0, 1, (3,), np.int8), key=Discrete(3)
        ),
    ],
    ids=["planes", "fields"],
)
def test_an_exported_model_takes_what_act_takes(space):
    training = Training(one_step(space, Box(16, 30, (2,))), BRIEF).run(1)
    assert training.network.spec.name == "nature"
    batch = gymnasium.vector.utils.batch_space(space, 3).sample()
    feed = {f"obs.{k}": v for k, v in batch.items()} if isinstance(batch, dict) else {"obs": batch}
    actions, _ = onnxruntime.InferenceSession(onnx_model(training.policy_file())).run(None, feed)
    assert actions == pytest.approx(training.policy().act(batch, greedy=True), abs=1e-3)
