"""Makes the auxiliary losses that a spec asks for."""

from collections.abc import Callable

from levelfleet.algorithms.agent import Part
from levelfleet.algorithms.cloning import Cloning
from levelfleet.algorithms.demonstrations import ReadFile, read_replays
from levelfleet.algorithms.engine import Engine
from levelfleet.algorithms.level_pairs import level_pairs
from levelfleet.algorithms.similarity import Similarity
from levelfleet.spec import TrainingSpec


def make_parts(
    spec: TrainingSpec, engine: Engine, read: ReadFile, warn: Callable[[str], None]
) -> list[Part]:
    agent = spec.algorithm
    parts: list[Part] = []
    if cloning := agent.cloning:
        entropy = None if agent.bc else agent.entropy
        parts.append(Cloning(cloning, engine, read_replays(cloning.replays, read), entropy))
    if agent.pse:
        parts.append(Similarity(agent.pse, engine, level_pairs(agent.pse, spec.env, read, warn)))
    return parts
