"""OpenAI's three runs of PPO with the IMPALA network, in easy mode on 200 levels.

The figures are means of `eprewmean` in the logs of openai/train-procgen, `results/easy-200-run*`.
"""

STEPS, LEVELS = 25_000_000, 200

FINAL_RETURNS = {
    "bigfish": (12.1, 4.79), "bossfight": (8.29, 7.62), "caveflyer": (7.23, 5.28),
    "chaser": (6.62, 5.87), "climber": (8.63, 5.85), "coinrun": (9.55, 8.67),
    "dodgeball": (5.05, 1.9), "fruitbot": (29.68, 26.51), "heist": (7.93, 2.75),
    "jumper": (8.6, 5.73), "leaper": (6.19, 5.83), "maze": (9.34, 5.54), "miner": (12.81, 9.39),
    "ninja": (7.67, 5.79), "plunder": (5.27, 4.63), "starpilot": (30.03, 23.8),
}  # fmt: skip
"""On training levels and on held-out ones, over the last million steps and the three runs."""

EARLY_WINDOWS = (
    (200_000, 300_000), (400_000, 600_000), (900_000, 1_100_000), (1_800_000, 2_000_000),
)  # fmt: skip
EARLY_RETURNS = {
    "bigfish": ((0.9, 1.1), (1.2, 1.5), (1.9, 2.2), (2.7, 3.4)),
    "coinrun": ((6.1, 6.1), (6.6, 6.9), (7.6, 8.1), (8.3, 8.5)),
    "fruitbot": ((-0.8, -0.6), (0.6, 1.2), (4.4, 7.7), (15.9, 17.0)),
    "heist": ((3.3, 3.5), (2.9, 3.7), (3.1, 4.0), (3.7, 4.0)),
    "maze": ((4.6, 5.4), (4.8, 5.4), (5.5, 5.7), (5.2, 5.5)),
    "starpilot": ((3.0, 3.5), (4.4, 5.0), (7.2, 7.6), (9.6, 12.3)),
}
"""On training levels: the lowest and the highest run, in each of those windows of steps."""
