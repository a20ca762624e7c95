"""Refuses an agent, a part, a network and an env that cannot work together, and says why."""

from operator import attrgetter

from levelfleet.algorithms.dqn.spec import DQNSpec
from levelfleet.core.spaces import SMALLEST_IMAGE
from levelfleet.spec.agents import MinibatchSpec
from levelfleet.spec.training import TrainingSpec
from levelfleet.spec.values import FieldProblem
from levelfleet.worker.rllib.spec import RLlibSpec


def check_pairings(spec: TrainingSpec) -> None:
    _check_agent(spec)
    _check_acting(spec)
    _check_parts(spec)
    _check_network(spec)


def _check_agent(spec: TrainingSpec) -> None:
    agent, env = spec.algorithm, spec.env
    for field, (wanted, reason) in agent.needs.items():
        allowed = wanted if isinstance(wanted, tuple) else (wanted,)
        if attrgetter(field)(spec) not in allowed:
            advice = " or ".join(str(value).lower() for value in allowed if value is not None)
            advice = f"be {advice}" if advice else "be left out"
            raise FieldProblem(field, f"with {agent.name} it must {advice}, as {reason}")
    for option, reason in agent.refuses.items():
        is_off = option == "value_clip" and not getattr(agent, "clips_values", True)
        if getattr(agent, option) and not is_off:
            raise FieldProblem(f"algorithm.{option}", f"{agent.name} cannot take it, as {reason}")
    if spec.phases and isinstance(agent, RLlibSpec):
        raise FieldProblem("phases", f"{agent.name} keeps one env for the whole job")
    if agent.is_discrete_only and env.is_continuous:
        raise FieldProblem("algorithm", f"{agent.name} needs discrete actions, unlike {env.id}'s")
    if agent.shard_size not in (None, spec.resources.shard_size):
        raise FieldProblem("resources.shard_size", f"{agent.name} sets it; leave it out")
    if agent.epsilon and max(agent.epsilon.start, agent.epsilon.end) > 1:
        raise FieldProblem("algorithm.epsilon", "is a chance, so it must be at most 1")
    if isinstance(agent, DQNSpec) and agent.macros:
        count = env.spaces.actions
        if any(action >= count for macro in agent.macros.given for action in macro):
            raise FieldProblem("algorithm.macros.given", f"{env.id} has no action {count} or above")


def obstacle_to_overlap(spec: TrainingSpec) -> str | None:
    agent = spec.algorithm
    obstacles = {
        f"{agent.name} is asynchronous, so it always overlaps": agent.lag_limit,
        f"{agent.name} needs each rollout to follow the update before it": agent.focus,
        "an expert is tried with its newest weights": spec.is_per_level,
    }
    return next(filter(obstacles.get, obstacles), agent.refuses.get("overlap"))


def _check_acting(spec: TrainingSpec) -> None:
    agent = spec.algorithm
    if agent.overlap and (reason := obstacle_to_overlap(spec)):
        raise FieldProblem("algorithm.overlap", f"{reason}; leave it out")
    if agent.perturbation and spec.resources.inference == "learner":
        raise FieldProblem("resources.inference", f"each shard of {agent.name} has its own weights")


def _check_parts(spec: TrainingSpec) -> None:
    agent, env = spec.algorithm, spec.env
    for option in ("pse", "epsilon"):
        if getattr(agent, option) and env.is_continuous:
            raise FieldProblem(f"algorithm.{option}", f"needs discrete actions, unlike {env.id}'s")
    for part in ("curl", "drac"):
        if getattr(agent, part) and not (env.has_images and not env.spaces.fields):
            raise FieldProblem(f"algorithm.{part}", f"augments images, and {env.id} gives none")
    for part, is_used in (("bc", agent.cloning), ("drac", agent.drac)):
        if is_used and (spec.network.core or agent.diayn):
            raise FieldProblem(
                "network.core" if spec.network.core else "algorithm.diayn",
                f"{part} runs the policy on single frames, which have no memory and no skill",
            )
    if agent.pse and agent.pse.random and len(env.levels) < 2:
        raise FieldProblem("env.levels", "pse compares two levels, so it needs at least two")
    if agent.clustering and agent.clustering.window > agent.rollout:
        raise FieldProblem("algorithm.clustering.window", f"must fit a rollout of {agent.rollout}")


def _check_network(spec: TrainingSpec) -> None:
    agent, network = spec.algorithm, spec.network
    if network.needs_images and not spec.env.has_images:
        size = f"{SMALLEST_IMAGE}x{SMALLEST_IMAGE}"
        raise FieldProblem("network", f"{network.name} needs images of {size} or more; use mlp")
    if network.needs_images and network.pool > 1:
        raise FieldProblem("network.pool", "leaves too few pixels for convolutions; use mlp")
    if network.center and network.normalize:
        raise FieldProblem("network.normalize", "and center both rescale the input; choose one")
    if network.core and isinstance(agent, MinibatchSpec):  # noqa: SIM102
        if agent.minibatches > agent.envs_per_update or agent.rollout < 2:
            raise FieldProblem(
                "algorithm.minibatches",
                f"with a core, each holds whole rollouts of 2 steps or more, and an update has "
                f"{agent.envs_per_update} rollouts of {agent.rollout}",
            )
