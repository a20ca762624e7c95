"""Places tasks on workers by priority, and mends the groups that lose one."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cache
from typing import Any

from levelfleet.coordinator.lifecycle import Lifecycle
from levelfleet.coordinator.scheduling.group import Group
from levelfleet.coordinator.scheduling.machines import Worker
from levelfleet.coordinator.scheduling.memory_needs import check_fits
from levelfleet.coordinator.scheduling.node_faults import NodeFaults
from levelfleet.coordinator.scheduling.placement import BUSY, Needs, Placement, kinds_held_by
from levelfleet.coordinator.scheduling.pool import Fleet, Pool
from levelfleet.coordinator.scheduling.shares import share_cores
from levelfleet.coordinator.views import Activity
from levelfleet.core.errors import SpecError
from levelfleet.core.records import Ending
from levelfleet.core.settings import Settings
from levelfleet.spec.base import JobSpec
from levelfleet.spec.stages import TRAIN
from levelfleet.spec.training import TrainingSpec
from levelfleet.spec.values import blame_job
from levelfleet.transport.v1 import jobs_pb2, workers_pb2

# Workers that go together, as with their node, count as one failure of a task.
_SAME_FAULT_SECONDS = 2.0
# Beyond the jobs that are running, so many are looked at for one that can start.
_JOBS_CONSIDERED = 20
_NO_TASK = -1
_DORMANT_AFTER_SECONDS = 30.0
_STOPPED = "the cluster was told to stop"

_log = logging.getLogger(__name__)


class Scheduler:
    def __init__(
        self, lifecycle: Lifecycle, fleet: Fleet, settings: Settings, weights_url: str
    ) -> None:
        self._lifecycle, self._settings, self._weights_url = lifecycle, settings, weights_url
        lifecycle.admit = self.admit
        self.pool = Pool(fleet, settings, self._on_loss)
        self.groups: dict[int, Group] = {}
        self._faults = NodeFaults()
        self._placement = Placement(self.pool, self._faults)
        self._waits: dict[str, str] = {}
        """By job, why its next task has not started."""
        self._draining = False
        self._ticked_at = self._busy_at = time.monotonic()

    def pace(self, seconds: float) -> float:
        """For a timer, which runs slower once nothing has happened for a while.

        Each call wakes dozens of gRPC's threads, and that is most of what an idle cluster costs.
        So all such timers then ring together, a little before a silence would be noticed.
        """
        now, beat = time.monotonic(), 0.45 * self._settings.worker_timeout
        is_dormant = now - self._busy_at > _DORMANT_AFTER_SECONDS
        return max(seconds, beat - now % beat) if is_dormant else seconds

    def admit(self, spec: JobSpec) -> list[str]:
        """Refuses a spec that this cluster cannot run, and warns of what it must scale down."""
        warnings = []
        for key, child in spec.children.items():
            with blame_job(key):
                warnings += self.admit(child)
        return self._admit_training(spec) if isinstance(spec, TrainingSpec) else warnings

    def _admit_training(self, spec: TrainingSpec) -> list[str]:
        check_fits(spec, self.pool.nodes)
        if spec.resources.device == "cuda" and not self.pool.gpus:
            raise SpecError(
                "resources.device: cuda is asked for, but no learner node of this cluster has a "
                "GPU; use auto or cpu"
            )
        actor_nodes = self._placement.actors.nodes(_NO_TASK, spec)
        if spec.resources.actor_device == "cuda" and not actor_nodes:
            raise SpecError(
                "resources.actor_device: cuda is asked for, but no actor node of this cluster has "
                "a GPU; use auto or cpu"
            )
        warnings, cores = [], self.pool.cores("actor", actor_nodes)
        if 0 < cores < (spec.resources.actors or 0):
            warnings.append(
                f"resources.actors: {spec.resources.actors} actors need a CPU core and memory "
                f"each, but the cluster has {cores} for actors; running with at most {cores}"
            )
        gpu = self._placement.wants_gpu(spec)
        seats = self._placement.wanted_learners(_NO_TASK, spec, gpu)
        if seats < spec.resources.learners:
            warnings.append(
                f"resources.learners: {spec.resources.learners} learners need a "
                f"{'GPU' if gpu else 'CPU core'} each; running with the {seats} that fit"
            )
        return warnings

    def tick(self) -> None:
        now = time.monotonic()
        if now - self._ticked_at > self._settings.worker_timeout / 2:
            self.pool.excuse_silence()  # it was we who stood still
        self._ticked_at = now
        if self._lifecycle.store.open_jobs() or not all(w.pid for w in self.pool.workers.values()):
            self._busy_at = now
        self.pool.drop_silent()
        for group in list(self.groups.values()):
            if group.stop_by is None:
                if group.attempt.stage == TRAIN:
                    self._top_up(group)
            elif now > group.stop_by:
                late = f"{group.leader.name} did not stop in time; the last checkpoint stands"
                self.end(group, Ending("stopped", late))
                if not group.leader.in_team:
                    self.pool.lose(group.leader, "was stuck")
        while not self._draining and self._place_one():
            pass
        self.pool.trim()
        if not self._draining:
            self.pool.refresh(cache(self._lifecycle.store.has_open_job_with))
        share_cores(self.pool.workers.values())

    def begin(self, group: Group, steps: int, versions: Mapping[str, str]) -> None:
        """Tasks that play a policy from beyond `steps` are stopped first, as it is void."""
        for task_id in self.groups.keys() & group.attempt.job.tasks.of_policies_after(steps):
            self.end(self.groups[task_id], Ending("stopped"))
        self._lifecycle.begin(group.attempt, steps, versions)

    def stop(self, group: Group) -> None:
        if group.stop_by is None:
            group.stop_by = time.monotonic() + self._settings.stop_timeout
            group.leader.notify()
            if not group.leader.pid:
                self.end(group, Ending("stopped", "stopped before its worker had started"))

    def cancel(self, job_id: str) -> None:
        self._lifecycle.cancel(job_id)
        ids = {job_id, *(child.id for child in self._lifecycle.job(job_id).descendants())}
        for group in [g for g in self.groups.values() if g.attempt.job.id in ids]:
            self.stop(group)

    def drain(self) -> None:
        """Stops every task at a checkpoint. They stay queued for the next start."""
        self._draining = True
        for group in list(self.groups.values()):
            self.stop(group)

    def conclude(self, group: Group, worker: Worker, ending: Ending) -> None:
        """Ends an attempt on a worker's word. After an error, another node is tried."""
        is_suspect = ending.outcome == "failed" or worker is not group.leader
        if self._draining and is_suspect:  # what it needs may have been told to stop too
            ending = Ending("stopped", f"{_STOPPED} ({ending.error}); the last checkpoint stands")
        elif ending.place and self._faults.repeats(group.attempt, ending.place):
            ending = Ending("hopeless", ending.error)
        elif is_suspect and self._faults.exclude(group.attempt.task_id, worker, self.pool.nodes):
            ending = Ending("stopped", f"{ending.error}; trying without {worker.node.host}")
        self.end(group, ending)

    def end(self, group: Group, ending: Ending) -> None:
        self._lifecycle.end(group.attempt, ending)
        del self.groups[group.attempt.task_id], self.pool.specs[group.attempt.task_id]
        if ending.outcome in ("finished", "hopeless"):
            self._faults.forget(group.attempt.task_id)
        for worker in group.workers:
            self.pool.release(worker)

    def register(self, worker: Worker, request: workers_pb2.PollRequest) -> None:
        self.pool.hear(worker, request)
        if not worker.pid:
            worker.pid, worker.address = request.pid, request.address
            if group := self.group_of(worker):
                group.notify()

    def group_of(self, worker: Worker) -> Group | None:
        return None if worker.task is None else self.groups[worker.task]

    def orders(self, worker: Worker) -> workers_pb2.Orders:
        orders = workers_pb2.Orders(revision=worker.revision, expected_env=worker.expected_env)
        if (group := self.group_of(worker)) and group.leader.pid:
            orders.assignments.append(group.assignment(worker, self._weights_url))
        return orders

    def activities(self) -> dict[str, Activity]:
        """For each job that has not ended."""
        by_job = defaultdict(list)
        for group in self.groups.values():
            by_job[group.attempt.job.id].append(group)
        missing = self._placement.missing_node()

        def queued(job: Any) -> Activity:
            if job["needs_gpu"] and not self.pool.gpus:
                return Activity(waiting="no GPU node is available")
            return Activity(waiting=missing or self._waits.get(job["id"], BUSY))

        return {
            job["id"]: self._activity(by_job[job["id"]]) if job["id"] in by_job else queued(job)
            for job in self._lifecycle.store.open_jobs()
        }

    def _activity(self, groups: list[Group]) -> Activity:
        workers = {w: group.device_in_use(w) for group in groups for w in group.workers}
        waiting = next((group.notice for group in groups if group.notice), None)
        if any(group.is_starved for group in groups):
            waiting = self._placement.missing_node() or "waiting for an actor to come free"
        elif not all(worker.pid for worker in workers):
            waiting = "waiting for workers to start"
        return Activity(
            attempts=[group.attempt for group in groups if not group.is_starved],
            workers=[
                jobs_pb2.Worker(
                    role=w.role, host=w.node.host, pid=w.pid, name=w.name, device=device
                )
                for w, device in workers.items()
                if w.pid
            ],
            waiting=waiting,
        )

    def _place_one(self) -> bool:
        """Starts the most urgent task that is ready. Equal jobs take turns."""
        running = Counter(group.attempt.job.id for group in self.groups.values())
        jobs = sorted(
            self._lifecycle.store.open_jobs(), key=lambda j: (-j["priority"], running[j["id"]])
        )
        awaited: set[str] = set()
        self._waits = {}
        for job in jobs[: len(running) + _JOBS_CONSIDERED]:
            for task in self._lifecycle.next_tasks(job["id"]):
                spec = self._lifecycle.job(job["id"]).spec
                needs = self._placement.needs(task, spec)
                # Only a task that needs none of what others wait for may overtake them.
                if shared := awaited & needs.kinds:
                    if "gpu" in shared:
                        self._waits[job["id"]] = "waiting for room on a GPU, behind another job"
                    continue
                if (needs.actors or needs.gpu_actor) and (
                    self._placement.missing_node()
                    or not self._placement.actors.nodes(task["id"], spec)
                ):
                    continue
                if lacking := self._placement.lacking(task["id"], spec, needs):
                    self._make_room(job["priority"], set(lacking))
                    awaited.update(lacking)
                    self._waits[job["id"]] = next(iter(lacking.values()))
                    continue
                self._start(task, needs)
                return True
        return False

    def _start(self, task: Any, needs: Needs) -> None:
        if not (attempt := self._lifecycle.start(task)):
            return
        self.pool.specs[task_id := attempt.task_id] = attempt.spec
        leader, *followers = self._placement.take_leaders(task_id, attempt.spec, needs)
        trains_on_core = not attempt.plan and attempt.spec.stages[attempt.stage].runs_on == "core"
        hand_over = trains_on_core and self._placement.wants_gpu(attempt.training)
        group = self.groups[task_id] = Group(attempt, leader, followers, [], hand_over)
        while attempt.stage == TRAIN and (actor := self._placement.actors.take(group)):
            group.actors.append(actor)
        names = ", ".join(worker.name for worker in group.workers)
        group.attempt.log("info", f"attempt {attempt.number} runs on {names}")

    def _make_room(self, priority: int, lacking: set[str]) -> None:
        groups = list(self.groups.values())
        if any(group.stop_by is not None for group in groups):
            return
        lower = [
            group
            for group in reversed(groups)
            if group.attempt.spec.priority < priority and lacking & kinds_held_by(group)
        ]
        if lower:
            group = min(lower, key=lambda group: group.attempt.spec.priority)
            group.attempt.log("info", "yielding to a job of higher priority")
            self.stop(group)

    def _top_up(self, group: Group) -> None:
        if reason := self._placement.reason_to_move(group):
            group.attempt.log("info", reason)
            return self.stop(group)
        while self._add_actor(group, len(group.actors)):
            pass
        if not group.actors and not group.notice and (missing := self._placement.missing_node()):
            group.notice = missing
            group.attempt.log("warning", f"{missing}; waiting for one")

    def _add_actor(self, group: Group, position: int) -> bool:
        if not (actor := self._placement.actors.take(group)):
            return False
        group.actors.insert(position, actor)
        group.latecomers.add(actor)
        share_cores(self.pool.workers.values())
        group.notify()
        group.attempt.log("info", f"{actor.name} on {actor.node.host} joins, and takes over shards")
        return True

    def _on_loss(self, worker: Worker, what_happened: str) -> None:
        _log.warning("%s", what_happened)
        if not (group := self.group_of(worker)):
            return
        if self._draining:  # Slurm and systemd signal every process, so this is no fault
            return self._on_loss_at_stop(group, worker)
        counts = self._faults.loss_counts(group.attempt.task_id, worker)
        if worker is group.leader:
            going_on = Ending("stopped", f"{what_happened}; going on from the last checkpoint")
            self.end(group, Ending("failed", what_happened) if counts else going_on)
        elif worker in group.followers:
            self._on_follower_loss(group, what_happened, counts)
        else:
            self._on_actor_loss(group, worker, what_happened, counts)

    def _on_loss_at_stop(self, group: Group, worker: Worker) -> None:
        if worker is group.leader:
            text = f"{_STOPPED}, and {worker.name} ended with it; the last checkpoint stands"
            self.end(group, Ending("stopped", text))
        elif worker in group.actors:
            group.actors.remove(worker)
            group.latecomers.discard(worker)
            group.notify()

    def _on_actor_loss(self, group: Group, actor: Worker, what_happened: str, counts: bool) -> None:
        position = group.actors.index(actor)
        del group.actors[position]
        group.latecomers.discard(actor)
        group.notify()
        now = time.monotonic()
        is_new_fault = now - group.actor_lost_at > _SAME_FAULT_SECONDS
        group.actor_lost_at = now
        if counts and is_new_fault and self._fails_for_good(group):
            return self.end(group, Ending("hopeless", f"actors keep dying: {what_happened}"))
        group.attempt.log("warning", what_happened)
        self._add_actor(group, position)  # in the same place, so that the others keep their shards

    def _on_follower_loss(self, group: Group, what_happened: str, counts: bool) -> None:
        """The leader saves its last whole update if it can, and a new team goes on from there."""
        if group.stop_by is not None:  # as when several go with one node
            return None
        if counts and self._fails_for_good(group):
            return self.end(group, Ending("hopeless", f"learners keep dying: {what_happened}"))
        group.attempt.log("warning", f"{what_happened}; forming the learners' team again")
        self.stop(group)

    def _fails_for_good(self, group: Group) -> bool:
        return self._lifecycle.count_failure(group.attempt) >= self._settings.max_failures
