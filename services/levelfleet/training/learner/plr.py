"""Prioritized Level Replay (Jiang et al., 2021), for actors whose scores arrive late."""

from itertools import pairwise

import numpy as np

from levelfleet.core.levels import LevelSet


def capped(shares: np.ndarray, cap: float) -> np.ndarray:
    """No share above `cap`. The rest keep their proportions, and all still add up to 1."""
    if cap * len(shares) <= 1:
        return np.full(len(shares), 1 / len(shares))
    shares = np.maximum(shares, 1e-300)
    descending = np.sort(shares)[::-1]
    tails = descending[::-1].cumsum()[::-1]
    room = 1 - cap * np.arange(len(shares))
    full = np.argmax(descending / tails * room <= cap)
    return np.minimum(shares / tails[full] * room[full], cap)


class PLR:
    """A level's score is the mean absolute value error over its newest whole episodes."""

    def __init__(self, levels: LevelSet, envs: int) -> None:
        self.levels = np.fromiter(levels, np.int32)
        self.scores = np.full(len(self.levels), np.nan)
        self._started_at = np.zeros(len(self.levels), np.int64)
        self._starts = 0
        # The episode that each env is in: its level, and its errors' sum and count so far.
        self._open = np.zeros((envs, 3))

    def observe(
        self, envs: np.ndarray, levels: np.ndarray, first: np.ndarray, errors: np.ndarray
    ) -> None:
        """Takes one update's [rows, steps] arrays; `first` has one more step.

        An episode may span updates, and is scored when it ends. Episodes of
        one level that end in the same update merge, weighted by their steps.
        """
        sums, counts = np.zeros((2, len(self.levels)))
        for row, env in enumerate(envs.tolist()):
            edges = [0, *(np.flatnonzero(first[row, 1:-1]) + 1).tolist(), levels.shape[1]]
            for begin, end in pairwise(edges):
                level, episode = levels[row, begin], self._open[env]
                place = min(int(np.searchsorted(self.levels, level)), len(self.levels) - 1)
                is_ours = self.levels[place] == level  # an earlier phase's may still be in play
                if first[row, begin] or episode[0] != level:
                    episode[:] = level, 0, 0
                    self._starts += 1
                    if is_ours:
                        self._started_at[place] = self._starts
                episode[1:] += errors[row, begin:end].sum(), end - begin
                if first[row, end]:
                    if is_ours:
                        sums[place] += episode[1]
                        counts[place] += episode[2]
                    episode[1:] = 0
        self.scores[counts > 0] = sums[counts > 0] / counts[counts > 0]

    def probabilities(self, temperature: float, staleness: float, max_share: float) -> np.ndarray:
        """Of playing each level again. Until one has a score, all are equally likely."""
        seen = np.flatnonzero(~np.isnan(self.scores))
        if not len(seen):
            return np.full(len(self.levels), 1 / len(self.levels))
        ranks = np.argsort(np.argsort(-self.scores[seen], kind="stable")) + 1.0
        by_score = ranks ** (-1 / temperature)
        waited = (self._starts - self._started_at[seen]).astype(float)
        by_age = waited if waited.any() else np.ones(len(seen))
        # With few levels, a low cap would leave no room for priority.
        found, max_share = np.zeros(len(self.levels)), max(max_share, 3 / len(seen))
        found[seen] = (1 - staleness) * capped(by_score / by_score.sum(), max_share)
        found[seen] += staleness * capped(by_age / by_age.sum(), max_share)
        return found

    def draw(
        self, count: int, probabilities: np.ndarray, replay_after: float, rng: np.random.Generator
    ) -> np.ndarray:
        """The next levels to play. Each without a score comes once, those in play last."""
        drawn = rng.choice(self.levels, count, p=probabilities)
        unseen = rng.permutation(self.levels[np.isnan(self.scores)])
        in_play = np.isin(unseen, self._open[self._open[:, 2] > 0, 0])
        seen_share = 1 - len(unseen) / len(self.levels)
        explores = np.flatnonzero(rng.random(count) >= seen_share * (seen_share >= replay_after))
        ordered = unseen[np.argsort(in_play, kind="stable")][: len(explores)]
        drawn[explores[: len(ordered)]] = ordered
        return drawn

    def state(self) -> dict[str, np.ndarray]:
        return {
            "levels": self.levels.copy(),
            "scores": self.scores.copy(),
            "started_at": self._started_at.copy(),
            "starts": np.array(self._starts),
            "open": self._open.copy(),
        }

    def load_state(self, state: dict[str, np.ndarray]) -> None:
        """Takes over what it says of our levels, which may have changed since."""
        _, ours, theirs = np.intersect1d(self.levels, state["levels"], return_indices=True)
        self.scores[ours] = state["scores"][theirs]
        self._started_at[ours] = state["started_at"][theirs]
        self._starts, self._open = int(state["starts"]), state["open"].copy()
