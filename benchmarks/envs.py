"""What the envs add to the bare simulator, and how they use a second core.

Run `python -m benchmarks.envs`. Envs have 16 slots, as a shard has, and take random actions.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from benchmarks.cells import Cells
from levelfleet.envs.making import draw_level, make_env
from levelfleet.spec.envs import resolve_env

SLOTS, ENVS, ROLLOUT = 16, 4, 256
_FIRST_ENV = """
import json, time
from levelfleet.envs.procgen.library import library_for
def megabytes(): return int(open("/proc/self/statm").read().split()[1]) * 4096 / 1e6
began, before = time.process_time(), megabytes()
library_for({game!r})
print(json.dumps(dict(cpu_seconds=time.process_time() - began, megabytes=megabytes() - before)))
"""


def timed(step: Callable[[], object], rounds: int, slots: int = SLOTS * ENVS) -> np.ndarray:
    """Seconds for each slot's step: on the clock, of the process's CPU, and of this thread's."""
    clocks = time.perf_counter, time.process_time, time.thread_time
    began = np.array([clock() for clock in clocks])
    for _ in range(rounds):
        step()
    return (np.array([clock() for clock in clocks]) - began) / (rounds * slots)


def ours(stack: ExitStack, written: Any, cores: int, envs: int = ENVS) -> Callable[[], None]:
    """One step of every slot. After each rollout the envs are saved."""
    spec, rng, steps = resolve_env(written), np.random.default_rng(0), count(1)

    def draw(slot: int) -> int:
        return draw_level(spec, spec.levels, rng)

    made = [
        stack.enter_context(closing(make_env(spec, SLOTS, draw, i, cores))) for i in range(envs)
    ]

    def step() -> None:
        actions = rng.integers(made[0].spaces.actions, size=(envs, SLOTS))
        for env, share in zip(made, actions, strict=True):
            env.send(share)
        for env in made:
            env.receive()
        if next(steps) % ROLLOUT == 0:
            for env in made:
                env.save()

    return step


def bare(stack: ExitStack, game: str, levels: int) -> Callable[[], None]:
    from procgen import ProcgenGym3Env

    options = {"distribution_mode": "easy", "num_threads": 0, "rand_seed": 0}
    env = ProcgenGym3Env(SLOTS * ENVS, game, num_levels=levels, **options)
    rng = np.random.default_rng(0)
    stack.callback(env.close)

    def step() -> None:
        env.act(rng.integers(15, size=env.num))
        env.observe()

    return step


def overhead(game: str, levels: str) -> dict[str, float]:
    """The two take turns, so that a change in the machine's speed touches both."""
    with ExitStack() as stack:
        env = {"id": f"procgen/{game}", "levels": levels}
        steps = bare(stack, game, 0 if levels == "all" else 200), ours(stack, env, 1)
        turns = [[timed(step, ROLLOUT // 8)[1] for step in steps] for _ in range(12)]
    theirs, own = np.mean(turns[4:], axis=0) * 1e6
    return {"bare_microseconds": theirs, "microseconds": own, "ratio": own / theirs}


def speed(env: str, cores: int, rounds: int) -> dict[str, float]:
    """Of one env, so that `cores` is all that it has."""
    with ExitStack() as stack:
        timed(step := ours(stack, env, cores, envs=1), rounds // 4)
        wall, _, thread = timed(step, rounds, SLOTS)
    return {"steps_per_second": 1 / wall, "calling_thread_microseconds": thread * 1e6}


def first_env(game: str) -> dict[str, float]:
    return json.loads(subprocess.check_output([sys.executable, "-c", _FIRST_ENV.format(game=game)]))


def main() -> None:
    cells = Cells("envs")
    for game in ("starpilot", "coinrun"):
        cells.get(f"first env/{game}", partial(first_env, game))
    for game, levels in (("starpilot", "0-199"), ("starpilot", "all"), ("bigfish", "0-199")):
        cells.get(f"overhead/{game}/{levels}", partial(overhead, game, levels))
    for env, rounds in (
        ("procgen/starpilot", 3 * ROLLOUT),
        ("atari/pong", 50),
        ("gym/MiniGrid-DoorKey-8x8-v0", 150),
    ):
        for cores in (1, 2):
            cells.get(f"speed/{env}/{cores}", partial(speed, env, cores, rounds))
    for name, cell in cells.done.items():
        print(f"{name:40}", ", ".join(f"{key} {value:,.2f}" for key, value in cell.items()))


if __name__ == "__main__":
    main()
