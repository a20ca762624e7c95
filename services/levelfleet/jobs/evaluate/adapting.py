"""The training that an evaluation with `adapt` does on each level."""

from collections.abc import Callable
from contextlib import closing

from levelfleet.algorithms.ppo.spec import PPOSpec
from levelfleet.core.episodes import PlaySettings
from levelfleet.core.errors import TaskError
from levelfleet.core.levels import UNSEEDED
from levelfleet.core.unroll import ShardPosition
from levelfleet.policies.actor_critic import ActorCriticPolicy
from levelfleet.policies.file import policy_from_bytes
from levelfleet.policies.policy import Policy
from levelfleet.spec.envs import EnvSpec
from levelfleet.spec.job import load_spec
from levelfleet.spec.networks import Heads
from levelfleet.spec.training import TrainingSpec
from levelfleet.training.actor.actor import Actor
from levelfleet.training.learner.trainer import Trainer
from levelfleet.training.task import Task


def adapt(
    policy_file: bytes,
    env: EnvSpec,
    level: int,
    settings: PlaySettings,
    check_stop: Callable[[], None],
) -> Policy:
    """Plain PPO on one level, with the policy's own options where it was trained by PPO's."""
    policy = policy_from_bytes(policy_file)
    if type(policy) is not ActorCriticPolicy or policy.network.head_spec != Heads():
        raise TaskError(
            "adapt: PPO cannot train a policy that has skills, is always greedy or acts in a way "
            "of its own"
        )
    network, trained = policy.network, policy.metadata["options"]
    names = (
        PPOSpec.model_fields.keys() - {"name", "overlap", "losses", "bonuses"}
        if "clip_range" in trained
        else ()
    )
    own = {"frame_stack": network.frame_stack}
    if dict(env).get("fit_spaces") is (not policy.spaces.is_fitted):
        own |= {"fit_spaces": policy.spaces.is_fitted, "action_masks": bool(policy.spaces.mask)}
    spec = load_spec({
        "env": env.model_dump(mode="json") | own,
        "algorithm": {"name": "ppo"} | {name: trained[name] for name in names if name in trained},
        "network": network.spec.model_dump(mode="json"),
        "seed": settings.seed,
    })  # fmt: skip
    assert isinstance(spec, TrainingSpec)
    task = Task(spec, None if level == UNSEEDED else level)
    actor, shards = Actor(task, check_stop), range(spec.shards)
    for shard in shards:
        actor.open(shard, ShardPosition())
    trainer = Trainer(task, None, check_stop, device="cpu", threads=1)
    with closing(actor), closing(trainer):
        trainer.agent.start_from(network.weights())
        for update in range(1, settings.adapt + 1):
            actor.adopt(update, trainer.agent.acting_weights())
            trainer.learn(actor.roll_out(shards), update, progress=0.0)
        policy.load_weights(trainer.agent.acting_weights())
    return policy
