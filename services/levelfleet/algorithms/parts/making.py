"""Makes the parts that a spec asks for."""

from collections.abc import Callable, Mapping

from levelfleet.algorithms.engine import Engine
from levelfleet.algorithms.part import Part
from levelfleet.algorithms.parts.bisimulation import Bisimulation
from levelfleet.algorithms.parts.cloning import Cloning
from levelfleet.algorithms.parts.clustering import Clustering
from levelfleet.algorithms.parts.contrast import Contrast
from levelfleet.algorithms.parts.demonstrations import ReadFile
from levelfleet.algorithms.parts.distillation import Distillation
from levelfleet.algorithms.parts.level_pairs import level_pairs
from levelfleet.algorithms.parts.regularity import Regularity
from levelfleet.algorithms.parts.similarity import Similarity
from levelfleet.algorithms.parts.skills import Skills
from levelfleet.replays import Replays
from levelfleet.spec import TrainingSpec


def make_parts(
    spec: TrainingSpec,
    engine: Engine,
    replays: Mapping[str, Replays],
    read: ReadFile,
    warn: Callable[[str], None],
) -> dict[str, Part]:
    agent = spec.algorithm
    parts: dict[str, Part] = {}
    if cloning := agent.cloning:
        entropy = None if agent.bc else agent.entropy
        parts["bc"] = Cloning(cloning, engine, replays[cloning.replays], entropy)
    if agent.pse:
        pairs = level_pairs(agent.pse, spec.env, replays, read, warn)
        parts["pse"] = Similarity(agent.pse, engine, pairs)
    if agent.rnd:
        parts["rnd"] = Distillation(agent.rnd, engine, agent.envs)
    if agent.diayn:
        parts["diayn"] = Skills(agent.diayn, engine, agent.envs)
    if agent.curl:
        parts["curl"] = Contrast(agent.curl, engine)
    if agent.drac:
        parts["drac"] = Regularity(agent.drac, engine)
    if agent.clustering:
        parts["clustering"] = Clustering(agent.clustering, engine)
    if agent.bisimulation:
        parts["bisimulation"] = Bisimulation(agent.bisimulation, engine, agent.gamma)
    return parts
