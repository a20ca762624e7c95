"""Refuses an agent, a part, a network and an env that cannot work together, and says why."""

from operator import attrgetter

from levelfleet.core.spaces import SMALLEST_IMAGE
from levelfleet.spec.envs import EnvSpec
from levelfleet.spec.own_parts import ROLES, check_requests
from levelfleet.spec.parts import Needs
from levelfleet.spec.training import TrainingSpec
from levelfleet.spec.values import FieldProblem


def check_pairings(spec: TrainingSpec) -> None:
    _check_agent(spec)
    _check_games(spec)
    _check_parts(spec)
    _check_own_parts(spec)
    _check_network(spec)


def _check_needs(spec: TrainingSpec, name: str, needs: Needs) -> None:
    for field, (wanted, reason) in needs.items():
        allowed = wanted if isinstance(wanted, tuple) else (wanted,)
        if attrgetter(field)(spec) not in allowed:
            advice = " or ".join(str(value).lower() for value in allowed if value is not None)
            advice = f"be {advice}" if advice else "be left out"
            raise FieldProblem(field, f"with {name} it must {advice}, as {reason}")


def _check_agent(spec: TrainingSpec) -> None:
    agent, env = spec.algorithm, spec.env
    _check_needs(spec, agent.name, agent.needs)
    for option, value in agent.model_dump(exclude={*ROLES}).items():
        keys = (option, *part.kinds) if (part := agent.parts.get(option)) else (option,)
        if value and (reason := next(filter(None, map(agent.refuses.get, keys)), None)):
            raise FieldProblem(f"algorithm.{option}", f"{agent.name} cannot take it, as {reason}")
    if agent.is_discrete_only and env.spaces.action_row:
        raise FieldProblem("algorithm", f"{agent.name} {_needs_discrete(env)}")
    if env.spaces.mask and not (agent.has_network or agent.follows_masks):
        problem = f"{agent.name} cannot follow the masks of {env.id}; set this to false"
        raise FieldProblem("env.action_masks", problem)
    if agent.shard_size not in (None, spec.resources.shard_size):
        raise FieldProblem("resources.shard_size", f"{agent.name} sets it; leave it out")
    if agent.epsilon and max(agent.epsilon.start, agent.epsilon.end) > 1:
        raise FieldProblem("algorithm.epsilon", "is a chance, so it must be at most 1")
    if agent.epsilon and env.is_continuous:
        raise FieldProblem("algorithm.epsilon", f"needs discrete actions, unlike {env.id}'s")
    if agent.overlap and (reason := obstacle_to_overlap(spec)):
        raise FieldProblem("algorithm.overlap", f"{reason}; leave it out")
    if agent.perturbation and spec.resources.inference == "learner":
        raise FieldProblem("resources.inference", f"each shard of {agent.name} has its own weights")


def _check_games(spec: TrainingSpec) -> None:
    agent, games, shard_size = spec.algorithm, len(spec.env.ids), spec.resources.shard_size
    if games == 1:
        return
    if agent.level_batch:
        problem = f"{agent.name} takes one game, as all its envs must play the same levels"
        raise FieldProblem("env.id", problem)
    if agent.envs % (unit := games * (agent.shard_size or 1)):
        problem = f"must be a multiple of {unit}, so that the {games} games get equal shares"
        raise FieldProblem("algorithm.envs", problem)
    if agent.envs // games % shard_size:
        problem = f"must divide {agent.envs // games}, each game's envs, as a shard plays one game"
        raise FieldProblem("resources.shard_size", problem)


def _needs_discrete(env: EnvSpec) -> str:
    if choices := env.spaces.choices:
        return f"needs Discrete actions, and each of {env.id}'s is an array of {len(choices)}"
    return f"needs discrete actions, unlike {env.id}'s"


def obstacle_to_overlap(spec: TrainingSpec) -> str | None:
    agent = spec.algorithm
    obstacles = {
        f"{agent.name} is asynchronous, so it always overlaps": agent.lag_limit,
        f"{agent.name} needs each rollout to follow the update before it": agent.level_batch,
        "an expert is tried with its newest weights": spec.is_per_level,
    }
    return next(filter(obstacles.get, obstacles), agent.refuses.get("overlap"))


def _check_parts(spec: TrainingSpec) -> None:
    parts, env = spec.algorithm.parts, spec.env
    contexts = ["network.core"] if spec.network.core else []
    contexts += [f"algorithm.{name}" for name, part in parts.items() if part.skill_count]
    for name, part in parts.items():
        _check_needs(spec, name, part.needs)
        if part.is_discrete_only and env.spaces.action_row:
            raise FieldProblem(f"algorithm.{name}", _needs_discrete(env))
        if part.augments_images and (env.spaces.fields or not env.has_images):
            raise FieldProblem(f"algorithm.{name}", f"augments images, and {env.id} gives none")
        if part.acts_on_single_frames and contexts:
            problem = f"{name} runs the policy on single frames, which have no memory and no skill"
            raise FieldProblem(contexts[0], problem)
        part.check_job(spec)


def _check_own_parts(spec: TrainingSpec) -> None:
    agent, names = spec.algorithm, set()
    for role, name, own in agent.own_parts:
        path = f"algorithm.{role}.{name}"
        is_taken = role in agent.takes_own and not own.is_part
        if not is_taken and (reason := agent.refuses.get(role, agent.refuses.get("parts"))):
            raise FieldProblem(path, f"{agent.name} cannot take it, as {reason}")
        if name in names:
            raise FieldProblem(path, "is a loss too; make it a class with a method `loss`")
        names.add(name)
        check_requests(path, own, agent.name, agent.lacks)


def _check_network(spec: TrainingSpec) -> None:
    network = spec.network
    if network.needs_images and not spec.env.has_images:
        size = f"{SMALLEST_IMAGE}x{SMALLEST_IMAGE}"
        raise FieldProblem("network", f"{network.name} needs images of {size} or more; use mlp")
    if network.needs_images and network.pool > 1:
        raise FieldProblem("network.pool", "leaves too few pixels for convolutions; use mlp")
    if network.center and network.normalize:
        raise FieldProblem("network.normalize", "and center both rescale the input; choose one")
