"""Facts about the games, kept here so that checking a spec loads no simulator."""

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

_TIME_LIMITS = {"bigfish": 6000, "bossfight": 4000, "plunder": 4000, "leaper": 500, "maze": 500}


def procgen_time_limit(game: str, mode: str) -> int:
    """The step at which Procgen itself ends an episode."""
    return 2000 if (game, mode) == ("jumper", "memory") else _TIME_LIMITS.get(game, 1000)


SPACES = Spaces((64, 64, 3), "uint8", 15)
