"""Actions of several choices, and actions in their space's own shape."""

from dataclasses import asdict

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch import distributions

from levelfleet import SpecError, gymnasium_env, load_replays, load_spec, run_serial
from levelfleet.core.episodes import PlaySettings, Start
from levelfleet.core.formats.policy import POLICY_FORMAT
from levelfleet.exporting.onnx_model import onnx_model
from levelfleet.policies.file import policy_from_bytes
from levelfleet.policies.networks.distributions import ILLEGAL, Categorical, MultiCategorical
from levelfleet.policies.playing import play
from levelfleet.spec.envs import resolve_env
from tests.helpers import AGENTS, one_torch_thread, own_code  # noqa: F401
from tests.masked import ACTION_SPACES, DIALS, Dials, dials, small_training
from tests.toys import Training
from tests.written_envs import PAIR, registered


@pytest.mark.parametrize("choices", [(4,), (2, 4, 3)])
def test_masked_distributions_agree_with_torch(choices):
    torch.manual_seed(0)
    ours = MultiCategorical(choices) if choices[1:] else Categorical(choices[0])
    raw, other = torch.randn(2, 50, sum(choices)).requires_grad_()
    noise = torch.rand(50, sum(choices))
    legal = torch.cat([(n > 0.5) | (n == n.amax(1, True)) for n in noise.split(choices, 1)], 1)
    outputs, others = (each.masked_fill(~legal, ILLEGAL) for each in (raw, other))
    theirs, their_others = (
        [distributions.Categorical(logits=part) for part in logits.split(choices, 1)]
        for logits in (raw.masked_fill(~legal, -torch.inf), other.masked_fill(~legal, -torch.inf))
    )
    actions = ours.sample(outputs, 30 * torch.randn(outputs.shape))
    assert (ours.as_vectors(actions) <= legal).all()
    assert (ours.as_vectors(actions).sum(1) == len(choices)).all()
    taken = zip(theirs, actions.view(50, -1).T, strict=True)
    wanted = [sum(d.log_prob(a) for d, a in taken), sum(d.entropy() for d in theirs)]
    wanted.append(sum(map(distributions.kl_divergence, theirs, their_others)))
    found = [*ours.log_prob_and_entropy(outputs, actions), ours.kl(outputs, others)]
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(ours.log_prob(outputs, actions), wanted[0])
    (gradient,) = torch.autograd.grad(sum(found).sum(), raw)
    assert gradient.isfinite().all() and not gradient[~legal].any()
    uniform = torch.cat([part / part.sum(1, True) for part in legal.split(choices, 1)], 1)
    mixture = 0.75 * torch.cat([d.probs for d in theirs], 1) + 0.25 * uniform
    torch.testing.assert_close(ours.mixed(outputs, torch.full((50, 1), 0.25)).exp(), mixture)


@pytest.mark.parametrize("kind", ACTION_SPACES)
def test_it_learns_and_acts_in_the_spaces_own_shape(kind):
    ppo = {"envs": 8, "rollout": 16, "learning_rate": 0.03, "epochs": 2, "minibatches": 1}
    training = Training(dials(kind), ppo | {"name": "ppo", "gamma": 0}, {"hidden": 8})
    assert training.run(40, until=1.7).score >= 1.7  # random actions get 1
    policy, env, space = training.policy(), training.task.spec.env, ACTION_SPACES[kind]
    actions = policy.act(np.eye(2, dtype=np.float32)[[0, 1, 0]])
    assert (actions.shape, actions.dtype) == ((3, *space.shape), space.dtype)
    assert all(actions[row, ...] in space for row in range(3))
    assert play(policy, env, [Start(0, 0)], PlaySettings(epsilon=0.5))[0][0].length == 2
    ours = gymnasium_env(DIALS, options={"kind": kind})
    seen, _ = ours.reset(seed=0)
    assert ours.step(policy.act([seen], greedy=True)[0])[1] > 0.7
    assert ours.action_space.sample().reshape(space.shape)[...] in space
    ours.step(ours.action_space.sample())


@pytest.mark.parametrize(
    "name", sorted({n for n in AGENTS if not AGENTS[n].is_discrete_only} - {"bc", "search", "ppo"})
)
def test_other_agents_take_several_choices(name):
    row = small_training(dials(masks="flat") | {"levels": "0-99"}, name).run(2).rows[-1]
    assert np.isfinite(list(row.values())).all()


def test_parts_and_wrappers_take_several_choices():
    idea = "def spy(actions, log_probs):\n assert actions.shape[1:] == (4,)\n return log_probs"
    wrappers = ["gymnasium.wrappers:ClipReward", "gymnasium.wrappers.vector:NormalizeReward"]
    wrappers[0] = {wrappers[0]: {"max_reward": 1}}
    with own_code(idea=idea):
        env, options = dials(masks="tuple") | {"wrappers": wrappers}, {"losses": "idea:spy"}
        training = small_training(env, bisimulation=True, clustering={"window": 2}, **options)
        assert {"model_loss", "idea:spy"} <= training.run(1).rows[0].keys()


def test_replays_of_several_choices_are_cloned(tmp_path):
    env = dials(masks="flat")
    recorded = run_serial({"kind": "replays", "env": env, "policy": "random"}, tmp_path)
    episode = load_replays(recorded.folder)[0]
    assert (episode.actions.shape, episode.action_masks.shape) == ((2, 4), (2, 11))
    bc = {"name": "bc", "replays": recorded.id, "envs": 2, "rollout": 4, "minibatches": 1}
    assert run_serial({"env": env, "algorithm": bc, "steps": 8}, tmp_path).state == "succeeded"


def test_what_cannot_work_is_refused():
    with pytest.raises(SpecError, match=r"dqn needs Discrete actions, and each .* an array of 4"):
        load_spec({"env": dials(), "algorithm": "dqn"})
    for space, words in [
        (spaces.Box(0, 5000, (2,), np.int32), "at most 1,024 values"),
        (spaces.Box(-np.inf, np.inf, (2,), np.int64), "at most 1,024 values"),
        (spaces.Dict(a=PAIR), "has Dict actions; only"),
    ]:
        kind = type("Odd", (gymnasium.Env,), {"observation_space": PAIR, "action_space": space})
        with pytest.raises(SpecError, match=words):
            resolve_env(registered(kind))


def test_a_released_policy_still_gives_flat_actions():
    training = small_training(dials("floats"))
    header, weights = POLICY_FORMAT.loads(training.policy_file())
    kept = ("frame_shape", "frame_dtype", "actions", "bounds", "fields", "first_action")
    header["spaces"] = {name: asdict(training.network.spaces)[name] for name in kept}
    policy = policy_from_bytes(POLICY_FORMAT.dumps(header, weights))
    actions = policy.act(np.zeros((3, 2), np.float32))
    assert (actions.shape, actions.dtype) == ((3, 6), np.float32)
    assert policy.spaces == training.network.spaces
    (env := gymnasium_env(DIALS, options={"kind": "floats"})).reset()
    env.step(actions[0])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ACTION_SPACES)
def test_exports_give_the_spaces_own_shape(tmp_path, kind):
    from ray.rllib.core.rl_module.rl_module import RLModule

    from levelfleet.exporting.rl_module import write_rl_module

    training, seen = small_training(dials(kind)), np.eye(2, dtype=np.float32)[[0, 1, 0]]
    training.network.policy.weight.data.normal_(generator=torch.Generator().manual_seed(0))
    session = onnxruntime.InferenceSession(onnx_model(training.policy_file()))
    actions, wanted = session.run(None, {"obs": seen})[0], training.policy().act(seen, greedy=True)
    assert (actions.shape, actions.dtype) == (wanted.shape, wanted.dtype)
    np.testing.assert_allclose(actions, wanted, atol=1e-5)
    (env := Dials(kind)).reset()
    env.step(actions[0, ...])
    write_rl_module(training.policy_file(), 0, tmp_path / "module")
    module = RLModule.from_checkpoint(str(tmp_path / "module"))
    logits = module.forward_inference({"obs": torch.tensor(seen)})["action_dist_inputs"]
    drawn = module.get_inference_action_dist_cls().from_logits(logits).sample()
    assert drawn.shape == (3, *module.action_space.shape)
