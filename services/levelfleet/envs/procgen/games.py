"""Facts about the games, kept here so that checking a spec loads no simulator."""

from collections.abc import Mapping

from levelfleet.core.spaces import Spaces

PROCGEN_GAMES = (
    "bigfish", "bossfight", "caveflyer", "chaser", "climber", "coinrun", "dodgeball", "fruitbot",
    "heist", "jumper", "leaper", "maze", "miner", "ninja", "plunder", "starpilot",
)  # fmt: skip

# Exploration mode is hard mode on this one level.
EXPLORATION_LEVELS = {
    "caveflyer": 1259048185,
    "climber": 1561126160,
    "coinrun": 1949448038,
    "heist": 876640971,
    "jumper": 1434825276,
    "leaper": 1318677581,
    "maze": 158988835,
    "ninja": 1123500215,
}

# Procgen ends the process when it is given any other pairing.
PROCGEN_MODES = {
    "easy": PROCGEN_GAMES,
    "hard": PROCGEN_GAMES,
    "extreme": ("chaser", "dodgeball", "leaper", "starpilot"),
    "memory": ("caveflyer", "dodgeball", "heist", "jumper", "maze", "miner"),
    "exploration": tuple(EXPLORATION_LEVELS),
}

REPEATED_LAYOUTS = {("maze", "easy"): 11, ("coinrun", "easy"): 27}
"""The percentage of unseen levels whose layout is that of one of levels 0-199."""

_TIME_LIMITS = {"bigfish": 6000, "bossfight": 4000, "plunder": 4000, "leaper": 500, "maze": 500}


def procgen_time_limit(game: str, mode: str) -> int:
    """The step at which Procgen itself ends an episode."""
    return 2000 if (game, mode) == ("jumper", "memory") else _TIME_LIMITS.get(game, 1000)


SPACES = Spaces((64, 64, 3), "uint8", 15)

# The returns that normalise to 0 and 1: Cobbe et al., 2020, as in openai/train-procgen and rliable.
# One transcription of the paper has 3 as the easy minimum of jumper and leaper.
_EASY = {
    "bigfish": (1, 40), "bossfight": (0.5, 13), "caveflyer": (3.5, 12), "chaser": (0.5, 13),
    "climber": (2, 12.6), "coinrun": (5, 10), "dodgeball": (1.5, 19), "fruitbot": (-1.5, 32.4),
    "heist": (3.5, 10), "jumper": (1, 10), "leaper": (1.5, 10), "maze": (5, 10),
    "miner": (1.5, 13), "ninja": (3.5, 10), "plunder": (4.5, 30), "starpilot": (2.5, 64),
}  # fmt: skip
_HARD = {
    "bigfish": (0, 40), "bossfight": (0.5, 13), "caveflyer": (2, 13.4), "chaser": (0.5, 14.2),
    "climber": (1, 12.6), "coinrun": (5, 10), "dodgeball": (1.5, 19), "fruitbot": (-0.5, 27.2),
    "heist": (2, 10), "jumper": (1, 10), "leaper": (1.5, 10), "maze": (4, 10), "miner": (1.5, 20),
    "ninja": (2, 10), "plunder": (3, 30), "starpilot": (1.5, 35),
}  # fmt: skip
SCORE_RANGES: dict[str, Mapping[str, tuple[float, float]]] = {"easy": _EASY, "hard": _HARD}
