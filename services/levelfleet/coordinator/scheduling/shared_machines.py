"""Containers on one machine are nodes of their own, and each sees all of its memory."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache

from levelfleet.coordinator.scheduling.machines import WORKER_BYTES, WORKERS_PER_CORE, Node

# Ray's own processes, and the one that workers are forked from.
_NODE_BYTES = 400e6


def by_machine(nodes: Iterable[Node]) -> list[tuple[Node, ...]]:
    found = defaultdict(list)
    for node in nodes:
        found[node.machine.id].append(node)
    return [tuple(neighbours) for neighbours in found.values()]


def budget(neighbours: tuple[Node, ...]) -> float:
    """Bytes for all their workers. A node that joined late saw less, as workers held the rest."""
    return max(node.machine.free for node in neighbours) - _NODE_BYTES * (len(neighbours) - 1)


@lru_cache(maxsize=1024)
def deal_workers(neighbours: tuple[Node, ...], taken: float) -> Counter[tuple[Node, str]]:
    """How many CPU workers of each role each node may have, in the budget less `taken`.

    They get a core's workers at a time, and at least one worker for each role.
    """
    seats = [
        (number / WORKERS_PER_CORE[role], node, role)
        for node in neighbours
        for role in node.roles
        for number in range(node.capacity(role))
    ]
    seats.sort(key=lambda seat: seat[0])
    room = budget(neighbours) - taken
    return Counter(
        (node, role)
        for count, (turn, node, role) in enumerate(seats, 1)
        if not turn or count * WORKER_BYTES <= room
    )
