"""Makes the parts that a spec asks for."""

from collections.abc import Callable, Mapping

from levelfleet.algorithms.engine import Engine
from levelfleet.algorithms.parts.base import Part
from levelfleet.algorithms.parts.bc.part import Cloning
from levelfleet.algorithms.parts.bisimulation.part import Bisimulation
from levelfleet.algorithms.parts.clustering.part import Clustering
from levelfleet.algorithms.parts.curl.part import CURL
from levelfleet.algorithms.parts.demonstrations import ReadFile
from levelfleet.algorithms.parts.diayn.part import DIAYN
from levelfleet.algorithms.parts.drac.part import DrAC
from levelfleet.algorithms.parts.pse.level_pairs import level_pairs
from levelfleet.algorithms.parts.pse.part import PSE
from levelfleet.algorithms.parts.rnd.part import RND
from levelfleet.envs.replays import Replays
from levelfleet.spec.training import TrainingSpec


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
        parts["pse"] = PSE(agent.pse, engine, pairs)
    if agent.rnd:
        parts["rnd"] = RND(agent.rnd, engine, agent.envs)
    if agent.diayn:
        parts["diayn"] = DIAYN(agent.diayn, engine, agent.envs)
    if agent.curl:
        parts["curl"] = CURL(agent.curl, engine)
    if agent.drac:
        parts["drac"] = DrAC(agent.drac, engine)
    if agent.clustering:
        parts["clustering"] = Clustering(agent.clustering, engine)
    if agent.bisimulation:
        parts["bisimulation"] = Bisimulation(agent.bisimulation, engine, agent.gamma)
    return parts
