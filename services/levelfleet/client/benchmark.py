"""Times one train job on a private cluster, beside the bare simulator."""

import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from statistics import harmonic_mean

import numpy as np

from levelfleet.client.client import Client, Job
from levelfleet.cluster.gpu_check import usable_gpus
from levelfleet.cluster.programs import usable_cpus
from levelfleet.core.actions import best_actions
from levelfleet.core.errors import BadInput, JobFailed, SpecError
from levelfleet.core.layout import METRICS_NAME
from levelfleet.core.masks import masks_in
from levelfleet.envs.making import draw_level, make_env
from levelfleet.jobs.status import Phase, Worker
from levelfleet.spec.agents import MinibatchSpec
from levelfleet.spec.envs import EnvSpec
from levelfleet.spec.job import load_spec
from levelfleet.spec.reading import read_overrides
from levelfleet.spec.stages import TRAIN
from levelfleet.spec.training import TrainingSpec

_MAIN_JOB = {"name": "benchmark", "env": "procgen/starpilot", "algorithm": "ppo"}
_PROTOCOL_STEPS = 25_000_000
_SIMULATOR_SECONDS = 2.0
_SLOTS, _LEVELS = 16, 4
# For every process to make its envs.
_HEAD_START_SECONDS = 1.0
# The IMPALA network takes a few seconds over so many.
_STEPS_PER_CORE = 256
_UPDATES_WANTED = 4
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Benchmark:
    env: str
    algorithm: str
    network: str
    cpus: int
    gpus: list[str]
    workers: list[Worker]
    rollout: int
    updates: int
    seconds: float
    """That those updates took."""
    steps_per_second: float
    simulator_steps_per_second: float
    simulator_share: float
    seconds_for_25m_steps: float
    bottleneck: str
    advice: str
    phases: list[Phase]
    notes: list[str]


def run_benchmark(
    overrides: Sequence[str],
    cpus: int | None,
    gpus: int | None,
    seconds: float,
    say: Callable[[str], None],
) -> Benchmark:
    """The job is timed for `seconds` after its first update, and for one more update at least."""
    spec = load_spec(_MAIN_JOB, overrides)
    if not (isinstance(spec, TrainingSpec) and spec.first_stage == TRAIN and not spec.is_per_level):
        raise BadInput("a benchmark is of a train job with actors and a learner")
    cards, cores = usable_gpus(gpus), min(cpus or usable_cpus(), usable_cpus())
    say(f"timing the bare simulator on {cores} cores")
    limit = harmonic_mean([_simulator_limit(game, cores) for game in spec.env.per_game])
    on_gpu = bool(cards) and spec.resources.device != "cpu"
    keeps_rollout = on_gpu or "algorithm.rollout" in read_overrides(overrides)
    timed = spec if keeps_rollout else _shortened(spec, _STEPS_PER_CORE * cores)
    say("starting a cluster")
    with (
        tempfile.TemporaryDirectory(prefix="levelfleet-benchmark-") as home,
        Client.local(home, cpus=cpus, gpus=len(cards)) as client,
    ):
        say("training")
        job = client.submit(timed)
        updates, spent, workers = _train(job, timed, 0)
        # Now that the speed is known, the rollout is made as long as the time allows.
        affordable = updates * timed.algorithm.steps_per_update / spent * seconds
        longer = _shortened(spec, affordable / _UPDATES_WANTED)
        if longer.algorithm.rollout > timed.algorithm.rollout:
            job.cancel()
            job, timed = client.submit(longer), longer
        updates, spent, serving = _train(job, timed, seconds)
        job.cancel()
        profile = job.profile()
        notes = [line.message for line in job.logs() if line.severity != "info"]
    if timed is not spec:
        notes.append(
            f"a whole update would take too long here, so the rollout was {timed.algorithm.rollout}"
            f" steps and not {spec.algorithm.rollout}, with the same epochs over each step; what "
            "is done once for each update weighs more, so the whole job may be somewhat faster"
        )
    rate = updates * timed.algorithm.steps_per_update / spent
    return Benchmark(
        env=spec.env_id,
        algorithm=spec.algorithm.name,
        network=spec.network.name,
        cpus=cores,
        gpus=[card.name for card in cards],
        workers=serving or workers,
        rollout=timed.algorithm.rollout,
        updates=updates,
        seconds=spent,
        steps_per_second=rate,
        simulator_steps_per_second=limit,
        simulator_share=rate / limit,
        seconds_for_25m_steps=_PROTOCOL_STEPS / rate,
        bottleneck=profile.bottleneck,
        advice=profile.advice,
        phases=profile.phases,
        notes=notes,
    )


def _train(job: Job, spec: TrainingSpec, seconds: float) -> tuple[int, float, list[Worker]]:
    """Waits until the updates after the first have taken so long. Gives their count and time."""
    first, steps = spec.algorithm.steps_before_learning, 0
    workers: list[Worker] = []
    while True:
        status = job.status()
        if status.state == "failed":
            raise JobFailed(f"the job failed: {status.error}")
        workers = status.workers or workers
        if status.steps > max(first, steps) or status.done:
            steps, lines = status.steps, job.read(METRICS_NAME).split(b"\n")[:-1]
            times = [row["time"] for row in map(json.loads, lines) if row["steps"] >= first]
            if len(times) < 2 and status.done:
                raise BadInput("steps: the job ended before its second update; raise it")
            updates, spent = len(times) - 1, times[-1] - times[0]
            if updates and (status.done or spent + spent / updates / 2 >= seconds):
                return updates, spent, workers
        time.sleep(_POLL_SECONDS)


def _shortened(spec: TrainingSpec, steps: float) -> TrainingSpec:
    """With the rollout halved until an update has at most `steps`, and the minibatches with it."""
    agent = spec.algorithm
    while isinstance(agent, MinibatchSpec) and agent.steps_per_update > steps and agent.rollout > 4:
        halves = {
            "algorithm.rollout": agent.rollout // 2,
            "algorithm.minibatches": max(agent.minibatches // 2, 1),
        }
        try:
            shorter = load_spec(spec, halves)
        except SpecError:  # one of its parts needs longer trajectories
            break
        assert isinstance(shorter, TrainingSpec)
        spec, agent = shorter, shorter.algorithm
    return spec


def _simulator_limit(spec: EnvSpec, cores: int) -> float:
    """Steps a second with random actions on every core. It forks, so call it before any thread."""
    spec.preload()  # once for all of them
    begin = time.monotonic() + _HEAD_START_SECONDS
    with ProcessPoolExecutor(cores, multiprocessing.get_context("fork")) as pool:
        return sum(pool.map(partial(_rate, spec, begin), range(cores)))


def _rate(spec: EnvSpec, begin: float, seed: int) -> float:
    rng, spaces = np.random.default_rng(seed), spec.spaces
    # Few levels, so that it times steps and not the making of levels.
    levels = [draw_level(spec, spec.levels, rng) for _ in range(_LEVELS)]
    env = make_env(spec, _SLOTS, lambda slot: levels[slot % _LEVELS])

    def rate_until(end: float) -> float:
        steps, began = 0, time.monotonic()
        while not steps or time.monotonic() < end:
            if bounds := spaces.bounds:
                env.step(rng.normal(size=(_SLOTS, spaces.actions)).clip(*bounds).astype(np.float32))
            elif spaces.mask or spaces.choices:
                legal = masks_in(spaces, env.frames) if spaces.mask else True
                env.step(best_actions(spaces, legal + rng.random((_SLOTS, spaces.actions))))
            else:
                env.step(rng.integers(spaces.actions, size=_SLOTS))
            steps += _SLOTS
        return steps / (time.monotonic() - began)

    rate_until(begin)
    return rate_until(time.monotonic() + _SIMULATOR_SECONDS)
