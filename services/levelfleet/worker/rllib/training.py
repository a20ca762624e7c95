"""One attempt at a job that RLlib trains. Records, checkpoints and the policy file are ours."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from levelfleet.code.collecting import job_versions
from levelfleet.core.errors import Interrupted
from levelfleet.core.formats.policy import policy_weights
from levelfleet.core.formats.tensors import prefixed, under
from levelfleet.core.records import Ending, Progress, Records, TaskFiles
from levelfleet.policies.devices import pick_device
from levelfleet.spec.stages import Order
from levelfleet.training.learner.checkpoint import Checkpoint
from levelfleet.training.restoring import newest_checkpoint, start_from_initial_policy
from levelfleet.training.task import Task
from levelfleet.worker.rllib.host import Iteration, LevelfleetRLlib

_ON_ACTOR_NODES = {"levelfleet_actor": 0.001}  # a sliver of the resource that marks them


def train(order: Order, records: Records, check_stop: Callable[[], None]) -> Ending:
    return RLlibTraining(order, records, check_stop).run()


class RLlibTraining:
    """`_state` is that after the last whole iteration, so it can stop in the middle of one."""

    def __init__(self, order: Order, records: Records, check_stop: Callable[[], None]) -> None:
        self._task = task = Task.of(order)
        self._spec, self._records, self._check_stop = task.spec, records, check_stop
        self._device, self._threads = pick_device(order.device).type, order.threads
        self._state = self._restored()

    @property
    def _steps(self) -> int:
        return self._state.updates * self._spec.algorithm.steps_per_update

    def run(self) -> Ending:
        self._records.begin(self._steps, job_versions() | {"device": self._device})
        node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        host = ray.remote(LevelfleetRLlib).options(num_cpus=0, scheduling_strategy=node).remote()
        try:
            ending = self._train(host)
        except Interrupted:
            ending = Ending("stopped")
        except ray.exceptions.RayActorError:
            ending = Ending("failed", "RLlib's process died (killed, out of memory, or crashed)")
        finally:
            ray.kill(host)
        self._save()
        return replace(ending, cpu_seconds=self._state.cpu_seconds)

    def _restored(self) -> Checkpoint:
        build = self._spec.env.build
        if state := newest_checkpoint(self._records, Checkpoint.loads, build):
            return state
        network = self._task.new_network()
        start_from_initial_policy(self._records, network.load_weights)
        return Checkpoint(build, agent=prefixed("network", network.weights()))

    def _train(self, host: Any) -> Ending:
        spec, first_update = self._spec, self._state.updates
        if self._steps < spec.last_step:
            self._await(host.start.remote(
                os.environ.get("CUDA_VISIBLE_DEVICES", "0") if self._device == "cuda" else None,
                self._threads,
                under("optimiser", self._state.agent),
                spec=spec,
                policy=self._policy_file(),
                steps=self._steps,
                seed=int(self._task.rng("shard", first_update).integers(2**30)),
                placement=_ON_ACTOR_NODES,
            ))  # fmt: skip
        saved_at, size = time.monotonic(), spec.algorithm.steps_per_update
        while self._steps < spec.last_step:
            if self._state.cpu_seconds >= (spec.time_limit or math.inf):
                return Ending.at_cap("time_limit", f"all {spec.time_limit:g} seconds are spent")
            began, before = time.monotonic(), self._steps
            done: Iteration = self._await(host.train.remote())
            if not all(np.isfinite(array).all() for array in done.weights.values()):
                reason = f"training diverged after step {before:,}; lower algorithm.learning_rate"
                return Ending("hopeless", reason)
            updates = min(first_update + done.steps // size, spec.last_step // size)
            self._record(done, updates, time.monotonic() - began)
            # Asynchronous runners can bring several batches at once, and so pass a milestone.
            passed = list(filter(spec.keeps_policy, range(before + size, self._steps + 1, size)))
            for steps in passed:
                self._records.save(steps, TaskFiles(policy=self._policy_file()))
            if passed or time.monotonic() - saved_at >= spec.checkpoint_every:
                self._save()
                saved_at = time.monotonic()
        return spec.ending_at_last_step()

    def _await(self, call: Any) -> Any:
        while not ray.wait([call], timeout=0.2)[0]:
            self._check_stop()
        self._check_stop()
        return ray.get(call)

    def _record(self, done: Iteration, updates: int, seconds: float) -> None:
        before, (state, row) = self._steps, self._state.after(done.episodes)
        agent = prefixed("network", done.weights) | prefixed("optimiser", done.optimiser)
        spent = state.cpu_seconds + seconds
        self._state = replace(state, updates=updates, agent=agent, cpu_seconds=spent)
        rate = (self._steps - before) / seconds
        row |= done.metrics | {"steps": self._steps, "steps_per_second": rate}
        row |= {"time": time.time(), "seconds": seconds}
        self._records.report(Progress(self._steps, row.get("mean_return"), rate, [row], spent))

    def _policy_file(self) -> bytes:
        return self._task.policy_file(policy_weights(self._state.agent), self._steps)

    def _save(self) -> None:
        self._records.save(self._steps, TaskFiles(self._state.dumps(), self._policy_file()))
