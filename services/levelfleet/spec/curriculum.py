"""The `sampler` and `phases` sections: which levels are played, and when that changes."""

from typing import Annotated, Any

from pydantic import Field, SerializeAsAny

from levelfleet.core.errors import SpecError
from levelfleet.spec.envs import EnvSpec, vary_env
from levelfleet.spec.values import Fraction, Positive, Real, Section, Steps, blame, check, choose

MAX_PHASES = 200
MAX_SCORED_LEVELS = 100_000


class SamplerSpec(Section):
    name: str


class PLRSpec(SamplerSpec):
    temperature: Positive = 0.1
    staleness: Fraction = 0.1
    replay_after: Fraction = 1.0
    max_share: Annotated[Real, Field(gt=0, le=1)] = 1.0


SAMPLERS = {"uniform": SamplerSpec, "round_robin": SamplerSpec, "plr": PLRSpec}


class CurriculumPhase(Section):
    at: Steps
    env: SerializeAsAny[EnvSpec]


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
    levels = None  # those that a phase of exploration has put aside
    for number, phase in enumerate(written):
        path = f"phases.{number}"
        if not isinstance(phase, dict):
            raise SpecError(f"{path}: must be like {_EXAMPLE}")
        changes = phase.get("env") or {}
        if not env.has_fixed_level:
            levels = str(env.levels)
        env = vary_env(before := env, changes, f"{path}.env")
        if env.logged_info != before.logged_info:
            raise SpecError(f"{path}.env.info: must be the same in all phases")
        if (
            levels
            and before.has_fixed_level
            and not env.has_fixed_level
            and "levels" not in changes
        ):
            env = vary_env(env, {"levels": levels}, f"{path}.env")
        phases.append(check(CurriculumPhase, phase | {"env": env}, path))
        if number and phases[-1].at <= phases[-2].at:
            raise SpecError(f"{path}.at: must be later than the phase before, {phases[-2].at:,}")
    return phases


_EXAMPLE = "{at: 1M, env: {levels: 0-499}}"
