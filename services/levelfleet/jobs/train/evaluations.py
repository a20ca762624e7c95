"""The tasks and the results of a train job's `evaluation` section."""

from dataclasses import replace

from levelfleet.core.formats.results import Score, Summary
from levelfleet.core.layout import VIDEOS_FOLDER
from levelfleet.core.levels import NO_LEVELS
from levelfleet.jobs.evaluate.plan import PlayPlan
from levelfleet.jobs.evaluate.planning import levels_to_play, play_plans, settings_of, starts_of
from levelfleet.jobs.evaluate.results import write_results
from levelfleet.spec.held_out import seen_levels
from levelfleet.spec.training import TrainingSpec
from levelfleet.store.folders import share
from levelfleet.store.history import History
from levelfleet.store.jobs import StoredJob


def plan_evaluation(job: StoredJob, spec: TrainingSpec, steps: int) -> None:
    """Queues the suites for the policy that has just been saved, unless they are queued."""
    if not (options := spec.evaluation) or job.tasks.first(stage="play", policy_steps=steps):
        return
    folder = job.task_folder()
    share(folder.policy, folder.kept_policy(steps))
    policy = str(folder.kept_policy(steps).relative_to(job.folder))
    trained, settings = spec.trained_levels(job.store.source_spec), settings_of(options, seed=0)
    for name, suite in options.suites.items():
        env = suite.env
        pool, seen = env.levels, trained.get(env.id, NO_LEVELS)
        if suite.on_training_levels:
            so_far = spec.envs[: spec.phase_at(steps - 1) + 1]
            pool = next((e.levels for e in reversed(so_far) if e.id == env.id), pool)
            pool = pool if spec.algorithm.learns_from_its_envs else seen or pool
        starts = starts_of(
            levels_to_play(env, pool, seen, options, 0, suite.on_training_levels), options
        )
        whole = PlayPlan(env.fields_but_levels(), policy, settings, starts, suite=name)
        for plan in play_plans(whole, env, seen_levels(env, trained, spec.envs)):
            job.add_task("play", plan.dumps(), policy_steps=steps)
        if options.video:
            output = f"{VIDEOS_FOLDER}/{name}-step-{steps:012}.mp4"
            plan = replace(whole, starts=starts[:1], output=output)
            job.add_task("film", plan.dumps(), policy_steps=steps)


def write_scores(job: StoredJob, spec: TrainingSpec) -> None:
    def summarise(scores: list[Score]) -> Summary:
        training, recipe = job.tasks.first(plan=None), History(job.folder).recipe(spec)
        is_final = training["state"] == "succeeded" and scores[-1].steps == training["steps"]
        return Summary(job.id, spec.method, spec.seed, recipe, scores, is_final)

    if spec.evaluation:
        suites = {name: suite.env for name, suite in spec.evaluation.suites.items()}
        write_results(job, suites, spec.env, summarise)
