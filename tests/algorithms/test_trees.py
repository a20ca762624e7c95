"""`tree_a2c`: its maths against loops and scikit-learn, and its policy wherever it is played."""

import subprocess
import sys

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from sklearn.tree import DecisionTreeRegressor

from levelfleet import BadInput, SpecError, load_policy, load_spec, run_serial
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.tree_a2c.agent import search_step
from levelfleet.algorithms.tree_a2c.fitting import Booster, as_arrays
from levelfleet.algorithms.tree_a2c.forest import Forest
from levelfleet.client.serial import SerialRunner
from levelfleet.core.episodes import PlaySettings, Start
from levelfleet.core.masks import frames_in, masks_in
from levelfleet.exporting.onnx_model import onnx_model
from levelfleet.exporting.video import play_clip
from levelfleet.policies.file import policy_from_bytes
from levelfleet.policies.playing import play
from levelfleet.store.home import Home
from tests.helpers import assert_same_arrays, one_torch_thread  # noqa: F401
from tests.masked import dials, doors
from tests.toys import Training

POLE = "gym/CartPole-v1"
SMALL = {"name": "tree_a2c", "envs": 4, "rollout": 16, "trees": 3, "min_leaf": 4}


def small(env=POLE, **options):
    return Training(env, SMALL | options)


def forest_of(arrays, depth):
    forest = Forest(depth, arrays["leaves"].shape[-1])
    forest.extend(arrays)
    return lambda inputs: forest(torch.tensor(inputs, dtype=torch.float32)).numpy()


def outputs(policy, batch):
    """The logits and the value of each step, in float64."""
    stacks = torch.from_numpy(batch.stacks_of(batch.observations[:, :-1].ravel()))
    inputs = policy.inputs(stacks)
    return policy.masked(policy.actor(inputs), stacks).double(), policy.critic(inputs)[:, 0]


@pytest.mark.parametrize(("depth", "min_leaf", "width"), [(1, 1, 1), (3, 60, 4), (6, 9, 2)])
def test_the_arrays_predict_as_scikit_learn_does(depth, min_leaf, width):
    rng = np.random.default_rng(depth)
    inputs, targets = rng.normal(size=(200, 5)).astype(np.float32), rng.normal(size=(200, width))
    tree = DecisionTreeRegressor(max_depth=depth, min_samples_leaf=min_leaf).fit(inputs, targets)
    assert depth == 1 or tree.get_n_leaves() < 2**depth  # some branches need padding
    edges = tree.tree_.threshold.astype(np.float32)[:, None].repeat(5, axis=1)
    tried = np.concatenate([inputs, edges, *(np.nextafter(edges, end) for end in (-99, 99))])
    forest = forest_of({k: v[None] for k, v in as_arrays(tree.tree_, depth).items()}, depth)
    assert np.array_equal(forest(tried), np.float32(tree.predict(tried)).reshape(-1, width))


def test_a_threshold_between_neighbouring_floats_still_parts_them():
    low = np.nextafter(np.float32(1000), np.float32(2000))  # odd, so the middle would round up
    inputs = np.float32([[low], [np.nextafter(low, np.float32(2000))]])
    tree = DecisionTreeRegressor().fit(inputs, [0, 1]).tree_
    assert np.float32(tree.threshold[0]) == inputs[1, 0]
    forest = forest_of({k: v[None] for k, v in as_arrays(tree, 2).items()}, 2)
    assert forest(inputs).tolist() == [[0], [1]]


def test_a_large_forest_is_the_sum_of_its_trees():
    rng, count = np.random.default_rng(0), 2100
    features, thresholds = rng.integers(4, size=(count, 3)), rng.normal(size=(count, 3))
    leaves, inputs = rng.normal(size=(count, 4, 2)), rng.normal(size=(3, 4))
    expected = np.zeros((3, 2))
    for row, tree in np.ndindex(3, count):
        right = int(inputs[row, features[tree, 0]] > thresholds[tree, 0])
        again = int(inputs[row, features[tree, 1 + right]] > thresholds[tree, 1 + right])
        expected[row] += leaves[tree, 2 * right + again]
    forest = forest_of({"features": features, "thresholds": thresholds, "leaves": leaves}, 2)
    assert forest(inputs) == pytest.approx(expected, abs=1e-3)


def boosted(inputs, targets, spec):
    total = np.zeros(targets.shape)
    for _ in range(spec.trees):
        tree = DecisionTreeRegressor(max_depth=spec.depth, min_samples_leaf=spec.min_leaf)
        total += spec.shrinkage * tree.fit(inputs, targets - total).predict(inputs)
    return total


def test_still_inputs_are_passed_over_and_keep_their_numbers():
    rng = np.random.default_rng(0)
    inputs, targets = np.ones((64, 200), np.float32), rng.normal(size=(64, 2))
    inputs[:, 150] = rng.normal(size=64)
    spec = load_spec({"env": POLE, "algorithm": SMALL | {"feature_share": 0.01}}).algorithm
    arrays, total = Booster(spec, inputs, rng, lambda: None).fit(targets)
    assert total == pytest.approx(boosted(inputs, targets, spec))
    assert forest_of(arrays, spec.depth)(inputs) == pytest.approx(total, abs=1e-6)


def test_an_update_is_that_of_a_naive_loop():
    training = small({"id": POLE, "max_episode_steps": 12}, reward="raw", rollout=32, min_leaf=12)
    agent, spec = training.run(2).agent, training.agent.spec
    batch, policy, step = Batch(unrolls := training.play()), agent.policy, agent.step_size
    ended, cut = batch["first"][:, 1:], batch["truncated"]
    assert cut.any() and (ended & ~cut).any()

    def value(observation):
        return policy.critic(torch.from_numpy(batch.stacks_of([observation])[:, 0])).item()

    finals = dict(zip(map(tuple, np.argwhere(cut)), batch.final_observations, strict=True))
    advantages, errors = np.zeros((2, 4, 32))
    for env in range(4):
        advantage, target = 0.0, value(batch.observations[env, -1])
        for time in reversed(range(32)):
            here, ahead = (value(batch.observations[env, time + i]) for i in (0, 1))
            if ended[env, time]:
                ahead = target = value(finals[env, time]) if cut[env, time] else 0.0
                advantage = 0.0
            advantage = 1 + 0.99 * ahead - here + 0.99 * 0.95 * advantage
            target = 1 + 0.99 * target
            advantages[env, time], errors[env, time] = advantage, target - here
    logits, values = outputs(policy, batch)
    chances, inputs = logits.softmax(1).numpy(), batch.stacks_of(batch.observations[:, :-1])
    gradient = advantages.reshape(-1, 1) * (np.eye(2)[batch["actions"].ravel()] - chances)
    direction = boosted(inputs := inputs.reshape(-1, 4), gradient, spec)

    def kl(step):
        moved = chances * np.exp(step * direction)
        return np.mean(np.sum(chances * np.log(chances * moved.sum(1, keepdims=True) / moved), 1))

    while kl(step) <= 0.045:
        step *= 1.25
    while kl(step) > 0.045:
        step /= 1.25
    row = training.learn(unrolls)
    new_logits, new_values = outputs(policy, batch)
    assert (row["step_size"], row["approx_kl"]) == pytest.approx((step, kl(step)), rel=1e-4)
    assert (new_logits - logits).numpy() == pytest.approx(step * direction, abs=1e-4)
    fitted = boosted(inputs, errors.ravel(), spec)
    assert (new_values - values).numpy() == pytest.approx(fitted, abs=1e-4)


@pytest.mark.parametrize(
    "env", [POLE, doors(), dials(masks="tuple")], ids=["plain", "masks", "dials"]
)
def test_an_update_fills_its_kl_and_no_more(env):
    training = small(env, target_kl=0.01)
    policy = training.agent.policy
    for _ in range(4):
        batch = Batch(unrolls := training.play())
        before = outputs(policy, batch)[0]
        training.learn(unrolls)
        kl = policy.distribution.kl(before, outputs(policy, batch)[0]).mean()
        assert 0.015 / 2 < kl <= 0.015 + 1e-6


def test_a_batch_with_no_advantage_adds_nothing():
    training = small({"id": "gym/Lock-v0", "options": {"length": 20}}).run(2)
    assert training.agent.policy.actor.size == training.agent.policy.critic.size == 0
    assert not training.policy().logits(np.arange(3)).any()


def test_tiny_advantages_are_not_blown_up_to_the_whole_kl():
    row = small(reward="raw", reward_scale=1e-6).run(1).rows[0]
    assert row["step_size"] == 1000 and row["approx_kl"] < 1e-5


def test_the_search_ends_from_any_start():
    assert search_step(lambda step: 0.0, 0.1, 0.01, 1000) == 0
    for start, curvature in [(1e-30, 1), (1e9, 1), (0.1, 1e60)]:
        step = search_step(lambda step, c=curvature: c * step**2, start, 0.01, 1000)
        assert 0.01 / 1.25**2 <= curvature * step**2 <= 0.01


def test_images_are_pooled_and_the_other_parts_kept():
    training = small({"id": "gym/Panel-v0", "frame_stack": 2}, pool=5)
    policy, rng = training.agent.policy, np.random.default_rng(0)
    stacks = rng.integers(256, size=(3, 2, *policy.spaces.frame_shape)).astype(np.float32)
    expected, end = [], 0
    for part in policy.spaces.parts:
        values = stacks[..., end : (end := end + part.size)]
        if part.name == "picture":
            values = values.reshape(3, 2, 36, 36)[..., :35, :35].reshape(3, 2, 7, 5, 7, 5)
            values = values.sum(axis=(3, 5))
        expected.append(values.reshape(3, -1))
    assert np.array_equal(policy.inputs(torch.from_numpy(stacks)), np.hstack(expected))


ENVS = {
    "masks": doors(image=True),
    "atari": "atari/pong",
    "procgen": "procgen/bigfish",
    "choices": dials(),
    "fields": "gym/Panel-v0",
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "masks" else pytest.mark.slow) for n in ENVS]
)
def test_its_file_and_its_export_act_as_it_did_in_training(name):
    training = small(ENVS[name], novelty=1, **{"rollout": 64} if name == "atari" else {}).run(2)
    policy, batch = training.policy(), Batch(training.play())
    spaces, stacks = policy.spaces, batch.stacks_of(batch.observations[:, :-1].ravel())
    logits = policy.encode(torch.from_numpy(stacks))
    log_probs = policy.distribution.log_prob(
        logits, torch.tensor(batch["actions"]).flatten(0, 1).long()
    )
    assert log_probs.numpy() == pytest.approx(batch["log_probs"].ravel(), abs=1e-5)
    assert len(logits.unique(dim=0)) > 1

    session = onnxruntime.InferenceSession(onnx_model(training.policy_file()))
    frames = frames_in(spaces, stacks)
    given = [frames[..., 0] if policy.env_stacks else frames[:, 0]]
    if spaces.fields:
        ends = np.cumsum([part.size for part in spaces.parts])[:-1]
        given = [
            each.argmax(axis=1) + part.first_class
            if part.classes
            else each.reshape(-1, *part.shape)
            for part, each in zip(spaces.parts, np.split(frames[:, 0], ends, axis=1), strict=True)
        ]
        given = [each.astype(dtype) for each, dtype in zip(given, spaces.dtypes, strict=True)]
    given += [masks_in(spaces, stacks[:, 0])] if spaces.mask else []
    names = [each.name for each in session.get_inputs()]
    actions, exported = session.run(["action", "logits"], dict(zip(names, given, strict=True)))
    assert exported == pytest.approx(logits.numpy(), abs=1e-5)
    assert np.array_equal(actions, policy.for_env(policy.distribution.sample(logits, 0)))


@pytest.mark.slow
def test_a_forest_without_trees_exports():
    session = onnxruntime.InferenceSession(onnx_model(small().policy_file()))
    (logits,) = session.run(["logits"], {"obs": np.ones((3, 4), np.float32)})
    assert logits.tolist() == [[0, 0]] * 3


def test_the_preset_learns_cartpole_and_plays_alike_everywhere():
    training = Training(POLE, "tree_a2c").run(16)
    starts = [Start(seed, 0) for seed in range(8)]
    played = play(training.policy(), training.task.spec.env, starts, PlaySettings())
    assert np.mean([result.raw_return for result, _ in played]) > 150

    env, greedy = training.task.spec.env, PlaySettings(greedy=True)
    ((_, replay),) = play(training.policy(), env, starts[:1], greedy, record=True)
    filmed = play_clip(training.policy_file(), env, starts[0], greedy, 500).actions
    pole, policy, actions = gymnasium.make("CartPole-v1"), training.policy(), []
    frame = pole.reset(seed=0)[0]
    for _ in filmed:
        actions += policy.act(frame[None], greedy=True).tolist()
        frame = pole.step(actions[-1])[0]
    assert actions == list(filmed) == list(replay["actions"]) and set(actions) == {0, 1}


@pytest.mark.parametrize("image", [False, True])
def test_it_learns_among_masked_actions(image):
    training = small(doors(image=image), rollout=48).run(40, until=2.85)
    assert np.mean(training.returns[0]) < 2.2 and training.score >= 2.85


@pytest.mark.slow
def test_the_atari_preset_fills_its_kl_on_sparse_rewards():
    (row,) = Training("atari/pong", "tree_a2c").run(1).rows
    assert row["trees"] == 16 and 0.007 < row["approx_kl"] <= 0.015


def test_a_larger_budget_grows_the_forest_as_one_run_would(tmp_path):
    spec = {"env": {"id": "procgen/maze", "levels": "0-3"}, "algorithm": SMALL | {"novelty": 1}}
    whole, half = (run_serial(spec | {"steps": steps}, tmp_path) for steps in (256, 128))
    assert load_policy(half.policy).actor.size == 6
    with SerialRunner.open(Home(tmp_path)) as runner:
        with pytest.raises(SpecError, match=r"algorithm\.depth"):
            runner.resume(half.id, {"steps": 256, "algorithm.depth": 4})
        runner.resume(half.id, {"steps": 256})
        runner.run(half.id, print)
    assert load_policy(half.policy).actor.size == 12
    assert_same_arrays(*(load_policy(status.policy).weights() for status in (whole, half)))


def test_it_starts_only_from_a_forest_of_its_shape(tmp_path):
    spec = {"env": POLE, "algorithm": SMALL, "steps": 64}
    ppo = {"name": "ppo", "envs": 4, "rollout": 16}
    trees, network = (run_serial(spec | {"algorithm": a}, tmp_path) for a in (SMALL, ppo))
    grown = load_policy(run_serial(spec | {"init_from": trees.id}, tmp_path).policy).weights()
    assert_same_arrays({k: v[:3] for k, v in grown.items()}, load_policy(trees.policy).weights())
    assert len(grown["critic/leaves"]) == 6
    for source, algorithm, message in [
        (network, SMALL, "a policy of ppo, which tree_a2c cannot start from"),
        (trees, ppo, "a policy of tree_a2c, which ppo cannot start from"),
        (trees, SMALL | {"depth": 4}, "algorithm.depth: 3, and this one has 4"),
    ]:
        with pytest.raises(SpecError, match=message):
            run_serial(spec | {"init_from": source.id, "algorithm": algorithm}, tmp_path)
    with pytest.raises(SpecError, match="cannot go on from tree_a2c"):
        run_serial({"kind": "evaluate", "env": POLE, "policy": trees.id, "adapt": 1}, tmp_path)


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"env": "gym/Pendulum-v1"}, {}, "algorithm.name: tree_a2c needs discrete actions"),
        ({"network": {"core": "gru"}}, {}, "network: tree_a2c has none"),
        ({"resources": {"learners": 2}}, {}, "resources.learners: with tree_a2c it must be 1"),
        ({"resources": {"device": "cuda"}}, {}, "resources.device: with tree_a2c it must be cpu"),
        ({"precision": "bfloat16"}, {}, "precision: with tree_a2c it must be float32"),
        ({"sampler": "plr"}, {}, "sampler.name: with tree_a2c it must be uniform"),
        ({}, {"rnd": True}, "algorithm.rnd: unknown key"),
        ({}, {"overlap": True}, "algorithm.overlap: tree_a2c cannot take it"),
        ({}, {"epsilon": 0.1}, "algorithm.epsilon: tree_a2c cannot take it"),
        ({}, {"pool": 2}, "algorithm.pool: the observation has no image"),
        ({}, {"min_leaf": 513}, "algorithm.min_leaf: no tree could split an update of 1,024"),
    ],
)
def test_it_refuses_what_cannot_work(fields, options, message):
    with pytest.raises(SpecError, match=f"^{message}"):
        load_spec({"env": POLE, "algorithm": {"name": "tree_a2c"} | options} | fields)


def test_the_stated_size_is_that_of_the_arrays():
    training = Training(POLE, SMALL, steps=128).run(2)
    held = sum(array.nbytes for array in training.agent.acting_weights().values())
    assert training.agent.spec.policy_bytes(training.task.spec) == held
    (warning,) = load_spec({"env": POLE, "algorithm": "tree_a2c", "steps": 10_240_000}).warnings()
    assert "80,000 trees each, 21 MB in all" in warning


def test_a_file_whose_arrays_do_not_fit_is_refused():
    training = small().run(1)
    weights = training.agent.acting_weights()
    for name, array in [("leaves", np.s_[1:]), ("thresholds", np.s_[:, 1:])]:
        wrong = weights | {f"actor/{name}": weights[f"actor/{name}"][array]}
        with pytest.raises(BadInput, match="does not describe its weights"):
            policy_from_bytes(training.task.policy_file(wrong, 0))


@pytest.mark.slow
def test_its_policy_plays_without_scikit_learn(tmp_path):
    (path := tmp_path / "policy.safetensors").write_bytes(small().run(1).policy_file())
    program = (
        "import sys, numpy, levelfleet; sys.modules['sklearn'] = None\n"
        "levelfleet.load_policy(sys.argv[1]).act(numpy.zeros((1, 4), 'float32'))"
    )
    subprocess.run([sys.executable, "-c", program, path], check=True)
