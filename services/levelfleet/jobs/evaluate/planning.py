"""Cuts the episodes that a policy is to play into tasks, and finds the experts that play them."""

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from levelfleet.core.episodes import PlaySettings, Start
from levelfleet.core.errors import SpecError
from levelfleet.core.levels import ALL_LEVELS, UNSEEDED, LevelSet
from levelfleet.jobs.evaluate.plan import PlayPlan
from levelfleet.spec.envs import EnvSpec
from levelfleet.spec.playing import PlayOptions
from levelfleet.spec.references import Reference
from levelfleet.store.inputs import link_inputs, policy_header
from levelfleet.store.jobs import StoredJob

# The cut depends on the spec alone, so results do not depend on the workers.
_WANTED_TASKS = 8


def play_plans(whole: PlayPlan, env: EnvSpec, seen: LevelSet) -> Iterator[PlayPlan]:
    """One for each task. `seen` are the levels that are not held out."""
    least, most = env.episodes_per_task
    size = min(max(-(-len(whole.starts) // _WANTED_TASKS), least), most)
    for begin in range(0, len(whole.starts), size):
        starts = whole.starts[begin : begin + size]
        played = dict.fromkeys(level for level, _ in starts)
        held_out = [level for level in played if seen != ALL_LEVELS and level not in seen]
        yield replace(whole, starts=starts, held_out=held_out)


def starts_of(levels: list[int], options: PlayOptions) -> list[Start]:
    return [Start(level, episode) for level in levels for episode in range(options.episodes)]


def settings_of(options: PlayOptions, seed: int, is_expert: bool = False) -> PlaySettings:
    greedy = is_expert if options.greedy is None else options.greedy
    return PlaySettings(seed, greedy, options.epsilon, options.gamma, getattr(options, "adapt", 0))


def check_build(job: StoredJob, field: str, header: dict[str, Any], env: EnvSpec) -> None:
    if (build := header.get("env_build")) != env.build:
        text = f"{field}: it was trained on {str(build)[:80]}, and here the game is {env.build}"
        if build and env.other_builds:
            raise SpecError(f"{text}, which draws other pixels; {env.other_builds}")
        job.warn(text)


def link_experts(
    job: StoredJob, reference: Reference, env: EnvSpec, wanted: LevelSet, solved_only: bool
) -> dict[int, str]:
    """By level, the path of its expert in the job's folder, or nothing for random actions."""
    field, source = reference.field, job.store.job(reference.job)
    tasks = source.tasks.of_levels("level", "solved", "has_policy")
    tasks = [task for task in tasks if task["level"] in wanted]
    usable = [t["level"] for t in tasks if t["has_policy"] and (t["solved"] or not solved_only)]
    lack = "unsolved" if solved_only else "without a policy"
    if not usable:
        raise SpecError(f"{field}: all of these levels of job {source.id} are {lack}")
    files = {f"{level}.safetensors": source.task_folder(level).policy for level in usable}
    check_build(job, field, policy_header(next(iter(files.values()))), env)
    experts = dict(zip(usable, link_inputs(job.folder, source.id, files).values(), strict=True))
    if others := {task["level"] for task in tasks} - set(usable):
        # A mean over the other levels alone would flatter the experts.
        fate = "are left out" if solved_only else "are played at random"
        job.warn(f"{field}: levels {LevelSet.parse(others)} are {lack}, and {fate}")
    return experts if solved_only else dict(sorted((dict.fromkeys(others, "") | experts).items()))


def levels_to_play(
    env: EnvSpec,
    pool: LevelSet,
    seen: LevelSet,
    options: PlayOptions,
    seed: int,
    is_sampled: bool = False,
) -> list[int]:
    """Named levels are played as they are. `all` is a sample of those that were not trained on."""
    if pool == ALL_LEVELS:
        if not env.has_levels:
            return [UNSEEDED]
        pool, is_sampled = pool if is_sampled else (pool - seen) or pool, True
    if not is_sampled or len(pool) <= options.sample:
        return list(pool)
    return sorted(pool[i] for i in random.Random(seed).sample(range(len(pool)), options.sample))
