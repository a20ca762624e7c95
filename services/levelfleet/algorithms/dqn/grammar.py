"""Finds the runs of actions that recur in good episodes, as the rules of a small grammar."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from levelfleet.algorithms.batch import Batch
from levelfleet.core.formats.tensors import Arrays

Run = tuple[int, ...]
_MOST_RULES = 64
_BEST_EPISODES = 10
_LONGEST_EPISODE = 5000


def mine(episodes: Iterable[Sequence[int]], count: int, longest: int) -> list[Run]:
    """Re-Pair (Larsson and Moffat, 2000): the commonest pair of neighbours becomes one symbol, for
    as long as any recurs. The rules that the episodes then use most are returned, expanded."""
    texts: list[list[Run]] = [[(a,) for a in episode[:_LONGEST_EPISODE]] for episode in episodes]
    for _ in range(_MOST_RULES):
        pairs = Counter(p for text in texts for p in pairwise(text) if len(p[0] + p[1]) <= longest)
        if not pairs or (commonest := pairs.most_common(1)[0])[1] < 2:
            break
        texts = [_merged(text, *commonest[0]) for text in texts]
    uses = Counter(run for text in texts for run in text if len(run) > 1)
    return [run for run, times in uses.most_common(count) if times > 1]


def _merged(text: Sequence[Run], left: Run, right: Run) -> list[Run]:
    merged: list[Run] = []
    for run in text:
        if run == right and merged and merged[-1] == left:
            merged[-1] = left + right
        else:
            merged.append(run)
    return merged


class BestEpisodes:
    """The actions of the highest-scoring episodes that were seen from start to end."""

    def __init__(self) -> None:
        self._open: dict[int, tuple[list[int], list[float]]] = {}
        self._best: list[tuple[float, list[int]]] = []

    def actions(self) -> list[list[int]]:
        return [actions for _, actions in self._best]

    def add(self, raw_return: float, actions: list[int]) -> None:
        ranked = sorted([(raw_return, actions), *self._best], key=lambda episode: -episode[0])
        self._best = ranked[:_BEST_EPISODES]

    def state(self) -> Arrays:
        returns = {"returns": np.array([raw_return for raw_return, _ in self._best])}
        return returns | {str(i): np.array(actions) for i, actions in enumerate(self.actions())}

    def load_state(self, state: Arrays) -> None:
        self._best = [(r, state[str(i)].tolist()) for i, r in enumerate(state["returns"].tolist())]

    def observe(self, batch: Batch) -> None:
        rows = zip(
            batch.envs.tolist(), batch["first"], batch["actions"], batch["rewards"], strict=True
        )
        for env, first, actions, rewards in rows:
            cuts = sorted({0, *np.flatnonzero(first).tolist(), len(actions)})
            for begin, end in pairwise(cuts):
                if first[begin]:
                    self._open[env] = [], []
                if episode := self._open.get(env):
                    episode[0].extend(actions[begin:end].tolist())
                    episode[1].append(float(rewards[begin:end].sum()))
                    if first[end]:
                        self.add(sum(episode[1]), self._open.pop(env)[0])
