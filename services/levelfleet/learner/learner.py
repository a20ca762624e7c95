"""The training loop of one task."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from statistics import fmean

import numpy as np

from levelfleet.algorithms.agent import agent_class
from levelfleet.algorithms.batch import Batch
from levelfleet.algorithms.engine import Engine, pick_device
from levelfleet.envs import spaces_of
from levelfleet.errors import BadInput, Interrupted, TaskError
from levelfleet.learner.checkpoint import Checkpoint
from levelfleet.learner.ports import Archive, Collected, Feed
from levelfleet.networks.actor_critic import ActorCritic
from levelfleet.networks.policy import dump_policy
from levelfleet.reports import Ending, Progress
from levelfleet.task import Task
from levelfleet.tensor_files import DamagedFile, under
from levelfleet.unroll import ShardPosition
from levelfleet.versions import env_build, library_versions

_RECENT_EPISODES = 100
_REPORT_SECONDS = 0.5


class Learner:
    """`_state` is a copy taken after the last whole update.

    Checkpoints come from it, so a task can stop in the middle of an update, and a diverged update
    is never saved.
    """

    def __init__(
        self,
        task: Task,
        feed: Feed,
        archive: Archive,
        check_stop: Callable[[], None],
        *,
        device: str,
        threads: int,
    ) -> None:
        spec = task.spec
        self._task, self._spec, self._feed, self._archive = task, spec, feed, archive
        self._check_stop = check_stop
        seed = int(task.rng("network").integers(2**62))
        self._engine = Engine(
            ActorCritic(spec.network, spaces_of(spec.env), spec.env.frame_stack, seed),
            pick_device(device),
            micro_batch=spec.resources.micro_batch,
            threads=threads,
            precision=spec.precision,
            check_stop=check_stop,
        )
        self._agent = agent_class(spec.algorithm)(spec.algorithm, self._engine)
        self._state = Checkpoint(
            updates=0,
            episodes=0,
            recent_returns=(),
            promising=False,
            env_build=env_build(spec.env.family),
            positions=(ShardPosition(),) * spec.shards,
            agent=self._agent.state(),
        )
        self._rows: list[dict[str, float]] = []
        self._saved_at = self._reported_at = time.monotonic()

    @property
    def _steps(self) -> int:
        return self._state.updates * self._spec.algorithm.steps_per_update

    def run(self) -> Ending:
        with closing(self._engine):
            self._restore()
            precision = "bfloat16" if self._engine.bfloat16 else "float32"
            hardware = {"device": self._engine.device.type, "precision": precision}
            self._archive.begin(self._steps, library_versions() | hardware)
            self._feed.start(self._state.positions)
            try:
                ending = self._train()
            except Interrupted:
                ending = Ending("stopped")
            except _Diverged as error:
                ending = Ending("hopeless", str(error))
            self._agent.load_state(self._state.agent)
            self._save(resumable=not ending.solved)
            return ending

    def _train(self) -> Ending:
        while True:
            self._check_stop()
            began = time.monotonic()
            version = self._task.weight_version(self._state.updates)
            self._feed.publish(version, under("network", self._state.agent))
            spent = self._steps >= self._spec.budget
            if self._task.level is not None and (spent or self._state.promising):
                episode = self._feed.try_level()
                if spent or episode.completed:
                    return Ending("finished", "", episode.completed, episode.raw_return)
            if spent:
                return Ending("finished")

            self._update(self._feed.collect(), version, began)
            now = time.monotonic()
            # Saves now if the next update would end after the interval does.
            due = now + (now - began) - self._saved_at >= self._spec.checkpoint_every
            before = self._steps - self._spec.algorithm.steps_per_update
            if due or self._spec.passes_milestone(before, self._steps):
                self._save(resumable=True)
            elif now - self._reported_at >= _REPORT_SECONDS:
                self._report()

    def _update(self, collected: Collected, version: int, began: float) -> None:
        options, unrolls = self._spec.algorithm, collected.unrolls
        waited = time.monotonic() - began
        batch, progress = Batch(unrolls), self._steps / self._spec.budget
        if self._spec.network.center and not self._state.updates:
            self._agent.network.center_on(self._engine.tensor(batch.sample_stacks(256)))
        self._engine.load(batch)
        losses = self._agent.update(batch, progress, self._task.rng("update", self._state.updates))
        self._engine.unload()
        row = {name: float(value) for name, value in losses.items()}
        agent = self._agent.state()
        self._check_finite(row, agent)

        episodes = [episode for unroll in unrolls for episode in unroll.episodes()]
        returns = [episode.raw_return for episode in episodes]
        moved = {unroll.shard: unroll.next_position for unroll in unrolls}
        self._state = state = replace(
            self._state,
            updates=self._state.updates + 1,
            episodes=self._state.episodes + len(episodes),
            recent_returns=(*self._state.recent_returns, *returns)[-_RECENT_EPISODES:],
            promising=any(episode.completed for episode in episodes),
            positions=tuple(moved.get(i, old) for i, old in enumerate(self._state.positions)),
            agent=agent,
        )
        if state.recent_returns:
            row["mean_return"] = fmean(state.recent_returns)
        if episodes:
            row["episode_return"] = fmean(returns)
            row["episode_length"] = fmean(episode.length for episode in episodes)
            row["episode_completed"] = fmean(episode.completed for episode in episodes)
        lags, seconds = [version - unroll.version for unroll in unrolls], time.monotonic() - began
        row |= collected.metrics | {
            "episodes": state.episodes,
            "learning_rate": options.learning_rate.at(progress),
            "policy_lag": fmean(lags),
            "policy_lag_max": max(lags),
            "weight_version": version,
            "seconds": seconds,
            "wait_seconds": waited,
        }
        self._rows.append({"steps": self._steps, "time": time.time()} | row)

    def _check_finite(self, metrics: dict[str, float], agent: dict[str, np.ndarray]) -> None:
        broken = [name for name, value in metrics.items() if not math.isfinite(value)]
        broken += [name for name, array in agent.items() if not np.isfinite(array).all()]
        if broken:
            raise _Diverged(
                f"training diverged after step {self._steps:,}: {broken[0]} is NaN or infinite. "
                "The state before that update is saved; resume with a lower "
                "algorithm.learning_rate or algorithm.reward_scale"
            )

    def _restore(self) -> None:
        stored = self._archive.checkpoint_steps()
        for steps in stored:
            try:
                state = Checkpoint.loads(self._archive.read_checkpoint(steps))
            except DamagedFile as error:
                self._archive.log("warning", f"skipped the checkpoint of step {steps:,}: {error}")
                continue
            except BadInput as error:
                raise TaskError(f"cannot open the checkpoint of step {steps:,}: {error}") from None
            if state.env_build != self._state.env_build:
                raise TaskError(
                    f"this job began on {state.env_build}, and cannot go on with "
                    f"{self._state.env_build}: builds differ in what they draw and save"
                )
            self._state = state
            self._agent.load_state(state.agent)
            self._archive.log("info", f"restored the checkpoint of step {steps:,}")
            return
        if stored:
            self._archive.begin(0, {})
            raise TaskError("every checkpoint is damaged; resume starts the task again from step 0")

    def _report(self) -> None:
        if rows := self._rows:
            rate = (
                len(rows) * self._spec.algorithm.steps_per_update / sum(r["seconds"] for r in rows)
            )
            self._archive.report(Progress(self._steps, rows[-1].get("mean_return"), rate, rows))
        self._rows, self._reported_at = [], time.monotonic()

    def _save(self, resumable: bool) -> None:
        self._report()
        metadata = {
            "env": self._spec.env.model_dump(mode="json") | {"levels": str(self._task.levels)},
            "env_build": self._state.env_build,
            "algorithm": self._spec.algorithm.name,
            "steps": self._steps,
        }
        policy = dump_policy(self._agent.network, metadata)
        self._archive.save(self._steps, self._state.dumps() if resumable else None, policy)
        self._saved_at = time.monotonic()


class _Diverged(Exception):
    pass
