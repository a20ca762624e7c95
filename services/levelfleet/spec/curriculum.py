"""The `sampler` and `phases` sections: which levels are played, and when that changes."""

from typing import Annotated, Any

from pydantic import Field, SerializeAsAny

from levelfleet.core.errors import SpecError
from levelfleet.spec.envs import EnvSpec, vary_env
from levelfleet.spec.values import Fraction, Positive, Real, Section, Steps, blame, check, choose

MAX_PHASES = 200
MAX_SCORED_LEVELS = 100_000
_EXAMPLE = "{at: 1M, env: {levels: 0-499}}"


class SamplerSpec(Section):
    """Chooses each episode's level."""

    name: str
    """`uniform` draws a level at random. With `round_robin`, each shard goes round all the levels
    in order, from a place of its own. `plr` prefers the levels that have most to teach."""


class PLRSpec(SamplerSpec):
    """Prioritized Level Replay (Jiang et al., 2021), for up to 100,000 levels."""

    temperature: Positive = 0.1
    """A level's share is proportional to its rank, by mean |GAE|, to the power -1/temperature."""
    staleness: Fraction = 0.1
    """The weight given to how many episodes have begun since a level was last played."""
    replay_after: Fraction = 1.0
    """The share of levels that must have a score before any is repeated. From then on, the chance
    that a draw repeats a level is the share that have one."""
    max_share: Annotated[Real, Field(gt=0, le=1)] = 1.0
    """The most that one level gets, or three times an even share if that is more. The rest goes to
    the next ranks. 1 is the paper's distribution."""


SAMPLERS = {"uniform": SamplerSpec, "round_robin": SamplerSpec, "plr": PLRSpec}


class CurriculumPhase(Section):
    """A change of env in the middle of training. One network must fit all phases."""

    at: Steps
    """The phase starts with the first update that begins at or after this many steps."""
    env: SerializeAsAny[EnvSpec]
    """The env's fields that change from the phase before. If only `levels` does, running episodes
    finish and level scores carry over; otherwise both start afresh."""


def resolve_sampler(written: Any) -> SamplerSpec:
    if not isinstance(written, dict):
        written = {} if written is None else {"name": written}
    with blame("sampler.name"):
        name = choose(written.get("name", "uniform"), SAMPLERS, "sampler")
    return check(SAMPLERS[name], written | {"name": name}, "sampler")


def resolve_phases(written: Any, env: EnvSpec) -> list[CurriculumPhase]:
    """Each phase's env is the one before it, with what the phase changes."""
    if not isinstance(written, list) or len(written) > MAX_PHASES:
        raise SpecError(f"phases: must be a list of at most {MAX_PHASES}, each like {_EXAMPLE}")
    phases: list[CurriculumPhase] = []
    levels = None  # those that a phase with one fixed level has put aside
    for number, phase in enumerate(written):
        path = f"phases.{number}"
        if not isinstance(phase, dict):
            raise SpecError(f"{path}: must be like {_EXAMPLE}")
        changes = phase.get("env") or {}
        if not env.has_fixed_level:
            levels = str(env.levels)
        env = vary_env(before := env, changes, f"{path}.env")
        if env.ids != before.ids and (env.has_several_games or before.has_several_games):
            raise SpecError(f"{path}.env.id: a list of games must be the same in all phases")
        if env.logged_info != before.logged_info:
            raise SpecError(f"{path}.env.info: must be the same in all phases")
        is_freed = before.has_fixed_level and not env.has_fixed_level
        if levels and is_freed and "levels" not in changes:
            env = vary_env(env, {"levels": levels}, f"{path}.env")
        phases.append(check(CurriculumPhase, phase | {"env": env}, path))
        if number and phases[-1].at <= phases[-2].at:
            raise SpecError(f"{path}.at: must be later than the phase before, {phases[-2].at:,}")
    return phases
