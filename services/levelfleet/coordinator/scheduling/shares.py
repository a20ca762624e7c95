"""Divides shards among actors, and cores among tasks."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence

from levelfleet.coordinator.scheduling.machines import Node, Worker


def deal(count: int, weights: Sequence[float], assured: int) -> list[int]:
    """Who gets each of so many things, in proportion (Sainte-Laguë). The first few get one each."""
    takers = list(range(min(assured, count)))
    turns = [((0.5 + (i < assured)) / weight, i) for i, weight in enumerate(weights)]
    heapq.heapify(turns)
    while len(takers) < count:
        turn, taker = turns[0]
        heapq.heapreplace(turns, (turn + 1 / weights[taker], taker))
        takers.append(taker)
    return takers


def share_cores(workers: Iterable[Worker]) -> None:
    """A solo task keeps its core. The others split the rest, each among its actors there."""
    nodes: defaultdict[Node, dict[int, list[Worker]]] = defaultdict(dict)
    for worker in workers:
        if worker.task is not None:
            nodes[worker.node].setdefault(worker.task, []).append(worker)
    for node, tasks in nodes.items():
        crews = [crew for _, crew in sorted(tasks.items()) if not crew[0].is_solo]
        cores = node.cpus - (len(tasks) - len(crews))
        for crew, share in zip(crews, _split(cores, len(crews)), strict=True):
            actors = [worker for worker in crew if worker.role == "actor"]
            for actor, own in zip(actors, _split(share, len(actors)), strict=True):
                if actor.cores != own:
                    actor.cores = own
                    actor.notify()


def _split(cores: int, parts: int) -> list[int]:
    return [max(cores // parts + (part < cores % parts), 1) for part in range(parts)]
