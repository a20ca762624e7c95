"""Tells a task's own faults from those of a node, so that a bad or lost node fails no task."""

from collections import defaultdict

from levelfleet.coordinator.scheduling.machines import Node, Worker
from levelfleet.jobs.attempt import Attempt


class NodeFaults:
    def __init__(self) -> None:
        self._losses: defaultdict[int, set[Node]] = defaultdict(set)
        self._excluded: defaultdict[int, set[tuple[Node, str]]] = defaultdict(set)
        self._raised: dict[int, tuple[str, int]] = {}

    def repeats(self, attempt: Attempt, place: str) -> bool:
        """Whether users' code failed at this line last time too, with no checkpoint since."""
        fault = place, attempt.job.tasks.first(id=attempt.task_id)["checkpoint_steps"]
        earlier, self._raised[attempt.task_id] = self._raised.get(attempt.task_id), fault
        return fault == earlier

    def loss_counts(self, task_id: int, worker: Worker) -> bool:
        """The first worker that a task loses on a node may have gone with that node."""
        seen_before = worker.node in self._losses[task_id]
        self._losses[task_id].add(worker.node)
        return seen_before

    def exclude(self, task_id: int, worker: Worker, nodes: list[Node]) -> bool:
        """Keeps the task off the node where it met an error, if it has another left to try."""
        others = self.usable(task_id, worker.role, nodes)
        if not any(node != worker.node and worker.role in node.roles for node in others):
            return False
        self._excluded[task_id].add((worker.node, worker.role))
        return True

    def usable(self, task_id: int, role: str, nodes: list[Node]) -> list[Node]:
        excluded = self._excluded.get(task_id, ())
        left = [node for node in nodes if (node, role) not in excluded]
        return left if any(role in node.roles for node in left) else nodes

    def forget(self, task_id: int) -> None:
        self._losses.pop(task_id, None)
        self._excluded.pop(task_id, None)
        self._raised.pop(task_id, None)
