import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from levelfleet import BadInput, load_policy
from levelfleet.core.formats.policy import POLICY_FORMAT
from levelfleet.core.formats.tensors import DamagedFile, TensorFormat
from levelfleet.policies.file import policy_from_bytes
from tests.helpers import (
    assert_same_arrays,
    joined,
    make_network,
    make_task,
    one_torch_thread,  # noqa: F401
    roll_out,
)

FRAMES = np.random.default_rng(0).integers(256, size=(8, 64, 64, 3), dtype=np.uint8)


def save(folder, task):
    network, path = make_network(task, seed=3), folder / "policy.safetensors"
    if network.spec.center:
        network.center_on(torch.tensor(FRAMES[:, None]))
    path.write_bytes(task.policy_file(network.weights(), 0))
    return network, path


def spy_on(policy):
    seen = []
    step = policy.step
    policy.step = lambda stacks, *rest: seen.append(stacks.numpy()) or step(stacks, *rest)
    return seen


@pytest.mark.parametrize(
    "network", ["mlp", {"name": "nature", "center": True}, {"name": "impala", "width": 2}], ids=str
)
def test_a_loaded_policy_acts_as_its_network_did(tmp_path, network):
    network, path = save(tmp_path, make_task("procgen/maze", network=network))
    policy = load_policy(path)
    assert_same_arrays(policy.network.weights(), network.weights())
    assert {array.dtype.name for array in safetensors.numpy.load_file(path).values()} == {"float32"}
    expected = network(torch.tensor(FRAMES[:, None]))[0].argmax(dim=1).tolist()
    assert policy.act(FRAMES, greedy=True).tolist() == expected
    assert policy.act({"rgb": FRAMES[::-1]}, greedy=True).tolist() == expected[::-1]
    assert np.array_equal(*(load_policy(path, seed=1).act(FRAMES) for _ in range(2)))


def test_sampled_actions_follow_the_softmax():
    network = make_network(task := make_task("gym/MountainCar-v0"))
    network.policy.weight.data.zero_()
    network.policy.bias.data = torch.tensor([0.1, 0.2, 0.7]).log() + 3
    policy = policy_from_bytes(task.policy_file(network.weights(), 0), seed=0)
    shares = np.bincount(policy.act(np.zeros((20_000, 2)))) / 20_000
    np.testing.assert_allclose(shares, [0.1, 0.2, 0.7], atol=0.01)


def test_a_policy_stacks_frames_as_training_did(tmp_path):
    task = make_task({"id": "gym/CartPole-v1", "frame_stack": 3}, rollout=80)
    played, policy = joined(roll_out(task)), load_policy(save(tmp_path, task)[1])
    seen = spy_on(policy)
    assert (played["first"][0] != played["first"][1]).any()
    for t in range(81):
        policy.act(played["seen"][:, t, -1], first=played["first"][:, t] if t else None)
    assert np.array_equal(np.stack(seen, axis=1), played["seen"])
    with pytest.raises(BadInput, match="reset"):
        policy.act(np.ones((3, 4)))
    with pytest.raises(BadInput, match="NaN"):
        policy.act(np.full((2, 4), np.nan))
    policy.reset()
    policy.act(np.ones((3, 4)))
    assert not seen[-1][:, :2].any()


def test_an_atari_policy_takes_ale_stacks(tmp_path):
    from ale_py.vector_env import AtariVectorEnv

    task = make_task({"id": "atari/pong", "levels": [5]}, slots=1, rollout=6, network="nature")
    played, policy = joined(roll_out(task)), load_policy(save(tmp_path, task)[1])
    seen, stock = spy_on(policy), AtariVectorEnv("pong", 1, num_threads=1)
    policy.act(stock.reset(seed=5)[0])
    for actions in played["actions"].T:
        policy.act(stock.step(actions)[0])
    assert np.array_equal(np.stack(seen, axis=1), played["seen"])


@pytest.mark.parametrize(
    ("frames", "first"),
    [
        (FRAMES[0], None),
        (FRAMES / 255, None),
        (FRAMES[:0], None),
        (FRAMES.transpose(0, 3, 1, 2), None),
        ([FRAMES[0], FRAMES[0, :5]], None),
        (None, None),
        (FRAMES, [True]),
    ],
)
def test_bad_frames_are_refused(tmp_path, frames, first):
    policy = load_policy(save(tmp_path, make_task("procgen/maze"))[1])
    with pytest.raises(BadInput, match="frames"):
        policy.act(frames, first=first)


def resigned(data, **changes):
    header, weights = POLICY_FORMAT.loads(data)
    return POLICY_FORMAT.dumps(header | changes, weights)


BAD_FILES = {
    "empty": (lambda data: b"", "not a whole"),
    "cut short": (lambda data: data[:-1], "not a whole"),
    "altered weight": (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
    "altered dtype": (lambda data: data.replace(b'"F32"', b'"I32"', 1), "checksum"),
    "altered header": (lambda data: data.replace(b"CartPole", b"CartPolo"), "checksum"),
    "foreign": (lambda data: safetensors.numpy.save({"w": np.ones(2)}), "not a whole"),
    "bfloat16": (lambda data: safetensors.torch.save({"w": torch.ones(2).bfloat16()}), "not a"),
    "checkpoint": (lambda data: TensorFormat("checkpoint", 1).dumps({}, {}), "a checkpoint file"),
    "newer": (lambda data: TensorFormat("policy", 2).dumps({}, {}), "upgrade"),
    "wrong stack": (lambda data: resigned(data, frame_stack=2), "header"),
    "wrong env": (lambda data: resigned(data, env={"id": 1}), "header"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_damaged_and_foreign_files_are_named_and_refused(tmp_path, kind):
    damage, words = BAD_FILES[kind]
    path = save(tmp_path, make_task("gym/CartPole-v1"))[1]
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(BadInput, match=rf"policy\.safetensors: .*{words}"):
        load_policy(path)


@pytest.mark.parametrize("path", ["missing.safetensors", ".", "a\0b", "~no-such-user/policy"])
def test_an_unreadable_path_is_bad_input(path):
    with pytest.raises(BadInput, match="cannot read"):
        load_policy(path)


def test_no_flipped_bit_changes_what_a_tensor_file_holds():
    file, arrays = TensorFormat("test", 1), {"a": np.arange(6, dtype=np.int32).reshape(2, 3)}
    data = file.dumps({"steps": 3}, arrays)
    for index, bit in np.ndindex(len(data), 8):
        damaged = bytearray(data)
        damaged[index] ^= 1 << bit
        try:
            header, loaded = file.loads(bytes(damaged))
        except (DamagedFile, BadInput):
            continue
        assert header["steps"] == 3
        assert_same_arrays(loaded, arrays)
