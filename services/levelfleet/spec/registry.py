"""All that a spec can name. Other packages add to a group through the entry points
`levelfleet.<group>`, and each name is imported only when it is used."""

from functools import cache
from pkgutil import resolve_name
from typing import Any, TypeVar

from levelfleet.code.running import load
from levelfleet.core.errors import TaskError

_T = TypeVar("_T")
_OWN = "code/"

BUILT_IN: dict[str, dict[str, str]] = {
    "job_kinds": {
        "train": "levelfleet.jobs.train.spec:TrainSpec",
        "experts": "levelfleet.jobs.experts.spec:ExpertsSpec",
        "evaluate": "levelfleet.jobs.evaluate.spec:EvaluateSpec",
        "replays": "levelfleet.jobs.replays.spec:ReplaysSpec",
        "compare": "levelfleet.jobs.compare.spec:CompareSpec",
        "tune": "levelfleet.jobs.tune.spec:TuneSpec",
        "pipeline": "levelfleet.jobs.pipeline.spec:PipelineSpec",
    },
    "env_families": {
        "procgen": "levelfleet.envs.procgen.spec:ProcgenSpec",
        "atari": "levelfleet.envs.atari.spec:AtariSpec",
        "gym": "levelfleet.envs.gym.spec:GymSpec",
    },
    "envs": {
        "MiniGrid-LavaField-v0": "levelfleet.envs.gym.lava:LavaField",
        "MiniGrid-LavaMap-v0": "levelfleet.envs.gym.lava_map:LavaMap",
    },
    "networks": {
        "nature": "levelfleet.spec.networks:NatureSpec",
        "impala": "levelfleet.spec.networks:ImpalaNetworkSpec",
        "impoola": "levelfleet.spec.networks:ImpoolaSpec",
        "hadamax": "levelfleet.spec.networks:HadamaxSpec",
        "egocentric": "levelfleet.spec.networks:EgocentricSpec",
        "grid": "levelfleet.spec.networks:GridSpec",
        "mlp": "levelfleet.spec.networks:MLPSpec",
    },
    "agents": {
        "ppo": "levelfleet.algorithms.ppo.spec:PPOSpec",
        "appo": "levelfleet.algorithms.appo.spec:APPOSpec",
        "impala": "levelfleet.algorithms.impala.spec:ImpalaSpec",
        "a2c": "levelfleet.algorithms.a2c.spec:A2CSpec",
        "trpo": "levelfleet.algorithms.trpo.spec:TRPOSpec",
        "ppg": "levelfleet.algorithms.ppg.spec:PPGSpec",
        "daac": "levelfleet.algorithms.daac.spec:DAACSpec",
        "dqn": "levelfleet.algorithms.dqn.spec:DQNSpec",
        "pqn": "levelfleet.algorithms.pqn.spec:PQNSpec",
        "nec": "levelfleet.algorithms.nec.spec:NECSpec",
        "reptile": "levelfleet.algorithms.reptile.spec:ReptileSpec",
        "es": "levelfleet.algorithms.es.spec:ESSpec",
        "bc": "levelfleet.algorithms.bc.spec:BCSpec",
        "leap": "levelfleet.algorithms.leap.spec:LEAPSpec",
        "tree_a2c": "levelfleet.algorithms.tree_a2c.spec:TreeA2CSpec",
        "expert_iteration": "levelfleet.algorithms.expert_iteration.spec:ExpertIterationSpec",
        "search": "levelfleet.jobs.experts.search.spec:SearchSpec",
        "rllib/ppo": "levelfleet.worker.rllib.spec:RLlibPPOSpec",
        "rllib/appo": "levelfleet.worker.rllib.spec:RLlibAPPOSpec",
        "rllib/impala": "levelfleet.worker.rllib.spec:RLlibImpalaSpec",
        "ppo_pse": "levelfleet.algorithms.combinations:PPOWithPSE",
        "ppo_rnd": "levelfleet.algorithms.combinations:PPOWithRND",
        "ppo_diayn": "levelfleet.algorithms.combinations:PPOWithDIAYN",
        "ppo_curl": "levelfleet.algorithms.combinations:PPOWithCURL",
        "ppo_ctrl": "levelfleet.algorithms.combinations:PPOWithCTRL",
        "ppo_goal": "levelfleet.algorithms.combinations:PPOWithNearestClips",
        "ppo_bisimulation": "levelfleet.algorithms.combinations:PPOWithBisimulation",
        "ppg_ssl": "levelfleet.algorithms.combinations:DAACWithClipClusters",
        "ppg_cluster": "levelfleet.algorithms.combinations:DAACWithFrameClusters",
        "drac": "levelfleet.algorithms.combinations:PPOWithDrAC",
    },
    "parts": {
        "bc": "levelfleet.algorithms.parts.bc.spec:CloningSpec",
        "pse": "levelfleet.algorithms.parts.pse.spec:PSESpec",
        "rnd": "levelfleet.algorithms.parts.rnd.spec:RNDSpec",
        "diayn": "levelfleet.algorithms.parts.diayn.spec:DIAYNSpec",
        "curl": "levelfleet.algorithms.parts.curl.spec:CURLSpec",
        "drac": "levelfleet.algorithms.parts.drac.spec:DrACSpec",
        "clustering": "levelfleet.algorithms.parts.clustering.spec:ClusteringSpec",
        "bisimulation": "levelfleet.algorithms.parts.bisimulation.spec:BisimulationSpec",
    },
}
DEFAULT_AGENT = "ppo"
EXPERT_AGENT = "search"
"""The default of an experts job, wherever it has no obstacle."""


@cache
def entry_points(group: str) -> dict[str, str]:
    """What other packages add, as `module:name`."""
    from importlib import metadata

    return {point.name: point.value for point in metadata.entry_points(group=f"levelfleet.{group}")}


def _entries(group: str, wanted: object) -> dict[str, str]:
    """Packages are not searched if `wanted` is built in, as that is slow."""
    own = BUILT_IN[group]
    added = {} if str(wanted) in own else entry_points(group)
    return own | {name.lower(): path for name, path in added.items() if name.lower() not in own}


def names(group: str, wanted: object = None) -> list[str]:
    return list(_entries(group, wanted))


def section(group: str, name: str, base: type[_T]) -> type[_T]:
    """The class that declares the options of one of `names`."""
    path = _entries(group, name)[name]
    try:
        loaded = resolve_name(path)
    except Exception as error:
        raise ValueError(f"the plug-in {path} cannot be loaded: {error!r}") from None
    if not (isinstance(loaded, type) and issubclass(loaded, base)):
        raise ValueError(f"the plug-in {path} must be a subclass of {base.__name__}")
    return loaded


def own(name: str) -> str:
    """A path for `implementation` from a spec's own text. It is imported only inside `running`."""
    return _OWN + name


def implementation(path: str) -> Any:
    """From `module:name`, as a spec's class gives it. A spec's own text must go through `own`."""
    if path.startswith(_OWN):
        return load(path.removeprefix(_OWN))
    try:
        return resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise TaskError(f"cannot load {path}: {error}; install it on every node") from None
