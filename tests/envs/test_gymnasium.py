"""Any Gymnasium env: its spaces, options and info, and MiniGrid's levels."""

import gymnasium
import numpy as np
import pytest
import torch
from torch.distributions import Independent, Normal, kl_divergence

from levelfleet import BadInput, gymnasium_env, load_policy, load_replays, run_serial
from levelfleet.algorithms.batch import Batch
from levelfleet.envs.gym.lava import LavaField
from levelfleet.policies.networks.distributions import Gaussian
from tests.cluster.helpers import metrics
from tests.helpers import one_torch_thread  # noqa: F401
from tests.toys import Training

LAVA = {"id": "gym/MiniGrid-LavaField-v0", "options": {"size": 5, "density": 0.3}, "levels": "0-1"}
PPO = {"envs": 8, "rollout": 16, "minibatches": 2, "learning_rate": 3e-3}


def test_a_policy_takes_a_list_of_the_flat_observations_of_gymnasium_env(tmp_path):
    spec = {"env": "Blackjack-v1", "algorithm": {"envs": 2, "rollout": 8}, "steps": 16}
    policy = load_policy(run_serial(spec, tmp_path).policy)
    ours = gymnasium_env("Blackjack-v1", wrappers=gymnasium.wrappers.RecordEpisodeStatistics)
    flat, _ = ours.reset(options={"level": 3})
    theirs, _ = gymnasium.make("Blackjack-v1").reset(seed=3)
    assert np.array_equal(policy.logits([flat]), policy.logits([theirs]))


def test_the_gaussian_equals_torchs():
    torch.manual_seed(0)
    old, new, actions = torch.randn(5, 6), torch.randn(5, 6), torch.randn(5, 3)
    p, q = (Independent(Normal(each[:, :3], each[:, 3:].exp()), 1) for each in (old, new))
    ours = (*Gaussian().log_prob_and_entropy(old, actions), Gaussian().kl(old, new))
    torch.testing.assert_close(ours, (p.log_prob(actions), p.entropy(), kl_divergence(p, q)))
    noise = torch.tensor(Gaussian().draw_noise(np.random.default_rng(0), (9000, 1)))
    drawn = Gaussian().sample(torch.tensor([3, np.log(2)]), noise).numpy()
    assert (drawn.mean(), drawn.std()) == pytest.approx((3, 2), abs=0.06)


def test_normalisation_follows_every_observation_and_is_saved_with_the_policy():
    training, seen = Training("gym/Pendulum-v1", PPO | {"epochs": 1, "minibatches": 1}), []
    for _ in range(3):
        row = training.learn(unrolls := training.play())
        assert row["approx_kl"] < 1e-9  # the learner saw them as the actors did
        seen.append((batch := Batch(unrolls)).stacks_of(batch.observations[:, :-1].ravel()))
    policy, seen = training.policy(), np.concatenate(seen)
    expected = (seen - seen.mean(axis=0)) / seen.std(axis=0)
    for _ in range(2):  # acting does not move it
        np.testing.assert_allclose(policy.network.prepare(torch.tensor(seen)), expected, atol=1e-4)
        actions = policy.act(seen[:, 0])
    assert actions.shape == (384, 1) and actions.dtype == np.float32 and abs(actions).max() == 2


def test_a_dict_of_an_image_and_vectors_is_learnt_and_taken_as_the_env_gives_it():
    training = Training("gym/Panel-v0", PPO | {"learning_rate": 1e-3}, {"hidden": 32})
    assert training.task.spec.network.name == "nature"
    policy = training.run(60, until=0.95).policy()
    envs = gymnasium.make_vec("Panel-v0", 16)
    batched = envs.reset(seed=0)[0]
    actions = policy.act(batched, greedy=True)
    assert (
        policy.act([env.unwrapped.view() for env in envs.envs], True).tolist() == actions.tolist()
    )
    assert envs.step(actions)[1].all()
    with pytest.raises(BadInput, match="dials"):
        policy.act({"picture": batched["picture"]})


def test_info_is_logged_and_continuous_replays_can_be_cloned(tmp_path):
    env = {"id": "gym/Plane-v0", "options": {"goal": [1, 1]}, "info": ["time", "absent"]}
    cloning = {"name": "bc", "replays": "$replays", "minibatches": 2, "batch": 8}
    jobs = {
        "train": {
            "env": env | {"max_episode_steps": 3},
            "algorithm": PPO | {"rollout": 6},
            "steps": 1,
        },
        "replays": {
            "kind": "replays",
            "env": env,
            "policy": "$train",
            "episodes": 2,
            "epsilon": 0.5,
        },
        "clone": {"env": env, "algorithm": cloning, "steps": 1},
    }
    train, replays, clone = run_serial({"jobs": jobs}, tmp_path).jobs
    (row,) = metrics(train)
    assert {k: v for k, v in row.items() if "info" in k} == {"info/time": 2, "final_info/time": 3}
    episode = load_replays(replays.folder)[1]
    np.testing.assert_allclose(np.diff(episode.frames, axis=0), episode.actions[:-1] / 4, atol=1e-6)
    assert metrics(clone)[0]["bc_loss"] > 0


@pytest.mark.parametrize("seed", range(5))
def test_lava_has_its_density_and_always_leaves_a_way(seed):
    def lava(density):
        env = LavaField(size=9, density=density)
        env.reset(seed=seed)
        return env.grid.encode()[1:-1, 1:-1, 0] == 9

    sparse, full = lava(0.25), lava(1)
    assert (sparse.sum(), full.sum()) == (9, 36) and not (sparse & ~full).any()
    way = np.argwhere(~full)
    assert way[[0, -1]].tolist() == [[0, 0], [6, 6]] and (np.diff(way, axis=0).sum(1) == 1).all()


@pytest.mark.slow
def test_minigrid_levels_serve_experts_level_replay_and_held_out_suites(tmp_path):
    general = {"algorithm": PPO, "sampler": "plr", "steps": 512, "evaluation": {"sample": 3}}
    jobs = {
        "experts": {"kind": "experts", "env": LAVA, "steps": "40k"},
        "general": general | {"env": LAVA},
    }
    experts, general = run_serial({"jobs": jobs}, tmp_path).jobs
    assert experts.levels_solved == 2 and not experts.warnings
    for expert in experts.experts:
        policy, env = load_policy(expert.policy), LavaField(**LAVA["options"])
        view, is_over = env.reset(seed=expert.level)[0], False
        while not is_over:
            view, reward, *ended, _ = env.step(policy.act([view], greedy=True)[0])
            is_over = any(ended)
        assert reward == pytest.approx(expert.greedy_return) and reward > 0
    assert metrics(general)[-1]["levels_scored"] == 2
    assert [(s.split, s.episodes) for s in general.scores] == [("held_out", 3), ("train", 2)]
