"""The training loop of one task."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from levelfleet.code.collecting import job_versions
from levelfleet.core.errors import BadInput, Interrupted, TaskError
from levelfleet.core.formats.metrics import NORMALISED_RETURN, returns_by_game
from levelfleet.core.formats.policy import policy_weights
from levelfleet.core.formats.tensors import Arrays
from levelfleet.core.records import Ending, Progress, Records, TaskFiles
from levelfleet.core.unroll import (
    TIMERS,
    ShardPosition,
    Trial,
    Unroll,
    info_means,
    with_reported_levels,
)
from levelfleet.training.learner.checkpoint import BestPolicy, Checkpoint, Ended
from levelfleet.training.learner.curriculum import Curriculum
from levelfleet.training.learner.experience import read_experience, save_experience
from levelfleet.training.learner.ports import Collected, Feed
from levelfleet.training.learner.trainer import Trainer
from levelfleet.training.restoring import newest_checkpoint, start_from_initial_policy
from levelfleet.training.task import Task
from levelfleet.training.trials import fresh_robustness

_REPORT_SECONDS = 0.5
_UPDATES_PER_TRIAL = 15
_TRAINING_SHARE = 0.97
"""Of `time_limit`. The rest is for the update that is under way, and a last trial."""


class Learner:
    """`_state` follows each update, but for its copy of the agent. `_settled` has that too, and is
    taken twice a second at most, or after every update where those are slower.

    Reports and checkpoints come from `_settled`. So a task can stop in the middle of an update,
    and a diverged update is never saved.
    """

    def __init__(
        self,
        task: Task,
        trainer: Trainer,
        feed: Feed,
        records: Records,
        check_stop: Callable[[], None],
    ) -> None:
        spec = task.spec
        self._task, self._spec, self._feed, self._records = task, spec, feed, records
        self._check_stop = check_stop
        self._trainer, self._agent = trainer, trainer.agent
        self._curriculum = Curriculum(task)
        self._state = Checkpoint(
            env_build=spec.env.build,
            positions=(ShardPosition(),) * spec.shards,
            cpu_seconds=task.solution.cpu_seconds if task.solution else 0.0,
            reported_levels=None if spec.references() or spec.tuned_on else np.zeros(0, np.int32),
        )
        self._is_first_round, self._is_updating = True, False
        self._clock = time.thread_time()
        self._rows: list[dict[str, float]] = []
        self._saved_at = self._reported_at = time.monotonic()

    @property
    def _steps(self) -> int:
        searched = self._task.solution.steps if self._task.solution else 0
        return searched + self._state.updates * self._spec.algorithm.steps_per_update

    def run(self) -> Ending:
        with closing(self._trainer):
            self._restore()
            hardware = {"device": self._trainer.device.type, "precision": self._agent.precision}
            self._records.begin(self._steps, job_versions() | hardware)
            self._feed.start(self._state.positions)
            try:
                ending = self._train()
            except _Diverged as error:
                ending = Ending("hopeless", str(error))
            self._state = replace(self._settled, cpu_seconds=self._state.cpu_seconds)
            if self._keeps_experience(ending):
                self._save_with_experience()
            else:
                self._save(not ending.solved or bool(ending.cap or self._task.solution))
            if best := self._state.best_policy:
                ending = replace(ending, greedy_return=best.raw_return)
            if best and ending.outcome == "finished":
                (policy := self._task.new_policy()).load_weights(best.weights)
                ending = replace(ending, robustness=fresh_robustness(policy, self._task))
            return replace(ending, cpu_seconds=self._state.cpu_seconds)

    def _train(self) -> Ending:
        try:
            while not (ending := self._round()):
                pass
        except Interrupted:
            ending = Ending("stopped")
        if not self._is_updating:
            self._report()
        return ending

    def _round(self) -> Ending | None:
        """One update, unless the task is at its end."""
        self._check_stop()
        began, updates = time.monotonic(), self._state.updates
        overlaps = self._spec.algorithm.overlap
        newest = self._weights | self._curriculum.assignment(self._steps, updates).arrays()
        version = self._task.weight_version(updates + overlaps)
        if overlaps:
            if ending := self._judge():
                return ending
            if self._is_first_round:
                self._feed.publish(version - 1, self._state.acting or newest)
            # Actors take what was last published, so that may change only between rollouts.
            collected = self._feed.collect()
            published = self._publish(version, newest)
            self._feed.play_ahead()
        else:
            published = self._publish(version, newest)
            if ending := self._judge():
                return ending
            collected = self._feed.collect()

        self._update(collected, version, began, newest if overlaps else {})
        self._rows[-1]["publish_seconds"], self._is_first_round = published, False
        now = time.monotonic()
        # Saves now if the next update would end after the interval does.
        due = now + (now - began) - self._saved_at >= self._spec.checkpoint_every
        saves = due or self._spec.keeps_policy(self._steps)
        if saves or now - self._reported_at >= _REPORT_SECONDS:
            self._report()
        if saves:
            self._save(resumable=True)
        return None

    def _publish(self, version: int, arrays: Arrays) -> float:
        began = time.monotonic()
        self._feed.publish(version, arrays)
        return time.monotonic() - began

    def _judge(self) -> Ending | None:
        """Ends the task at a cap, or once an expert is as good as was asked."""
        spec, state, capped = self._spec, self._state, None
        if self._steps + spec.algorithm.steps_per_update > spec.last_step:
            capped = spec.ending_at_last_step()
        elif state.cpu_seconds >= _TRAINING_SHARE * (spec.time_limit or math.inf):
            capped = Ending.at_cap("time_limit", f"all {spec.time_limit:g} CPU seconds are spent")
        if self._task.level is None:
            return capped
        if robust := spec.algorithm.robustification:
            due = capped or state.updates % _UPDATES_PER_TRIAL == 0
            return self._judge_robustness(robust.target, capped) if due else None
        if not (capped or (state.promising and spec.stop_when_solved)):
            return None
        trial = self._try_level()
        ending = Ending("finished") if trial.solved and spec.stop_when_solved else capped
        return ending and replace(ending, solved=trial.solved, greedy_return=trial.raw_return)

    def _judge_robustness(self, target: float, capped: Ending | None) -> Ending | None:
        trial, best = self._try_level(), self._state.best_policy
        if trial.robustness is not None and (best is None or trial.robustness >= best.robustness):
            best = BestPolicy(trial.raw_return, trial.robustness, self._weights)
            self._state = replace(self._state, best_policy=best)
        ending = Ending("finished") if best and best.robustness >= target else capped
        return ending and replace(ending, solved=True)

    def _try_level(self) -> Trial:
        trial = self._feed.try_level()
        self._charge(trial.cpu_seconds)
        return trial

    def _update(self, collected: Collected, version: int, began: float, acting: Arrays) -> None:
        options, unrolls = self._spec.algorithm, collected.unrolls
        waited = time.monotonic() - began
        progress = self._steps / self._spec.budget
        self._is_updating = True
        row = self._trainer.learn(unrolls, self._state.updates, progress)
        self._weights = self._agent.acting_weights()
        self._check_finite(row | self._weights)
        row |= self._curriculum.observe(self._agent.value_errors)

        state, played = self._count_episodes(unrolls)
        moved = {unroll.shard: unroll.next_position for unroll in unrolls}
        self._state = replace(
            state,
            updates=state.updates + 1,
            promising=played.get("episode_completed", 0) > 0,
            positions=tuple(moved.get(i, old) for i, old in enumerate(self._state.positions)),
            curriculum=self._curriculum.state(),
            acting=acting,
            experience_of=None,
            reported_levels=with_reported_levels(state.reported_levels, unrolls),
        )
        self._is_updating = False
        self._charge(sum(unroll.cpu_seconds for unroll in unrolls))
        row |= played
        row |= info_means(unrolls, self._spec.env.logged_info)
        row |= {f"{t}_seconds": sum(u.timings.get(t, 0.0) for u in unrolls) for t in TIMERS}
        # With overlap, the first rollout's weights are the first update's, under another version.
        lags = [min(version - unroll.version, state.updates) for unroll in unrolls]
        seconds = time.monotonic() - began
        row |= collected.metrics | {
            "policy_lag": fmean(lags),
            "policy_lag_max": max(lags),
            "weight_version": version,
            "remote_inference": fmean(unroll.remote_inference for unroll in unrolls),
            "steps_per_second": options.steps_per_update / seconds,
            "seconds": seconds,
            "wait_seconds": waited,
        }
        self._rows.append({"steps": self._steps, "time": time.time()} | row)

    def _count_episodes(self, unrolls: Sequence[Unroll]) -> tuple[Checkpoint, dict[str, float]]:
        env = self._spec.env
        ended: dict[str, list[Ended]] = {game: [] for game in env.ids}
        for unroll in unrolls:
            ended[env.ids[self._spec.game_of(unroll.shard)]] += [e[1:] for e in unroll.episodes()]
        if not env.has_several_games:
            return self._state.after(ended[env.id])
        state, row = self._state.after_games(ended)
        returns = returns_by_game(row)
        scores = [g.normalised(returns[g.id]) for g in env.per_game if g.id in returns]
        if len(known := [score for score in scores if score is not None]) == len(env.ids):
            row[NORMALISED_RETURN] = fmean(known)
        return state, row

    def _check_finite(self, found: Mapping[str, Any]) -> None:
        if broken := next((n for n, value in found.items() if not np.isfinite(value).all()), None):
            agent, unsaved = self._spec.algorithm, self._state.updates - self._settled.updates
            options = [
                f"algorithm.{n}" for n in ("learning_rate", "reward_scale") if hasattr(agent, n)
            ]
            raise _Diverged(
                f"training diverged after step {self._steps:,}: {broken} is NaN or infinite. "
                f"The state at step {self._steps - unsaved * agent.steps_per_update:,} is saved; "
                f"resume with a lower {' or '.join(options)}"
            )

    def _restore(self) -> None:
        if state := newest_checkpoint(self._records, Checkpoint.loads, self._state.env_build):
            self._state = state
            self._agent.load_state(state.agent)
            self._curriculum.load_state(state.curriculum)
            if state.experience_of is not None:
                self._restore_experience(state.experience_of)
        else:
            is_pretrained = start_from_initial_policy(self._records, self._agent.start_from)
            self._state = replace(self._state, agent=self._agent.state(), promising=is_pretrained)
        self._settled, self._weights = self._state, self._agent.acting_weights()
        self._experience: Iterator[Arrays] | None = None
        """That of `_settled`, unless it is in the task's folder already."""

    def _restore_experience(self, attempt: int) -> None:
        chunks = read_experience(self._records, self._task.level, attempt, self._experience_options)
        try:
            self._agent.load_experience(chunks)
        except (BadInput, TaskError, OSError) as error:
            self._records.log("warning", f"the agent gathers its experience afresh: {error}")

    @property
    def _experience_options(self) -> dict[str, Any]:
        names = set(self._agent.experience_depends_on)
        return self._spec.algorithm.model_dump(mode="json", include=names)

    def _keeps_experience(self, ending: Ending) -> bool:
        """A finished train job may be extended. Finished experts are too many to keep theirs."""
        may_go_on = ("stopped", "finished") if self._task.level is None else ("stopped",)
        return self._experience is not None and ending.outcome in may_go_on

    def _save_with_experience(self) -> None:
        """The checkpoint goes first, as it is worth more and there may be no time for both."""
        assert self._experience is not None
        attempt, options = self._task.attempt, self._experience_options
        self._state = replace(self._state, experience_of=attempt)
        self._save(resumable=True)
        try:
            save_experience(self._records, self._steps, attempt, options, self._experience)
        except (TaskError, OSError) as error:
            self._records.log("warning", f"cannot save the agent's experience: {error}")

    def _charge(self, others: float) -> None:
        """Adds the CPU time of this task's threads since the last call, and that of its actors."""
        before, self._clock = self._clock, time.thread_time() + self._agent.pool_seconds
        seconds = self._state.cpu_seconds + self._clock - before + others
        self._state = replace(self._state, cpu_seconds=seconds)

    def _report(self) -> None:
        if self._state.updates > self._settled.updates:
            self._check_finite(agent := self._agent.state())
            self._state = replace(self._state, agent=agent)
            self._experience = self._agent.experience()
        self._settled = self._state
        if rows := self._rows:
            steps = len(rows) * self._spec.algorithm.steps_per_update
            rate = steps / sum(row["seconds"] for row in rows)
            mean_return, seconds = rows[-1].get("mean_return"), self._state.cpu_seconds
            self._records.report(Progress(self._steps, mean_return, rate, rows, seconds))
        self._rows, self._reported_at = [], time.monotonic()

    def _save(self, resumable: bool) -> None:
        policy, best_policy = b"", self._state.best_policy
        if best_policy or not self._task.solution:  # else the distilled policy stands
            weights = best_policy.weights if best_policy else policy_weights(self._state.agent)
            policy = self._task.policy_file(weights, self._steps, self._state.reported_levels)
        checkpoint = self._state.dumps() if resumable else b""
        self._records.save(self._steps, TaskFiles(checkpoint, policy))
        self._saved_at = time.monotonic()


class _Diverged(Exception):
    """An update left a NaN or an infinity."""
