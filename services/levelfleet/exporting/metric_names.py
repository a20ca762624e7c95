"""Our metrics under the names that CleanRL gives them, so that curves line up with its own."""

from collections.abc import Mapping, Sequence

from levelfleet.exporting.results import Score, suites_of_several_games

_LOSSES = ("value_loss", "policy_loss", "entropy", "approx_kl", "explained_variance")
_NAMES = {name: f"losses/{name}" for name in _LOSSES} | {
    "episode_return": "charts/episodic_return",
    "episode_length": "charts/episodic_length",
    "learning_rate": "charts/learning_rate",
    "steps_per_second": "charts/SPS",
    "clip_fraction": "losses/clipfrac",
    "q_loss": "losses/td_loss",
}


def tagged(row: Mapping[str, float]) -> dict[str, float]:
    """A row of metrics, without its step and its time."""
    return {_tag(name): value for name, value in row.items() if name not in ("steps", "time")}


def tagged_scores(scores: Sequence[Score]) -> dict[int, dict[str, float]]:
    """By the step of the policy that was evaluated."""
    found: dict[int, dict[str, float]] = {}
    with_games = suites_of_several_games(scores)
    for score in scores:
        tag = f"eval/{score.suite}/{score.split}/episodic_return"
        tag += f"/{score.env}" * (score.suite in with_games)
        found.setdefault(score.steps, {})[tag] = score.mean
    return found


def _tag(name: str) -> str:
    if name.endswith("seconds"):
        return f"timings/{name}"
    metric, _, game = name.partition("/")
    if game and metric in ("episode_return", "episode_length"):
        return f"{_NAMES[metric]}/{game}"
    return _NAMES.get(name) or f"{'losses' if name.endswith('_loss') else 'charts'}/{name}"
