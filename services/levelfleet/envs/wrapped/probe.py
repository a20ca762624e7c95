"""Learns the spaces that wrappers give an env. Only a Gymnasium env is also stepped."""

import re
import traceback
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from levelfleet.code.names import CodeError
from levelfleet.code.running import load, place_of
from levelfleet.envs.gym.chance import OwnChance
from levelfleet.envs.gym.checked import CheckedEnv
from levelfleet.envs.gym.layers import layers
from levelfleet.envs.gym.masks import mask_source
from levelfleet.envs.gym.probe import describe, describe_actions, trial, with_masks
from levelfleet.envs.gym.spec import is_minigrid
from levelfleet.envs.making import make_env
from levelfleet.envs.wrapped.calling import title, wrap
from levelfleet.envs.wrapped.env import UNDECLARED
from levelfleet.envs.wrapped.game import Scorekeeper
from levelfleet.envs.wrapped.vector import Batch, under_vector_wrappers
from levelfleet.spec.code import check_options
from levelfleet.spec.envs import EnvSpec
from levelfleet.spec.wrappers import Probe

_NO_LIMIT = {"max_episode_steps": None}
_WANTS_A_BATCH = r"VectorEnv|'num_envs'|'single_(observation|action)_space'"


def probe(spec: EnvSpec) -> Probe:
    try:
        return _probe(spec)
    except AssertionError as error:  # Gymnasium's wrappers check their env with bare ones
        if place_of(error):
            raise
        line = traceback.extract_tb(error.__traceback__)[-1].line
        raise CodeError(f"{title(spec)} failed a check: {str(error) or line}") from error


def _probe(spec: EnvSpec) -> Probe:
    left, keepers = list(spec.wrappers or ()), []
    for wrapper in left:
        check_options(*next(iter(wrapper.items())), given=1)

    def make() -> Any:
        keepers.append(env := Scorekeeper(spec.model_copy(update=_NO_LIMIT), spec.levels[0]))
        while left and (wrapped := _wrapped_if_ordinary(env, left[0])) is not None:
            env = wrapped
            del left[0]
        return env

    slot = CheckedEnv(title(spec), make, 0)
    with closing(env := slot.env):
        if left:
            return _probe_batch(spec, len(left))
        if spec.single_env:

            def reset(seed: int) -> Any:
                keepers[0].schedule(seed, seed)
                return slot.reset(seed)

            minigrid, advice = is_minigrid(spec.game), UNDECLARED.format("")
            found = trial(title(spec), slot, minigrid, reset, spec.seeks_masks, advice)
        else:
            pairs = ((each.observation_space, each.action_space) for each in (keepers[0], env))
            found = _changed(spec, Probe(spec.without_wrappers().spaces), *pairs)
            source = mask_source(env, env.observation_space, {}) or "info" * bool(spec.action_masks)
            found = with_masks(found, source, spec.seeks_masks)
        return found._replace(keeps_statistics=_keeps_statistics(env))


def _wrapped_if_ordinary(env: Any, wrapper: dict[str, Any]) -> Any:
    """A function shows that it wraps a batch only by how it fails on one env."""
    if isinstance(maker := load(*wrapper), type):
        return None if issubclass(maker, VectorEnv) else wrap(env, wrapper)
    try:
        return wrap(env, wrapper)
    except (AssertionError, AttributeError, TypeError) as error:
        if re.search(_WANTS_A_BATCH, str(error)):
            return None
        raise


def _probe_batch(spec: EnvSpec, count: int) -> Probe:
    wrappers, inner = (spec.wrappers or ())[-count:], under_vector_wrappers(spec, count)
    for (name,) in wrappers:
        if isinstance(maker := load(name), type) and issubclass(maker, gymnasium.Env):
            raise CodeError(f"{name} wraps one env, so list it before the vector wrappers")
    batch = Batch(inner, 2, partial(make_env, inner, 2, lambda slot: spec.levels[0]))
    with closing(OwnChance().call(0, partial(batch.wrapped_in, wrappers))) as env:
        pairs = ((each.single_observation_space, each.single_action_space) for each in (batch, env))
        before = inner.probe if inner.probed or inner.single_env else Probe(inner.spaces)
        found = _changed(spec, before, *pairs)
        source = mask_source(env, env.single_observation_space, {})
        if not source and (before.has_masks or spec.action_masks):
            # The batch passes masks on in its info. `Policy.act` finds them where it did before.
            is_kept = env.single_observation_space == batch.single_observation_space
            source = (is_kept and before.spaces.mask) or "info"
        found = with_masks(found, source, spec.seeks_masks)
        keeps_statistics = found.keeps_statistics or _keeps_statistics(env)
        return found._replace(vector_wrappers=count, keeps_statistics=keeps_statistics)


def _changed(spec: EnvSpec, found: Probe, before: tuple[Any, Any], after: tuple[Any, Any]) -> Probe:
    """Each pair is an observation space and an action space. One that is unchanged stays as the
    family declares it, so that the network is the same as without wrappers."""
    spaces, new = found.spaces, describe(title(spec), *after, spec.seeks_masks)
    if before[0] != after[0]:
        spaces, found = new.spaces, found._replace(left_out=found.left_out + new.left_out)
    actions = describe_actions(title(spec), after[1])
    if before[1] == after[1]:
        actions = {name: getattr(found.spaces, name) for name in actions}
    return found._replace(spaces=replace(spaces, **actions))


def _keeps_statistics(env: Any) -> bool:
    return any("obs_rms" in vars(layer) for layer in layers(env))
